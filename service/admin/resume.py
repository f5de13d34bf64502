"""Going on with a task that is held or has failed.

A failed task stays FAILED. It gets one successor, which starts either from the top or from a copy
of its records, with the same step keys.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import orjson

from a2ad.core.errors import SetupError
from a2ad.core.extensions import SKILL_ID
from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import FAILED, STATES, TERMINAL, UNFINISHED, conversation_of, state_name
from a2ad.core.wire import digest_of
from a2ad.generated import a2a_pb2 as pb

from ..api.outcomes import Failed
from ..operations import callbacks, children, memory, steps, timers
from ..runtime import artifacts
from ..runtime.records import DEADLINE, FREELY, QUESTION, SKIPPED, retire
from ..runtime.transcript import ASKED_AGAIN
from ..store import payloads
from ..store.contract import (
    IN_LINE,
    OperationRow,
    Receipt,
    Signal,
    Store,
    TaskFilter,
    TaskRow,
    WriteResult,
)
from ..store.payloads import (
    BESIDE_OWN_FAILURE,
    CANCELLED_AFTER,
    HANDLES,
    HANDLES_OWN_FAILURE,
    Operation,
    Privacy,
)
from ..store.payloads import OperationState as State
from ..tasks import headers, places
from ..tasks.writer import TaskWriter
from .tasks import find, load

_RECEIPT_MS = 3_600_000
_NEVER = 2**62
_EXPIRED = "its results have expired"
_HAVE_EFFECTS = (steps.KIND, children.KIND, memory.SET)
_ERASED_ANSWER = pb.Message(role=pb.ROLE_USER, parts=[pb.Part(text="[secret]")])

Resumption = Callable[[], Awaitable[str]]
"""Returns the id of the task that goes on."""


class RanAfterError(SetupError):
    """The one refusal that an operator can overrule, with `skip_records`."""

    def __init__(self, task_id: str, operation: Operation) -> None:
        self.task_id = task_id
        self.warning = f"ran {operation} after its error, which may have reversed earlier work"
        super().__init__(
            f"task {task_id} {self.warning}: check that with `a2ad inspect`, "
            f"and then use `a2ad resume {task_id} --skip-records`"
        )


async def resume(store: Store, task_id: str, *, skip_records: bool = False) -> str:
    """Returns the id of the task that goes on: its own, or for a failed task its successor's."""
    return await (await prepare(store, task_id, skip_records=skip_records))()


async def prepare(store: Store, task_id: str, *, skip_records: bool = False) -> Resumption:
    """Check that the task can be resumed, and change nothing yet."""
    row = await find(store, task_id)
    if row.held_at or (row.state in TERMINAL and await has_failed_undo(store, row)):
        return partial(_try_again, store, row, skip_records)
    if row.state != FAILED:
        raise SetupError(f"task {row.id} is {state_name(row.state)}: neither held nor failed")
    if successor := await _successor_of(store, row):
        # Still a dead letter only if the command that made the successor was cut off.
        if await store.upkeep.failure(row.id) is None:
            raise SetupError(f"task {row.id} has been resumed or run again, as {successor}")
        return partial(_dismiss, store, row, successor)
    return partial(_resume_failed, store, row, await _read_failed(store, row, skip_records))


async def has_failed_undo(store: Store, row: TaskRow) -> bool:
    return any(each.failure for each in await store.operations(row.id, owed=True))


async def _try_again(store: Store, row: TaskRow, skip_records: bool) -> str:
    key = f"{payloads.RESUME}{row.held_at}:{new_id()}"
    signal = Signal(row.id, key, payloads.SKIP_RECORDS if skip_records else b"", STATES)
    if await store.signal(signal) is not WriteResult.WRITTEN:
        raise SetupError(f"task {row.id} has been deleted")
    return row.id


async def rerun(store: Store, task_id: str) -> str:
    """Submit a failed task's first message as a new task. Returns its id."""
    if (row := await find(store, task_id)).state != FAILED:
        raise SetupError(f"task {row.id} has not failed, so it cannot be run again")
    records = _having(await store.records(row.id), payloads.KEPT_IF_FAILED)
    if await store.upkeep.failure(row.id) is None:
        # Only a dead letter is sure to keep its request's metadata and headers.
        raise SetupError(f"task {row.id} is no longer a dead letter, so it cannot be run again")
    check_no_credentials(row.id, records)
    _, task = await load(store, row.id)
    first = pb.Task(history=task.history[:1])
    if SKILL_ID in task.metadata:
        first.metadata[SKILL_ID] = row.skill
    return await _add_successor(store, row, first, records, None)


def check_no_credentials(task_id: str, records: dict[str, bytes]) -> None:
    """They have been erased, and without them a skill might go on as if it had no caller."""
    if erased := headers.credentials_named(records):
        raise SetupError(
            f"task {task_id} came with the header {', '.join(erased)}, which was erased when it "
            "failed: its caller must send it again"
        )


# From a failed task's records


class _Failed(NamedTuple):
    records: dict[str, bytes]
    operations: list[Operation]
    """As its successor is to have them."""
    replaced: tuple[str, ...]
    """The prefixes of the artifacts of children that start anew."""


class _Refused(Exception):
    """Its text is the reason."""


async def _read_failed(store: Store, row: TaskRow, skip_records: bool) -> _Failed:
    # Records first: they expire together with the payloads, which show it.
    records = await store.records(row.id)
    check_no_credentials(row.id, records)
    failure = await store.upkeep.failure(row.id)
    is_dead_letter = failure is not None
    try:
        operations = await _resumable_operations(store, row, is_dead_letter)
    except _Refused as reason:
        rerun = f"; `a2ad dead-letters {row.id} --rerun` starts it from the top" * is_dead_letter
        raise SetupError(f"task {row.id} cannot be resumed, as {reason}{rerun}") from None
    streamed = children.artifact_prefixes(operations)
    operations, late = _reopened(operations, failure.cause if failure else "")
    if late and not skip_records:
        raise RanAfterError(row.id, late[0])
    replaced = tuple(streamed - children.artifact_prefixes(operations))
    kept = _having(records, payloads.KEPT_IF_FAILED + payloads.KEPT_TO_RESUME)
    return _Failed({payloads.ROOT: row.id.encode()} | kept, operations, replaced)


async def _resumable_operations(
    store: Store, row: TaskRow, is_dead_letter: bool
) -> list[Operation]:
    if not row.code:
        raise _Refused("it has recorded nothing: only durable skills do")
    rows = await store.operations(row.id)
    # Without a payload, nothing shows whether the records are still there.
    if not (is_dead_letter or any(each.payload for each in rows)):
        raise _Refused(_EXPIRED)
    operations = list(map(_load, rows))
    for each in filter(steps.has_had_undoable_effect, operations):
        raise _Refused(f"its failure undoes {each}")
    if any(each.kind == memory.GET for each in operations):
        # The successor would also run after the tasks that are still waiting for their turn.
        for states, since in ((STATES, row.status_at), (UNFINISHED, None)):
            others = TaskFilter(row.agent, row.caller, states, row.context_id, since)
            if any(other.id != row.id for other in await store.page(others, None, 2)):
                raise _Refused("its conversation has gone on, and may change what it remembered")
    return operations


def _load(row: OperationRow) -> Operation:
    if not row.payload:
        details = payloads.details_of(row)
        runs_again = row.state == State.OPEN or (details.get("fatal") and "error" in details)
        if row.privacy < Privacy.SECRET:
            raise _Refused(_EXPIRED)
        if "occurrence" not in details:
            raise _Refused("it began under an earlier release, whose records end with their task")
        if not runs_again or details.get("undoable"):
            raise _Refused(f"the record of {row.kind} {row.name!r} held a secret answer")
        data = {"format": payloads.FORMAT, "occurrence": details["occurrence"]}
        row = row._replace(payload=orjson.dumps(data), privacy=Privacy.PRIVATE)
    try:
        return Operation.load(row)
    except (ValueError, KeyError, TypeError):
        raise _Refused("its records are damaged") from None


async def _resume_failed(store: Store, row: TaskRow, failed: _Failed) -> str:
    records, operations, replaced = failed
    _, task = await load(store, row.id)
    said = conversation_of(task)
    history = [each for each in said if not each.message_id.startswith(ASKED_AGAIN)]
    secret_ids = [key for key in records if key.startswith(payloads.ASKED_SECRET)]
    records |= dict.fromkeys(secret_ids, b"")
    for each in operations:
        if each.kind == callbacks.WAIT and each.state is State.OPEN:
            callbacks.reopen(each, records)
        elif each.kind == QUESTION and each.scope:
            _retire_if_secret(each, records)
    # A question that was left open is put again. One that the skill withdrew stays as it is.
    last = history[-1]
    is_answered = last.role != pb.ROLE_AGENT or payloads.ASKED_SECRET + last.message_id in records
    withdrawn = {each.data.get("question") for each in operations if each.abandoned}
    if not (is_answered or last.message_id in withdrawn):
        history.pop()
    # A child that is replaced takes its output with it, or the new one's would come on top.
    output = [each for each in task.artifacts if not each.artifact_id.startswith(replaced)]
    start = pb.Task(history=history, artifacts=output, metadata=task.metadata)
    return await _add_successor(store, row, start, records, operations)


def _retire_if_secret(question: Operation, records: dict[str, bytes]) -> None:
    """A child's question. No replay needs its answer, and a new child asks for its own."""
    asked = [*question.data.get("earlier", ()), question.data.get("question", "")]
    for question_id in asked:
        if payloads.ASKED_SECRET + question_id in records:
            records[payloads.SECRET + question_id] = _ERASED_ANSWER.SerializeToString()
            retire(question)


_ByScope = dict[str, dict[str, Operation]]


def _reopened(operations: list[Operation], cause: str) -> tuple[list[Operation], list[Operation]]:
    """The successor's: what ended the task, and what that cut short, is to be done afresh.

    Also returns those that may have had an effect after the error, which it cannot take back.
    """
    by_scope: _ByScope = defaultdict(dict)
    for each in operations:
        by_scope[each.scope][each.key] = each
    orders = {each: each.settled_order for each in operations if each.settled_order}
    given_up = {each.key for each in operations if each.abandoned}
    under_way = [each for each in operations if each.state is State.OPEN]
    top = _called(by_scope[""])
    fatal = _fatal(top) or _untraced(top, cause)
    ended_at = min((each.settled_at for each in fatal if each.settled_at), default=_NEVER)
    for each in top:
        if each.kind == artifacts.KIND and each.settled_at >= ended_at:
            each.data.pop("closed", None)  # It may tell of the failure.
    for each in operations:
        # The next try of a step would take no notice of a child that the last one cancelled.
        if each.kind == children.KIND and each.state is State.CANCELLED and each.scope in given_up:
            _reopen(each, by_scope)
    late = _rewind(top, fatal, by_scope)
    # Only an exception's name has no space: a task that was held has raised none.
    if cause and " " not in cause and not fatal:
        for each in _last_begun(top):
            each.data[SKIPPED] = FREELY
    for each in under_way:
        # The failure may have been cancelling it, and have got as far as its inside.
        late |= _rewind(_called(by_scope[each.key]), set(), by_scope)
        _reopen(each, by_scope)
    tried_again = given_up & {each.key for each in operations if each.state is State.OPEN}
    inside = [each for each in operations if each.scope in tried_again]
    # Nothing shows which of the errors inside a step it failed with.
    late |= {each for each in inside if HANDLES in each.details}
    forgotten = {each for each in orders if each.state is State.OPEN}
    forgotten |= fatal | set(filter(_is_fired_timeout, inside))
    late |= _effects_after({each: orders[each] for each in forgotten & orders.keys()}, by_scope)
    for each in operations:
        for sign in ("fatal", BESIDE_OWN_FAILURE, HANDLES_OWN_FAILURE):
            each.details.pop(sign, None)
        # Cancelling the failed task's children is still its own business.
        each.owed, each.size = False, 0
    kept = [each for each in operations if not (each.kind == DEADLINE and each in fatal)]
    return kept, sorted((e for e in late if e.kind in _HAVE_EFFECTS), key=lambda e: e.opened_at)


def _called(scope: dict[str, Operation]) -> list[Operation]:
    """In the order of their outcomes. A skipped record had no part in this failure."""
    called = (each for each in scope.values() if SKIPPED not in each.data)
    return sorted(called, key=lambda each: each.settled_order)


def _rewind(calls: list[Operation], fatal: set[Operation], by_scope: _ByScope) -> set[Operation]:
    """Take one scope back to before the failure. Returns what may have been clean-up after it."""
    afresh, clean_up, unsure = _aftermath(calls, fatal)
    end = _first_order(fatal | unsure)
    for each in calls:
        if each in afresh and each.state is not State.OPEN:
            _reopen(each, by_scope)
        # A timeout is replayed if the call that it was around is.
        if each.opened_after >= end and "around" in each.data:
            each.opened_after = by_scope[each.scope].get(each.data["around"], each).opened_after
        # From here on the successor may take another path, so it need not make the same calls.
        if each in unsure or each.opened_after >= end:
            each.data[SKIPPED] = FREELY
    # The skill will come to those blocks again, and what they do is then to be done again.
    for each in clean_up:
        retire(each)
    return unsure


def _aftermath(
    calls: list[Operation], fatal: set[Operation]
) -> tuple[set[Operation], set[Operation], set[Operation]]:
    """What is to be done afresh, what was clean-up after its errors, and all that may have been.

    The first is the fatal ones, those that the failure cancelled, and failed ones after it that
    no branch went on from.
    """
    end, cancelled = _first_order(fatal), set(_cancelled(calls, fatal))
    # Only an operation's error shows when the failure began, and not one from the `finally` block
    # of a branch that it had cancelled, or one that an error of the skill's own may have preceded.
    signs = (each.details for each in fatal - _handlers_of(cancelled, calls))
    is_traced = any("fatal" in each and BESIDE_OWN_FAILURE not in each for each in signs)
    since = end if is_traced else 0
    own = {e for e in calls if e.details.get(HANDLES) == [] and e.opened_after >= since}
    suspects = fatal | own | {each for each in cancelled if each.settled_order > since}
    ordinary = set(calls) - own - _handlers_of(suspects, calls)
    if not is_traced:
        # On its way out, an error may let other branches begin calls, but hardly finish them.
        since = min(end, _acted_on(each for each in ordinary if each.state is State.DONE))
    acted_on = max(end, _acted_on(ordinary))
    afresh = fatal | {each for each in cancelled if each.settled_order > since}
    afresh |= {each for each in calls if each.abandoned and each.settled_order > acted_on}
    sure = {each for each in own if HANDLES_OWN_FAILURE in each.details}
    # The skill may have gone on from this error of its own, and then failed over something else.
    maybe = sure | {each for each in own if (each.settled_order or _NEVER) > since}
    clean_up = sure | _handlers_of(afresh | sure, calls)
    return afresh, clean_up, maybe | _handlers_of(afresh | maybe, calls)


def _last_begun(top: list[Operation]) -> list[Operation]:
    """An error of the skill's own may have made way for these, as by releasing a lock."""
    finished = (each for each in top if each.state is State.DONE and HANDLES not in each.details)
    last = max((each.settled_at for each in finished), default=0)
    return [each for each in top if each.state is State.OPEN and each.opened_at >= last]


def _effects_after(orders: dict[Operation, int], by_scope: _ByScope) -> set[Operation]:
    """Those that followed one of these outcomes, in its scope."""
    ends: dict[str, int] = {}
    for each, order in orders.items():
        ends[each.scope] = min(order, ends.get(each.scope, _NEVER))
    return {
        each
        for scope, end in ends.items()
        for each in by_scope[scope].values()
        if each.opened_after >= end and _had_effect(each, by_scope)
    }


def _had_effect(operation: Operation, by_scope: _ByScope) -> bool:
    has_finished = operation.state is State.DONE and not operation.abandoned
    inside = (_had_effect(each, by_scope) for each in by_scope.get(operation.key, {}).values())
    return operation.kind in _HAVE_EFFECTS and (has_finished or any(inside))


def _first_order(operations: Iterable[Operation]) -> int:
    return min((each.settled_order for each in operations if each.settled_order), default=_NEVER)


def _acted_on(operations: Iterable[Operation]) -> int:
    """The order of the last outcome that one of these has followed."""
    return max((each.opened_after for each in operations if each.kind != DEADLINE), default=0)


def _is_fired_timeout(operation: Operation) -> bool:
    is_timeout = operation.kind in (DEADLINE, timers.TIMEOUT)
    return is_timeout and bool(operation.settled_order) and not operation.abandoned


def _fatal(top: list[Operation]) -> set[Operation]:
    """Those whose errors ended the task. For a cancelled one, also the timeouts that did it."""
    fatal = {each for each in top if each.details.get("fatal")}
    cancelled = [each for each in fatal if each.state is State.CANCELLED]
    return fatal.union(*(_timeouts_behind(each, top) for each in cancelled))


def _timeouts_behind(cancelled: Operation, top: list[Operation]) -> list[Operation]:
    """The last that fired before its cancel, and those that fired while it was stopping."""
    cancel = _cancelled_after(cancelled)
    during = (e for e in top if cancelled.opened_after < e.settled_order < cancelled.settled_order)
    found: list[Operation] = []
    for are_timeouts, (*run,) in groupby(during, _is_fired_timeout):
        if are_timeouts:
            found = run if run[0].settled_order <= cancel else found + run
    return found


def _cancelled_after(operation: Operation) -> int:
    """The order of the outcome that its cancel followed, or else of its own."""
    if operation.state is State.CANCELLED and CANCELLED_AFTER in operation.details:
        return int(operation.details[CANCELLED_AFTER])
    return operation.settled_order


def _untraced(top: list[Operation], cause: str) -> set[Operation]:
    """Those that may have ended the task, though its error leads to none of them.

    It does not after a timeout around a task group, `wait`, a shield or a lock, nor if the skill
    raises `Failed` once it has left the `except` block. No call followed them, but for clean-up.
    """
    is_meant = cause == Failed.__name__
    sign = HANDLES if is_meant or cause == TimeoutError.__name__ else HANDLES_OWN_FAILURE
    acted_on = _acted_on(each for each in top if sign not in each.details)
    timeouts = list(filter(_is_fired_timeout, top))
    errors = [each for each in top if is_meant and each.state is State.DONE and each.abandoned]
    found = {each for each in timeouts + errors if each.settled_order > acted_on}
    return found or set(timeouts[-1:] if cause == TimeoutError.__name__ else ())


def _cancelled(top: list[Operation], fatal: set[Operation]) -> Iterator[Operation]:
    """But for those cancelled by a timeout that the skill went on from."""
    timed_out = 0
    # In the order of the cancels, since other outcomes may come while a call is stopping.
    for each in sorted(top, key=_cancelled_after):
        if each.state is not State.CANCELLED:
            timed_out = each.settled_order if _is_fired_timeout(each) and each not in fatal else 0
        elif each.opened_after >= timed_out:
            yield each


def _handlers_of(failed: set[Operation], top: list[Operation]) -> set[Operation]:
    """What blocks did about these ones' errors, and about the errors of that in turn."""
    keys, handlers = {each.key for each in failed}, set()
    for each in sorted(top, key=lambda each: each.opened_after):
        if not keys.isdisjoint(each.details.get(HANDLES, ())):
            keys.add(each.key)
            handlers.add(each)
    return handlers


def _reopen(operation: Operation, by_scope: _ByScope) -> None:
    if operation.kind == children.KIND:
        # The task that this one resumed may have been the one to cancel it.
        operation.owed |= "child" in operation.data and "child state" not in operation.details
        children.reopen(operation)
    elif steps.has_finished(operation):
        operation.state = State.DONE
    else:
        # One that was under way goes on with its try, as it would after a crash.
        if operation.kind == steps.KIND and operation.state is not State.OPEN:
            list(steps.reopen_inside(by_scope, operation))
        kept = {QUESTION: ["question", "earlier"], timers.SLEEP: ["due"]}.get(operation.kind, [])
        operation.reopen(SKIPPED, *kept)


# The successor


class _Unqueued:
    """The one write is taken by hand."""

    def schedule(self, writer: TaskWriter) -> None: ...

    def schedule_chunks(self, writer: TaskWriter) -> None: ...


def _having(records: dict[str, bytes], prefixes: tuple[str, ...]) -> dict[str, bytes]:
    return {key: value for key, value in records.items() if key.startswith(prefixes)}


async def _successor_of(store: Store, row: TaskRow) -> str:
    """Empty unless it exists: its id is chosen first."""
    task_id = (await store.records(row.id)).get(payloads.SUCCESSOR, b"").decode()
    return task_id if task_id and await store.row(task_id) else ""


async def _add_successor(
    store: Store,
    row: TaskRow,
    start: pb.Task,
    records: dict[str, bytes],
    operations: Sequence[Operation] | None,
) -> str:
    """Of operators who do this at once, or again after being cut off, all get the same task."""
    await store.signal(Signal(row.id, payloads.SUCCESSOR, new_id().encode(), [FAILED]))
    if not (task_id := (await store.records(row.id)).get(payloads.SUCCESSOR, b"").decode()):
        raise SetupError(f"task {row.id} has been deleted")
    for message in start.history:
        message.task_id = task_id
    last = start.history.pop()
    writer = TaskWriter.create(
        _Unqueued(), row.agent, row.caller, row.skill, last, task_id=task_id, start=start
    )
    writer.origin = row.origin
    writer.changes().receipt = Receipt(digest_of(pb.Task(id=task_id)), now_ms() + _RECEIPT_MS)
    for key, value in (records | {payloads.PREDECESSOR: row.id.encode()}).items():
        writer.record(key, value)
        # The addresses that have been handed out now lead to the successor.
        if key.startswith(payloads.CALLBACK):
            writer.add_token(bytes.fromhex(key.removeprefix(payloads.CALLBACK)))
    if operations is not None:
        writer.code = row.code
        for operation in operations:
            writer.save(operation)
    if in_conversation := payloads.IN_CONVERSATION in records:
        writer.join_line(places.in_conversation(writer.row))
    writer.release(IN_LINE if in_conversation else 0)
    await store.commit([writer.take_write()])
    return await _dismiss(store, row, task_id)


async def _dismiss(store: Store, row: TaskRow, successor: str) -> str:
    await store.upkeep.dismiss_failure(row.id)
    return successor
