"""`run.sleep` and `run.timeout`. A deadline is recorded once, and outlasts the process."""

import asyncio
import math
from contextvars import ContextVar
from datetime import datetime
from types import TracebackType

from a2ad.core import durations

from ..api.handles import When
from ..runtime.branches import outside_branches
from ..runtime.durable import DurableExecution
from ..runtime.invocation import Activity, Invocation, Work

SLEEP, TIMEOUT = "sleep", "timeout"

_timeouts: ContextVar[tuple["Timeout", ...]] = ContextVar("a2ad_timeouts", default=())


def deadline_of(execution: DurableExecution, when: When, what: str) -> int:
    if not isinstance(when, datetime):
        return execution.node.clock.after(durations.seconds(when, what))
    if when.utcoffset() is None:
        raise ValueError(f"{what} cannot take a naive datetime: give it a zone, such as tzinfo=UTC")
    return math.ceil(1000 * when.timestamp())


def refuse_in_step(execution: DurableExecution, what: str) -> None:
    if execution.journal.scope.step:
        raise RuntimeError(
            f"{what} cannot be used inside a step, whose effects would be repeated after the wait: "
            "wait before the step, or between two steps"
        )


async def wait_until(
    execution: DurableExecution, invocation: Invocation, activity: Activity = Activity.WAITING
) -> None:
    """Until the time that its operation has as `due`."""
    while execution.node.clock.now() < (due := invocation.operation.data.get("due", 0)):
        await execution.wait_for_news(invocation, due, activity)
    # A deadline that had passed when the skill gave it is late only from then on.
    late_ms = execution.node.clock.now() - max(due, invocation.operation.opened_at)
    execution.node.metrics.count_timer(execution.writer.row, late_ms)


async def _open(execution: DurableExecution, kind: str, deadline: int, work: Work) -> Invocation:
    # Without arguments, since the record's deadline stands whatever a replay would make it.
    timer = await execution.journal.open(kind, "", "", work)
    timer.ready_at = timer.operation.data.setdefault("due", deadline)
    return timer


async def sleep(execution: DurableExecution, deadline: int) -> None:
    timer = await _open(execution, SLEEP, deadline, lambda each: wait_until(execution, each))
    await execution.journal.wait(timer)


class Timeout:
    """An `asyncio.timeout` that expires when a durable timer, in a branch beside it, does."""

    def __init__(self, execution: DurableExecution, deadline: int) -> None:
        self.deadline = deadline
        self.is_over = asyncio.Event()
        """Set once it has expired, or its block has been left."""
        self._execution = execution
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._timer = asyncio.create_task(self._expire())
        self._outer = _timeouts.get()
        _timeouts.set((*self._outer, self))

    async def _expire(self) -> None:
        timer = await _open(self._execution, TIMEOUT, self.deadline, self._wait)
        self.deadline, timer.is_background = timer.ready_at, True
        await self._execution.journal.wait(timer)
        # The timer's record is the only one that its firing needs.
        outside_branches().run(self._timeout.reschedule, 0)
        self.is_over.set()

    async def _wait(self, timer: Invocation) -> None:
        await wait_until(self._execution, timer, Activity.WATCHING)
        scope = self._execution.journal.scope
        await scope.before_timeout([e for e in scope.pending.values() if self in around(e)])

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _timeouts.set(self._outer)
        self.is_over.set()
        self._timer.cancel()
        del self._timer
        await self._timeout.__aexit__(kind, error, traceback)


def around(invocation: Invocation) -> list[Timeout]:
    """The timeouts around a call that have yet to expire."""
    return [each for each in invocation.context.get(_timeouts, ()) if not each.is_over.is_set()]
