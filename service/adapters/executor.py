"""Hosting an `AgentExecutor` of the official SDK, unchanged."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from a2ad.core import legacy
from a2ad.core.lifecycle import AUTH_REQUIRED, INPUT_REQUIRED
from a2ad.core.wire import copy_of
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Agent
from ..api.call import Caller
from ..api.handles import TaskHandle
from ..api.headers import Headers
from ..api.outcomes import Failed
from ..api.run import Run, handle_of, request_of
from . import cards
from .contexts import private_context_id
from .executor_events import Discard, TaskEvents
from .sdks import installed as sdk

log = logging.getLogger("a2ad.adapters")

A = TypeVar("A", bound=Agent)

# How long `cancel` has to stop `execute` in its own way.
_SECONDS_TO_CANCEL = 0.5


def agent_for(
    kind: type[A],
    executor: Any,
    card: Any,
    agent_options: Mapping[str, Any],
    share_contexts: bool,
    skill_options: Mapping[str, Any],
) -> A:
    if isinstance(executor, type) or not hasattr(executor, "execute"):
        raise TypeError(f"from_executor takes an AgentExecutor instance first, not {executor!r}")
    read = _read_card(card)
    agent = kind(**cards.attributes_of(read), **agent_options)
    agent.needs_authentication = cards.needs_authentication(read)
    hosted = HostedExecutor(executor, share_contexts)
    options = {"function": hosted.take_turn, "on_idle_cancel": hosted.cancel, **skill_options}
    for skill in cards.skills_of(read, agent.tenant, **options).values():
        agent.add(skill)
    return agent


def _read_card(card: Any) -> pb.AgentCard:
    if inspect.iscoroutine(card):
        # On a thread, since an agent's file may be loaded inside a running loop.
        with ThreadPoolExecutor(1) as thread:
            card = thread.submit(asyncio.run, card).result()
    if isinstance(card, Mapping):
        return legacy.card_from_json(dict(card))
    if not hasattr(card, "skills"):
        raise TypeError(f"from_executor takes an AgentCard, or its JSON as a dict, not {card!r}")
    return sdk.read_card(card)


class HostedExecutor:
    def __init__(self, executor: Any, share_contexts: bool) -> None:
        self._executor = executor
        self._share_contexts = share_contexts

    async def take_turn(self, run: Run) -> None:
        handle = handle_of(run)
        context_id = self._context_id(run.caller, run.context_id)
        task = _as_it_asked(handle, run.message, context_id)
        related = await run.referenced_tasks() if run.message.reference_task_ids else ()
        context = sdk.context(
            run.task_id,
            context_id,
            run.caller,
            request=request_of(run),
            task=task,
            related=tuple(each.proto for each in related),
            extensions=tuple(run.extensions),
            headers=run.headers,
        )
        events = TaskEvents(handle, task)
        # In a task of its own: it may go on after its last event, and `cancel` is to come first.
        work = asyncio.create_task(self._execute(context, events))
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            if not handle.closed:
                raise
            await self._wind_down(work, handle, run, interrupted=not events.ended)
        except sdk.caller_errors as error:
            raise Failed(sdk.reason(error)) from error

    async def _execute(self, context: Any, events: TaskEvents) -> None:
        try:
            await self._executor.execute(context, events)
        except (SystemExit, KeyboardInterrupt) as error:
            # Left to escape from a task, it would stop the event loop.
            raise RuntimeError(f"the executor raised {type(error).__name__}") from error
        events.finish()

    async def _wind_down(
        self, work: "asyncio.Task[None]", handle: TaskHandle, run: Run, *, interrupted: bool
    ) -> None:
        pending = [work]
        if interrupted:
            cancelling = self.cancel(copy_of(handle.task), run.caller, run.headers)
            pending.append(asyncio.create_task(cancelling))
            await asyncio.wait(pending[1:], timeout=_SECONDS_TO_CANCEL)
            work.cancel()
        error, *_ = await asyncio.gather(*pending, return_exceptions=True)
        if isinstance(error, Exception) and not interrupted:
            log.error(
                "The executor of task %s failed after it ended", handle.task.id, exc_info=error
            )

    async def cancel(self, task: pb.Task, caller: Caller, headers: Headers) -> None:
        task.context_id = self._context_id(caller, task.context_id)
        try:
            context = sdk.context(task.id, task.context_id, caller, task=task, headers=headers)
            await self._executor.cancel(context, Discard())
        except Exception as error:
            log.warning("Task %s has ended, though its executor's cancel raised %r", task.id, error)

    def _context_id(self, caller: Caller, context_id: str) -> str:
        return context_id if self._share_contexts else private_context_id(caller, context_id)


def _as_it_asked(handle: TaskHandle, answer: pb.Message, context_id: str) -> pb.Task | None:
    """The task that this message answers; None if it is the first."""
    if len(handle.task.history) == 1:
        return None
    task = copy_of(handle.task)
    task.context_id = context_id
    # An answer to an auth request stays out of the history.
    is_secret = task.history[-1] != answer
    if not is_secret:
        del task.history[-1]
    task.status.state = AUTH_REQUIRED if is_secret else INPUT_REQUIRED
    task.status.message.CopyFrom(task.history[-1])
    sdk.arrange_answer(task, answer)
    return task
