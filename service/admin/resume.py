"""Going on with a task that is held or has failed.

A failed task stays FAILED. It gets one successor, which starts either from the top or from a copy
of its records, with the same step keys.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import orjson

from a2ad.core.errors import SetupError
from a2ad.core.extensions import SKILL_ID
from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import FAILED, STATES, TERMINAL, UNFINISHED, conversation_of, state_name
from a2ad.core.wire import digest_of
from a2ad.generated import a2a_pb2 as pb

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
from ..store.payloads import HANDLES, HANDLES_OWN_FAILURE, Operation, Privacy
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
    await _read_failed(store, row, skip_records)
    return partial(_resume_failed, store, row, skip_records)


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
    is_dead_letter = await store.upkeep.failure(row.id) is not None
    try:
        operations = await _resumable_operations(store, row, is_dead_letter)
    except _Refused as reason:
        rerun = f"; `a2ad dead-letters {row.id} --rerun` starts it from the top" * is_dead_letter
        raise SetupError(f"task {row.id} cannot be resumed, as {reason}{rerun}") from None
    streamed = children.artifact_prefixes(operations)
    operations, late = _reopened(operations)
    if late and not skip_records:
        raise SetupError(
            f"task {row.id} ran {late[0]} after its error, which may have reversed earlier work: "
            f"check that with `a2ad inspect`, and then use `a2ad resume {row.id} --skip-records`"
        )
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


async def _resume_failed(store: Store, row: TaskRow, skip_records: bool) -> str:
    records, operations, replaced = await _read_failed(store, row, skip_records)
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


def _reopened(operations: list[Operation]) -> tuple[list[Operation], list[Operation]]:
    """The successor's: what ended the task, and what that cut short, is to be done afresh.

    Also returns those that had an effect after the error, which a successor cannot take back.
    """
    by_scope: defaultdict[str, dict[str, Operation]] = defaultdict(dict)
    for each in operations:
        by_scope[each.scope][each.key] = each
    top = sorted(by_scope[""].values(), key=lambda each: each.settled_order)
    fatal = _fatal(top)
    end = min((each.settled_order for each in fatal if each.settled_order), default=_NEVER)
    ended_at = min((each.settled_at for each in fatal if each.settled_at), default=_NEVER)
    afresh, clean_up = _aftermath(top, fatal, end)
    orders = {each: each.settled_order for each in operations if each.settled_order}
    # The next try of a step would take no notice of a child that the last one cancelled.
    given_up = {each.key for each in operations if each.abandoned}
    for each in operations:
        is_cancelled_inside = each.state is State.CANCELLED and each.scope in given_up
        if each.state is State.OPEN or (each.kind == children.KIND and is_cancelled_inside):
            _reopen(each, by_scope)
            afresh.discard(each)
    for each in top:
        if each.opened_after >= end:
            each.data[SKIPPED] = FREELY
        if each.kind == artifacts.KIND and each.settled_at >= ended_at:
            each.data.pop("closed", None)  # It may tell of the failure.
        if each in afresh:
            _reopen(each, by_scope)
    late = _late_effects(orders, clean_up)
    # The skill will come to those blocks again, and what they do is then to be done again. Not so
    # for one that dealt with an error of the skill's own, which then failed over something else.
    for each in clean_up:
        if each.details[HANDLES] or HANDLES_OWN_FAILURE in each.details:
            del each.details[HANDLES]
            retire(each)
    for each in operations:
        each.details.pop(HANDLES_OWN_FAILURE, None)
        each.details.pop("fatal", None)
        # Cancelling the failed task's children is still its own business.
        each.owed, each.size = False, 0
    return [each for each in operations if not (each.kind == DEADLINE and each in fatal)], late


def _late_effects(orders: dict[Operation, int], clean_up: set[Operation]) -> list[Operation]:
    """Those that followed an outcome which has been reopened. `orders` are from before that."""
    ends: dict[str, int] = {}
    for each, order in orders.items():
        if each.state is State.OPEN:
            ends[each.scope] = min(order, ends.get(each.scope, _NEVER))
    return [
        each
        for each in sorted(orders, key=lambda each: each.settled_at)
        if each.kind in _HAVE_EFFECTS and each.state is State.DONE and not each.abandoned
        if each in clean_up or each.opened_after >= ends.get(each.scope, _NEVER)
    ]


def _is_fired_timeout(operation: Operation) -> bool:
    is_timeout = operation.kind in (DEADLINE, timers.TIMEOUT)
    return is_timeout and bool(operation.settled_order) and not operation.abandoned


def _fatal(top: list[Operation]) -> set[Operation]:
    """Those whose errors ended the task. For a cancelled one, also the timeout that did it."""
    fatal, timeout = set(), None
    for each in top:
        if _is_fired_timeout(each):
            timeout = each
        elif each.details.get("fatal"):
            fatal.add(each)
            if (
                timeout
                and each.state is State.CANCELLED
                and timeout.settled_order > each.opened_after
            ):
                fatal.add(timeout)
    return fatal


def _aftermath(
    top: list[Operation], fatal: set[Operation], end: int
) -> tuple[set[Operation], set[Operation]]:
    """What is to be done afresh, and what `except` and `finally` blocks did about its errors.

    The first is the fatal ones, those that the failure cancelled, and failed ones after `end` that
    no branch went on from.
    """
    cancelled = set(_cancelled(top, fatal))
    suspects = (fatal | {e for e in cancelled if e.settled_order > end}) if fatal else cancelled
    own = {e for e in top if e.details.get(HANDLES) == [] and (not fatal or e.opened_after >= end)}
    handlers = own | _handlers_of(suspects, top)
    acted_on = max((each.opened_after for each in top if each not in handlers), default=0)
    afresh = set(fatal)
    for each in top:
        signs = each in cancelled, each.abandoned and each.settled_order > acted_on
        # A fault in the skill's own code has no `end`, so it takes both signs there.
        if (any if each.settled_order > end else all)(signs):
            afresh.add(each)
    return afresh, _handlers_of(afresh, top) | {e for e in own if e.opened_after >= acted_on}


def _cancelled(top: list[Operation], fatal: set[Operation]) -> Iterator[Operation]:
    """But for those cancelled by a timeout that the skill went on from."""
    timed_out = False
    for each in top:
        if each.state is not State.CANCELLED:
            timed_out = _is_fired_timeout(each) and each not in fatal
        elif not timed_out:
            yield each


def _handlers_of(failed: set[Operation], top: list[Operation]) -> set[Operation]:
    keys = {each.key for each in failed}
    return {each for each in top if not keys.isdisjoint(each.details.get(HANDLES, ()))}


def _reopen(operation: Operation, by_scope: dict[str, dict[str, Operation]]) -> None:
    if operation.kind == children.KIND:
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
