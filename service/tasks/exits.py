"""Keeps an asyncio task that a skill starts from stopping the event loop.

asyncio lets SystemExit and KeyboardInterrupt out of any task, and out of the loop with it. Where
the loop is another program's, nobody would start it again. So its `create_task` is wrapped: called
from a skill's code, it makes a task that raises RuntimeError in their place.
"""

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from .. import forks
from ..coroutines import CoroutineWrapper

in_skill = ContextVar("a2ad_in_skill", default=False)


def contain(loop: Any) -> None:
    """Wrap the loop's method, once."""
    if "a2ad_contains_exits" in vars(loop):
        return
    create_task = loop.create_task

    def containing_create_task(coroutine: Any, **options: Any) -> Any:
        if in_skill.get() and isinstance(coroutine, Coroutine):
            coroutine = _Contained(coroutine)
        return create_task(coroutine, **options)

    loop.create_task, loop.a2ad_contains_exits = containing_create_task, True


class _Contained(CoroutineWrapper[Any]):
    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            forks.exit_if_child(error)
            raise RuntimeError(f"an asyncio task raised {type(error).__name__}") from error
        finally:
            del arguments
