"""What the engine needs from a store. One suite (tests/store) holds every store to it.

A task is a small row and an append-only log of events, numbered from 1 without gaps. Every write
replaces the row's `revision` and names the one it expects, so a writer that has been overtaken,
by a cancel or by a takeover, is fenced out. Times are milliseconds since the epoch.

In any state, a task is owned by one node, or due to be claimed at some time, or neither. One that
is due and unfinished waits in a queue, whatever the clock says from then on.

A lane has a width, and a line of places that tasks have asked for. The first `width` are granted,
and each grant is a signal to its task. A node may then take the place over, so that it stays
granted until that node gives it back or dies, even if the task ends first.

Any method may raise StoreUnavailable. Nothing it returns is uncommitted.

What carries more than LARGE_BYTES is large. Large reads take turns, and so do large writes, so that
a small one never queues behind several. A large write may be unavailable for good, being too much
for the disk, the link or a time limit; it leaves the store as usable as it was, and `probe` tells
that from an outage.

After a failover, a store may have lost its latest commits, and so own tasks for a node that has let
them go, or have an older revision of one than the node has.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol

from a2ad.core.errors import Unavailable

REVOKE_PAUSE_MS = 5000
SMALL_TASK_BYTES = 65536
"""The schemas have this number too."""
IN_LINE = 2**62
"""In place of a time: the task is not due until it is granted a place, but counts as queued."""
LARGE_BYTES = 2**20
ANY_SIZE = 2**62


class StoreUnavailable(Unavailable):
    """The store cannot be reached or written. `unclear` means a write may have landed anyway."""

    def __init__(self, cause: str = "", *, unclear: bool = False) -> None:
        super().__init__("The task store is unavailable; try again shortly", retry_after=1)
        self.cause = cause
        """For operators only."""
        self.unclear = unclear


class TaskRow(NamedTuple):
    id: str
    agent: str
    caller: str
    context_id: str
    skill: str
    state: int
    status_at: int
    seq: int
    """The number of the last event."""
    revision: int
    """A random 63-bit fencing token."""
    crashes: int
    """How often a process died while executing it, since it last made progress."""
    worked: float
    """Seconds spent running."""
    size: int
    """Bytes written for it so far: an upper bound on the size of the task."""
    folded: int
    """The last event that the snapshot covers; 0 if there is no snapshot."""
    origin: bytes
    """Opaque: the scopes and trace context of the latest message's call."""
    code: str = ""
    """The version of the agent's code that last ran it as a durable task; empty if none has."""
    held_at: int = 0
    """Since when it has been held; 0 if it is not."""
    executing: bool = False
    """Whether its owner's death counts as one of its crashes. Losing the owner clears this."""
    signals_read: int = 0
    """How many of its signals its writers have seen."""
    transitions: bytes = b""
    """Opaque: its latest changes of state."""


class Segment(NamedTuple):
    """Consecutive events that were committed together."""

    first_seq: int
    body: bytes
    """Opaque: the events."""
    message: bytes | None
    """The caller's message that came with the first of them."""


class StoredTask(NamedTuple):
    row: TaskRow
    snapshot: bytes | None
    segments: list[Segment]
    """Those after the snapshot, in order."""
    awake: bool = False
    """Whether a node owns it, or it is due now, or IN_LINE."""
    signals: int = 0


class OperationRow(NamedTuple):
    """What a task does once, or waits for. It lasts as long as the task does."""

    key: str
    scope: str
    kind: str
    name: str
    arguments: str
    state: int
    opened_after: int
    settled_order: int
    opened_at: int
    settled_at: int
    owed: bool
    """Whether it leaves work to be done once the task has ended."""
    failure: str
    """Why that work has been given up, or cannot be done; empty if all is well."""
    privacy: int
    details: bytes
    """Opaque: what operators see of it."""
    payload: bytes
    """Opaque: what a replay needs. Empty once it has been erased."""

    @property
    def size(self) -> int:
        return len(self.details) + len(self.payload)


class Receipt(NamedTuple):
    """Proof that a message was accepted. While it lasts, the same key is a duplicate."""

    key: bytes
    expires_at: int


class Failure(NamedTuple):
    """Why a task failed or is held, for operators only."""

    cause: str
    """Short and the same for tasks that failed alike, such as an exception's type."""
    detail: str


class Webhook(NamedTuple):
    task_id: str
    id: str
    target: str
    """The receiver's scheme, host and port."""
    config: bytes
    """Opaque, and possibly encrypted."""
    delivered: int
    """The last event that needs no further delivery."""
    attempts: int = 0
    """Failed tries at the next event."""
    error: str | None = None
    """Set once delivery has been given up."""


class Queue(NamedTuple):
    """The tasks in one are claimed in the order of their ids, which is that of acceptance."""

    agent: str
    skill: str
    caller: str
    is_large: bool = False
    """Whether its tasks have more than SMALL_TASK_BYTES. Those may have to wait for memory."""


def queue_of(row: TaskRow, size: int = 0) -> Queue:
    """`size` is the task's, if that is more than the row has."""
    return Queue(row.agent, row.skill, row.caller, max(row.size, size) > SMALL_TASK_BYTES)


class Place(NamedTuple):
    key: str
    """Unique among the task's places that no node has taken over."""
    lane: bytes
    party: bytes
    """The parties in a lane take turns, and each one's places are granted in order."""
    width: int
    is_shared: bool = False
    """Whether other agents use the lane. If so, the grant is deleted while it is stranded: while
    nobody owns its task, and the task's agent is paused or served by no node.
    """


@dataclass(slots=True)
class PlaceChanges:
    """Applied in this order."""

    seize: list[Place] = field(default_factory=list)
    """Granted at once. The write is a CONFLICT if a lane is full, or has anyone waiting."""
    join: list[Place] = field(default_factory=list)
    """Put in line, unless the task has a place with that key already."""
    take: dict[str, int] = field(default_factory=dict)
    """By key: granted places that this node takes over, each with a token to give it back by."""
    keep: Collection[str] | None = None
    """Deletes the task's places, but for those with these keys and those taken over."""


class Grants(NamedTuple):
    task_ids: Collection[str]
    """Those that have been signalled."""
    unfinished: bool
    """Whether there may be more to grant."""


@dataclass(slots=True)
class Write:
    """One task's share of a commit: applied whole or not at all."""

    row: TaskRow
    """The row afterwards."""
    expected: int | None
    """The revision that the row must have now; None creates it."""
    owned: bool
    """Whether this node runs the task afterwards."""
    segment: Segment | None = None
    """Ends at `row.seq`."""
    records: Mapping[str, bytes] | None = None
    """Private notes, such as `run.state`, to set by key."""
    receipt: Receipt | None = None
    snapshot: bytes | None = None
    """The whole task as of `row.folded`; replaces the one before."""
    webhook: Webhook | None = None
    """Added as by `Outbox.put`."""
    failure: Failure | None = None
    dismiss: bool = False
    """Deletes its failure."""
    operations: Collection[OperationRow] = ()
    """Each replaces the one with its key."""
    tokens: Sequence[bytes] = ()
    """Hashes by which the task is to be found, for as long as it exists."""
    due_in: int | None = None
    """Milliseconds until it is due, or IN_LINE, if it is not owned. An unread signal makes it 0."""
    erase_except: Sequence[str] | None = None
    """For a task that has ended: finally, deletes the records whose keys have none of these
    prefixes. `due_in` then holds only if an operation is owed."""
    kept_while_owing: Sequence[str] = ()
    """More such prefixes, which hold only if an operation is owed."""
    erase_privacy: int | None = None
    """With `erase_except`: erases the payloads that have this privacy or more and are not owed.
    The rest are left to `Upkeep.expire_results`."""
    places: PlaceChanges | None = None
    memory: Mapping[str, bytes | None] | None = None
    """Values to set, or to delete, in the memory of its agent, caller and context."""

    size: int = field(init=False)
    """Roughly, the bytes that it stores."""

    def __post_init__(self) -> None:
        size = len(self.snapshot) if self.snapshot else 0
        if self.segment:
            size += len(self.segment.body) + len(self.segment.message or b"")
        if self.memory:
            size += sum(len(value or b"") for value in self.memory.values())
        for operation in self.operations:
            size += operation.size
        self.size = size + sum(map(len, self.records.values())) if self.records else size


class Signal(NamedTuple):
    """A record that someone other than the task's writer adds, once."""

    task_id: str
    key: str
    value: bytes
    states: Collection[int]
    """The task must be in one of these."""
    status_at: int | None = None
    """If given, the task's status must still be that of this time."""
    receipt: Receipt | None = None


class WriteResult(Enum):
    WRITTEN = "written"
    CONFLICT = "conflict"
    """The row has another revision, or is gone."""
    DUPLICATE = "duplicate"
    """An unexpired receipt has this key. Takes precedence over CONFLICT."""


class Head(NamedTuple):
    seq: int
    owned: bool
    """By this node."""
    signals: int = 0
    """How many it has been sent."""
    ended: bool = False


class TaskFilter(NamedTuple):
    agent: str
    caller: str
    states: Collection[int]
    context_id: str | None = None
    status_since: int | None = None


class Listener(Protocol):
    """Hints, called on the event loop. Any may be lost or repeated: polling backs them up."""

    def tasks_changed(self, task_ids: Collection[str]) -> None:
        """Another node wrote to these tasks, or took them away from this one."""

    def tasks_orphaned(self, skills: Collection[tuple[str, str]]) -> None:
        """This node has released tasks of dead nodes: here are the agent and skill of each."""

    def work_waiting(self) -> None:
        """There may be something to claim."""

    def lanes_changed(self) -> None:
        """A commit of this node's has made a call of `grant` worthwhile."""

    def lease_lapsed(self) -> None:
        """This node could not renew its lease in time, so others may soon take its tasks."""


class Store(Protocol):
    @property
    def outbox(self) -> "Outbox": ...

    @property
    def upkeep(self) -> "Upkeep": ...

    @property
    def poll_interval(self) -> float:
        """Seconds between polls for what other processes have written."""

    async def open(self, *, serving: bool) -> None:
        """Connect, and create or migrate the schema. Raises SetupError.

        Operators' commands open with `serving=False`: beside a server, on a store that exists.
        """

    async def join(
        self, skills: Mapping[str, Collection[str]], tags: Collection[str], listener: Listener
    ) -> None:
        """Become a node that runs these skills, by agent, and hold its lease until `close`.

        From now on, what dead nodes owned is released with a new revision. A task that was
        executing gets one more crash, and is due after `resume_delay_ms(crashes)`; other tasks, and
        deliveries, are due at once. The places that they had taken over are given back.
        """

    async def report(self, about: bytes) -> None:
        """Say something of this node, for `Upkeep.nodes`."""

    async def paused(self) -> set[str]:
        """The agents that are."""

    async def other_node_has(self, tag: str) -> bool:
        """Whether another live node joined with this tag."""

    def lease_holds(self) -> bool:
        """Whether no other node can have taken this one's tasks, by the local clock."""

    async def close(self) -> None:
        """Give up the lease and disconnect."""

    async def commit(self, writes: Sequence[Write]) -> list[WriteResult]:
        """Apply the writes durably, in one transaction, each with its own outcome.

        No two share a task or a receipt key. After an unclear StoreUnavailable the same writes are
        sent again, and one whose `row.revision` is already there is WRITTEN. A large write comes
        alone, and may be in flight beside other commits.
        """

    async def probe(self, task_id: str, revision: int) -> bool:
        """Show that the store is well: write LARGE_BYTES as a commit for this task would.

        Nothing is left of that. Returns whether the task has this revision.
        """

    async def signal(self, signal: Signal) -> WriteResult:
        """Add the record and count it. CONFLICT if its key is taken or the task does not fit.

        An owner's revision stands. A task without one gets a new revision, and is due at once.
        """

    async def load(self, task_ids: Sequence[str], largest: int = ANY_SIZE) -> list[StoredTask]:
        """Those that exist, each consistent in itself, in the order asked for.

        One whose row has a `size` past `largest` comes without its snapshot and segments.
        """

    async def row(self, task_id: str) -> TaskRow | None: ...

    async def records(self, task_id: str) -> dict[str, bytes]: ...

    async def operations(self, task_id: str, *, owed: bool = False) -> list[OperationRow]:
        """All of them, or only those that are owed."""

    async def memory(self, row: TaskRow) -> dict[str, bytes]:
        """That of its agent, caller and context. It is deleted with the last task that has them."""

    async def notes(self, owner: str) -> dict[str, bytes]:
        """The few small values that belong to no task. They are the memory of no context."""

    async def set_note(self, owner: str, key: str, value: bytes | None) -> None:
        """None deletes it."""

    async def read_log(self, task_id: str, after: int, max_bytes: int) -> list[Segment]:
        """In order, the segments that end after event `after`: at least one, then to `max_bytes`.

        Where the log has been dropped, the first starts later than `after + 1`, or there is none.
        """

    async def find_receipt(self, key: bytes) -> str | None:
        """The task that holds an unexpired receipt with this key."""

    async def find_token(self, token_hash: bytes) -> str | None: ...

    async def heads(self, task_ids: Collection[str]) -> dict[str, Head]: ...

    async def owned(self) -> dict[str, int]:
        """The revision of each task that this node owns."""

    async def page(
        self, match: TaskFilter, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        """By descending (status_at, id), starting below `before`."""

    async def count(self, match: TaskFilter) -> int:
        """Without a context or a time, this costs the same however many tasks there are."""

    async def count_queued(self) -> dict[tuple[str, str], int]:
        """By this node's agents, and caller: the tasks that are in a queue or IN_LINE."""

    async def queues(self, most: int) -> dict[Queue, int]:
        """Queue the tasks that have come due. Returns the length of each queue, up to `most`.

        Only queues of this node's agents, whose skill this node has or no live node has. The cost
        does not grow with their lengths.
        """

    async def claim(self, unfinished: Mapping[Queue, int], ended: int) -> list[TaskRow]:
        """Take up to so many tasks of each queue, and ended ones that are due. Each gets a new
        revision. Tasks that an unclear claim took are put back by the next.
        """

    async def grant(self, given_back: Collection[int], widths: Mapping[bytes, int]) -> Grants:
        """Delete the places with these tokens, set these lanes' widths, and grant what there is
        room for. A lane whose width has never been set has a width of one.
        """

    async def drop_stranded(self) -> None:
        """Delete the grants that have become stranded since they were made."""

    async def taken(self) -> set[int]:
        """The tokens of the places that this node has taken over."""

    async def granted(self, task_id: str) -> set[str]:
        """The keys of its granted places that no node has taken over."""

    async def line(self, lane: bytes, limit: int) -> list[str]:
        """The ids of the first tasks in a lane, beginning with those that are granted."""

    async def held(self) -> list[tuple[str, int]]:
        """The id and `held_at` of the held tasks of this node's agents."""

    async def revoke(self, task_id: str) -> None:
        """Fence out whoever runs this task, and leave it unclaimable for REVOKE_PAUSE_MS.

        This lets a cancel win against a busy writer. It does nothing to a task with no owner.
        """


def resume_delay_ms(crashes: int) -> int:
    """At once after one crash, then ever later, so that a task cannot kill nodes in a row."""
    return 0 if crashes < 2 else 250 << min(crashes - 2, 8)


class Outbox(Protocol):
    """Webhooks, each with its place in its task's log.

    One is due while its task has events after `delivered`, unless it is waiting for a retry or
    has been given up. Deleting a task deletes its webhooks.
    """

    async def put(self, webhook: Webhook) -> bool:
        """Add it, or replace the target and config of the one with its id. False: no such task.

        A replaced one keeps its place, and is tried again at once even if it had been given up.
        """

    async def of_task(self, task_id: str) -> list[Webhook]:
        """Ordered by id."""

    async def delete(self, task_id: str, webhook_id: str) -> None: ...

    async def claim(self, limit: int, per_target: int, busy: Mapping[str, int]) -> list[Webhook]:
        """Take due webhooks of this node's agents that no node holds, longest due first.

        For each target, at most `per_target` less its count in `busy`, which may be negative.
        """

    async def advance(self, webhooks: Sequence[Webhook]) -> list[bool]:
        """Save `delivered` of webhooks that this node holds, and keep holding them.

        False for one that has been deleted, replaced or taken over: stop delivering it.
        """

    async def release(self, releases: Sequence[tuple[Webhook, int]]) -> None:
        """Save `delivered`, `attempts` and `error` of those still held, and let them go.

        Each comes with the milliseconds before it may be claimed again. One that was replaced
        meanwhile saves `delivered` only, and is claimable at once.
        """

    async def cut_pauses(self, after_success: int, after_failure: int) -> int:
        """Make due now those that would wait for more than this many milliseconds.

        Returns the time by the store's clock.
        """

    async def given_up(self, limit: int) -> list[Webhook]: ...

    async def revive(self, task_id: str | None) -> int:
        """Make given-up webhooks due again, of one task or of all. Returns how many."""


class FailureGroup(NamedTuple):
    agent: str
    skill: str
    cause: str
    tasks: int
    latest_at: int
    latest_task_id: str
    latest_detail: str
    held: bool = False


class NodeRow(NamedTuple):
    id: int
    about: bytes
    silent_ms: int
    """Since it was last heard of."""
    lease_ms: int


class Whereabouts(NamedTuple):
    owner: int | None
    """A node's id."""
    due_at: int | None
    """0 if it is in a queue; it may also be IN_LINE."""
    awaited_places: list[str]
    """Their keys."""


class OperationPage(NamedTuple):
    operations: list[tuple[OperationRow, int]]
    """Each with the size of its payload."""
    total: int


class WaitingTasks(NamedTuple):
    """The unfinished tasks of one skill that no node owns, and that wait for the same thing."""

    agent: str
    skill: str
    reason: str
    """The first to fit: `held`, `room` if due, `lane` if IN_LINE, `answer` if parked, `event`."""
    tasks: int
    submitted_at: int | None
    """The earliest `status_at` of those that are SUBMITTED."""
    first_resumed: str | None
    """The id and revision of the first of the others, by id."""


class Upkeep(Protocol):
    """Housekeeping and operators' queries. What takes a `limit` returns how many it removed."""

    async def expire_receipts(self, limit: int) -> int: ...

    async def drop_folded_logs(self, folded_before: int, limit: int) -> int:
        """Drop what snapshots older than this cover, unless a webhook has yet to be sent it."""

    async def expire_results(self, ended_before: int, kept: Sequence[str], limit: int) -> int:
        """Erase the payloads of ended tasks' operations, and their records but for these prefixes.

        A task that has a failure, or owes something, is spared until that is no longer so.
        """

    async def delete_finished(self, agents: Collection[str], ended_before: int, limit: int) -> int:
        """Delete terminal tasks whole, except those that owe something.

        That is an owed operation, or an event that a webhook, even one given up, has not had.
        """

    async def expire_webhooks(self, ended_before: int, after: str, limit: int) -> str:
        """Delete those that have had every event of a task that ended before this time.

        Looks at `limit` webhooks, of tasks with ids past `after`. Returns the last of those ids,
        which is empty once there are no more.
        """

    async def parked_since(self, agents: Collection[str], before: int, limit: int) -> list[str]:
        """Ids of tasks that have been parked since before this time."""

    async def purge(self, caller: str, limit: int) -> int:
        """Delete a caller's tasks whole, whatever their state."""

    async def owed(self, caller: str) -> dict[str, int]:
        """How many operations of each kind a caller's tasks owe."""

    async def failed_operations(self, limit: int) -> list[tuple[str, OperationRow]]:
        """With their tasks' ids, in the order of those."""

    async def dismiss_operations(self, task_id: str) -> None:
        """Forget what this task's failed operations owe."""

    async def tally(self) -> dict[tuple[str, int], int]:
        """How many tasks there are, by agent and state."""

    async def waiting(self) -> list[WaitingTasks]:
        """The cost does not grow with the number of tasks that have ended."""

    async def latest(
        self, groups: Collection[tuple[str, int]], before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        """As `Store.page`, but of all callers, for these pairs of agent and state."""

    async def latest_held(
        self, agent: str | None, caller: str | None, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        """In the same order."""

    async def whereabouts(self, task_id: str) -> Whereabouts | None: ...

    async def operation_page(
        self, task_id: str, states: Collection[int], offset: int, limit: int, largest: int
    ) -> OperationPage:
        """Those in these states, as they were opened. Payloads past `largest` are left out."""

    async def nodes(self) -> list[NodeRow]: ...

    async def set_paused(self, agent: str, paused: bool) -> bool:
        """False if it was so already."""

    async def failure_groups(self, among_latest: int = 2**62) -> list[FailureGroup]:
        """Largest first."""

    async def failed(self, agent: str, skill: str, cause: str, held: bool) -> list[str]:
        """The ids of the tasks in one group, oldest first."""

    async def failure(self, task_id: str) -> Failure | None: ...

    async def dismiss_failure(self, task_id: str) -> None:
        """Take a task off the dead letters; the task itself stays."""
