"""A durable skill's operations: replaying those that are recorded, and running those that are not.

The rules that make a replay take the path that was taken:

1. A skill is handed one outcome at a time, and only when all its branches are quiet. The order is
   recorded, and a replay follows it.
2. An outcome is replayed only after the skill has made every call that it had made by then.
3. That the skill cancelled an operation is an outcome. So is the firing of a timeout, which a
   replay fires when the record says so. Plain sleeps that race anything keep their order.
4. No operation starts while records are left to replay.
5. A replay that cannot go on holds its task. It never guesses.

The skill's top level and the inside of each step are scopes, and each follows these rules alone.
"""

import asyncio
import logging
import math
import traceback
import weakref
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, NoReturn, Protocol

from a2ad.core.ids import now_ms

from ..api.outcomes import AuthRequired, InputRequired, TurnEnd
from ..store.payloads import CANCELLED_AFTER, HANDLES, Operation
from ..store.payloads import OperationState as State
from ..tasks.writer import TaskWriter
from ..telemetry import exceptions
from ..telemetry.faults import storable
from ..telemetry.secrets import hide
from . import errors, format1
from .branches import Branches, Timer, current_branch
from .invocation import Activity, Invocation, Work
from .outcomes import Outcomes
from .records import BY_NAME, DEADLINE, FREELY, QUESTION, SKIPPED, Records
from .sleeps import Sleeps

log = logging.getLogger("a2ad.engine")

# A replay whose skill is busy with something else gets twice the time that it first took, and this.
_LEAST_STALL_SECONDS = 30
# A branch that swallows this many cancellations is not going to stop, and is left asleep.
_MOST_UNWINDINGS = 100
_REPLAYED_PER_TURN = 100

_current_scope: ContextVar["Scope | None"] = ContextVar("a2ad_scope", default=None)
_unwindings: ContextVar[int] = ContextVar("a2ad_unwindings", default=0)


class Owner(Protocol):
    """What a journal needs of its execution."""

    writer: TaskWriter
    version: str
    """Of the code that runs."""

    def save(self, operation: Operation) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]": ...

    def secrets_seen(self) -> Sequence[str]: ...

    def announce(self) -> None:
        """Have the operations that wait look again."""

    def review(self) -> None:
        """What the skill is doing has changed."""

    def waking(self) -> "asyncio.Future[None] | None":
        """Something to wait for before the skill's code may run, if it may not now."""

    def settled(self, operation: Operation) -> None:
        """It is about to be saved with its outcome."""

    def handed_over(self, invocation: Invocation) -> None:
        """The skill's top level has got its outcome."""

    def caught_up(self) -> None:
        """The skill's top level has no more records to replay."""

    def may_skip_records(self) -> bool:
        """Whether the code has changed, so that calls may be gone from it."""

    def hold(self, cause: str, why: str, error: BaseException | None = None) -> None: ...

    def end_with(self, error: BaseException) -> None: ...


class Journal:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.writer = owner.writer
        self.root = owner.writer.row.id
        self.skips_freely = False
        """Whether an operator has said to skip whatever records the skill does not call for."""
        self.recorded: defaultdict[str, dict[str, Operation]] = defaultdict(dict)
        """By scope, then by key."""
        self.activities = [0] * len(Activity)
        """How many operations are at each."""
        self.scopes: set[Scope] = set()
        """Those that are running, and have made calls."""
        self.own_errors: dict[Operation, BaseException] = {}
        """For each call that was made while one of the skill's own was being handled."""
        self.handing_over = False
        self._unwound = asyncio.Event()
        self.top = Scope(self, "", None, None)

    def load(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self.recorded[operation.scope][operation.key] = operation

    @property
    def scope(self) -> "Scope":
        """The one that the running code is in."""
        scope = _current_scope.get()
        return scope if scope and scope.journal is self else self.top

    @property
    def is_replaying(self) -> bool:
        return any(scope.replaying for scope in self.scopes)

    def operations(self) -> list[Operation]:
        return [each for scope in self.recorded.values() for each in scope.values()]

    def invocations(self) -> list[Invocation]:
        return [each for scope in self.scopes for each in scope.pending.values()]

    async def perform(
        self, kind: str, name: object, arguments: str, work: Work, old: format1.Call | None = None
    ) -> Invocation:
        """Wait for the outcome of this call: the recorded one, or else that of `work`."""
        return await self.wait(await self.open(kind, name, arguments, work, old))

    async def open(
        self, kind: str, name: object, arguments: str, work: Work, old: format1.Call | None = None
    ) -> Invocation:
        """The first half of `perform`. The second, `wait`, must follow at once."""
        if self.writer.closed:
            await self.stopped()
        scope, shown = self.scope, storable(hide(str(name), self.owner.secrets_seen()))
        operation = scope.attach().claim(kind, name, shown, arguments, old)
        return Invocation(operation, work, scope.branches, scope.step, self.activities)

    def wait(self, invocation: Invocation) -> Coroutine[Any, Any, Invocation]:
        return self.scope.wait(invocation)

    def inside(
        self, parent: Invocation, key: str, body: Coroutine[Any, Any, Any], *, step: bool
    ) -> Coroutine[Any, Any, Any]:
        """Run the skill's code in a scope of its own, within an operation that may be a step."""
        return Scope(self, key, parent, parent if step else parent.step).run(body)

    async def committed(self) -> None:
        await self.writer.flushed()
        if self.writer.closed:
            await self.stopped()

    async def pace(self) -> None:
        """Pause the skill's output. A step with an undo must finish, though its run has stopped."""
        step = self.scope.step
        await (self.writer.flushed() if step and step.operation.owed else self.committed())

    def is_idle(self, sleeps_from: float | None = None) -> bool:
        """Whether it is certain that the skill waits only for operations that have started.

        With `sleeps_from`, it may also wait for timers that are due no sooner than that.
        """
        return all(scope.is_idle(sleeps_from) for scope in self.scopes)

    def skip_all(self) -> None:
        """The next run starts afresh, so it need not make any of the calls so far."""
        for operation in self.operations():
            if operation.state is not State.NOTED or operation.kind == DEADLINE:
                operation.data[SKIPPED] = FREELY
                self.owner.save(operation)

    # Stopping

    async def stopped(self) -> NoReturn:
        """Hold this branch, of a run that can record no more, until it is to unwind."""
        while not self._unwound.is_set():
            with suppress(asyncio.CancelledError):
                await self._unwound.wait()
        _unwindings.set(_unwindings.get() + 1)
        if _unwindings.get() > _MOST_UNWINDINGS:
            await asyncio.Event().wait()
        # The run's own cancellation must arrive here, not in the skill's clean-up code.
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    @property
    def is_unwound(self) -> bool:
        return self._unwound.is_set()

    def unwind(self) -> list["asyncio.Task[None]"]:
        """Cancel all work, and whoever waits for it. Returns the work, which may take a moment."""
        self._unwound.set()
        invocations = self.invocations()
        for scope in list(self.scopes):
            scope.detach()
            scope.pending.clear()
        work = [each.task for each in invocations if each.task]
        for task in (*work, *(each.caller for each in invocations if not each.waiter.done())):
            if task and not task.cancelling():
                task.cancel()
        for each in invocations:
            each.waiter.cancel()  # For a caller that was cancelled earlier, and now cleans up.
            each.task = each.caller = None
        # Without reference cycles the run is freed at once, not in a long garbage collection.
        self.own_errors.clear()
        self.owner = weakref.proxy(self.owner)
        self.top = Scope(weakref.proxy(self), "", None, None)
        return work


class Scope:
    """The skill's top level, or the inside of one operation. It listens to its own branches."""

    replaying = False
    _records: Records | None = None
    _has_returned = False
    _awaited = 0
    """How many of the pending calls are not in the background."""
    _replayed = 0
    _is_waking = False
    _stall_timer: asyncio.TimerHandle | None = None
    _ending: "tuple[asyncio.Future[None], BaseException | None] | None" = None

    def __init__(
        self, journal: Journal, key: str, parent: Invocation | None, step: Invocation | None
    ) -> None:
        self.journal = journal
        self.key = key
        self.parent = parent
        self.step = step
        """The innermost step that it is in."""
        self.branches = Branches()

    def attach(self) -> Records:
        """Begin to take calls. Most steps make none, and are spared this."""
        journal = self.journal
        if self._records is None:
            self._records = Records(journal.root, self.key, journal.recorded[self.key])
            self.pending: dict[str, Invocation] = {}
            self._outcomes = Outcomes(self._records, self.pending, self.branches)
            self._sleeps = Sleeps(
                self._records.by_key.values(), self.branches, self._outcomes, journal.owner.version
            )
            self._unstarted: list[Invocation] = []
            self._timed_out: list[Invocation] = []
            self._unsaved: list[Operation] = []
            self.replaying = self._outcomes.has_records_left
        if self.branches.listener is None:
            self.branches.listener = self
            journal.scopes.add(self)
        return self._records

    def detach(self) -> None:
        self.branches.listener = None
        self.journal.scopes.discard(self)
        self._stop_stall_timer()
        self._outcomes.restart_overdue()
        self._sleeps.end_due()

    async def run(self, body: Coroutine[Any, Any, Any]) -> Any:
        outer = _current_scope.get()
        _current_scope.set(self)
        try:
            return await self.branches.root(body)
        finally:
            # Left in its operation's context, it would keep both until a garbage collection.
            _current_scope.set(outer)
            self._has_returned = True
            if self._records and not self.pending:
                self.detach()

    def is_idle(self, sleeps_from: float | None) -> bool:
        if self.replaying or self._outcomes.queue or self._unstarted:
            return False
        timers = self.branches.timers
        if timers and (sleeps_from is None or any(each.when() < sleeps_from for each in timers)):
            return False
        return self.branches.wait_only_for_operations(timers, or_relay=True)

    # The skill's side of a call

    async def wait(self, invocation: Invocation) -> Invocation:
        operation = invocation.operation
        self._add(invocation)
        self._stop_stall_timer()
        if invocation.branch:
            invocation.branch.note_call(operation.key)
            if (error := invocation.branch.handled_error()) is not None:
                operation.details[HANDLES] = [e.key for e in operations_behind(error) if e]
                if not (operation.details[HANDLES] or self.parent):
                    self.journal.own_errors[operation] = error
        is_opening = invocation.is_new or SKIPPED in operation.data
        self._sleeps.note_call(operation, is_new=is_opening)
        if is_opening:
            operation.opened_after, operation.opened_at = self._outcomes.handed, now_ms()
        if operation.state is State.OPEN or SKIPPED in operation.data:
            self._unstarted.append(invocation)
            if invocation.is_new and len(self._unstarted) == 1 and not self.replaying:
                self._start_unstarted()
        try:
            if self.replaying and invocation.branch and self.branches.is_sequential:
                # The one branch is about to wait, so there is no need to see that it does.
                self._replayed += 1
                if self._replayed % _REPLAYED_PER_TURN:
                    self._hand_over(self._outcomes.next(self.journal.owner.save))
            await self._waiter(invocation)
        except asyncio.CancelledError:
            if not self.journal.is_unwound:
                await self._wait_for_cancel(invocation)
            raise
        return invocation

    def _add(self, invocation: Invocation) -> None:
        if invocation.operation.key not in self.pending:
            self.pending[invocation.operation.key] = invocation
            invocation.is_handed_over = False
            self._count_awaited(invocation, 1)

    def _count_awaited(self, invocation: Invocation, change: int) -> None:
        if self.parent and not (invocation.is_background or self._has_returned):
            self._awaited += change
            waiting = Activity.NESTING if self.parent is self.step else Activity.WAITING
            self.parent.set_activity(waiting if self._awaited else Activity.WORKING)

    def _waiter(self, invocation: Invocation) -> "asyncio.Future[None]":
        if invocation.branch:
            invocation.branch.operation = invocation.waiter
        else:
            self.branches.stir()
        return invocation.waiter

    async def _wait_for_cancel(self, invocation: Invocation) -> None:
        """The skill goes on once the work has stopped, and the cancel's turn has come."""
        if self.journal.writer.closed:
            await self.journal.stopped()
        self._cancel(invocation)
        while not self.journal.is_unwound:
            invocation.waiter = self.branches.loop.create_future()
            with suppress(asyncio.CancelledError):
                await self._waiter(invocation)
                return

    def _cancel(self, invocation: Invocation) -> None:
        operation, was_handed_over = invocation.operation, invocation.is_handed_over
        invocation.cancelled = True
        operation.details[CANCELLED_AFTER] = self._outcomes.handed
        self._add(invocation)
        if invocation in self._unstarted:
            place = self._unstarted.index(invocation)
            del self._unstarted[place]
            # Unrecorded, an earlier call that looks the same would get this one's record.
            for each in self._unstarted[:place]:
                if each.operation.call == operation.call and not each.operation.size:
                    self._save(each)
        elif operation.state is State.OPEN:
            # If its work has not begun, it sees the flag.
            if invocation.task and invocation.ran:
                invocation.task.cancel()
            return
        elif operation.state is State.CANCELLED and not was_handed_over:
            return
        elif not invocation.ran and operation.settled_order <= self.attach().surely_seen:
            self._hold(f"The replay cancels {operation}, which it first waited for")
            return
        self._settle(invocation)

    async def confirm_end(self, error: BaseException | None) -> None:
        """The skill has returned, or raised `error`. Like a call, that waits for the replay."""
        if self.replaying and not self.journal.writer.closed:
            self._ending = self.branches.loop.create_future(), error
            if branch := current_branch():
                branch.operation = self._ending[0]
            await self._ending[0]

    # Running operations

    def _start_unstarted(self) -> None:
        if self.journal.handing_over and not self.parent:
            return
        unstarted, self._unstarted = self._unstarted, []
        # Skipped records go first: given one, the skill may cancel another call, as in a race.
        if len(unstarted) > 1 and any(each.operation.settled_order for each in unstarted):
            self._unstarted = [each for each in unstarted if not each.operation.settled_order]
            unstarted = [each for each in unstarted if each.operation.settled_order]
        records, save = self.attach(), self.journal.owner.save
        for invocation in sorted(unstarted, key=_starting_order):
            operation = invocation.operation
            if invocation.is_new and (conflict := records.conflict_with(operation)):
                self._hold(conflict)
                return
            invocation.set_activity(Activity.WORKING)
            operation.data.pop(SKIPPED, None)
            if operation.state is State.OPEN:
                invocation.task = asyncio.Task(self._work(invocation), context=invocation.context)
                if invocation.is_new:
                    save(operation)
                continue
            # A record that was skipped has been called for after all, and its timeouts with it.
            for each in (*records.deadlines_around(operation), operation):
                each.data.pop(SKIPPED, None)
                self._outcomes.add(each)
                save(each)

    async def _work(self, invocation: Invocation) -> None:
        journal = self.journal
        try:
            if not invocation.cancelled:
                invocation.ran = True
                await invocation.work(invocation)
        except asyncio.CancelledError as cancel:
            if not (invocation.cancelled or journal.writer.closed):
                invocation.error = RuntimeError(f"{invocation.operation} was cancelled from within")
                invocation.error.__cause__ = cancel
        except (InputRequired, AuthRequired) as question:
            journal.owner.end_with(question)
        except Exception as raised:
            invocation.error = raised
        except BaseException as fatal:
            journal.owner.end_with(fatal)
        if journal.writer.closed:
            return
        if invocation.error is not None:
            invocation.operation.data["error"] = errors.describe(invocation.error)
            invocation.operation.details["error"] = errors.summary(invocation.error)
        try:
            self._settle(invocation)
        except Exception as unrecordable:
            journal.owner.end_with(unrecordable)
            return
        if invocation.uncommitted:
            try:
                await journal.writer.flushed()
            except asyncio.CancelledError:
                if journal.writer.closed:
                    raise
                await journal.writer.flushed()  # The step has cancelled its own asyncio task.
            invocation.uncommitted = False
            self._go_on_if_quiet()

    def _settle(self, invocation: Invocation) -> None:
        operation, owner = invocation.operation, self.journal.owner
        operation.state = State.CANCELLED if invocation.cancelled else State.DONE
        operation.settled_at = now_ms()
        operation.data.pop(SKIPPED, None)
        invocation.set_activity(Activity.WORKING)
        owner.settled(operation)
        self._outcomes.add(operation)
        self._save(invocation)
        if not invocation.uncommitted:
            self._go_on_if_quiet()

    def _save(self, invocation: Invocation) -> None:
        # A replay that may yet prove to have gone wrong must not add to the records.
        if self.replaying and invocation.is_new:
            self._unsaved.append(invocation.operation)
        else:
            self.journal.owner.save(invocation.operation)

    # Timers

    def on_timer(self, timer: Timer) -> None:
        is_racing = not self.branches.is_sequential or timer.branch.enclosing_deadlines()
        if is_racing and timer.name in self.branches.sleeps:
            self._sleeps.add_due(timer)
            self._go_on_if_quiet()
        elif not timer.is_deadline:
            if not timer.is_sleep:  # Such as a timeout of anyio's.
                self._sleeps.give_up_order()
            if waking := self.journal.owner.waking():
                waking.add_done_callback(lambda _: timer.fire(), context=Context())
            else:
                timer.fire()
        elif self.replaying:
            self._outcomes.hold_back(timer)
            self._go_on_if_quiet()
        elif racing := [
            e for e in self.pending.values() if e.before_timeout and timer in e.deadlines()
        ]:
            self.journal.owner.spawn(self._time_out_after(racing, timer))
        else:
            self._outcomes.add(timer)
            self._go_on_if_quiet()

    async def _time_out_after(self, racing: list[Invocation], timer: Timer) -> None:
        await self.before_timeout(racing)
        self._outcomes.add(timer)
        self._go_on_if_quiet()

    async def before_timeout(self, invocations: list[Invocation]) -> None:
        """A timeout around these is about to fire. Those that have won by now come before it."""
        racing = {each: each.before_timeout for each in invocations if each.before_timeout}
        for each in racing:
            each.is_timing_out = True
        try:
            for each, decide in racing.items():
                await decide(each)
        finally:
            self._timed_out += racing

    # Handing outcomes over

    def _go_on_if_quiet(self) -> None:
        if self.branches.quiet:
            self.on_quiet()

    def on_quiet(self) -> None:
        owner, outcomes = self.journal.owner, self._outcomes
        if self.journal.writer.closed or self._is_waking:
            return
        has_news = outcomes.queue or self._unstarted or self._sleeps.due
        if has_news and (waking := owner.waking()):
            self._is_waking = True
            waking.add_done_callback(self._woken, context=Context())
            return
        if self._sleeps.end_before_outcome(replaying=self.replaying):
            return
        taken = outcomes.next(owner.save)
        if not (taken or self._sleeps.due):
            taken = outcomes.overdue_around_nothing()
        if self._hand_over(taken):
            return
        if self._ending and not self.replaying:
            if not self._ending[0].done():
                self._ending[0].set_result(None)
            return
        if self._unstarted and not self.replaying:
            self._start_unstarted()
            if self._hand_over(outcomes.next(owner.save)):
                return
            self._start_unstarted()  # Those that it left until after the skipped records.
        while self._timed_out and not outcomes.queue:
            self._timed_out.pop().is_timing_out = False
            owner.announce()
        if self.replaying or (outcomes.queue and not outcomes.is_waiting_for_disk):
            self._stall()
        if not ((self._sleeps.due and self._sleeps.end_due()) or self.journal.writer.closed):
            owner.review()

    def _woken(self, _: object) -> None:
        self._is_waking = False
        self._go_on_if_quiet()

    def _hand_over(self, taken: Invocation | Timer | None) -> bool:
        if isinstance(taken, Timer):
            taken.fire()
        elif taken:
            self._resolve(taken)
        if self.replaying:
            if taken:
                self._stop_stall_timer()
            if not self._outcomes.has_records_left:
                self._end_replay()
        return taken is not None

    def _resolve(self, invocation: Invocation) -> None:
        del self.pending[invocation.operation.key]
        invocation.set_activity(Activity.NONE)
        invocation.is_handed_over = True
        self._count_awaited(invocation, -1)
        if not self.parent:
            self.journal.owner.handed_over(invocation)
        elif self._has_returned and not self.pending:
            self.detach()
            self.journal.top.branches.stir()  # Nobody hears of this scope's quiet any more.
        if not invocation.waiter.done():
            invocation.waiter.set_result(None)
        if invocation.branch and self.branches.is_sequential:
            self.branches.quiet = False
        else:
            self.branches.stir()

    def _end_replay(self) -> None:
        self.replaying = False
        self._stop_stall_timer()
        self._outcomes.restart_overdue()
        while self._unsaved:
            self.journal.owner.save(self._unsaved.pop())
        if not self.parent and not self.journal.writer.closed:
            self.journal.owner.caught_up()

    # A replay that cannot go on

    def _stall(self) -> None:
        """The next outcome cannot be handed over yet."""
        outcomes = self._outcomes
        timers = (
            outcomes.controls(each, replaying=self.replaying) for each in self.branches.timers
        )
        if not (all(timers) and self.branches.wait_only_for_operations()):
            self._start_stall_timer()
        # Nothing else can happen now. The skill's calls may be the same, in another order.
        elif self._hand_over(outcomes.next_ready(self.journal.owner.save)):
            pass
        elif not any(each.task and not each.task.done() for each in self.pending.values()):
            if departure := self._departure():
                self._hold(departure)
            else:
                self._skip_missed()

    def _departure(self) -> str:
        """Why the records that the skill has not called for cannot be skipped; else empty."""
        records, journal = self.attach(), self.journal
        new, missed = [each.operation for each in self._unstarted if each.is_new], records.missed()
        for operation in () if journal.skips_freely else new:
            if conflict := records.conflict_with(operation):
                return conflict
        if self._ending and self._ending[1]:
            return "The replay raised an exception that the first run did not"
        if not missed or not (self._unstarted or self._ending):
            for each in self.pending.values():
                if each.operation.state is State.CANCELLED and not each.cancelled:
                    return f"The replay waits for {each.operation}, which it first cancelled"
        if not missed:
            return ""
        if new and all(each.kind == QUESTION for each in (*new, *missed)):
            task_id = journal.writer.row.id
            log.warning("Task %s asks anew: its replay did not repeat a question", task_id)
            return ""
        # The missed calls may still be in the code, in a branch that a spent timeout cut off.
        is_in_doubt = self.branches.has_unbegun and not journal.skips_freely
        if not is_in_doubt and journal.owner.may_skip_records():
            return ""
        instead = f"calls {new[0]}" if new else "ends" if self._ending else "waits"
        return f"The replay {instead} where the first run called {missed[0]}"

    def _skip_missed(self) -> None:
        """They stay on record: a later call, as after a rollback, still gets its own."""
        records = self.attach()
        for operation in (*records.missed(), *self._outcomes.drop_unclaimed()):
            operation.data[SKIPPED] = FREELY if self.journal.skips_freely else BY_NAME
            self.journal.owner.save(operation)
        records.expect_no_more()
        self._end_replay()
        self.branches.stir()

    def _start_stall_timer(self) -> None:
        if self._stall_timer is None and self.replaying:
            outcomes = self._outcomes
            head = outcomes.queue[0][1] if outcomes.queue else None
            awaited = [e for e in (self.attach().first_missed(), head) if isinstance(e, Operation)]
            then = max(each.settled_at or each.opened_at for each in awaited)
            gap = (then - outcomes.handed_at) / 1000 if outcomes.handed_at else 0
            seconds = _LEAST_STALL_SECONDS + 2 * max(gap, self.journal.writer.worked)
            why = f"The replay did not get to the outcome of {awaited[0]} in {seconds:.0f} s"
            loop = self.branches.loop
            self._stall_timer = loop.call_later(seconds, self._hold, why, context=Context())

    def _stop_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None

    def _hold(self, why: str) -> None:
        error = self._ending[1] if self._ending else None
        self.journal.owner.hold("replay departs from its records", why, error)


# Where an operation's error or cancellation reaches the skill, and what its invocation is called.
_RAISERS = {Invocation.fail_with.__code__: "self", Scope.wait.__code__: "invocation"}


def operations_behind(
    error: BaseException, acted_on: float = math.inf
) -> Iterator[Operation | None]:
    """Those whose errors, or cancellations, have led to this exception. None is the skill itself.

    An error that was only being handled meanwhile counts if the skill then chose to fail, or has
    made no call since: `acted_on` is the last outcome that a call has followed.
    """
    waiting, seen = [(error, True)], set[tuple[int, bool]]()
    while waiting:
        error, is_sure = waiting.pop()
        if (id(error), is_sure) in seen:
            continue
        seen.add((id(error), is_sure))
        for frame, _ in traceback.walk_tb(exceptions.field(error, "__traceback__")):
            if name := _RAISERS.get(frame.f_code):
                operation = frame.f_locals[name].operation
                yield operation if is_sure or operation.settled_order > acted_on else None
                break
        else:
            if members := exceptions.members_of(error):
                waiting += [(each, is_sure) for each in reversed(members)]
            elif (cause := exceptions.field(error, "__cause__")) is not None:
                waiting.append((cause, is_sure))
            elif (context := exceptions.field(error, "__context__")) is not None:
                waiting.append((context, is_sure and issubclass(type(error), TurnEnd)))
            else:
                yield None


def _starting_order(invocation: Invocation) -> tuple[int, float]:
    return invocation.operation.settled_order, invocation.ready_at or math.inf
