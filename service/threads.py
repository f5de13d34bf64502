"""Calling users' functions, whether they are `def` or `async def`."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .skill import is_async


class Threads:
    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "a2ad-skill")

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_async(function):
            return await function(*args, **kwargs)
        work = functools.partial(contextvars.copy_context().run, _call, function, args, kwargs)
        result = await asyncio.get_running_loop().run_in_executor(self._pool, work)
        # A lambda or a plain decorator around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        # A future cannot carry this one, and whoever awaits it would wait for ever.
        raise RuntimeError(f"{function!r} raised StopIteration") from error
