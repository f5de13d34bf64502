"""The order in which the plain sleeps of concurrent branches end.

A replay gets through its steps at once, so by the clock a sleep could end before another that it
first followed. Its branch might then take the other's lock, or its item from a queue, or the record
of a call that looks the same. So sleeps end one at a time, like outcomes, and each new call carries
a list of those that ended before it. A replay ends them in that order, without waiting.

The list is only a guide. A sleep that is not on it, as in changed code, goes by the clock.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ..store.payloads import Operation
from .branches import Branches, Timer
from .records import SKIPPED

_SLEEPS = "sleeps"
"""In an operation's data: the version of the code, and the sleeps that ended before the call."""


class _Ended(NamedTuple):
    handed: int
    """The order of the latest outcome that the skill had had by then."""
    calls: int
    """How many calls it had made."""
    name: str
    seconds: float


class Sleeps:
    def __init__(self, operations: Iterable[Operation], branches: Branches, version: str) -> None:
        self._branches = branches
        self._version = version
        self._calls = 0
        self._ended: list[_Ended] = []
        """Since the last new call."""
        self.due: deque[Timer] = deque()
        lists = [
            each.data[_SLEEPS]
            for each in operations
            if _SLEEPS in each.data and SKIPPED not in each.data
        ]
        recorded = [(_Ended(*each), code == version) for code, ended in lists for each in ended]
        self._recorded = deque(sorted(recorded, key=lambda each: each[0][:2]))

    def note_call(self, operation: Operation, *, is_new: bool) -> None:
        self._calls += 1
        if is_new:
            operation.data.pop(_SLEEPS, None)
            if self._ended:
                operation.data[_SLEEPS], self._ended = (self._version, self._ended), []

    def next_recorded(self, handed: int) -> Timer | None:
        """Take the sleep that ended at this point of the replay, if one did."""
        while self._recorded:
            ended, is_same_code = self._recorded[0]
            if (ended.handed, ended.calls) > (handed, self._calls):
                break
            self._recorded.popleft()
            timer = self._branches.sleeps.get(ended.name)
            # In changed code, the name may have passed to a sleep with another purpose.
            if timer and (is_same_code or timer.delay == ended.seconds):
                return timer
        return None

    def next_due(self, handed: int) -> Timer | None:
        """Take the first whose time has come."""
        while self.due:
            if not (timer := self.due.popleft()).cancelled():
                self._ended.append(_Ended(handed, self._calls, timer.name, timer.delay))
                return timer
        return None
