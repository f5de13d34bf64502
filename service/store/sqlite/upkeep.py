"""Housekeeping and operators' queries on SQLite."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, groupby
from sqlite3 import Connection
from typing import Any

from a2ad.core.backoff import backoff
from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import PARKED, SUBMITTED, TERMINAL

from ..contract import (
    IN_LINE,
    Failure,
    FailureGroup,
    NodeRow,
    OperationPage,
    OperationRow,
    TaskFilter,
    TaskRow,
    WaitingTasks,
    Whereabouts,
)
from .database import Database, json_list
from .reads import ROW, page_rows
from .writes import ERASE_RECORDS

log = logging.getLogger("a2ad.store")

# `counts` names every range of the listing index, which saves an index by age on the write path.
_EVERY_TASK = "FROM counts CROSS JOIN tasks INDEXED BY tasks_by_state USING (agent, caller, state)"
_OLDER_THAN = f"""
    {_EVERY_TASK} WHERE counts.agent IN (SELECT value FROM json_each(?1))
    AND counts.state IN (SELECT value FROM json_each(?2)) AND status_at < ?3
"""
_GIVEN = "(SELECT value FROM json_each(?1))"
_BEHIND = "SELECT 1 FROM webhooks WHERE task_id = tasks.id AND delivered <"
_OWES_NOTHING = f"""
    NOT EXISTS ({_BEHIND} seq)
    AND NOT EXISTS (SELECT 1 FROM operations WHERE task_id = tasks.id AND owed)
"""
_RANGE = "counts.agent, counts.caller, counts.state"
_EXPIRED_FROM = f"""
    SELECT id, size, {_RANGE}, status_at {_OLDER_THAN} AND {_OWES_NOTHING}
    AND ({_RANGE}) >= (?5, ?6, ?7)
    AND status_at >= iif(({_RANGE}) = (?5, ?6, ?7), ?8, 0)
    ORDER BY {_RANGE}, status_at LIMIT ?4
"""
_WAITING = f"""
    SELECT agent, skill,
        CASE WHEN held_at > 0 THEN 'held' WHEN due_at <= ? THEN 'room'
            WHEN due_at = {IN_LINE} THEN 'lane' WHEN state > 2 THEN 'answer' ELSE 'event' END,
        count(*), min(status_at) FILTER (WHERE state = {SUBMITTED}),
        min(id || ' ' || revision) FILTER (WHERE state != {SUBMITTED})
    {_EVERY_TASK} WHERE counts.state NOT IN (3, 4, 5, 7) AND NOT owned GROUP BY 1, 2, 3
"""
_START = ("", "", 0, 0)
_LOG_IS_SPENT = f"folded_at < ?2 AND NOT EXISTS ({_BEHIND} folded)"
_WEBHOOK_IS_SPENT = """
    EXISTS (
        SELECT 1 FROM tasks WHERE tasks.id = task_id
            AND state IN (3, 4, 5, 7) AND status_at < ?2 AND seq <= delivered
    )
"""
_EXPIRE_LATER = """
    INSERT OR IGNORE INTO expiring
    SELECT id, status_at FROM tasks WHERE id = ? AND code != '' AND state IN (3, 4, 5, 7)
"""
_IS_SPARED = """
    SELECT 1 FROM failures WHERE task_id = ?1
    UNION ALL SELECT 1 FROM operations WHERE task_id = ?1 AND owed
"""
# The ranges of the listing index whose latest tasks are the latest.
_LATEST_RANGES = """
    SELECT agent, caller, state, (
        SELECT printf('%020d', status_at) || id FROM tasks INDEXED BY tasks_by_state
        WHERE agent = c.agent AND caller = c.caller AND state = c.state
            AND (status_at, id) < (?2, ?3)
        ORDER BY status_at DESC, id DESC LIMIT 1
    ) AS latest
    FROM json_each(?1) wanted CROSS JOIN counts c
        ON agent = json_extract(value, '$[0]') AND state = json_extract(value, '$[1]')
    WHERE tasks > 0 ORDER BY latest DESC LIMIT ?4
"""
_LATEST_HELD = f"""
    SELECT {ROW} FROM tasks INDEXED BY tasks_held
    WHERE held_at > 0 AND agent = ifnull(?, agent) AND caller = ifnull(?, caller)
        AND (status_at, id) < (?, ?)
    ORDER BY status_at DESC, id DESC LIMIT ?
"""
_OF_STATES = "FROM operations WHERE task_id = ?1 AND state IN (SELECT value FROM json_each(?2))"
_OPERATION_PAGE = f"""
    SELECT {", ".join(OperationRow._fields[:-1])}, iif(length(payload) <= ?5, payload, x''),
        length(payload)
    FROM (SELECT rowid AS chosen {_OF_STATES} ORDER BY opened_at, rowid LIMIT ?4 OFFSET ?3)
    CROSS JOIN operations ON operations.rowid = chosen ORDER BY opened_at, chosen
"""
_END_OF_TIME = (2**62, "")
# The server reports at least three times as often.
_LEASE_MS = 30_000
_RECEIPTS_AHEAD = 50_000
_RECEIPTS_AT_ONCE = 1000
_PORTION_BYTES = 4 * 2**20
# Another process polls for the write lock, and would never find it free.
_TURN_FOR_OTHERS = 0.01


class SqliteUpkeep:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._expired_from = _START

    async def _change(self, query: str, *values: object) -> int:
        return await self._db.write(lambda db: db.execute(query, values).rowcount, aside=True)

    async def _fetch(self, query: str, *values: object) -> list[Any]:
        return await self._db.read_aside(lambda db: db.execute(query, values).fetchall())

    async def _ids(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in await self._fetch(query, *values)]

    # Each duty searches without the write lock, since it may have much to pass over. It then
    # checks again under the lock, in few statements, each of which costs a wait for the GIL.

    async def expire_receipts(self, limit: int) -> int:
        # They are stored roughly in order of expiry, which saves an index on the write path.
        oldest = f"SELECT rowid, expires_at FROM receipts ORDER BY rowid LIMIT {_RECEIPTS_AHEAD}"
        now = now_ms()
        query = f"SELECT rowid FROM ({oldest}) WHERE expires_at <= ? LIMIT ?"
        if not (expired := await self._ids(query, now, limit)):
            return 0
        query = f"DELETE FROM receipts WHERE rowid IN {_GIVEN} AND expires_at <= ?2"
        return await self._change(query, json_list(expired), now)

    async def drop_folded_logs(self, folded_before: int, limit: int) -> int:
        chosen = f"tasks.id IN {_GIVEN} AND {_LOG_IS_SPENT}"
        covered = (
            "SELECT log.rowid FROM tasks CROSS JOIN log ON task_id = id AND last_seq <= folded"
        )

        def drop(db: Connection, task_ids: str) -> int:
            values = (task_ids, folded_before)
            db.execute(f"DELETE FROM log WHERE rowid IN ({covered} WHERE {chosen})", values)
            return db.execute(f"UPDATE tasks SET folded_at = NULL WHERE {chosen}", values).rowcount

        search = f"SELECT id, size FROM tasks WHERE {_LOG_IS_SPENT} LIMIT ?1"
        return await self._in_portions(drop, await self._fetch(search, limit, folded_before))

    async def expire_results(self, ended_before: int, kept: Sequence[str], limit: int) -> int:
        def expire(db: Connection, task_ids: str) -> int:
            query = f"DELETE FROM expiring WHERE task_id IN {_GIVEN} RETURNING task_id"
            found = db.execute(query, (task_ids,)).fetchall()
            for task_id in (each for each in found if not db.execute(_IS_SPARED, each).fetchone()):
                db.execute("UPDATE operations SET payload = x'' WHERE task_id = ?", task_id)
                db.execute(ERASE_RECORDS, (*task_id, json_list(kept)))
            return len(found)

        search = """
            SELECT id, size FROM expiring CROSS JOIN tasks ON id = task_id
            WHERE ended_at < ? LIMIT ?
        """
        return await self._in_portions(expire, await self._fetch(search, ended_before, limit))

    async def delete_finished(self, agents: Collection[str], ended_before: int, limit: int) -> int:
        # A full batch leaves its place to the next, so that a sweep passes only once over the
        # tasks that webhooks hold.
        values = (json_list(agents), json_list(TERMINAL), ended_before, limit, *self._expired_from)
        found = await self._fetch(_EXPIRED_FROM, *values)
        self._expired_from = found[-1][2:] if len(found) == limit else _START
        return await self._delete([row[:2] for row in found], _OWES_NOTHING)

    async def _delete(self, tasks: list[tuple[str, int]], condition: str = "TRUE") -> int:
        query = f"DELETE FROM tasks WHERE id IN {_GIVEN} AND {condition}"
        return await self._in_portions(
            lambda db, task_ids: db.execute(query, (task_ids,)).rowcount, tasks
        )

    async def _in_portions(self, change: Callable[..., int], tasks: list[tuple[str, int]]) -> int:
        """Freed pages are overwritten, so large tasks get transactions of their own."""
        changed = 0
        sizes = accumulate(size for _, size in tasks)
        for _, portion in groupby(zip(tasks, sizes, strict=True), lambda n: n[1] // _PORTION_BYTES):
            if changed:
                await asyncio.sleep(_TURN_FOR_OTHERS)
            ids = json_list([task_id for (task_id, _), _ in portion])
            changed += await self._db.write(partial(change, task_ids=ids), aside=True)
        return changed

    async def expire_webhooks(self, ended_before: int, after: str, limit: int) -> str:
        search = f"""
            SELECT task_id, {_WEBHOOK_IS_SPENT} FROM webhooks
            WHERE task_id > ?1 ORDER BY task_id LIMIT ?3
        """
        if not (found := await self._fetch(search, after, ended_before, limit)):
            # On a quiet server, nothing else would overwrite the log's copies of erased secrets.
            await self._db.read_aside(partial(_try_to_empty_wal, wait_ms=0))
            return ""
        last: str = found[-1][0]
        # The limit may have left out some webhooks of the last task.
        if len(found) == limit or any(is_spent for _, is_spent in found):
            these = "task_id > ?1 AND task_id <= ?3"
            query = f"DELETE FROM webhooks WHERE {these} AND {_WEBHOOK_IS_SPENT}"
            await self._change(query, after, ended_before, last)
        return last

    async def parked_since(self, agents: Collection[str], before: int, limit: int) -> list[str]:
        query = f"SELECT id {_OLDER_THAN} LIMIT ?4"
        return await self._ids(query, json_list(agents), json_list(PARKED), before, limit)

    async def purge(self, caller: str, limit: int) -> int:
        search = f"SELECT id, size {_EVERY_TASK} WHERE counts.caller = ? LIMIT ?"
        found = await self._fetch(search, caller, limit)
        if (removed := await self._delete(found)) < limit:
            await self._delete_orphaned_receipts()
            await self._empty_wal()
        return removed

    async def _empty_wal(self) -> None:
        """Until then, the log and the file both keep pages as they were before the deletion."""
        tries = 0
        while not await self._db.read_aside(_try_to_empty_wal):
            if (tries := tries + 1) == 1:
                log.warning("Waiting to overwrite the data, as a reader such as a backup holds it")
            await asyncio.sleep(backoff(tries, first=0.25, longest=5))

    async def _delete_orphaned_receipts(self) -> None:
        """No index leads from a task to its receipts, so they outlast it until they expire."""
        is_orphan = "task_id NOT IN (SELECT id FROM tasks)"
        search = (
            f"SELECT rowid FROM receipts WHERE rowid > ? AND {is_orphan} ORDER BY rowid LIMIT ?"
        )
        delete = f"DELETE FROM receipts WHERE rowid IN {_GIVEN} AND {is_orphan}"
        found = [0]
        while found := await self._ids(search, found[-1], _RECEIPTS_AT_ONCE):
            await self._change(delete, json_list(found))

    async def owed(self, caller: str) -> dict[str, int]:
        query = f"""
            SELECT kind, count(*) {_EVERY_TASK} CROSS JOIN operations ON task_id = id
            WHERE counts.caller = ? AND owed GROUP BY kind
        """
        return dict(await self._fetch(query, caller))

    async def failed_operations(self, limit: int) -> list[tuple[str, OperationRow]]:
        query = "SELECT * FROM operations WHERE failure != '' ORDER BY task_id LIMIT ?"
        return [(task_id, OperationRow(*row)) for task_id, *row in await self._fetch(query, limit)]

    async def dismiss_operations(self, task_id: str) -> None:
        def dismiss(db: Connection) -> None:
            failed = "task_id = ?1 AND failure != ''"
            ended = "(SELECT state IN (3, 4, 5, 7) FROM tasks WHERE id = ?1)"
            db.execute(
                f"UPDATE operations SET payload = x'' WHERE {failed} AND {ended}", (task_id,)
            )
            db.execute(_EXPIRE_LATER, (task_id,))
            db.execute(f"UPDATE operations SET owed = 0, failure = '' WHERE {failed}", (task_id,))

        await self._db.write(dismiss)

    async def tally(self) -> dict[tuple[str, int], int]:
        query = "SELECT agent, state, sum(tasks) FROM counts WHERE tasks > 0 GROUP BY agent, state"
        return {(agent, state): tasks for agent, state, tasks in await self._fetch(query)}

    async def waiting(self) -> list[WaitingTasks]:
        return list(map(WaitingTasks._make, await self._fetch(_WAITING, now_ms())))

    async def latest(
        self, groups: Collection[tuple[str, int]], before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        def read(db: Connection) -> list[TaskRow]:
            values = (json_list(groups), *(before or _END_OF_TIME), limit)
            rows: list[TaskRow] = []
            for agent, caller, state, _ in db.execute(_LATEST_RANGES, values).fetchall():
                # Once the page is full, only later tasks than its last can get in.
                since = rows[-1].status_at if len(rows) == limit else None
                rows += page_rows(
                    db, TaskFilter(agent, caller, [state], None, since), before, limit
                )
                rows = sorted(rows, key=lambda row: (row.status_at, row.id), reverse=True)[:limit]
            return rows

        return await self._db.read_aside(read)

    async def latest_held(
        self, agent: str | None, caller: str | None, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        rows = await self._fetch(_LATEST_HELD, agent, caller, *(before or _END_OF_TIME), limit)
        return list(map(TaskRow._make, rows))

    async def whereabouts(self, task_id: str) -> Whereabouts | None:
        found = await self._fetch(
            "SELECT nullif(owned, 0), due_at FROM tasks WHERE id = ?", task_id
        )
        keys = await self._ids("SELECT key FROM places WHERE task_id = ? AND turn > 0", task_id)
        return Whereabouts._make([*found[0], keys]) if found else None

    async def operation_page(
        self, task_id: str, states: Collection[int], offset: int, limit: int, largest: int
    ) -> OperationPage:
        which = task_id, json_list(states)
        rows = await self._fetch(_OPERATION_PAGE, *which, offset, limit, largest)
        [total] = await self._ids(f"SELECT count(*) {_OF_STATES}", *which)
        return OperationPage([(OperationRow(*row), size) for *row, size in rows], total)

    async def nodes(self) -> list[NodeRow]:
        rows = await self._fetch(
            "SELECT id, about, ? - heard_at, ? FROM nodes", now_ms(), _LEASE_MS
        )
        return list(map(NodeRow._make, rows))

    async def set_paused(self, agent: str, paused: bool) -> bool:
        add, remove = (
            "INSERT OR IGNORE INTO paused VALUES (?)",
            "DELETE FROM paused WHERE agent = ?",
        )
        return await self._change(add if paused else remove, agent) > 0

    async def failure_groups(self, among_latest: int = 2**62) -> list[FailureGroup]:
        # Beside max(), SQLite takes the bare columns from the row that has the maximum.
        query = """
            SELECT agent, skill, cause, count(*), max(status_at), id, detail, held_at > 0 AS held
            FROM (SELECT * FROM failures ORDER BY task_id DESC LIMIT ?)
            CROSS JOIN tasks ON id = task_id
            GROUP BY agent, skill, cause, held ORDER BY count(*) DESC, max(status_at) DESC
        """
        rows = await self._fetch(query, among_latest)
        return [FailureGroup._make([*row[:-1], bool(row[-1])]) for row in rows]

    async def failed(self, agent: str, skill: str, cause: str, held: bool) -> list[str]:
        query = """
            SELECT id FROM failures CROSS JOIN tasks ON id = task_id
            WHERE agent = ? AND skill = ? AND cause = ? AND (held_at > 0) = ? ORDER BY id
        """
        return await self._ids(query, agent, skill, cause, held)

    async def failure(self, task_id: str) -> Failure | None:
        rows = await self._fetch("SELECT cause, detail FROM failures WHERE task_id = ?", task_id)
        return Failure._make(rows[0]) if rows else None

    async def dismiss_failure(self, task_id: str) -> None:
        def dismiss(db: Connection) -> None:
            db.execute("DELETE FROM failures WHERE task_id = ?", (task_id,))
            db.execute(_EXPIRE_LATER, (task_id,))

        await self._db.write(dismiss)


def _try_to_empty_wal(db: Connection, wait_ms: int = 500) -> bool:
    """Writers wait while this waits for readers, so not for long."""
    db.execute(f"PRAGMA busy_timeout = {wait_ms}")
    try:
        is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    finally:
        db.execute("PRAGMA busy_timeout = 5000")
    return not is_busy
