"""The order in which one scope of a skill is handed its outcomes: as recorded, then as they come.

An asyncio timeout is among them. Its firing is recorded, and a replay fires it when the record says
so. One that surrounds an operation never goes by the clock there.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from a2ad.core.ids import now_ms

from ..store.payloads import Operation
from ..store.payloads import OperationState as State
from . import format1
from .branches import Branches, Timer
from .invocation import Invocation
from .records import DEADLINE, Records


class Outcomes:
    def __init__(
        self, records: Records, pending: dict[str, Invocation], branches: Branches
    ) -> None:
        self._branches = branches
        self._records = records
        self._pending = pending
        self.queue: deque[tuple[int, Operation | Timer]] = deque(
            (each.settled_order, each) for each in records.outcomes
        )
        self._last_recorded = self.last_order = records.last_order
        self._overdue: list[Timer] = []
        """Timeouts that have come due during the replay."""
        self.handed = 0
        """The order of the latest that the skill has had."""
        self.handed_at = 0
        """When that one settled."""

    @property
    def has_records_left(self) -> bool:
        self._drop_void()
        is_recorded = bool(self.queue) and self.queue[0][0] <= self._last_recorded
        return is_recorded or self._records.first_missed() is not None

    @property
    def is_waiting_for_disk(self) -> bool:
        head = self.queue[0][1]
        invocation = self._pending.get(head.key) if isinstance(head, Operation) else None
        return invocation is not None and invocation.uncommitted

    def add(self, item: Operation | Timer) -> None:
        self.last_order += 1
        self.queue.append((self.last_order, item))
        if isinstance(item, Operation):
            item.settled_order = self.last_order

    def next(self, save: Callable[[Operation], None]) -> Invocation | Timer | None:
        """Take the first, if the skill has made every call that it had made by then."""
        self._drop_void()
        if not self.queue:
            return None
        missed = self._records.first_missed()
        return None if missed and missed.opened_after < self.queue[0][0] else self._take(0, save)

    def next_ready(self, save: Callable[[Operation], None]) -> Invocation | Timer | None:
        """Take the first that the skill is ready for."""
        position = 0
        while position < len(self.queue):
            if taken := self._take(position, save):
                return taken
            position += 1
        return self._format_1_deadline()

    def _drop_void(self) -> None:
        while self.queue and _is_void(*self.queue[0]):
            self.queue.popleft()

    def _take(self, position: int, save: Callable[[Operation], None]) -> Invocation | Timer | None:
        order, item = self.queue[position]
        if _is_void(order, item):
            return None
        if isinstance(item, Timer):
            del self.queue[position]
            unstarted = (each for each in self._pending.values() if not each.activity)
            if any(item in each.deadlines() for each in unstarted):
                # Being kept from starting, as by a drain, is not the skill's doing.
                item.restart()
                return self.next(save)
            fired = self._records.add_deadline(order, self._describe(item))
            fired.opened_after, fired.settled_at, self.handed = self.handed, now_ms(), order
            save(fired)
            return item
        if taken := self._ready_for(item):
            del self.queue[position]
            self.handed, self.handed_at = max(self.handed, order), item.settled_at
        return taken

    def _ready_for(self, outcome: Operation) -> Invocation | Timer | None:
        if outcome.kind == DEADLINE:
            return self._find(outcome.data)
        invocation = self._pending.get(outcome.key)
        if invocation is None or invocation.uncommitted:
            return None
        return invocation if invocation.cancelled == (outcome.state is State.CANCELLED) else None

    def drop_unclaimed(self) -> list[Operation]:
        """End the replay. Returns the recorded timeouts that it is left without."""
        queue, self.queue, self._last_recorded = self.queue, deque(), 0
        self.queue += (e for e in queue if isinstance(e[1], Timer) or e[1].key in self._pending)
        return [item for _, item in queue if isinstance(item, Operation) and item.kind == DEADLINE]

    # Timeouts

    def _describe(self, timer: Timer) -> dict[str, object]:
        """By the operation that it surrounds, if any: that holds through more changes of code."""
        if around := self._first_under(timer):
            return {"around": around.operation.key, "depth": around.deadlines().index(timer)}
        return {"timer": timer.name}

    def _find(self, which: dict[str, Any]) -> Timer | None:
        if "timer" in which:
            return next((one for one in self._branches.timers if one.name == which["timer"]), None)
        around = self._pending.get(which["around"])
        deadlines = around.deadlines() if around else []
        return deadlines[which["depth"]] if which["depth"] < len(deadlines) else None

    def hold_back(self, timer: Timer) -> None:
        self._overdue.append(timer)

    def overdue_around_nothing(self) -> Timer | None:
        """For a replay that has nothing else to go on with: new code may have added it."""
        for timer in self._overdue:
            if not timer.cancelled() and not self._first_under(timer):
                self._overdue.remove(timer)
                return timer
        return None

    def restart_overdue(self) -> None:
        while self._overdue:
            if not (timer := self._overdue.pop()).cancelled():
                timer.restart()

    def controls(self, timer: Timer, *, replaying: bool) -> bool:
        """Whether it fires only in its turn among the outcomes."""
        if replaying:
            return timer.is_deadline and self._first_under(timer) is not None
        return any(item is timer for _, item in self.queue)

    def _first_under(self, timer: Timer) -> Invocation | None:
        return next((each for each in self._pending.values() if timer in each.deadlines()), None)

    def _format_1_deadline(self) -> Timer | None:
        """Format 1 does not say which timeout cancelled a call. It is the first to come due."""
        for each in self._pending.values():
            is_awaited = each.operation.state is State.CANCELLED and not each.cancelled
            if is_awaited and format1.MARK in each.operation.data and each.deadlines():
                return min(each.deadlines(), key=Timer.when)
        return None


def _is_void(order: int, item: Operation | Timer) -> bool:
    """A timeout whose block has been left, or an outcome that a cancel has replaced."""
    return item.cancelled() if isinstance(item, Timer) else item.settled_order != order
