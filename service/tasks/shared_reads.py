"""Group reads, as the committer groups writes: a distant store answers many calls in one trip."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import Context
from itertools import islice
from typing import Generic, TypeVar

from ..store.contract import StoreUnavailable
from .batching import BatchDelay

T = TypeVar("T")

# One fewer than the connections that a store has for reading.
_MOST_IN_FLIGHT = 3
_MOST_IDS = 64


class SharedReads(Generic[T]):
    """A call never joins a read that has begun, so it sees all that had committed before it."""

    def __init__(self, read: Callable[[Sequence[str]], Awaitable[Mapping[str, T]]]) -> None:
        self._read = read
        self._delay = BatchDelay()
        self._waiting: dict[str, list[asyncio.Future[T | None]]] = {}
        self._readers: set[asyncio.Task[None]] = set()

    def get(self, task_id: str) -> "asyncio.Future[T | None]":
        loop = asyncio.get_running_loop()
        if not self._waiting and len(self._readers) < _MOST_IN_FLIGHT:
            # Not `create_task`, which an application's eager task factory would run at once.
            self._readers.add(asyncio.Task(self._read_all(), context=Context()))
        self._waiting.setdefault(task_id, []).append(waiter := loop.create_future())
        return waiter

    async def _read_all(self) -> None:
        try:
            while self._waiting:
                await self._delay.wait(self._waiting)
                if task_ids := list(islice(self._waiting, _MOST_IDS)):
                    await self._answer({n: self._waiting.pop(n) for n in task_ids})
        finally:
            self._readers.discard(asyncio.current_task())

    async def _answer(self, waiters: Mapping[str, "list[asyncio.Future[T | None]]"]) -> None:
        found: Mapping[str, T] = {}
        failure = None
        try:
            found = await self._read(list(waiters))
        except Exception as error:
            failure = error
        answered = list(waiters.items())
        if isinstance(failure, StoreUnavailable):
            # Those behind them would each wait out the same timeout, one batch after another.
            answered += self._waiting.items()
            self._waiting.clear()
        elif failure and len(waiters) > 1:
            # One task that cannot be read must not cost the others their answers.
            for task_id, futures in waiters.items():
                await self._answer({task_id: futures})
            return
        for task_id, futures in answered:
            for future in futures:
                if future.done():
                    continue
                if failure:
                    future.set_exception(failure)
                else:
                    future.set_result(found.get(task_id))
