"""Waiting for what a test needs, and making time pass without waiting for it."""

import asyncio
import inspect
import time

TIMEOUT = 10
"""For a limit that is to run out when the test calls `skip`, and not when the machine stalls."""
POLL = 1
"""Skipping this long makes a server look at its store, and see what others have changed there."""


class _SkippingClock:
    def __init__(self):
        self._monotonic, self.skipped = time.monotonic, 0

    def __call__(self):
        return self._monotonic() + self.skipped


_clock = _SkippingClock()


def skip(seconds=TIMEOUT):
    """Move `time.monotonic` on, and with it asyncio's timers, in this process and for good.

    Durable timers go by the wall clock, which stays. A server on PostgreSQL needs a long `lease`.
    """
    _clock.skipped += seconds
    time.monotonic = _clock


async def fast_forward(awaitable):
    """Wait for what comes of a timer that may not be set yet, skipping up to three TIMEOUTs."""
    future = asyncio.ensure_future(awaitable)
    for _ in range(3 * TIMEOUT):
        if (await asyncio.wait([future], timeout=0.01))[0]:
            break
        skip(1)
    return await future


async def eventually(condition, seconds=90):
    """Wait for what gives no signal, such as another process's work. Returns its value.

    The deadline is within pytest's own, and also ends a condition that hangs.
    """
    value = "no answer"
    try:
        async with asyncio.timeout(seconds) as deadline:
            while True:
                result = condition()
                if value := await result if inspect.isawaitable(result) else result:
                    return value
                await asyncio.sleep(0.02)
    except TimeoutError:
        if not deadline.expired():
            raise
        awaited = inspect.getsource(condition) if inspect.isfunction(condition) else condition
        raise TimeoutError(f"still {value!r} after {seconds} s:\n{awaited}") from None
