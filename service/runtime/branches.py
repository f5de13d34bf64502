"""What a durable skill's asyncio tasks and timers are doing.

A replay must know three things that asyncio does not tell: when a skill has finished reacting to
the last thing that it was handed, whether it waits for anything but operations, and which timeouts
surround an operation. So the event loop's `create_task`, `call_later` and `call_at` are wrapped.
Called from a skill's code, they make a Branch or a Timer; called from anywhere else, they do what
they always did.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol

from ..coroutines import CoroutineWrapper
from ..telemetry.secrets import current_secrets

# A result passes through one callback for each `gather` or `shield` between two branches, and
# those cannot be seen. After this many turns of the loop with no branch run, none is on its way.
_QUIET_TURNS = 6
# A branch that never pauses must not keep the others from their results.
_MOST_TURNS = 100
# Where `timeout`, `wait_for`, `wait` and `as_completed` have their timers' callbacks.
_DEADLINE_MODULES = (asyncio.timeout.__module__, asyncio.wait.__module__)
_SLEEP_MODULE = asyncio.futures.__name__
# The order of named sleeps is recorded, and a branch that only polls must not fill the task's room.
MOST_NAMED_SLEEPS = 100

_current: ContextVar["Branch | None"] = ContextVar("a2ad_branch", default=None)


class Listener(Protocol):
    def on_quiet(self) -> None:
        """No branch can go on until something new happens."""

    def on_timer(self, timer: "Timer") -> None:
        """Its time has come. It fires only when the listener says so."""


class Branches:
    """The asyncio tasks of a skill's top level, or of one step."""

    __slots__ = (
        "_turns",
        "_unstirred",
        "has_unbegun",
        "listener",
        "live",
        "loop",
        "quiet",
        "sleeps",
        "timers",
    )

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener: Listener | None = None
        self.live: set[Branch] = set()
        self.timers: set[Timer] = set()
        self.sleeps: dict[str, Timer] = {}
        """The timers of `asyncio.sleep` that have a name."""
        self.quiet = False
        self.has_unbegun = False
        """Whether a branch was cancelled before it began, as by `wait_for` with no time left."""
        self._turns = 0
        """How long it has been waiting for quiet; 0 if it is not."""
        self._unstirred = 0

    def root(self, coroutine: Coroutine[Any, Any, Any]) -> "Branch":
        """To be awaited in place of `coroutine`."""
        return Branch(self, coroutine, None)

    @property
    def is_sequential(self) -> bool:
        """Whether there is one branch, with no other's result on its way to it."""
        return len(self.live) == 1 and not self._turns

    def stir(self) -> None:
        """Something may have woken a branch: tell the listener once all is quiet again."""
        self.quiet, self._unstirred = False, 0
        if self.listener and not self._turns:
            self._count_turn()

    def _count_turn(self) -> None:
        self._turns += 1
        self._unstirred += 1
        if self._unstirred <= _QUIET_TURNS and self._turns <= _MOST_TURNS:
            self.loop.call_soon(self._count_turn, context=Context())
        else:
            self._turns = 0
            self._fall_quiet()

    def _fall_quiet(self) -> None:
        self.quiet = True
        if self.listener:
            self.listener.on_quiet()

    def paused(self, branch: "Branch") -> None:
        if self.listener:
            if branch.waits_for is not None and self.is_sequential:
                self._fall_quiet()
            else:
                self.stir()

    def wait_only_for_operations(
        self, or_for: Iterable["Timer"] = (), *, or_relay: bool = False
    ) -> bool:
        """Whether it is certain that no branch waits for anything else, but these sleeps.

        With `or_relay`, the branches of a Relay that has calls open are taken to wait for those.
        """
        known = {future for timer in or_for for future in timer.args if asyncio.isfuture(future)}
        known.update(branch.task for branch in self.live if branch.task)
        return self.quiet and all(
            (or_relay and branch.relay and branch.relay.calls) or branch.waits_among(known)
            for branch in self.live
        )


class Relay:
    """A framework's branches, which pass the results of its calls on through queues and events.

    What they wait for cannot be seen. Taking it to be those calls lets the task leave memory, which
    at worst delays other work of theirs. A replay never relies on it.
    """

    calls = 0


@contextmanager
def part_of(relay: Relay | None) -> Iterator[None]:
    """Within this, the running branch and those that it starts belong to `relay`, or to none."""
    if (branch := _current.get()) is None:
        yield
        return
    outer, branch.relay = branch.relay, relay
    try:
        yield
    finally:
        branch.relay = outer


class Branch(CoroutineWrapper[Any]):
    """Runs a coroutine, and notes what it waits for."""

    task: "asyncio.Future[Any] | None" = None
    waits_for: Any = None
    operation: "asyncio.Future[None] | None" = None
    """The future on which it last waited for an operation."""
    _has_begun = False
    _slept = 0
    _outer_error: BaseException | None = None
    """The whole event loop may run in an `except` block, as after an import that has failed."""

    def __init__(
        self, branches: Branches, coroutine: Coroutine[Any, Any, Any], parent: "Branch | None"
    ) -> None:
        super().__init__(coroutine)
        self.branches = branches
        self.parent = parent
        self.relay: Relay | None = parent.relay if parent else None
        self._made_for: BaseException | None = parent.handled_error() if parent else None
        self.deadlines: list[Timer] = []
        self._place, self._made = parent._place_for(coroutine) if parent else "", 0
        branches.live.add(self)

    def handled_error(self) -> BaseException | None:
        """That of the `except` or `finally` block which it is running, or was made in."""
        error = sys.exception()
        return self._made_for if error is None or error is self._outer_error else error

    def note_call(self, key: str) -> None:
        self._place, self._made, self._slept = key, 0, 0

    def next_name(self) -> str:
        """For a branch or timeout that it makes. A replay gives the same, however it is timed."""
        self._made += 1
        return f"{self._place}/{self._made}"

    def _place_for(self, coroutine: Coroutine[Any, Any, Any]) -> str:
        while isinstance(coroutine, CoroutineWrapper):
            coroutine = coroutine._coroutine
        # A garbage collection may have any generator of the process closed here, at any time.
        closes_generator = type(coroutine).__name__ == "async_generator_athrow"
        return f"{self._place}/closing" if closes_generator else self.next_name()

    def next_sleep_name(self) -> str:
        """Likewise for a sleep. Empty once it has slept so often since its last call."""
        self._slept += 1
        return f"{self._place}~{self._slept}" if self._slept <= MOST_NAMED_SLEEPS else ""

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        branches = self.branches
        branches.quiet = False
        self.waits_for = None
        self._outer_error = sys.exception()
        outer = _current.set(self)
        try:
            self.waits_for = waits_for = method(*arguments)
        except BaseException:
            branches.has_unbegun |= not self._has_begun and arguments[0] is not None
            branches.live.discard(self)
            self.task, arguments = None, ()
            if branches.live:
                branches.stir()
            raise
        finally:
            _current.reset(outer)
        self._has_begun = True
        branches.paused(self)
        return waits_for

    def enclosing_deadlines(self) -> list["Timer"]:
        """Its own and those of the branches that started it, outermost first."""
        deadlines, branch = self.deadlines[:], self
        while branch.parent:
            branch = branch.parent
            deadlines[:0] = branch.deadlines
        return deadlines

    def waits_among(self, known: set["asyncio.Future[Any]"]) -> bool:
        """Whether it waits for an operation, or for nothing but these futures."""
        future = self.waits_for
        if future is None or future.done():
            return False
        if future is self.operation or _are_among([future], known):
            return True
        if not (frames := list(_frames(self._coroutine))):
            return False
        frame = frames[-1]
        module = frame.f_globals["__name__"]
        if module == asyncio.wait.__module__ and (waited := frame.f_locals.get("fs")):
            return _are_among(waited, known)
        if module == asyncio.wait_for.__module__ and (inner := frame.f_locals.get("fut")):
            return _are_among([inner], known)
        return bool(module == asyncio.TaskGroup.__module__)


def _are_among(futures: Iterable[Any], known: set["asyncio.Future[Any]"]) -> bool:
    """Not if all are done: whoever waits for those is about to go on."""
    pending = set(_pending_in(futures))
    return bool(pending) and pending <= known


def _pending_in(futures: Iterable[Any]) -> Iterator[Any]:
    for future in futures:
        if (gathered := getattr(future, "_children", None)) is not None:
            yield from _pending_in(gathered)
        elif not (asyncio.isfuture(future) and future.done()):
            yield future


def _frames(awaitable: Any) -> Iterator[Any]:
    while frame := getattr(awaitable, "cr_frame", None):
        yield frame
        awaitable = awaitable.cr_await


class Timer:
    """Stands in for the TimerHandle of a callback that a skill's code has scheduled."""

    __slots__ = (
        "_callback",
        "_context",
        "_handle",
        "_when",
        "args",
        "branch",
        "delay",
        "is_deadline",
        "is_sleep",
        "name",
    )

    def __init__(
        self,
        branch: Branch,
        delay: float,
        callback: Callable[..., object],
        args: tuple[Any, ...],
        context: Context | None,
    ) -> None:
        self.branch = branch
        self.args = args
        module = getattr(callback, "__module__", None)
        self.is_deadline, self.is_sleep = module in _DEADLINE_MODULES, module == _SLEEP_MODULE
        self.name = branch.next_name() if self.is_deadline else ""
        self.delay = delay
        self._callback = callback
        self._context = context or copy_context()
        self.restart()
        branch.branches.timers.add(self)
        if self.is_deadline:
            branch.deadlines.append(self)
        elif self.is_sleep and (name := branch.next_sleep_name()):
            self.name = name
            branch.branches.sleeps[name] = self

    def restart(self) -> None:
        loop = self.branch.branches.loop
        self._when = loop.time() + self.delay
        self._handle = loop.call_later(self.delay, self._come_due, context=Context())

    def _come_due(self) -> None:
        if listener := self.branch.branches.listener:
            listener.on_timer(self)
        else:
            self.fire()

    def fire(self) -> None:
        if not self.cancelled():
            self.cancel()
            self.branch.branches.stir()
            self._context.run(self._callback, *self.args)

    def when(self) -> float:
        return self._when

    def cancelled(self) -> bool:
        return self not in self.branch.branches.timers

    def cancel(self) -> None:
        if not self.cancelled():
            self._handle.cancel()
            self.branch.branches.timers.remove(self)
            if self.is_deadline:
                self.branch.deadlines.remove(self)
            else:
                self.branch.branches.sleeps.pop(self.name, None)


def current_branch() -> Branch | None:
    return _current.get()


def outside_branches() -> Context:
    """The current context, for the runtime's own work on a skill's behalf."""
    context = copy_context()
    context.run(_current.set, None)
    return context


def _reschedule(timeout: Any, when: float | None, was: Any = asyncio.Timeout.reschedule) -> None:
    """A timeout that has run out already goes through `call_soon`, which is too busy to wrap."""
    was(timeout, when)
    branch, handle = _current.get(), timeout._timeout_handler
    is_watched = branch and branch.branches.loop is asyncio.get_running_loop()
    if branch and is_watched and handle and not isinstance(handle, Timer):
        handle.cancel()
        timeout._timeout_handler = Timer(branch, 0, timeout._on_timeout, (), None)


def _keep_secrets_from_log(task: "asyncio.Task[Any]") -> None:
    """asyncio would log an exception that nobody retrieves, with its message."""
    if current_secrets.get() and not task.cancelled():
        task.exception()


def watch(loop: Any) -> None:
    """Wrap the loop's methods, once."""
    asyncio.Timeout.reschedule = _reschedule  # type: ignore[method-assign,assignment]
    if "call_later" in vars(loop):
        return
    create_task, call_later, call_at = loop.create_task, loop.call_later, loop.call_at

    def branch_in(context: Context | None) -> Branch | None:
        return _current.get() if context is None else context.get(_current)

    def watched_create_task(coroutine: Any, **options: Any) -> Any:
        parent = branch_in(options.get("context"))
        if parent and isinstance(coroutine, Coroutine):
            branch = Branch(parent.branches, coroutine, parent)
            task = branch.task = create_task(branch, **options)
        else:
            task = create_task(coroutine, **options)
        if parent or current_secrets.get():
            task.add_done_callback(_keep_secrets_from_log)
        return task

    def watched_call_later(delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if branch := branch_in(context):
            return Timer(branch, delay, callback, args, context)
        return call_later(delay, callback, *args, context=context)

    def watched_call_at(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if branch := branch_in(context):
            return Timer(branch, when - loop.time(), callback, args, context)
        return call_at(when, callback, *args, context=context)

    loop.create_task = watched_create_task
    loop.call_later = watched_call_later
    loop.call_at = watched_call_at
