"""Housekeeping and operators' queries. Any number of nodes may run these at once."""

from collections.abc import Collection, Sequence

from a2ad.core.lifecycle import PARKED, SUBMITTED, TERMINAL

from ..contract import (
    IN_LINE,
    Failure,
    FailureGroup,
    NodeRow,
    OperationPage,
    OperationRow,
    TaskRow,
    WaitingTasks,
    Whereabouts,
)
from .rows import TASK_COLUMNS, to_bytes, to_text
from .session import Session

_EXPIRE_RECEIPTS = """
    WITH expired AS (
        DELETE FROM a2ad.receipts WHERE key = ANY (ARRAY(
            SELECT key FROM a2ad.receipts WHERE expires_at <= a2ad.now_ms()
            ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    )
    SELECT count(*) FROM expired
"""
_DROP_FOLDED_LOGS = """
    WITH chosen AS MATERIALIZED (
        SELECT t.id, t.folded FROM a2ad.snapshots s JOIN a2ad.tasks t ON t.id = s.task_id
        WHERE s.folded_at < $1 AND NOT EXISTS (
            SELECT FROM a2ad.webhooks WHERE task_id = t.id AND delivered < t.folded OFFSET 0
        )
        ORDER BY s.folded_at LIMIT $2 FOR UPDATE SKIP LOCKED
    ), dropped AS (
        DELETE FROM a2ad.segments USING chosen WHERE task_id = chosen.id AND last_seq <= folded
    ), marked AS (
        UPDATE a2ad.snapshots SET folded_at = NULL FROM chosen WHERE task_id = chosen.id
    )
    SELECT count(*) FROM chosen
"""
_AT_REST = """
    SELECT t.id FROM unnest($1::text[]) a (agent), unnest($2::integer[]) s (state), LATERAL (
        SELECT id FROM a2ad.tasks t
        WHERE t.state > 2 AND t.agent = a.agent AND t.state = s.state AND t.status_at < $3 {also}
        ORDER BY t.status_at LIMIT $4 {lock}
    ) t LIMIT $4
"""
_FINISHED = _AT_REST.format(
    also="""AND NOT EXISTS (
        SELECT FROM a2ad.webhooks WHERE task_id = t.id AND delivered < t.seq OFFSET 0
    ) AND NOT (t.code <> '' AND a2ad.owes(t.id))""",
    lock="FOR UPDATE SKIP LOCKED",
)
_EXPIRE_WEBHOOKS = """
    WITH batch AS MATERIALIZED (
        SELECT max(task_id) AS last FROM (
            SELECT task_id FROM a2ad.webhooks WHERE task_id > $2 ORDER BY task_id LIMIT $3
        ) w
    ), spent AS MATERIALIZED (
        SELECT task_id, id FROM a2ad.webhooks w
        WHERE task_id > $2 AND task_id <= (SELECT last FROM batch) AND (
            SELECT a2ad.has_ended(state) AND status_at < $1 AND seq <= w.delivered
            FROM a2ad.tasks WHERE id = w.task_id
        ) FOR UPDATE SKIP LOCKED
    ), deleted AS (
        DELETE FROM a2ad.webhooks w USING spent s WHERE w.task_id = s.task_id AND w.id = s.id
    )
    SELECT coalesce(last, '') FROM batch
"""
_PURGE = """
    WITH doomed AS MATERIALIZED (
        SELECT ARRAY(SELECT id FROM a2ad.tasks WHERE id = ANY (ARRAY(
            SELECT t.id FROM (
                SELECT DISTINCT agent FROM a2ad.counts WHERE caller_key = a2ad.caller_key($1)
            ) a, LATERAL (
                SELECT id FROM a2ad.tasks
                WHERE a2ad.scope(agent, caller) = a2ad.scope(a.agent, $1) AND caller = $1
                    AND agent = a.agent
                ORDER BY state, status_at, id LIMIT $2
            ) t LIMIT $2
        )) ORDER BY id FOR UPDATE) AS ids
    )
    SELECT ids, a2ad.delete_tasks(ids) FROM doomed
"""
_OWED = """
    SELECT o.kind, count(*)
    FROM (SELECT DISTINCT agent FROM a2ad.counts WHERE caller_key = a2ad.caller_key($1)) a,
        LATERAL (
            SELECT id FROM a2ad.tasks WHERE a2ad.scope(agent, caller) = a2ad.scope(a.agent, $1)
                AND caller = $1 AND agent = a.agent AND code <> '' OFFSET 0
        ) t,
        LATERAL (SELECT kind FROM a2ad.operations WHERE task_id = t.id AND owed OFFSET 0) o
    GROUP BY o.kind
"""
_DISMISS_OPERATIONS = """
    UPDATE a2ad.operations
    SET owed = false, failure = '', payload = CASE WHEN ended THEN '' ELSE payload END
    FROM a2ad.expire_later($1) ended WHERE task_id = $1 AND failure <> ''
"""
_DISMISS_FAILURE = """
    DELETE FROM a2ad.failures WHERE task_id = $1 AND (SELECT a2ad.expire_later($1)) IS NOT NULL
"""
_END_OF_TIME = (2**62, "")
_LATEST_FIRST = "(status_at, id) < ($3, $4) ORDER BY status_at DESC, id DESC LIMIT $5"
_OF_GROUP = f"""
    SELECT {TASK_COLUMNS} FROM a2ad.tasks
    WHERE agent = g.its_agent AND state = g.its_state AND status_at <= $3
"""
# Each half has an index of its own.
_LATEST = f"""
    SELECT t.* FROM unnest($1::text[], $2::integer[]) g (its_agent, its_state), LATERAL (
        ({_OF_GROUP} AND state <= 2 AND {_LATEST_FIRST})
        UNION ALL ({_OF_GROUP} AND state > 2 AND {_LATEST_FIRST})
    ) t WHERE {_LATEST_FIRST}
"""
_LATEST_HELD = f"""
    SELECT * FROM (SELECT {TASK_COLUMNS} FROM a2ad.tasks WHERE held_at > 0 OFFSET 0) t
    WHERE agent = coalesce($1, agent) AND caller = coalesce($2, caller) AND {_LATEST_FIRST}
"""
_WHEREABOUTS = """
    SELECT owner, claimable_at,
        ARRAY(SELECT key FROM a2ad.places WHERE task_id = $1 AND turn + 0 > 0)
    FROM a2ad.tasks WHERE id = $1
"""
_OF_STATES = "FROM a2ad.operations WHERE task_id = $1 AND state = ANY ($2)"
_OPERATION_PAGE = f"""
    SELECT {", ".join(OperationRow._fields[:-1])},
        CASE WHEN length(payload) <= $5 THEN payload ELSE '' END, length(payload)
    {_OF_STATES} ORDER BY opened_at, scope <> '', opened_after, settled_order, key
    OFFSET $3 LIMIT $4
"""
_WAITING = f"""
    SELECT agent, skill,
        CASE WHEN held_at > 0 THEN 'held' WHEN claimable_at <= a2ad.now_ms() THEN 'room'
            WHEN claimable_at = {IN_LINE} THEN 'lane' WHEN state > 2 THEN 'answer' ELSE 'event' END,
        count(*), min(status_at) FILTER (WHERE state = {SUBMITTED}),
        min(id || ' ' || revision) FILTER (WHERE state <> {SUBMITTED})
    FROM a2ad.tasks WHERE owner IS NULL AND NOT a2ad.has_ended(state) GROUP BY 1, 2, 3
"""
_FAILURE_GROUPS = """
    WITH groups AS (
        SELECT DISTINCT ON (t.agent, t.skill, f.cause, t.held)
            t.agent, t.skill, f.cause, t.held,
            count(*) OVER (PARTITION BY t.agent, t.skill, f.cause, t.held) AS tasks,
            t.status_at, t.id
        FROM (SELECT * FROM a2ad.failures ORDER BY task_id DESC LIMIT $1) f,
            LATERAL (SELECT *, held_at > 0 AS held FROM a2ad.tasks WHERE id = f.task_id OFFSET 0) t
        ORDER BY t.agent, t.skill, f.cause, t.held, t.status_at DESC, t.id DESC
    )
    SELECT *, (SELECT detail FROM a2ad.failures WHERE task_id = groups.id) FROM groups
    ORDER BY tasks DESC, status_at DESC
"""


class PostgresUpkeep:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def expire_receipts(self, limit: int) -> int:
        return await self._remove(_EXPIRE_RECEIPTS, limit)

    async def drop_folded_logs(self, folded_before: int, limit: int) -> int:
        return await self._remove(_DROP_FOLDED_LOGS, folded_before, limit)

    async def expire_results(self, ended_before: int, kept: Sequence[str], limit: int) -> int:
        return await self._remove(
            "SELECT a2ad.expire_results($1, $2, $3)", ended_before, kept, limit
        )

    async def delete_finished(self, agents: Collection[str], ended_before: int, limit: int) -> int:
        return await self._remove(
            f"SELECT a2ad.delete_tasks(ARRAY({_FINISHED}))",
            list(agents),
            list(TERMINAL),
            ended_before,
            limit,
        )

    async def expire_webhooks(self, ended_before: int, after: str, limit: int) -> str:
        last: str = await self._session.writes.value(_EXPIRE_WEBHOOKS, ended_before, after, limit)
        return last

    async def parked_since(self, agents: Collection[str], before: int, limit: int) -> list[str]:
        rows = await self._session.reads.fetch(
            _AT_REST.format(also="", lock=""), list(agents), list(PARKED), before, limit
        )
        return [task_id for (task_id,) in rows]

    async def purge(self, caller: str, limit: int) -> int:
        [(task_ids, _)] = await self._session.writes.fetch(_PURGE, caller, limit)
        self._session.hints.send(task_ids)
        return len(task_ids)

    async def owed(self, caller: str) -> dict[str, int]:
        return {row[0]: row[1] for row in await self._session.reads.fetch(_OWED, caller)}

    async def failed_operations(self, limit: int) -> list[tuple[str, OperationRow]]:
        rows = await self._session.reads.fetch(
            "SELECT * FROM a2ad.operations WHERE failure <> '' ORDER BY task_id LIMIT $1", limit
        )
        return [(task_id, OperationRow(*row)) for task_id, *row in rows]

    async def dismiss_operations(self, task_id: str) -> None:
        await self._session.writes.fetch(_DISMISS_OPERATIONS, task_id)

    async def tally(self) -> dict[tuple[str, int], int]:
        rows = await self._session.reads.fetch(
            "SELECT agent, state, sum(tasks) FROM a2ad.counts GROUP BY 1, 2 HAVING sum(tasks) <> 0"
        )
        return {(agent, state): int(tasks) for agent, state, tasks in rows}

    async def waiting(self) -> list[WaitingTasks]:
        return list(map(WaitingTasks._make, await self._session.reads.fetch(_WAITING)))

    async def latest(
        self, groups: Collection[tuple[str, int]], before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        agents, states = [agent for agent, _ in groups], [state for _, state in groups]
        reads = self._session.reads
        rows = await reads.fetch(_LATEST, agents, states, *(before or _END_OF_TIME), limit)
        return list(map(TaskRow._make, rows))

    async def latest_held(
        self, agent: str | None, caller: str | None, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        reads = self._session.reads
        rows = await reads.fetch(_LATEST_HELD, agent, caller, *(before or _END_OF_TIME), limit)
        return list(map(TaskRow._make, rows))

    async def whereabouts(self, task_id: str) -> Whereabouts | None:
        rows = await self._session.reads.fetch(_WHEREABOUTS, task_id)
        return Whereabouts._make(rows[0]) if rows else None

    async def operation_page(
        self, task_id: str, states: Collection[int], offset: int, limit: int, largest: int
    ) -> OperationPage:
        reads, which = self._session.reads, (task_id, list(states))
        rows = await reads.fetch(_OPERATION_PAGE, *which, offset, limit, largest)
        total = await reads.value(f"SELECT count(*) {_OF_STATES}", *which)
        return OperationPage([(OperationRow(*row), size) for *row, size in rows], total)

    async def nodes(self) -> list[NodeRow]:
        query = "SELECT id, about, a2ad.now_ms() - renewed_at, lease_ms FROM a2ad.nodes ORDER BY id"
        return list(map(NodeRow._make, await self._session.reads.fetch(query)))

    async def set_paused(self, agent: str, paused: bool) -> bool:
        add = "INSERT INTO a2ad.paused VALUES ($1) ON CONFLICT DO NOTHING RETURNING 1"
        remove = "DELETE FROM a2ad.paused WHERE agent = $1 RETURNING 1"
        return bool(await self._session.writes.fetch(add if paused else remove, agent))

    async def failure_groups(self, among_latest: int = 2**62) -> list[FailureGroup]:
        rows = await self._session.reads.fetch(_FAILURE_GROUPS, among_latest)
        return [
            FailureGroup(agent, skill, to_text(cause), tasks, at, task_id, to_text(detail), held)
            for agent, skill, cause, held, tasks, at, task_id, detail in rows
        ]

    async def failed(self, agent: str, skill: str, cause: str, held: bool) -> list[str]:
        rows = await self._session.reads.fetch(
            """
            SELECT task_id FROM a2ad.failures WHERE cause = $3
                AND (
                    SELECT agent = $1 AND skill = $2 AND (held_at > 0) = $4
                    FROM a2ad.tasks WHERE id = task_id
                )
            ORDER BY task_id
            """,
            agent,
            skill,
            to_bytes(cause),
            held,
        )
        return [task_id for (task_id,) in rows]

    async def failure(self, task_id: str) -> Failure | None:
        rows = await self._session.reads.fetch(
            "SELECT cause, detail FROM a2ad.failures WHERE task_id = $1", task_id
        )
        return Failure._make(map(to_text, rows[0])) if rows else None

    async def dismiss_failure(self, task_id: str) -> None:
        await self._session.writes.fetch(_DISMISS_FAILURE, task_id)

    async def _remove(self, statement: str, *arguments: object) -> int:
        removed: int = await self._session.writes.value(statement, *arguments)
        return removed
