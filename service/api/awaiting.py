"""Catches a missing `await`. Python only warns, and the task would complete without the call."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from ..coroutines import CoroutineWrapper

T = TypeVar("T")


class AwaitCheck:
    def __init__(self) -> None:
        self.dropped = ""

    def watch(self, name: str, call: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        watched = _Watched(self, name, call)
        if self.dropped:
            watched.close()
            self.raise_if_dropped()
        return watched

    def raise_if_dropped(self) -> None:
        if self.dropped:
            raise RuntimeError(f"{self.dropped}(...) never ran: an `await` is missing")


class _Watched(CoroutineWrapper[T]):
    """A call counts as dropped if it is freed untouched. One that was cancelled early does not."""

    __slots__ = ("_check", "_name", "_touched")

    def __init__(self, check: AwaitCheck, name: str, call: Coroutine[Any, Any, T]) -> None:
        super().__init__(call)
        self._check = check
        self._name = name
        self._touched = False

    def __await__(self) -> Generator[Any, None, T]:
        self._touched = True
        return self._coroutine.__await__()

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._touched = True
        try:
            return method(*arguments)
        finally:
            del arguments

    def close(self) -> None:
        self._touched = True
        super().close()

    def __del__(self) -> None:
        # Only noted: this may run in any thread. Python's own warning then gives the line.
        if not self._touched:
            self._check.dropped = self._name
