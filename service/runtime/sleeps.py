"""The order in which plain sleeps end, where they race other branches or a timeout.

A replay gets through its steps at once, so by the clock a sleep could end before another that it
first followed. Its branch might then take the other's lock, or its item from a queue, or the record
of a call that looks the same. So sleeps end only while the branches are quiet, all that are due in
one batch, and each new call carries the batches that ended before it. A replay ends them in that
order, without waiting.

The batches are only a guide. A sleep that is in none, as in changed code, goes by the clock.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ..store.payloads import Operation
from .branches import Branches, Timer
from .outcomes import Outcomes
from .records import SKIPPED

_SLEEPS = "sleeps"
"""In an operation's data: the batches that ended before the call. None if no order is kept."""
# For the names of sleeps, so that a loop which keeps starting branches does not fill the task.
_BYTES_AT_FIRST, _BYTES_PER_CALL = 200_000, 5000


class _Batch(NamedTuple):
    handed: int
    """The order of the latest outcome that the skill had had by then."""
    calls: int
    """How many calls it had made."""
    version: str
    """Of its code."""
    seconds: dict[str, float]
    """Of each sleep, by name."""


class Sleeps:
    def __init__(
        self, operations: Iterable[Operation], branches: Branches, outcomes: Outcomes, version: str
    ) -> None:
        self._branches = branches
        self._outcomes = outcomes
        self._version = version
        self._calls = 0
        self._room = _BYTES_AT_FIRST
        self.due: list[Timer] = []
        self._due_after = 0
        """The order of the latest outcome that there was when the first of those came due."""
        lists = [e.data[_SLEEPS] for e in operations if _SLEEPS in e.data and SKIPPED not in e.data]
        self._keeps_order = None not in lists
        batches = [_Batch(*each) for ended in lists if self._keeps_order for each in ended]
        self._recorded = deque(sorted(batches, key=lambda each: each[:2]))
        self._ended: list[_Batch] = []
        """Since the last new call."""

    def note_call(self, operation: Operation, *, is_new: bool) -> None:
        self._calls += 1
        self._room += _BYTES_PER_CALL
        if is_new:
            operation.data.pop(_SLEEPS, None)
            if self._ended or not self._keeps_order:
                operation.data[_SLEEPS], self._ended = self._ended or None, []

    def add_due(self, timer: Timer) -> None:
        if not self.due:
            self._due_after = self._outcomes.last_order
        self.due.append(timer)

    def give_up_order(self) -> None:
        """Have replays go by the clock: sleeps cut short would overtake what is not recorded."""
        self._keeps_order, self._ended = False, []

    def end_before_outcome(self, *, replaying: bool) -> bool:
        """End those that come before the next outcome. Returns whether there were any."""
        if replaying and _fire(self._take_recorded()):
            return True
        queue = self._outcomes.queue
        return bool(self.due and queue) and queue[0][0] > self._due_after and self.end_due()

    def end_due(self) -> bool:
        """Returns whether there were any."""
        timers, self.due = [each for each in self.due if not each.cancelled()], []
        self._room -= sum(len(each.name) for each in timers)
        if self._room < 0:
            self.give_up_order()
        if timers and self._keeps_order:
            seconds = {each.name: float(each.delay) for each in timers}
            self._ended.append(_Batch(self._outcomes.handed, self._calls, self._version, seconds))
        return _fire(timers)

    def _take_recorded(self) -> list[Timer]:
        recorded, now = self._recorded, (self._outcomes.handed, self._calls)
        for count, batch in enumerate(recorded, 1):
            if batch[:2] > now:
                break
            if timers := self._timers_of(batch):
                for _ in range(count):
                    recorded.popleft()
                return timers
        # Those of this very point stay, since their branches may be on their way to them.
        while recorded and recorded[0][:2] < now:
            recorded.popleft()
        return []

    def _timers_of(self, batch: _Batch) -> list[Timer]:
        # In changed code, a name may have passed to a sleep with another purpose.
        return [
            timer
            for name, seconds in batch.seconds.items()
            if (timer := self._branches.sleeps.get(name))
            and (batch.version == self._version or timer.delay == seconds)
        ]


def _fire(timers: list[Timer]) -> bool:
    for timer in timers:
        timer.fire()
    return bool(timers)
