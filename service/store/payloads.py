"""What the engine keeps in the store's opaque fields. The names here are part of the format."""

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple

import orjson

from .contract import OperationRow

FORMAT = 2

# The keys of a task's records.
STATE = "state"
INPUT = "input"
"""Typed input, as it was validated."""
METADATA = "metadata"
"""That of the task's first request. A FAILED task keeps it, so that it can be run again."""
ANSWER_METADATA = "answer metadata"
HEADERS, CREDENTIALS = "headers", "credentials"
"""The caller's headers that the agent wants, and apart from them the values of the secret ones."""
FATAL_CRASH = "fatal crash"
"""The number of the crash that would be this task's own doing, as it runs apart from suspects."""
SECRET = "secret:"
"""Followed by a question's id. The answer to an auth question, which stays out of the history."""
ANSWER = "answer:"
"""Followed by a question's id. An Answer."""
LATE = "late:"
"""Followed by the id of some work. A signal, with what it learnt after its run had stopped."""
RESUME = "resume:"
"""Followed by the task's `held_at`, a colon and a fresh id. A signal from an operator."""
SKIP_RECORDS, RESUME_DONE = b"skip records", b"done"
"""Values of RESUME."""
CALLBACK, POST = "callback:", "post:"
"""Followed by a token's hash. A callback's terms, and what was posted to it."""
ASKED_SECRET = "asked secret:"
"""Followed by an answered auth question's id. The id under which it was asked again, if any."""
IN_CONVERSATION = "in conversation"
"""Marks a task of a conversation skill."""
SUCCESSOR, PREDECESSOR = "successor", "predecessor"
"""The ids of the task that an operator has made from this failed one, and the other way round."""
ROOT = "root"
"""The id of the task whose step keys a resumed one has."""

LASTING = (SUCCESSOR, PREDECESSOR)
KEPT_IF_FAILED = (METADATA, HEADERS, IN_CONVERSATION)
"""What it takes to run a task again."""
KEPT_TO_RESUME = (INPUT, CALLBACK, POST, ASKED_SECRET, ROOT)
"""What more it takes to resume a durable one."""
KEPT_WHILE_OWING = (METADATA, HEADERS, CREDENTIALS, LATE, RESUME)
"""What a task that has ended needs for its undos."""

# The keys of a task's places. A step's place has the step's key.
CONVERSATION, CONCURRENCY = "conversation", "concurrency"


class Answer(NamedTuple):
    """When a durable task's question was answered, which a timeout around it must know."""

    at: int
    origin: bytes = b""
    message: bytes = b""
    """Only if it comes as a signal, as does `origin`: the task's CallContext from then on."""
    metadata: bytes = b""
    """That of its request, if the agent passes requests on to an upstream."""

    def dump(self) -> bytes:
        head = (b"%d %b" % (self.at, base64.b64encode(self.metadata))).rstrip()
        return b"\n".join((head, self.origin, self.message))

    @classmethod
    def load(cls, record: bytes) -> "Answer":
        head, origin, message = record.split(b"\n", 2)
        at, _, metadata = head.partition(b" ")
        return cls(int(at), origin, message, base64.b64decode(metadata))


class CallContext(NamedTuple):
    """What a task remembers of the call that sent its latest message. Never a credential."""

    scopes: Sequence[str] = ()
    extensions: Sequence[str] = ()
    output_modes: Sequence[str] = ()
    trace: dict[str, str] | None = None
    hops: int = 0
    """How many delegations the call has come through."""
    ancestors: Sequence[str] = ()

    def dump(self) -> bytes:
        if not any(self):
            return b""
        return orjson.dumps({key: v for key, v in zip(_CONTEXT_KEYS, self, strict=True) if v})

    @classmethod
    def load(cls, stored: bytes) -> "CallContext":
        found = orjson.loads(stored) if stored else {}
        return cls._make(map(found.get, _CONTEXT_KEYS, cls()))


_CONTEXT_KEYS = ("scopes", "extensions", "accepted_output_modes", "trace", "hops", "ancestors")


class NodeReport(NamedTuple):
    """What a node says of itself."""

    host: str = ""
    pid: int = 0
    version: str = ""
    url: str = ""
    started_at: int = 0
    agents: Mapping[str, str] = MappingProxyType({})
    """The version of each one's code."""
    running: int = 0
    max_running: int = 0
    draining: bool = False

    def dump(self) -> bytes:
        return orjson.dumps(self._asdict())

    @classmethod
    def load(cls, stored: bytes) -> "NodeReport":
        return cls._make(map(orjson.loads(stored or b"{}").get, cls._fields, cls()))


_TRANSITION = struct.Struct(">Bq")
_EARLIER_TRANSITIONS_BYTES = 63 * _TRANSITION.size


def add_transition(transitions: bytes, state: int, at: int) -> bytes:
    return transitions[-_EARLIER_TRANSITIONS_BYTES:] + _TRANSITION.pack(state, at)


def read_transitions(transitions: bytes) -> list[tuple[int, int]]:
    """Each state with the time at which the task entered it. Its first, SUBMITTED, is not there."""
    return list(_TRANSITION.iter_unpack(transitions))


class Privacy(IntEnum):
    PUBLIC = 0
    """Operators may see the result."""
    PRIVATE = 1
    """It may derive from a secret. Only a failed task keeps it, so that it can be resumed."""
    SECRET = 2
    """It holds a secret answer, and goes when the task ends."""


HANDLES = "handles"
"""In the details of an operation that was called in an `except` or `finally` block: the keys of
those whose errors were being handled. There are none if the error was the skill's own."""
HANDLES_OWN_FAILURE = "handles own failure"
"""Beside that: the skill's own error is what the task failed with, or else a cancellation."""
BESIDE_OWN_FAILURE = "beside own failure"
"""In the details of an operation whose error ended the task: so did one of the skill's own."""
CANCELLED_AFTER = "cancelled after"
"""In the details of a cancelled operation: the order of the last outcome before the cancel."""


class OperationState(IntEnum):
    FORMAT_1 = 0
    """The payload is a journal record of format 1, and the other fields are empty."""
    OPEN = 1
    DONE = 2
    """With a result or an error."""
    CANCELLED = 3
    """By the skill. It never runs again."""
    NOTED = 4
    """A fact that no call waits for, such as that an artifact was closed."""


@dataclass(eq=False, slots=True)
class Operation:
    """A step, a question, a timer, a callback or a child: opened by its task, and settled once."""

    key: str
    scope: str
    """The key of the operation that it is inside; empty at the skill's top level."""
    kind: str
    name: str
    arguments: str = ""
    """A digest of each, as `name=digest`."""
    state: OperationState = OperationState.OPEN
    opened_after: int = 0
    """The `settled_order` of the last outcome that the skill had been handed by then."""
    settled_order: int = 0
    """Its outcome's place among those of its scope, from 1."""
    opened_at: int = 0
    settled_at: int = 0
    owed: bool = False
    failure: str = ""
    """The cause, if what it owes is a dead letter. `data` then has the detail as `failure`."""
    privacy: int = Privacy.PUBLIC
    details: dict[str, Any] = field(default_factory=dict)
    """JSON for operators, free of secrets. It outlasts `data`."""
    data: dict[str, Any] = field(default_factory=dict)
    """JSON, whose keys each kind chooses."""
    size: int = 0
    """The bytes that it takes in the store."""

    @property
    def public_id(self) -> str:
        """The part of its key that is fit to show: unique, and the same on every run."""
        return self.key[-32:]

    @property
    def call(self) -> tuple[str, str, str]:
        """What a replay finds it by. Only their order tells apart those that have the same."""
        return self.kind, self.name, self.arguments

    @property
    def abandoned(self) -> bool:
        """Whether it has settled without giving the skill a result."""
        return self.state is OperationState.CANCELLED or "error" in self.data

    @property
    def is_owing(self) -> bool:
        """Whether work on what it owes is to go on."""
        return self.owed and "given_up" not in self.data

    def reopen(self, *kept: str) -> None:
        """Forget its outcome, and all of its data but these."""
        self.state, self.settled_order, self.settled_at = OperationState.OPEN, 0, 0
        self.data = {key: self.data[key] for key in ("occurrence", *kept) if key in self.data}
        self.details.pop("error", None)

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" if self.name else f"{self.kind} {self.public_id}"

    def dump(self) -> OperationRow:
        self.data["format"] = FORMAT
        return OperationRow(
            self.key,
            self.scope,
            self.kind,
            self.name,
            self.arguments,
            int(self.state),
            self.opened_after,
            self.settled_order,
            self.opened_at,
            self.settled_at,
            self.owed,
            self.failure,
            int(self.privacy),
            orjson.dumps(self.details) if self.details else b"",
            # Not orjson: an exception's attributes may hold NaN, or half of a surrogate pair.
            json.dumps(self.data).encode(),
        )

    @classmethod
    def load(cls, row: OperationRow) -> "Operation":
        state, data = OperationState(row.state), json.loads(row.payload)
        if state and data["format"] != FORMAT:
            raise ValueError(f"operation {row.key} has the unknown format {data['format']!r}")
        owing, details = (bool(row.owed), row.failure), details_of(row)
        return cls(*row[:5], state, *row[6:10], *owing, row.privacy, details, data, row.size)


def details_of(row: OperationRow) -> dict[str, Any]:
    """They can be read after its payload has been erased."""
    details: dict[str, Any] = orjson.loads(row.details or b"{}")
    return details
