"""A coroutine that stands in for another, and so sees each time that it is resumed."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class CoroutineWrapper(Coroutine[Any, Any, T]):
    """Not an `async def`, which would keep a cancel that comes before its start to itself."""

    __slots__ = ("_coroutine",)

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `send` or `throw`. If that raises, let go of the arguments, as `throw` does."""
        raise NotImplementedError

    def send(self, value: Any = None) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        try:
            return self._resume(self._coroutine.throw, *error)
        finally:
            del error  # Its traceback has this frame, which makes a reference cycle.

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self

    __next__ = send

    def __getattr__(self, name: str) -> Any:
        # Debuggers and anyio look at a task's coroutine.
        return getattr(self._coroutine, name)
