"""The rest of a cancel that was made by a process without the task's agent, as by `a2ad abort`.

The task owes it to a server that has the agent: to count its end, and to tell a hosted executor.
"""

import base64
from collections.abc import Mapping
from functools import partial

from a2ad.core.lifecycle import conversation_of
from a2ad.core.wire import copy_of

from ..api.agent import Agent
from ..runtime.execution import Execution
from ..store.payloads import Operation
from ..tasks.cancelling import caller_of
from ..tasks.headers import from_records


async def finish(
    agents: Mapping[str, Agent], execution: Execution, operations: list[Operation]
) -> None:
    """The Cleaner for these."""
    [notice], writer = operations, execution.writer
    skill = agents[writer.row.agent].skills.get(writer.row.skill)
    if (status := notice.data.pop("idle status", None)) and skill and skill.on_idle_cancel:
        task = copy_of(writer.task)
        del task.history[len(conversation_of(task)) :]
        task.status.ParseFromString(base64.b64decode(status))
        await skill.on_idle_cancel(task, caller_of(writer.row), from_records(execution.records))
    notice.owed = False
    execution.save(notice)
    writer.once_written(partial(execution.node.metrics.count_end, writer.row))
