"""Housekeeping and operators' queries on SQLite."""

from collections.abc import Collection
from sqlite3 import Connection
from typing import Any

from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import PARKED, TERMINAL

from ..contract import Failure, FailureGroup
from .database import Database, json_list

# `counts` names every range of the listing index, which saves an index by age on the write path.
_EVERY_TASK = """
    SELECT id FROM counts CROSS JOIN tasks INDEXED BY tasks_by_state USING (agent, caller, state)
"""
_OLDER_THAN = f"""
    {_EVERY_TASK} WHERE counts.agent IN (SELECT value FROM json_each(?))
    AND counts.state IN (SELECT value FROM json_each(?)) AND status_at < ?
"""


class SqliteUpkeep:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def _change(self, query: str, *values: object) -> int:
        return await self._db.write(lambda db: db.execute(query, values).rowcount, aside=True)

    async def _fetch(self, query: str, *values: object) -> list[Any]:
        return await self._db.read_aside(lambda db: db.execute(query, values).fetchall())

    async def expire_receipts(self, limit: int) -> int:
        oldest = "SELECT rowid FROM receipts ORDER BY rowid LIMIT ?"
        query = f"DELETE FROM receipts WHERE rowid IN ({oldest}) AND expires_at <= ?"
        return await self._change(query, limit, now_ms())

    async def drop_folded_logs(self, folded_before: int, limit: int) -> int:
        query = """
            SELECT id, folded FROM tasks WHERE folded_at < ? AND NOT EXISTS
                (SELECT 1 FROM webhooks WHERE task_id = tasks.id AND delivered < folded)
            LIMIT ?
        """

        def drop(db: Connection) -> int:
            tasks = db.execute(query, (folded_before, limit)).fetchall()
            db.executemany("DELETE FROM log WHERE task_id = ? AND last_seq <= ?", tasks)
            db.executemany("UPDATE tasks SET folded_at = NULL WHERE id = ? AND folded = ?", tasks)
            return len(tasks)

        return await self._db.write(drop, aside=True)

    async def delete_finished(self, agents: Collection[str], ended_before: int, limit: int) -> int:
        due = "SELECT 1 FROM webhooks WHERE task_id = tasks.id AND due_at IS NOT NULL"
        query = f"DELETE FROM tasks WHERE id IN ({_OLDER_THAN} AND NOT EXISTS ({due}) LIMIT ?)"
        return await self._change(
            query, json_list(agents), json_list(TERMINAL), ended_before, limit
        )

    async def parked_since(self, agents: Collection[str], before: int, limit: int) -> list[str]:
        query = f"{_OLDER_THAN} LIMIT ?"
        rows = await self._fetch(query, json_list(agents), json_list(PARKED), before, limit)
        return [task_id for (task_id,) in rows]

    async def purge(self, caller: str, limit: int) -> int:
        def erase(db: Connection) -> int:
            query = f"DELETE FROM tasks WHERE id IN ({_EVERY_TASK} WHERE counts.caller = ? LIMIT ?)"
            # Overwrite the freed pages too: the point of a purge is that the data is gone.
            db.execute("PRAGMA secure_delete = ON")
            return db.execute(query, (caller, limit)).rowcount

        return await self._db.write(erase, aside=True)

    async def tally(self) -> dict[tuple[str, int], int]:
        query = "SELECT agent, state, sum(tasks) FROM counts WHERE tasks > 0 GROUP BY agent, state"
        return {(agent, state): tasks for agent, state, tasks in await self._fetch(query)}

    async def failure_groups(self) -> list[FailureGroup]:
        # Beside max(), SQLite takes the bare columns from the row that has the maximum.
        query = """
            SELECT agent, skill, cause, count(*), max(status_at), id, detail
            FROM failures CROSS JOIN tasks ON id = task_id
            GROUP BY agent, skill, cause ORDER BY count(*) DESC, max(status_at) DESC
        """
        return list(map(FailureGroup._make, await self._fetch(query)))

    async def failed(self, agent: str, skill: str, cause: str) -> list[str]:
        query = """
            SELECT id FROM failures CROSS JOIN tasks ON id = task_id
            WHERE agent = ? AND skill = ? AND cause = ? ORDER BY id
        """
        return [task_id for (task_id,) in await self._fetch(query, agent, skill, cause)]

    async def failure(self, task_id: str) -> Failure | None:
        rows = await self._fetch("SELECT cause, detail FROM failures WHERE task_id = ?", task_id)
        return Failure._make(rows[0]) if rows else None

    async def dismiss_failure(self, task_id: str) -> None:
        await self._change("DELETE FROM failures WHERE task_id = ?", task_id)
