"""`@step`: how a function is tried, and undone, when `run.step` calls it."""

import importlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar, overload

from a2ad.core import durations
from a2ad.core.backoff import backoff
from a2ad.core.durations import Duration

from .outcomes import TurnEnd

F = TypeVar("F", bound=Callable[..., Any])
RetryOn = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]

MOST = 2**62
_LONGEST_PAUSE = 300
_POLICY = "__a2ad_step__"
_OUTSIDE = "__a2ad_outside_step__"

current_step_key: ContextVar[str] = ContextVar("a2ad_step_key", default="")


@dataclass(frozen=True)
class Limit:
    """At most `width` steps with a limit of this name run at once, over all agents and replicas."""

    name: str
    width: int

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise TypeError(
                f'a Limit takes a name first, as in Limit("bank", 5), not {self.name!r}'
            )
        check_count(self.width, f"the width of Limit {self.name!r}")


def check_count(count: object, what: str) -> None:
    if type(count) is not int or not 1 <= count <= MOST:
        raise ValueError(f"{what} must be a whole number from 1 up, not {count!r}")


@dataclass(frozen=True)
class Policy:
    tries: int = 1
    backoff: float = 1
    retry_on: RetryOn = Exception
    timeout: float | None = None
    undo: Callable[[Any], Any] | None = None
    key: Callable[..., Any] | None = None
    limit: Limit | None = None
    codec: Any = None
    """For adapters: the runtime's Codec for the result, in place of its annotation's."""
    on_open: Callable[[Any], None] | None = None
    """For adapters: told the step's Operation, be it new or on record."""

    def retries(self, error: Exception) -> bool:
        """Whether this error is worth another try. `Rejected` and `Failed` never are."""
        if isinstance(error, TurnEnd):
            return False
        if isinstance(self.retry_on, type | tuple):
            return isinstance(error, self.retry_on)
        return bool(self.retry_on(error))

    def pause(self, failures: int) -> float:
        return backoff(failures, self.backoff, max(self.backoff, _LONGEST_PAUSE))


_NO_POLICY = Policy()


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *,
    tries: int = 1,
    backoff: Duration = 1,
    retry_on: RetryOn = Exception,
    timeout: Duration | None = None,
    undo: Callable[[Any], Any] | None = None,
    key: Callable[..., Any] | None = None,
    limit: Limit | None = None,
) -> Callable[[F], F]: ...
def step(
    function: F | None = None,
    /,
    *,
    tries: int = 1,
    backoff: Duration = 1,
    retry_on: RetryOn = Exception,
    timeout: Duration | None = None,
    undo: Callable[[Any], Any] | None = None,
    key: Callable[..., Any] | None = None,
    limit: Limit | None = None,
) -> F | Callable[[F], F]:
    """Give a function a policy, which applies when `run.step` calls it.

    It gets up to `tries` tries of at most `timeout` each, for errors that match `retry_on`, with
    pauses that double from `backoff`. If the task does not complete, `undo` is called with its
    result. `key` takes the same arguments and returns what identifies the call on a replay.
    Each try first waits for a place in `limit`.
    """
    check_count(tries, "tries")
    if isinstance(retry_on, list):
        retry_on = tuple(retry_on)
    if not (_are_errors(retry_on) if isinstance(retry_on, type | tuple) else callable(retry_on)):
        raise TypeError(f"retry_on takes exception classes or a function, not {retry_on!r}")
    if not (key is None or callable(key)):
        raise TypeError(f"key takes a function of the step's arguments, not {key!r}")
    if not isinstance(limit, Limit | None):
        raise TypeError(f'limit takes a Limit, such as Limit("bank", 5), not {limit!r}')
    seconds = None if timeout is None else durations.seconds(timeout, "a step's timeout")
    policy = Policy(
        tries, durations.seconds(backoff, "backoff"), retry_on, seconds, undo, key, limit
    )

    def declare(function: F) -> F:
        _refuse_tool_object(function, "@step")
        if not callable(function):
            raise TypeError(f"@step takes its options by name, such as tries={function!r}")
        if undo is not None:
            _written_name(undo)
            _written_name(function)
        setattr(function, _POLICY, policy)
        return function

    return declare if function is None else declare(function)


def outside_step(function: F, /) -> F:
    """Mark a framework's tool that asks or sleeps, and so cannot be a step.

    It runs again on each replay, as a durable skill does, and makes its own steps.
    """
    _refuse_tool_object(function, "@outside_step")
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"@outside_step takes an `async def`, not {function!r}")
    setattr(function, _OUTSIDE, True)
    return function


def runs_outside_step(function: object) -> bool:
    return getattr(function, _OUTSIDE, False) is True


def _refuse_tool_object(function: object, decorator: str) -> None:
    if not callable(function) and hasattr(function, "__wrapped__"):
        raise TypeError(f"put {decorator} right above the function, below the tool's decorator")


def _are_errors(kinds: object) -> bool:
    if isinstance(kinds, tuple):
        return all(map(_are_errors, kinds))
    return isinstance(kinds, type) and issubclass(kinds, BaseException)


def step_key() -> str:
    """Inside a step or an undo: a key that is the same on each of its tries, and on no other's."""
    if not (key := current_step_key.get()):
        raise RuntimeError("the step key can be read only inside a step's function")
    return key


def policy_of(function: Callable[..., Any]) -> Policy:
    while isinstance(function, partial) and not hasattr(function, _POLICY):
        function = function.func
    policy = getattr(function, _POLICY, None)
    return policy if isinstance(policy, Policy) else _NO_POLICY


def has_policy(function: Callable[..., Any]) -> bool:
    return policy_of(function) is not _NO_POLICY


def with_policy(function: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """The function under another policy, for one call of `run.step`."""
    call = partial(function)
    setattr(call, _POLICY, policy)
    return call


def name_of(function: Callable[..., Any]) -> str:
    """The name by which any process with this code finds it again."""
    name = _written_name(function)
    try:
        if find(name) == function:
            return name
    except (ImportError, AttributeError):
        pass
    raise _unreachable(function)


def _written_name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", "<unnamed>")
    if "<" in name or not isinstance(getattr(function, "__self__", type), type):
        raise _unreachable(function)
    return f"{function.__module__}:{name}"


def _unreachable(function: object) -> TypeError:
    return TypeError(
        f"{function!r} cannot be reached by name, as an undo and its step must be, since they may "
        "run after the task has ended: define it at the top level of a module"
    )


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    # A framework's decorator may have put a tool object in the function's place.
    return found if callable(found) else getattr(found, "__wrapped__", found)
