"""Cancelling a task, wherever it runs."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any

from a2ad.core.lifecycle import CANCELED, PARKED, TERMINAL, WORKING
from a2ad.core.parts import to_parts
from a2ad.core.wire import copy_of
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Agent
from ..api.call import Caller
from ..api.headers import NO_HEADERS
from ..store.contract import Store, TaskRow, WriteResult
from ..store.payloads import CallContext, Operation, OperationState
from ..store.retry import despite_cancellation
from .committer import Committer
from .headers import from_records
from .log import batches_by_size, restore
from .writer import TaskWriter

SECONDS_TO_PASS_ON = 1
"""How long a cancel's reply waits for the cancel to be passed on."""
NOTICE = "cancel"
"""The kind of operation that leaves the rest of a cancel to a server that has the task's agent."""


def caller_of(row: TaskRow) -> Caller:
    return Caller(row.caller, frozenset(CallContext.load(row.origin).scopes))


class Canceller:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        agents: Mapping[str, Agent],
        running: Callable[[str], TaskWriter | None] = lambda _: None,
        spawn: Callable[[Coroutine[Any, Any, None]], Awaitable[None]] = asyncio.create_task,
    ) -> None:
        """The defaults are for a process that runs no tasks."""
        self._store = store
        self._committer = committer
        self._agents = agents
        self._running = running
        self._spawn = spawn

    async def cancel(self, task_id: str, reason: str = "") -> TaskWriter | None:
        """None if the task has ended otherwise, or is gone."""
        # Left half done by a caller who goes away, it would stop the skill and not end the task.
        work = self._cancel(task_id, bool, to_parts(reason) if reason else ())
        return await despite_cancellation(asyncio.create_task(work))

    async def expire(self, task_ids: Sequence[str], parked_before: int, reason: str) -> None:
        """Cancel those that still wait for an answer that they asked for before then."""

        def is_overdue(row: TaskRow) -> bool:
            return row.state in PARKED and row.status_at < parked_before

        # Cancelling a task loads it, so large ones go one at a time.
        rows = [stored.row for stored in await self._store.load(task_ids, largest=0)]
        for batch in batches_by_size(rows):
            await asyncio.gather(*(self._cancel(n, is_overdue, to_parts(reason)) for n in batch))

    async def _cancel(
        self, task_id: str, wanted: Callable[[TaskRow], bool], parts: Sequence[pb.Part] = ()
    ) -> TaskWriter | None:
        """End the task, wherever it runs. None if it has ended otherwise, or is not `wanted`."""
        while True:
            writer = self._running(task_id)
            if is_foreign := writer is None:
                found = await self._store.load([task_id])
                if not found or found[0].row.state in TERMINAL:
                    return None
                writer = TaskWriter(self._committer, found[0].row, await restore(found[0]))
            assert writer
            if writer.row.state in TERMINAL or not wanted(writer.row):
                return None
            if writer.closed:
                await writer.flushed(patient=False)
            elif await self._end(writer, parts):
                return writer
            elif is_foreign and (row := await self._store.row(task_id)) and wanted(row):
                # Its owner writes faster than this can, and so must be stopped first.
                await self._store.revoke(task_id)

    async def _end(self, writer: TaskWriter, parts: Sequence[pb.Part]) -> bool:
        row = writer.row
        agent = self._agents.get(row.agent)
        skill = agent.skills.get(row.skill) if agent else None
        between_turns = writer.state != WORKING and len(writer.task.history) > 1
        tell = skill.on_idle_cancel if skill and between_turns else None
        asking = copy_of(writer.task) if tell else writer.task
        headers = NO_HEADERS
        if tell and agent and agent.headers:
            # Now, since the task's end erases them.
            seq, headers = writer.seq, from_records(await self._store.records(row.id))
            if writer.closed or writer.seq != seq:
                return False
        if agent is None:
            notice = Operation(NOTICE, "", NOTICE, "", state=OperationState.NOTED, owed=True)
            if between_turns:
                status = writer.task.status.SerializeToString()
                notice.data["idle status"] = base64.b64encode(status).decode()
            writer.save(notice)
        writer.set_status(CANCELED, parts)
        if agent is None:
            writer.release()  # Due at once, though it may not be durable.

        async def tell_skill() -> None:
            if tell and await writer.flushed() is WriteResult.WRITTEN:
                await tell(asking, caller_of(row), headers)

        telling = [asyncio.ensure_future(self._spawn(tell_skill()))] if tell else []
        if await writer.flushed(patient=False) is not WriteResult.WRITTEN:
            return False
        # A run that began while this cancel was on its way has been fenced out by it.
        if (late := self._running(row.id)) and late.state not in TERMINAL:
            late.lose()
        if telling:
            await asyncio.wait(telling, timeout=SECONDS_TO_PASS_ON)
        return True
