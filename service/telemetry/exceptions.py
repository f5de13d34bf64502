"""Text for any exception, in bounded time and size.

An exception is users' code: any of its methods may raise, its message may be huge, and its causes
and members may be thousands deep or form a circle. Nothing here raises.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

ABRIDGED = "[abridged]"
"""Marks a traceback that is not what Python would print."""

_MOST_EXCEPTIONS = 10_000
_DEEPEST = 50
_MOST_OUTLINED = 20
_LONGEST_MESSAGE = 10_000
_LONGEST_TRACEBACK = 100_000


def name_of(error: BaseException) -> str:
    return type(error).__qualname__


def text_of(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except BaseException:
        return "<exception str() failed>"


def traceback_of(error: BaseException, redact: Callable[[str], str]) -> str:
    """It is redacted before it is cut short, since half a secret would not be recognised."""
    with suppress(BaseException):
        if is_small(error):
            pieces = (redact(piece) for piece in traceback.format_exception(error))
            text = "".join(_cut(piece, _LONGEST_MESSAGE) for piece in pieces)
            return _cut(text, _LONGEST_TRACEBACK)
    plain = outline(error, lambda each: _cut(redact(text_of(each)), _LONGEST_MESSAGE))
    return f"{ABRIDGED}\n{redact(plain)}"


def outline(error: BaseException, message: Callable[[BaseException], str]) -> str:
    """The frames, class and `message` of the error and of its nearest causes and members."""
    return "".join(
        f"Traceback (most recent call last):\n{_frames(each)}{name_of(each)}: {message(each)}\n"
        for each in with_causes(error, _MOST_OUTLINED)
    )


def with_causes(error: BaseException, most: int = _MOST_EXCEPTIONS) -> list[BaseException]:
    """The error, last, after its nearest causes and members."""
    return list(islice(_each_once(error, _causes_and_members), most))[::-1]


def flattened(error: BaseException) -> Iterator[BaseException]:
    """The error and, if it is a group, all that is inside it, in order."""
    return _each_once(error, members_of)


def is_small(error: BaseException, *, causes: bool = True) -> bool:
    """Whether it can be written out, with each member as often as groups hold it."""
    seen: set[int] = set()
    waiting = [(error, 0)]
    for _ in range(_MOST_EXCEPTIONS):
        if not waiting:
            return True
        each, depth = waiting.pop()
        if depth > _DEEPEST:
            break
        seen.add(id(each))
        inner = [cause for cause in _causes(each) if causes and id(cause) not in seen]
        waiting += [(one, depth + 1) for one in inner + members_of(each)[:_MOST_EXCEPTIONS]]
    return False


def _each_once(
    error: BaseException, inner: Callable[[BaseException], list[BaseException]]
) -> Iterator[BaseException]:
    seen: set[int] = set()
    waiting = [error]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            yield each
            waiting += reversed(inner(each))


def _causes_and_members(error: BaseException) -> list[BaseException]:
    return _causes(error)[:1] + members_of(error)


def _causes(error: BaseException) -> list[BaseException]:
    both = (field(error, name) for name in ("__cause__", "__context__"))
    return [each for each in both if each is not None]


def members_of(error: BaseException) -> list[BaseException]:
    is_group = issubclass(type(error), BaseExceptionGroup)
    return list(field(error, "exceptions", BaseExceptionGroup)) if is_group else []


def _frames(error: BaseException) -> str:
    return "".join(traceback.format_tb(field(error, "__traceback__")))


def field(error: BaseException, name: str, base: type = BaseException) -> Any:
    """As Python keeps it, whatever a subclass has put in its way."""
    return vars(base)[name].__get__(error)


def _cut(text: str, most: int) -> str:
    half = most // 2
    return text if len(text) <= most else f"{text[:half]} {ABRIDGED} {text[-half:]}"
