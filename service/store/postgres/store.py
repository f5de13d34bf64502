"""The store contract on PostgreSQL. Each method is one statement; migrations/ has the long ones."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from a2ad.core.errors import SetupError
from a2ad.core.ids import new_id
from a2ad.core.lifecycle import COMPLETED

from ..contract import (
    ANY_SIZE,
    IN_LINE,
    LARGE_BYTES,
    REVOKE_PAUSE_MS,
    Grants,
    Head,
    Listener,
    OperationRow,
    Queue,
    Segment,
    Signal,
    StoredTask,
    StoreUnavailable,
    TaskFilter,
    TaskRow,
    Write,
    WriteResult,
)
from ..sealing.contract import Keyring, Rewriter
from . import schema, sealing
from .address import Address
from .database import Route
from .lease import Lease
from .outbox import PostgresOutbox
from .rows import TASK_COLUMNS, commit_arrays, to_bytes, to_text
from .session import Session
from .upkeep import PostgresUpkeep

POLL_SECONDS = 1.0
POLL_SECONDS_WITHOUT_HINTS = 0.05
_EARLIEST, _LATEST = -(2**63), 2**63 - 1

_COMMIT_ARGUMENTS = 15
_COMMIT = f"a2ad.commit({', '.join(f'${number + 1}' for number in range(_COMMIT_ARGUMENTS))})"
_COUNT_QUEUED = f"""
    SELECT agent, caller, count(*) FROM (
        SELECT agent, caller FROM a2ad.tasks WHERE claimable_at = 0 AND NOT a2ad.has_ended(state)
        UNION ALL
        SELECT agent, caller FROM a2ad.tasks
        WHERE claimable_at = {IN_LINE} AND NOT a2ad.has_ended(state)
        OFFSET 0
    ) queued WHERE agent = ANY ($1) GROUP BY agent, caller
"""
# A large log is read in pieces, each of which has the server's `statement_timeout` to itself.
_PIECE_BYTES = 4 * LARGE_BYTES

# The log of a large task is left out, as NULL. The rest is for `Pool.fetch_sized`.
_LOAD = f"""
    SELECT {TASK_COLUMNS},
        CASE WHEN bytes <= $3 AND size <= $2 THEN (
            SELECT body FROM a2ad.snapshots WHERE task_id = t.id
        ) END,
        CASE WHEN bytes <= $3 AND size <= least($2, {LARGE_BYTES}) THEN ARRAY(
            SELECT (first_seq, body, message) FROM a2ad.segments
            WHERE task_id = t.id AND last_seq > t.folded AND t.seq > t.folded ORDER BY last_seq
        ) END,
        (owner IS NOT NULL OR claimable_at <= a2ad.now_ms() OR claimable_at = {IN_LINE}) IS TRUE,
        signals, bytes
    FROM (
        SELECT *, (
            sum(size * (size <= $2 AND (size <= {LARGE_BYTES} OR folded > 0))::integer) OVER ()
        )::bigint AS bytes
        FROM a2ad.tasks WHERE id = ANY ($1)
    ) t
"""
_RECORDS = """
    SELECT key,
        CASE WHEN sum(length(value)) OVER () <= $2 THEN value END, sum(length(value)) OVER ()
    FROM a2ad.records WHERE task_id = $1
"""
_OPERATIONS = f"""
    SELECT {", ".join(OperationRow._fields[:-1])},
        CASE WHEN sum(length(payload)) OVER () <= $2 THEN payload END, sum(length(payload)) OVER ()
    FROM a2ad.operations WHERE task_id = $1
"""
_NEXT_SEGMENT = """
    SELECT *, length(body) + coalesce(length(message), 0) AS size FROM a2ad.segments
    WHERE task_id = $1 AND last_seq > {after} ORDER BY last_seq LIMIT 1
"""
_READ_LOG = f"""
    WITH RECURSIVE log AS (
        SELECT s.*, s.size::bigint AS bytes FROM ({_NEXT_SEGMENT.format(after="$2")}) s
        UNION ALL
        SELECT s.*, log.bytes + s.size
        FROM log, LATERAL ({_NEXT_SEGMENT.format(after="log.last_seq")}) s WHERE log.bytes < $3
    )
    SELECT first_seq, CASE WHEN bytes <= $4 THEN body END, CASE WHEN bytes <= $4 THEN message END,
        last_seq, bytes
    FROM log
"""


class PostgresStore:
    def __init__(self, url: str, *, lease: float = 10, may_be_sealed: bool = False) -> None:
        """`lease` is the seconds that a node may go unheard before others take its tasks."""
        self._address = Address(url)
        self._lease_seconds = lease
        self._may_be_sealed = may_be_sealed
        self._agents: list[str] = []
        self._listener: Listener | None = None
        self._opened: Session | None = None

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise StoreUnavailable
        return self._opened

    @property
    def outbox(self) -> PostgresOutbox:
        return PostgresOutbox(self._session)

    @property
    def upkeep(self) -> PostgresUpkeep:
        return PostgresUpkeep(self._session)

    @property
    def poll_interval(self) -> float:
        listening = self._opened and self._opened.hints.listening
        return POLL_SECONDS if listening else POLL_SECONDS_WITHOUT_HINTS

    async def check_exists(self) -> None:
        await schema.check_exists(await Route.find(self._address))

    async def open(self, *, serving: bool) -> None:
        route = await Route.find(self._address)
        await schema.prepare(route, create=serving, may_be_sealed=self._may_be_sealed)
        self._opened = Session(route)

    async def keyring(self) -> Keyring | None:
        return sealing.keyring_from(await self._session.reads.fetch(sealing.KEYRING))

    def rewriter(self) -> AbstractAsyncContextManager[Rewriter]:
        return sealing.rewriter(self._session.route)

    async def join(
        self, skills: Mapping[str, Collection[str]], tags: Collection[str], listener: Listener
    ) -> None:
        session = self._session
        self._agents, self._listener = list(skills), listener
        session.lease = Lease(
            session.route, self._lease_seconds, skills, tags, listener, session.hints
        )
        session.hints.listen(listener)
        try:
            await session.lease.acquire()
        except StoreUnavailable as error:
            raise SetupError(f"cannot use {self._address}: {error.cause}") from None

    async def report(self, about: bytes) -> None:
        session = self._session
        query = "UPDATE a2ad.nodes SET about = $2 WHERE id = $1 AND about <> $2"
        await session.writes.fetch(query, session.node.id, about)

    async def paused(self) -> set[str]:
        rows = await self._session.reads.fetch("SELECT agent FROM a2ad.paused")
        return {agent for (agent,) in rows}

    async def other_node_has(self, tag: str) -> bool:
        found: bool = await self._session.reads.value(
            "SELECT count(*) > 0 FROM a2ad.nodes WHERE $1 = ANY (tags) AND id IS DISTINCT FROM $2",
            tag,
            self._session.node.id,
        )
        return found

    def lease_holds(self) -> bool:
        lease = self._opened.lease if self._opened else None
        return lease is not None and lease.holds()

    async def close(self) -> None:
        session, self._opened = self._opened, None
        if session:
            await session.close()

    async def commit(self, writes: Sequence[Write]) -> list[WriteResult]:
        session = self._session
        size = max((write.size for write in writes), default=0)
        [(conflicts, duplicates, work_waiting, lanes_changed)] = await session.writes.fetch(
            f"SELECT * FROM {_COMMIT}",
            session.large_key if size > LARGE_BYTES else session.key,
            *session.node,
            *commit_arrays(writes, session.clock_lead_ms),
            size=size,
        )
        if lanes_changed and self._listener:
            self._listener.lanes_changed()
        refused = dict.fromkeys(conflicts, WriteResult.CONFLICT)
        refused |= dict.fromkeys(duplicates, WriteResult.DUPLICATE)
        # Nobody can be watching a task that is only now created.
        changed = (w.row.id for w in writes if w.expected is not None and w.row.id not in refused)
        session.hints.send(changed, work=work_waiting)
        return [refused.get(write.row.id, WriteResult.WRITTEN) for write in writes]

    async def probe(self, task_id: str, revision: int) -> bool:
        session = self._session
        row = TaskRow(task_id, "", "", "", "", COMPLETED, 0, 1, revision, 0, 0, 0, 0, b"")
        bulk = Segment(1, bytes(LARGE_BYTES), None)
        # No row has the revision -1, so the first only waits for the task's lock and looks at it.
        writes = [Write(row, -1, False), Write(row._replace(id=new_id()), None, False, bulk)]
        conflicts = await session.writes.value(
            f"SELECT conflicts, a2ad.delete_tasks(ARRAY[${_COMMIT_ARGUMENTS + 1}]) FROM {_COMMIT}",
            session.large_key,
            *session.node,
            *commit_arrays(writes, session.clock_lead_ms),
            writes[1].row.id,
            size=LARGE_BYTES + 1,
        )
        return task_id not in conflicts

    async def signal(self, signal: Signal) -> WriteResult:
        task_id, key, value, states, status_at, receipt = signal
        result = await self._session.writes.value(
            "SELECT a2ad.signal($1, $2, $3, $4, $5, $6, $7)",
            *(task_id, to_bytes(key), value, list(states), status_at),
            receipt and receipt.key,
            receipt and receipt.expires_at + self._session.clock_lead_ms,
            size=len(value),
        )
        self._session.hints.send([task_id], work=True)
        return WriteResult(result)

    async def load(self, task_ids: Sequence[str], largest: int = ANY_SIZE) -> list[StoredTask]:
        found: dict[str, StoredTask] = {}
        rows = await self._session.reads.fetch_sized(_LOAD, task_ids, largest)
        for *fields, snapshot, log, awake, signals, _ in rows:
            row = TaskRow._make(fields)
            is_large = log is None and row.size <= largest
            segments = await self._large_log(row) if is_large else [Segment(*s) for s in log or ()]
            if segments is None:
                found |= {again.row.id: again for again in await self.load([row.id], largest)}
            else:
                found[row.id] = StoredTask(row, snapshot, segments, awake, signals)
        return [found[task_id] for task_id in task_ids if task_id in found]

    async def _large_log(self, row: TaskRow) -> list[Segment] | None:
        """What follows the snapshot, up to this row. None if some may have been dropped since."""
        reads, after = self._session.reads, row.folded
        segments: list[Segment] = []
        while after < row.seq and (
            piece := await reads.fetch_sized(_READ_LOG, row.id, after, _PIECE_BYTES)
        ):
            segments += [Segment(*each[:3]) for each in piece if each["last_seq"] <= row.seq]
            after = piece[-1]["last_seq"]
        now = await self.row(row.id)
        return segments if now and now.folded == row.folded else None

    async def row(self, task_id: str) -> TaskRow | None:
        rows = await self._session.reads.fetch(
            f"SELECT {TASK_COLUMNS} FROM a2ad.tasks WHERE id = $1", task_id
        )
        return TaskRow._make(rows[0]) if rows else None

    async def records(self, task_id: str) -> dict[str, bytes]:
        rows = await self._session.reads.fetch_sized(_RECORDS, task_id)
        return {to_text(key): value for key, value, _ in rows}

    async def operations(self, task_id: str, *, owed: bool = False) -> list[OperationRow]:
        rows = await self._session.reads.fetch_sized(_OPERATIONS + " AND owed" * owed, task_id)
        return [OperationRow._make(row[:-1]) for row in rows]

    async def memory(self, row: TaskRow) -> dict[str, bytes]:
        return await self._memory(row.agent, row.caller, row.context_id)

    async def notes(self, owner: str) -> dict[str, bytes]:
        return await self._memory(owner, "", "")

    async def _memory(self, agent: str, caller: str, context_id: str) -> dict[str, bytes]:
        rows = await self._session.reads.fetch(
            """
            SELECT key, value FROM a2ad.memory
            WHERE a2ad.scope(agent, caller, context_id) = a2ad.scope($1, $2, $3)
                AND (agent, caller, context_id) = ($1, $2, $3)
            """,
            *(agent, caller, context_id),
        )
        return {to_text(key): value for key, value in rows}

    async def set_note(self, owner: str, key: str, value: bytes | None) -> None:
        # Nodes that note at once would otherwise each add a row.
        query = """
            SELECT a2ad.remember($1, '', '', $2, $3)
            FROM pg_advisory_xact_lock(a2ad.scope($1, '', ''))
        """
        await self._session.writes.fetch(query, owner, to_bytes(key), value)

    async def read_log(self, task_id: str, after: int, max_bytes: int) -> list[Segment]:
        rows = await self._session.reads.fetch_sized(_READ_LOG, task_id, after, max_bytes)
        return [Segment(*row[:3]) for row in rows]

    async def find_receipt(self, key: bytes) -> str | None:
        task_id: str | None = await self._session.reads.value(
            "SELECT task_id FROM a2ad.receipts WHERE key = $1 AND expires_at + 0 > a2ad.now_ms()",
            key,
        )
        return task_id

    async def find_token(self, token_hash: bytes) -> str | None:
        task_id: str | None = await self._session.reads.value(
            "SELECT task_id FROM a2ad.tokens WHERE hash = $1", token_hash
        )
        return task_id

    async def heads(self, task_ids: Collection[str]) -> dict[str, Head]:
        session = self._session
        rows = await session.reads.fetch(
            """
            SELECT id, seq, (owner = $2) IS TRUE, signals, a2ad.has_ended(state)
            FROM a2ad.tasks WHERE id = ANY ($1)
            """,
            list(task_ids),
            session.node.id,
        )
        return {task_id: Head(*head) for task_id, *head in rows}

    async def owned(self) -> dict[str, int]:
        session = self._session
        rows = await session.reads.fetch(
            "SELECT id, revision FROM a2ad.tasks WHERE owner = $1", session.node.id
        )
        return {row["id"]: row["revision"] for row in rows}

    async def page(
        self, match: TaskFilter, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        condition, arguments = _matching(match)
        rows = await self._session.reads.fetch(
            f"""
            SELECT t.* FROM unnest($1::integer[]) wanted (state), LATERAL (
                SELECT {TASK_COLUMNS} FROM a2ad.tasks
                WHERE {condition} AND (status_at, id) < ($6, $7)
                ORDER BY status_at DESC, id DESC LIMIT $8
            ) t ORDER BY status_at DESC, id DESC LIMIT $8
            """,
            *arguments,
            *(before or (_LATEST, "")),
            limit,
        )
        return list(map(TaskRow._make, rows))

    async def count(self, match: TaskFilter) -> int:
        reads = self._session.reads
        if match.context_id is None and match.status_since is None:
            total = await reads.value(
                """
                SELECT sum(tasks) FROM a2ad.counts
                WHERE caller_key = a2ad.caller_key($1) AND agent = $2 AND state = ANY ($3)
                """,
                match.caller,
                match.agent,
                list(match.states),
            )
        else:
            condition, arguments = _matching(match)
            total = await reads.value(
                f"""
                SELECT sum((SELECT count(*) FROM a2ad.tasks WHERE {condition}))
                FROM unnest($1::integer[]) wanted (state)
                """,
                *arguments,
            )
        return int(total or 0)

    async def count_queued(self) -> dict[tuple[str, str], int]:
        rows = await self._session.reads.fetch(_COUNT_QUEUED, self._agents)
        return {(agent, caller): tasks for agent, caller, tasks in rows}

    async def queues(self, most: int) -> dict[Queue, int]:
        session = self._session
        rows = await session.writes.fetch(
            "SELECT * FROM a2ad.queues($1, $2)", session.node.id, most
        )
        return {Queue(*queue): length for *queue, length in rows}

    async def claim(self, unfinished: Mapping[Queue, int], ended: int) -> list[TaskRow]:
        rows = await self._session.claim(
            f"SELECT {TASK_COLUMNS} FROM a2ad.claim_tasks($1, $2, $3, $4, $5, $6)",
            [(*queue, room) for queue, room in unfinished.items()],
            ended,
        )
        return list(map(TaskRow._make, rows))

    async def grant(self, given_back: Collection[int], widths: Mapping[bytes, int]) -> Grants:
        [(task_ids, unfinished)] = await self._session.writes.fetch(
            "SELECT * FROM a2ad.grant_places($1, $2)", list(given_back), list(widths.items())
        )
        self._session.hints.send(task_ids, work=bool(task_ids))
        return Grants(set(task_ids), unfinished)

    async def drop_stranded(self) -> None:
        await self._session.writes.fetch(
            """
            SELECT a2ad.drop_if_stranded(id, task_id) FROM a2ad.places
            WHERE is_shared AND turn = 0 AND token IS NULL
            """
        )

    async def taken(self) -> set[int]:
        session = self._session
        rows = await session.reads.fetch(
            "SELECT token FROM a2ad.places WHERE token IS NOT NULL AND node = $1", session.node.id
        )
        return {token for (token,) in rows}

    async def granted(self, task_id: str) -> set[str]:
        rows = await self._session.reads.fetch(
            "SELECT key FROM a2ad.places WHERE task_id = $1 AND turn + 0 = 0 AND token IS NULL",
            task_id,
        )
        return {key for (key,) in rows}

    async def line(self, lane: bytes, limit: int) -> list[str]:
        rows = await self._session.reads.fetch(
            "SELECT task_id FROM a2ad.places WHERE lane = $1 ORDER BY turn, id LIMIT $2",
            lane,
            limit,
        )
        return [task_id for (task_id,) in rows]

    async def held(self) -> list[tuple[str, int]]:
        rows = await self._session.reads.fetch(
            "SELECT id, held_at FROM a2ad.tasks WHERE held_at > 0 AND agent = ANY ($1)",
            self._agents,
        )
        return [(task_id, held_at) for task_id, held_at in rows]

    async def revoke(self, task_id: str) -> None:
        session = self._session
        await session.writes.fetch(
            """
            UPDATE a2ad.tasks SET
                owner = NULL, claim = NULL, executing = false, revision = a2ad.new_revision(),
                claimable_at = a2ad.now_ms() + $2
            WHERE id = $1 AND owner + 0 IS NOT NULL
            """,
            task_id,
            REVOKE_PAUSE_MS,
        )
        session.hints.send([task_id])


def _matching(match: TaskFilter) -> tuple[str, tuple[object, ...]]:
    """A condition on the tasks in one `wanted.state`, and its parameters $1 to $5."""
    if match.context_id is None:
        scope = "a2ad.scope(agent, caller) = a2ad.scope($2, $3) AND $5::text IS NULL"
    else:
        scope = "a2ad.scope(agent, caller, context_id) = a2ad.scope($2, $3, $5) AND context_id = $5"
    condition = (
        f"{scope} AND agent = $2 AND caller = $3 AND state = wanted.state AND status_at >= $4"
    )
    since = _EARLIEST if match.status_since is None else match.status_since
    return condition, (list(set(match.states)), match.agent, match.caller, since, match.context_id)
