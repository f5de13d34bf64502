"""The time by which durable timers go."""

import math

from a2ad.core.ids import now_ms


class Clock:
    def __init__(self) -> None:
        self.ahead_ms = 0
        """How far a test has moved it on."""

    def now(self) -> int:
        return now_ms() + self.ahead_ms

    def after(self, seconds: float) -> int:
        """When a wait that begins now is over. `now` rounds down, which would end it early."""
        return self.now() + (1 + math.ceil(1000 * seconds) if seconds else 0)

    def note_timer(self, task_id: str, at: int) -> None:
        """A task waits until then. Only a test's clock needs to know."""
