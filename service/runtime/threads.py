"""Calling users' functions, whether they are `def` or `async def`.

A thread cannot be stopped. One that nobody waits for any more is abandoned, and another is started
in its place, up to a bound.
"""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..api.skill import is_async
from .room import Room, User

log = logging.getLogger("a2ad.engine")

_ABANDONED_PER_THREAD = 4


def call_for_future(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """An asyncio future cannot carry StopIteration, and its waiter would wait for ever."""
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        raise RuntimeError(f"{function!r} raised StopIteration") from error


class Threads:
    def __init__(self, count: int, purpose: str, *, agents: int = 1) -> None:
        self.room = Room(count, agents=agents)
        self.on_free: Callable[[], None] = lambda: None
        self._purpose = purpose
        self._most_replaced = count * _ABANDONED_PER_THREAD
        self._pool = ThreadPoolExecutor(count + self._most_replaced, f"a2ad-{purpose}")
        self._replaced = 0
        self._unreplaced: dict[Thread, None] = {}
        """Abandoned past the bound, and so still taking room."""

    @property
    def is_past_bound(self) -> bool:
        return bool(self._unreplaced)

    def take(self, user: User) -> "Thread":
        """For a caller that has found that there is room."""
        self.room.take(user)
        return Thread(self, self._pool, user)

    async def acquire(self, user: User) -> "Thread":
        await self.room.acquire(user)
        return Thread(self, self._pool, user)

    async def call(self, user: User, function: Callable[..., Any], /, *args: Any) -> Any:
        if is_async(function):
            return await function(*args)
        thread = await self.acquire(user)
        try:
            return await thread.call(function, args, {})
        finally:
            thread.give_back()

    def free(self, thread: "Thread") -> None:
        self.room.give_back(thread.user)
        self.on_free()

    def abandon(self, thread: "Thread") -> None:
        if self._replaced < self._most_replaced:
            self._replaced += 1
            return self.free(thread)
        if not self._unreplaced:
            log.error(
                "More than %d %s threads still run though nothing waits for them. No more are "
                "replaced, and the server is not ready until some return or it is restarted",
                self._replaced,
                self._purpose,
            )
        self._unreplaced[thread] = None
        return None

    def abandoned_has_returned(self, thread: "Thread") -> None:
        if not self._unreplaced:
            self._replaced -= 1
            return
        freed = thread if thread in self._unreplaced else next(iter(self._unreplaced))
        del self._unreplaced[freed]
        self.free(freed)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class Thread:
    """Room for one call. It must be given back, once."""

    def __init__(self, threads: Threads, pool: ThreadPoolExecutor, user: User) -> None:
        self.user = user
        self._threads = threads
        self._pool = pool
        self._work: Future[Any] | None = None

    async def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        context = contextvars.copy_context()
        self._work = self._pool.submit(context.run, call_for_future, function, args, kwargs)
        result = await asyncio.wrap_future(self._work)
        # A lambda or a plain decorator around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result

    async def returned(self) -> None:
        """Wait until the function has really returned, or raised."""
        if self._work and not self._work.done():
            with suppress(Exception):
                await asyncio.wrap_future(self._work)

    def give_back(self, on_return: Callable[[], None] = lambda: None) -> None:
        """`on_return` is called once the function has really returned."""
        threads, loop, work = self._threads, asyncio.get_running_loop(), self._work
        self._work = None
        if work is None or work.done():
            threads.free(self)
            return on_return()

        def tell_loop(_: object) -> None:
            with suppress(RuntimeError):  # It has closed.
                loop.call_soon_threadsafe(threads.abandoned_has_returned, self)
                loop.call_soon_threadsafe(on_return)

        threads.abandon(self)
        return work.add_done_callback(tell_loop)
