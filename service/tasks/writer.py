"""A task that this node is changing: its committed view, and the changes on their way to disk.

Changes are gathered here and taken by the committer, one write at a time. `task` and `row` move
only when a write has committed, so whatever is read from them may be shown. The node owns the task
for as long as its writer is open.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from a2ad.core.errors import A2AError
from a2ad.core.extensions import HELD, SKILL_ID
from a2ad.core.ids import new_id, new_revision, now_ms
from a2ad.core.lifecycle import (
    ACTIVE,
    AT_REST,
    AUTH_REQUIRED,
    FAILED,
    MOVES,
    PARKED,
    SUBMITTED,
    TERMINAL,
    WORKING,
    Fold,
    is_held,
)
from a2ad.generated import a2a_pb2 as pb

from ..api.outcomes import Failed
from ..store import payloads
from ..store.contract import (
    IN_LINE,
    Failure,
    OperationRow,
    Place,
    PlaceChanges,
    Receipt,
    StoreUnavailable,
    TaskRow,
    Webhook,
    Write,
    WriteResult,
)
from .accepted import AcceptanceInDoubt
from .log import Event, Unreadable, fold_in, pack

_BACKLOG_EVENTS = 256
_BACKLOG_BYTES = 2**20
# How long a skill that never awaits anything else may keep the event loop to itself.
_TIME_SLICE = 0.005
# A short log reads as fast as a snapshot would, and large parts are not worth writing twice.
_FOLD_AFTER_EVENTS = 16
_FOLD_BELOW_MEAN_BYTES = 16 * 1024
_HELD_NOTE = pb.Part(
    text="This task is on hold. It goes on once the agent's operator has seen to it."
)


class Queue(Protocol):
    def schedule(self, writer: "TaskWriter") -> None: ...

    def schedule_chunks(self, writer: "TaskWriter") -> None:
        """As `schedule`, but a busy queue may first let more chunks gather."""


class Observer(Protocol):
    def writer_closed(self) -> None:
        """The task takes no more changes."""

    def writer_done(self) -> None:
        """Its last write has committed, or has been refused."""


@dataclass(slots=True)
class Changes:
    """What goes into one write."""

    events: list[Event] = field(default_factory=list)
    waiters: list[tuple["asyncio.Future[WriteResult]", bool]] = field(default_factory=list)
    size: int = 0
    message: bytes | None = None
    records: dict[str, bytes] | None = None
    operations: dict[str, OperationRow] | None = None
    tokens: Sequence[bytes] = ()
    receipt: Receipt | None = None
    webhook: Webhook | None = None
    failure: Failure | None = None
    dismiss: bool = False
    due_at: int | None = None
    erase_except: Sequence[str] | None = None
    places: PlaceChanges | None = None
    memory: dict[str, bytes | None] | None = None
    accepts_message: bool = False
    folded: Fold | None = None
    """The task with these changes, if a snapshot has called for it already."""


class TaskWriter:
    def __init__(self, queue: Queue, row: TaskRow, fold: Fold) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = queue
        self.fold = fold
        self.row = row
        self.observer: Observer | None = None
        self.size_limit = 0
        self.closed = False
        """It takes no more changes."""
        self.result: WriteResult | None = None
        """Set once nothing more will be written: how the last write went."""

        # As they will be once everything gathered has committed.
        self.state = row.state
        self.seq = row.seq
        self.size = row.size
        self.crashes = row.crashes
        self.origin = row.origin
        self.code = row.code
        self.held_at = row.held_at
        self.executing = False
        self.signals_read = row.signals_read
        self.answered = ""
        """The id of the latest question to which it has added an answer."""
        self._status_at = row.status_at
        self._transitions = row.transitions
        self._status = fold.task.status
        self._has_records = row.seq > 0
        self._wanted_places = {payloads.CONVERSATION} if row.seq else None
        """The keys of the places that it keeps when it rests. None if it surely has no place."""
        self._worked = row.worked
        self._working_since = 0.0

        self.gathering: Changes | None = None
        self._is_scheduled = False
        """Whether what is gathering is to be written at once, not being mere chunks."""
        self._writing: Changes | None = None
        self._rest_waiters: list[asyncio.Future[None]] = []
        self._busy_since = 0.0

    @classmethod
    def create(
        cls,
        queue: Queue,
        agent: str,
        caller: str,
        skill: str,
        message: pb.Message,
        *,
        name_skill: bool = False,
        task_id: str = "",
        start: pb.Task | None = None,
    ) -> "TaskWriter":
        """A new task. With `name_skill`, its metadata says whose schema its output follows.

        `start` has the artifacts that it begins with, and the history before `message`.
        """
        task_id, context_id = task_id or new_id(), message.context_id or new_id()
        row = TaskRow(
            task_id, agent, caller, context_id, skill, SUBMITTED, now_ms(), 0, 0, 0, 0, 0, 0, b""
        )
        writer = cls(queue, row, Fold(pb.Task()))
        event = pb.StreamResponse()
        task = event.task
        if start:
            task.CopyFrom(start)
        task.id, task.context_id = task_id, context_id
        if name_skill:
            task.metadata[SKILL_ID] = skill
        writer._stamp(task.status, SUBMITTED)
        stored = with_ids(message, row)
        writer.grow(len(stored)).message = stored
        writer._append(Event(1, event, SUBMITTED))
        return writer

    @property
    def task(self) -> pb.Task:
        return self.fold.task

    @property
    def question_id(self) -> str:
        """That of the question that the task is asking, if any."""
        return self._status.message.message_id if self.state in PARKED else ""

    @property
    def worked(self) -> float:
        return self._worked + (self._working_since and time.monotonic() - self._working_since)

    def run_clock(self, running: bool) -> None:
        self._worked = self.worked
        self._working_since = time.monotonic() if running else 0.0

    # Gathering changes

    def changes(self) -> Changes:
        if self.gathering is None:
            if self.closed:
                return Changes()
            self.gathering = Changes()
        if not self._is_scheduled:
            self._is_scheduled = True
            self._queue.schedule(self)
        return self.gathering

    def grow(self, size: int, replaced: int = 0) -> Changes:
        changes = self.changes()
        changes.size += size
        self.size += size - replaced
        return changes

    def check_room(self, size: int = 0) -> None:
        """Raise, into the skill, unless the task can take `size` more bytes."""
        if self.closed:
            raise asyncio.CancelledError
        if self.size + size > self.size_limit:
            raise Failed(f"The task is larger than the limit of {self.size_limit} bytes")

    def _append(self, event: Event) -> None:
        self.seq = event.seq
        self.grow(len(event.wire)).events.append(event)

    def emit(self, message: pb.StreamResponse, *, continues: bool = False) -> Event:
        """Append a skill's output, if there is room for it.

        A chunk that `continues` an artifact, and is not its last, may wait a moment for the next.
        """
        event = Event(self.seq + 1, message)
        self.check_room(size := len(event.wire))
        if not continues:
            self.changes()
        if (changes := self.gathering) is None:
            changes = self.gathering = Changes()
            self._queue.schedule_chunks(self)
        changes.events.append(event)
        changes.size += size
        self.seq, self.size = event.seq, self.size + size
        return event

    def is_gathering(self, event: Event) -> bool:
        """Whether this event has yet to be taken for a write, and so may still be changed."""
        events = self.gathering.events if self.gathering else None
        return bool(events and events[0].seq <= event.seq)

    def record(self, key: str, value: bytes, replaced: int = 0) -> None:
        changes = self.grow(len(value), replaced)
        if changes.records is None:
            changes.records = {}
        changes.records[key] = value
        self._has_records = True

    def save(self, operation: payloads.Operation) -> None:
        """Record an operation as it is now."""
        row = operation.dump()
        size = row.size
        changes = self.grow(size, operation.size)
        operation.size = size
        if changes.operations is None:
            changes.operations = {}
        changes.operations[row.key] = row
        self._has_records = True

    def add_token(self, token_hash: bytes) -> None:
        changes = self.changes()
        changes.tokens = [*changes.tokens, token_hash]

    def set_memory(self, key: str, value: bytes | None) -> None:
        if self.closed:
            return
        # Memory has its own limit, and is no part of the task's size.
        changes = self.grow(size := len(value or b""), replaced=size)
        if changes.memory is None:
            changes.memory = {}
        changes.memory[key] = value

    def _change_places(self, key: str, *, wanted: bool) -> PlaceChanges:
        if self.closed:
            return PlaceChanges()
        keys = self._wanted_places = self._wanted_places or {payloads.CONVERSATION}
        keys.add(key) if wanted else keys.discard(key)
        changes = self.changes()
        changes.places = changes.places or PlaceChanges()
        return changes.places

    def seize_place(self, place: Place) -> None:
        """The next write is refused unless the place is free, with nobody waiting for it."""
        self._change_places(place.key, wanted=True).seize.append(place)

    def join_line(self, place: Place) -> None:
        self._change_places(place.key, wanted=True).join.append(place)

    def take_place(self, key: str, token: int) -> None:
        self._change_places(key, wanted=False).take[key] = token

    def leave_line(self, key: str) -> None:
        """Also gives up every other place that this writer has not asked for."""
        self._change_places(key, wanted=False).keep = self._wanted_places

    def leave_lines(self) -> None:
        """When it rests, it keeps no place but that in its conversation."""
        self._wanted_places = self._wanted_places and {payloads.CONVERSATION}

    def parts_of(self, artifact_id: str) -> list[pb.Part]:
        """As they will be once everything gathered has committed."""
        fold = Fold(pb.Task())
        fold.apply(chunk_event(self.row, artifact_id, self.fold.parts_of(artifact_id)))
        for changes in (self._writing, self.gathering):
            for event in changes.events if changes else ():
                if event.message.artifact_update.artifact.artifact_id == artifact_id:
                    fold.apply(event.message)
        return fold.parts_of(artifact_id)

    def add_answer(self, stored: bytes) -> None:
        """Add the answer to the open question. A new status must follow."""
        self.answered = self.question_id
        if self.state == AUTH_REQUIRED:
            self.record(payloads.SECRET + self.question_id, stored)
            self.record(payloads.ASKED_SECRET + self.question_id, b"")
        else:
            self.grow(len(stored)).message = stored

    def set_status(
        self,
        state: int,
        parts: Sequence[pb.Part] = (),
        message_id: str | None = None,
        extra: pb.TaskStatusUpdateEvent | None = None,
    ) -> pb.TaskStatus:
        """`extra` is merged into the event. A terminal state closes the writer."""
        if self.state in PARKED and state not in MOVES[self.state]:
            self.withdraw_question()
        if state not in MOVES[self.state]:
            raise RuntimeError(f"task {self.row.id} cannot move from {self.state} to {state}")
        event = pb.StreamResponse()
        update = event.status_update
        update.task_id, update.context_id = self.row.id, self.row.context_id
        self._stamp(update.status, state)
        if parts:
            note = agent_message(parts, self.row.context_id, self.row.id, message_id)
            update.status.message.CopyFrom(note)
        if extra:
            update.MergeFrom(extra)
        self._append(Event(self.seq + 1, event, state))
        if state != self.state:
            self._transitions = payloads.add_transition(self._transitions, state, self._status_at)
        self.state = state
        if state in TERMINAL:
            self.free()
            # Only a durable task can owe anything, and the store knows whether it does.
            self.release_ended(now_ms() if self.code else None)
        return self._status

    def _stamp(self, status: pb.TaskStatus, state: int) -> None:
        # A question's time tells it from the one before, for an answer that comes as a signal.
        self._status_at = at = max(self._status_at + (state in PARKED), now_ms())
        self._status = status
        status.state = state  # type: ignore[assignment]
        timestamp = status.timestamp
        timestamp.seconds, timestamp.nanos = at // 1000, at % 1000 * 1_000_000

    def withdraw_question(self) -> None:
        self.set_status(WORKING, [pb.Part(text="The question is withdrawn.")])

    def fail(
        self,
        parts: Sequence[pb.Part],
        failure: Failure,
        extra: pb.TaskStatusUpdateEvent | None = None,
    ) -> None:
        self.changes().failure = failure
        self.set_status(FAILED, parts, extra=extra)

    def hold(self, failure: Failure, until: int) -> None:
        self.held_at = self.held_at or now_ms()
        self.changes().failure = failure
        if self.state in ACTIVE and not is_held(self._status):
            mark = pb.TaskStatusUpdateEvent()
            mark.status.message.metadata[HELD] = True
            self.set_status(WORKING, [_HELD_NOTE], extra=mark)
        self.leave_lines()
        self.release(until)

    def free(self) -> None:
        """The task is no longer held."""
        if self.held_at:
            self.held_at = 0
            self.changes().dismiss = True
            if is_held(self._status):
                self.set_status(WORKING)

    def release_ended(self, due_at: int | None) -> None:
        """Release a task that has ended, and erase what only its runs needed."""
        if self._has_records:
            kept = self.changes().erase_except = [*payloads.LASTING]
            if self.state == FAILED:
                kept += payloads.KEPT_IF_FAILED + (payloads.KEPT_TO_RESUME if self.code else ())
        self.release(due_at if self._has_records else None)

    def release(self, due_at: int | None = 0) -> None:
        """Make no more changes, and let any node claim the task from `due_at` on, if ever."""
        changes, has_ended = self.changes(), self.state in TERMINAL
        changes.due_at = due_at
        # One that is only queued keeps the places that its replay has yet to ask for.
        if self._wanted_places and (has_ended or due_at not in (0, IN_LINE)):
            changes.places = changes.places or PlaceChanges()
            # An undo may still stand in line for its limit.
            ends_now = has_ended and self.row.state not in TERMINAL
            changes.places.keep = [] if ends_now else self._wanted_places
        self._close()

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.observer:
                self.observer.writer_closed()

    # Waiting

    async def flushed(self, *, patient: bool = True) -> WriteResult:
        """Wait until all changes so far have committed, or been refused.

        While the store is down, a waiter that is not patient gets StoreUnavailable.
        """
        changes = self.changes() if self.gathering else self._writing
        if changes is None:
            return self.result or WriteResult.WRITTEN
        waiter: asyncio.Future[WriteResult] = self._loop.create_future()
        changes.waiters.append((waiter, patient))
        return await waiter

    def once_written(self, callback: Callable[[], None]) -> None:
        """Call this when the next write has committed, and never if it is refused."""

        def if_written(waiter: "asyncio.Future[WriteResult]") -> None:
            if waiter.result() is WriteResult.WRITTEN:
                callback()

        waiter: asyncio.Future[WriteResult] = self._loop.create_future()
        waiter.add_done_callback(if_written)
        self.changes().waiters.append((waiter, True))

    def must_pause(self) -> bool:
        """Whether a skill should wait for `flushed` before it adds more."""
        if not self._busy_since:
            self._busy_since = time.monotonic()
            self._loop.call_soon(self._loop_has_turned)
        changes = self.gathering
        return changes is not None and (
            len(changes.events) >= _BACKLOG_EVENTS
            or changes.size >= _BACKLOG_BYTES
            or time.monotonic() - self._busy_since > _TIME_SLICE
        )

    def _loop_has_turned(self) -> None:
        self._busy_since = 0.0

    async def until_at_rest(self) -> None:
        """Wait until the task, as committed, has ended or asks, or this writer is done."""
        if self.result is None and self.row.state not in AT_REST:
            waiter: asyncio.Future[None] = self._loop.create_future()
            self._rest_waiters.append(waiter)
            await waiter

    # The committer's side

    def take_write(self) -> Write:
        changes = self._writing = self.gathering or Changes()
        self.gathering, self._is_scheduled = None, False
        old, due_at = self.row, changes.due_at
        if changes.places and changes.places.keep:
            # A place that the next write takes over is no longer wanted, but must outlast this one.
            changes.places.keep = list(changes.places.keep)
        snapshot = self._snapshot(changes) if self.closed and self.state in AT_REST else None
        row = TaskRow(
            *old[:5],
            self.state,
            self._status_at,
            self.seq,
            new_revision(),
            self.crashes,
            self.worked,
            self.size,
            self.seq if snapshot else old.folded,
            self.origin,
            self.code,
            self.held_at,
            self.executing and not self.closed,
            self.signals_read,
            self._transitions,
        )
        return Write(
            row,
            old.revision if old.seq else None,
            not self.closed,
            pack(changes.events, changes.message) if changes.events else None,
            changes.records,
            changes.receipt,
            snapshot,
            changes.webhook,
            changes.failure,
            changes.dismiss,
            changes.operations.values() if changes.operations else (),
            changes.tokens,
            max(0, due_at - now_ms()) if due_at and due_at != IN_LINE else due_at,
            changes.erase_except,
            payloads.KEPT_WHILE_OWING if self.code or changes.operations else (),
            self._privacy_to_erase() if changes.erase_except and self.code else None,
            changes.places,
            changes.memory,
        )

    def _privacy_to_erase(self) -> int:
        return int(payloads.Privacy.SECRET if self.state == FAILED else payloads.Privacy.PRIVATE)

    def _snapshot(self, changes: Changes) -> bytes | None:
        # Growing the gap with the log keeps a long conversation's snapshots linear in all.
        folded = self.row.folded
        gap = _FOLD_AFTER_EVENTS + (folded // 8 if self.state in PARKED else 0)
        if self.seq - folded <= gap or self.size > self.seq * _FOLD_BELOW_MEAN_BYTES:
            return None
        if isinstance(self.fold, Unreadable):
            return None
        changes.folded = _with(changes, self.fold.copy())
        return changes.folded.joined().SerializeToString()

    def written(self, write: Write) -> list[Event]:
        """The write that was taken has committed. Returns its events."""
        changes, self._writing = self._writing, None
        if changes is None:
            return []
        self.row = write.row
        self.fold = changes.folded or _with(changes, self.fold)
        _wake(changes, WriteResult.WRITTEN)
        if not write.owned:
            self._finish(WriteResult.WRITTEN)
        elif write.row.state in PARKED:
            self._wake_rest_waiters()
        return changes.events

    def lose(self, result: WriteResult = WriteResult.CONFLICT) -> None:
        """Someone else has changed the task, or the message was a duplicate: drop everything."""
        if self.result is not None:
            return
        for changes in (self._writing, self.gathering):
            if changes:
                _wake(changes, result)
        self._writing = self.gathering = None
        self._finish(result)

    @property
    def is_accepting(self) -> bool:
        """Whether its next write to commit is the one that accepts a message."""
        first = self._writing or self.gathering
        return first is not None and first.accepts_message

    def store_failed(
        self, *, unclear: bool, error: Callable[[], A2AError] = StoreUnavailable
    ) -> None:
        """Tell the callers who wait. A message that is certainly not stored is not accepted."""
        may_have_landed = unclear and self._writing is not None
        in_doubt = may_have_landed and self.is_accepting
        for changes in (self._writing, self.gathering):
            for waiter, patient in changes.waiters if changes else ():
                if not patient and not waiter.done():
                    waiter.set_exception(AcceptanceInDoubt(self.row.id) if in_doubt else error())
        if self.is_accepting and not may_have_landed:
            self.lose()

    def _finish(self, result: WriteResult) -> None:
        self.result = result
        self._close()
        self._wake_rest_waiters()
        if self.observer:
            observer, self.observer = self.observer, None
            observer.writer_done()

    def _wake_rest_waiters(self) -> None:
        while self._rest_waiters:
            if not (waiter := self._rest_waiters.pop()).done():
                waiter.set_result(None)


def _with(changes: Changes, fold: Fold) -> Fold:
    fold_in(fold, [event.message for event in changes.events], changes.message)
    return fold


def _wake(changes: Changes, result: WriteResult) -> None:
    for waiter, _ in changes.waiters:
        if not waiter.done():
            waiter.set_result(result)


def with_ids(message: pb.Message, row: TaskRow) -> bytes:
    """The message as history shows it. Joining protobuf encodings merges them, without a copy."""
    ids = pb.Message(task_id=row.id, context_id=row.context_id)
    return message.SerializeToString() + ids.SerializeToString()


def chunk_event(row: TaskRow, artifact_id: str, parts: Sequence[pb.Part]) -> pb.StreamResponse:
    event = pb.StreamResponse()
    update = event.artifact_update
    update.task_id, update.context_id = row.id, row.context_id
    artifact = update.artifact
    artifact.artifact_id = artifact_id
    for part in parts:
        # `extend` would encode the part and parse it again.
        artifact.parts.add().CopyFrom(part)
    return event


def agent_message(
    parts: Sequence[pb.Part], context_id: str, task_id: str = "", message_id: str | None = None
) -> pb.Message:
    return pb.Message(
        message_id=message_id or new_id(),
        context_id=context_id,
        task_id=task_id,
        role=pb.ROLE_AGENT,
        parts=parts,
    )
