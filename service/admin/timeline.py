"""What has happened to one task, and what it waits for. Nothing here holds a secret answer."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import Message

from a2ad.client import Task
from a2ad.core.lifecycle import (
    AUTH_REQUIRED,
    PARKED,
    SUBMITTED,
    TERMINAL,
    conversation_of,
    state_name,
)
from a2ad.generated import a2a_pb2 as pb

from ..operations import callbacks, children, memory, steps, timers
from ..runtime.records import QUESTION
from ..store import payloads
from ..store.contract import IN_LINE, Failure, OperationRow, Store, TaskRow, Whereabouts
from ..store.payloads import OperationState as State
from ..telemetry.faults import storable
from ..telemetry.secrets import redact
from .tasks import Replica, TaskSummary, find, load, replicas

PAGE_SIZE = 200
_LARGEST_RESULT = 64 * 1024
_MOST_WAITS = 20
_CALLS = (State.OPEN, State.DONE, State.CANCELLED)
_HAVE_RESULTS = (steps.KIND, children.KIND, memory.GET)


class Transition(NamedTuple):
    state: str
    at: int


@dataclass(frozen=True)
class Try:
    number: int
    began: int
    ended: int
    error: str | None


@dataclass(frozen=True)
class OperationView:
    key: str
    """For a step, its step key."""
    inside: str | None
    """The key of the operation that it is in."""
    kind: str
    name: str
    status: str
    """open, done, failed, cancelled, or cut off: open when its task ended."""
    opened_at: int
    settled_at: int | None
    error: str | None = None
    result: str | None = None
    """As JSON."""
    result_note: str | None = None
    """Why its result is not shown."""
    tries: list[Try] = field(default_factory=list)
    """The first and the latest; none if one try did it at once."""
    undo_tries: list[Try] = field(default_factory=list)
    owed: bool = False
    """Whether its undo, or the cancelling of its child, would still have to be done."""
    dead_letter: str | None = None
    child_id: str | None = None
    child_state: str | None = None
    posted_by: str | None = None


@dataclass(frozen=True)
class Wait:
    what: str
    until: int | None = None


@dataclass(frozen=True)
class WebhookView:
    id: str
    target: str
    undelivered: int
    attempts: int
    given_up: str | None


@dataclass(frozen=True)
class Timeline:
    task: TaskSummary
    transitions: list[Transition]
    """The first and the latest."""
    waiting_for: list[Wait]
    replica: Replica | None
    failure: Failure | None
    operations: list[OperationView]
    """One page of them."""
    operation_count: int
    webhooks: list[WebhookView]
    predecessor: str | None
    """The failed task that an operator has made it from."""
    successor: str | None

    @property
    def pages(self) -> int:
        return max(1, -(-self.operation_count // PAGE_SIZE))


@dataclass(frozen=True)
class Contents:
    """What the task's caller sees, but for callbacks' tokens. It may be as large as the task."""

    messages: list[tuple[int | None, pb.Message]]
    """Each with its time, where that is known."""
    status: pb.TaskStatus
    artifacts: list[pb.Artifact]


async def read(store: Store, task_id: str, page: int = 1) -> Timeline:
    """Its cost depends on neither the task's messages nor its output."""
    row, upkeep = await find(store, task_id), store.upkeep
    summary = TaskSummary.of(row)
    offset = min(max(page, 1) - 1, 2**31) * PAGE_SIZE
    found = await upkeep.operation_page(row.id, _CALLS, offset, PAGE_SIZE, _LARGEST_RESULT)
    where = await upkeep.whereabouts(row.id) or Whereabouts(None, None, [])
    records = await store.records(row.id) if row.code or row.state in TERMINAL else {}
    failure = await upkeep.failure(row.id)
    # While it is a dead letter, the command that chose a successor's id has not finished.
    successor = None if failure else records.get(payloads.SUCCESSOR, b"").decode()
    return Timeline(
        summary,
        [Transition(state_name(state), at) for state, at in _transitions(row)],
        await _waits(store, row, where),
        next((each for each in await replicas(store) if each.id == where.owner), None),
        failure,
        [_view(operation, size, row) for operation, size in found.operations],
        found.total,
        [
            WebhookView(each.id, each.target, row.seq - each.delivered, each.attempts, each.error)
            for each in await store.outbox.of_task(row.id)
        ],
        records.get(payloads.PREDECESSOR, b"").decode() or None,
        successor or None,
    )


def _transitions(row: TaskRow) -> list[tuple[int, int]]:
    # Store format 1 kept none.
    later = payloads.read_transitions(row.transitions) or [(row.state, row.status_at)]
    first = SUBMITTED, min(TaskSummary.of(row).created_at, later[0][1])
    return [first, *later] if row.transitions or row.state != SUBMITTED else [first]


def _data_of(operation: OperationRow) -> dict[str, Any]:
    """Empty if it has been erased or is damaged."""
    with suppress(ValueError):
        if isinstance(data := json.loads(operation.payload), dict):
            return data
    return {}


def _view(operation: OperationRow, size: int, task: TaskRow) -> OperationView:
    details = payloads.details_of(operation)
    status = "failed" if "error" in details else State(operation.state).name.lower()
    has_result = status == "done" and operation.kind in _HAVE_RESULTS
    result, note = _result(operation, size) if has_result else (None, None)
    return OperationView(
        operation.key[-32:],
        operation.scope[-32:] or None,
        operation.kind,
        redact(details.get("question", operation.name)),
        "cut off" if status == "open" and task.state in TERMINAL else status,
        operation.opened_at,
        operation.settled_at or None,
        details.get("error"),
        result,
        note,
        [Try(**each) for each in details.get("tries", ())],
        [Try(**each) for each in details.get("undo", ())],
        bool(operation.owed),
        operation.failure or None,
        details.get("child") or None,
        details.get("child state"),
        details.get("posted by"),
    )


def _result(operation: OperationRow, size: int) -> tuple[str | None, str | None]:
    if operation.privacy:
        return None, "withheld, as it may hold a secret"
    if not size:
        return None, "expired"
    if size > _LARGEST_RESULT:
        return None, f"too large to show ({size:,} bytes)"
    data = _data_of(operation)
    if "task" in data:
        child = Task(pb.Task.FromString(base64.b64decode(data["task"])))
        value = child.text or child.data
    else:
        value = json.loads(data.get("value") or "null")
        value = value[0] if data.get("typed") else value
    return storable(redact(json.dumps(value, ensure_ascii=False))), None


async def _waits(store: Store, row: TaskRow, where: Whereabouts) -> list[Wait]:
    due_at = where.due_at if where.due_at != IN_LINE else None
    if row.held_at:
        return [Wait("a deploy or `a2ad resume`, as it is held", due_at or None)]
    if row.state in TERMINAL:
        is_owing = where.owner is not None or due_at is not None
        return [
            Wait("its clean-up, such as undos and cancelling children", due_at or None)
        ] * is_owing
    waits = []
    if where.owner is None and row.agent in await store.paused():
        waits.append(Wait("its agent to be unpaused"))
    elif due_at == 0:
        waits.append(Wait("a replica with room"))
    elif due_at and row.crashes:
        waits.append(Wait(f"a pause after {row.crashes} crashes", due_at))
    if payloads.CONVERSATION in where.awaited_places:
        waits.append(Wait("the earlier tasks of its conversation"))
    if payloads.CONCURRENCY in where.awaited_places:
        waits.append(Wait("a place within its skill's concurrency"))
    if row.state in PARKED:
        waits.append(Wait("credentials" if row.state == AUTH_REQUIRED else "an answer"))
    found = await store.upkeep.operation_page(row.id, [State.OPEN], 0, _MOST_WAITS, _LARGEST_RESULT)
    opened = (each for each, _ in found.operations if each.kind != QUESTION)
    return waits + [_wait_of(each, where) for each in opened]


def _wait_of(operation: OperationRow, where: Whereabouts) -> Wait:
    name, due = repr(redact(operation.name)), _data_of(operation).get("due")
    if operation.key in where.awaited_places:
        return Wait(f"a place in the limit of step {name}")
    what = {
        timers.SLEEP: "a sleep",
        timers.TIMEOUT: "a timeout",
        callbacks.WAIT: f"a post to callback {name}",
        children.KIND: f"its child at {operation.name}",
        steps.KIND: f"the next try of step {name}" if due else f"step {name}",
    }
    return Wait(what.get(operation.kind, f"{operation.kind} {name}"), due)


async def contents(store: Store, task_id: str) -> Contents:
    """`task_id` is as the store has it, not as someone typed it."""
    row, task = await load(store, task_id)
    _hide_tokens(task)
    return Contents(_timed(conversation_of(task), row), task.status, task.artifacts[:])


def _hide_tokens(holder: Message) -> None:
    """A skill may well put a callback's address in a question, in its output or in metadata."""
    for described, value in holder.ListFields():
        if isinstance(value, str):
            setattr(holder, described.name, redact(value))
        elif isinstance(value, Message):
            _hide_tokens(value)
        elif described.message_type:
            for each in value.values() if isinstance(value, Mapping) else value:
                _hide_tokens(each)


def _timed(history: list[pb.Message], row: TaskRow) -> list[tuple[int | None, pb.Message]]:
    """Each question put the task in a parked state, and its answer took it out of that."""
    transitions = _transitions(row)
    leavings = [at for _, at in transitions[1:]]
    questions = [
        (at, left)
        for (state, at), left in zip(transitions, [*leavings, None], strict=True)
        if state in PARKED
    ]
    times: list[int | None] = []
    for message in reversed(history[1:]):
        if not questions:
            times.append(None)
        else:
            times.append(questions.pop()[0] if message.role == pb.ROLE_AGENT else questions[-1][1])
    return list(zip([transitions[0][1], *reversed(times)], history, strict=False))
