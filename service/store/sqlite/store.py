"""The store contract on SQLite. A lock keeps other servers out, so the lease never lapses."""

import asyncio
import math
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from a2ad.core.errors import SetupError
from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import SUBMITTED, WORKING

from ..contract import (
    REVOKE_PAUSE_MS,
    SUSPECT_CRASHES,
    Head,
    Listener,
    Outcome,
    Segment,
    StoredTask,
    TaskFilter,
    TaskRow,
    Write,
    resume_delay_ms,
)
from . import file, reads
from .database import Database, json_list
from .outbox import SqliteOutbox
from .schema import MIGRATIONS
from .upkeep import SqliteUpkeep
from .writes import apply_write

# Past this many bytes, a read or a write would hold up the event loop.
_LARGE = 512 * 1024
_ACTIVE = f"state IN ({SUBMITTED}, {WORKING})"
_OWNED = f"(due_at IS NULL AND {_ACTIVE})"
_NEW_REVISION = "revision = random() & 0x7fffffffffffffff"
_MY_BACKLOG = "due_at IS NOT NULL AND agent IN (SELECT value FROM json_each(:agents))"
_CLAIMABLE = f"""
    SELECT * FROM (
        SELECT id, due_at FROM tasks INDEXED BY tasks_due WHERE {_MY_BACKLOG} AND due_at <= :now
        AND crashes < {SUSPECT_CRASHES} ORDER BY due_at LIMIT :limit
    ) UNION ALL SELECT * FROM (
        SELECT id, due_at FROM tasks INDEXED BY tasks_crashed WHERE {_MY_BACKLOG} AND due_at <= :now
        AND crashes > 0 AND crashes >= {SUSPECT_CRASHES} ORDER BY due_at LIMIT :suspects
    ) ORDER BY due_at LIMIT :limit
"""


class SqliteStore:
    poll_interval = 1.0

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self._agents = json_list([])
        self._held = ExitStack()

    async def open(self, *, serving: bool) -> None:
        try:
            with ExitStack() as held:
                if serving:
                    held.enter_context(file.claim_or_create(self.path))
                elif not self.path.exists():
                    raise SetupError(f"there is no store at {self.path}: name it with --store")
                elif file.check_is_ours(self.path) < len(MIGRATIONS):
                    raise SetupError(f"the store {self.path} is out of date: serve it once first")
                self._db = Database(self.path)
                self._held = held.pop_all()
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(
                f"cannot open the store {self.path} ({cause}): "
                "--store takes a file in a folder that exists and is writable"
            ) from None
        self.outbox = SqliteOutbox(self._db)
        self.upkeep = SqliteUpkeep(self._db)

    async def join(self, skills: Mapping[str, Collection[str]], listener: Listener) -> None:
        self._agents = self.outbox.agents = json_list(list(skills))

        def release_what_the_last_server_held(db: sqlite3.Connection) -> None:
            db.create_function("resume_delay", 1, resume_delay_ms)
            db.execute(
                f"""
                UPDATE tasks
                SET crashes = crashes + 1, due_at = ? + resume_delay(crashes + 1), {_NEW_REVISION}
                WHERE due_at IS NULL AND (agent, caller, state) IN
                    (SELECT agent, caller, state FROM counts WHERE {_ACTIVE} AND tasks > 0)
                """,
                (now_ms(),),
            )
            db.execute("UPDATE webhooks SET held = 0 WHERE held > 0")

        await self._db.write(release_what_the_last_server_held)

    def lease_holds(self) -> bool:
        return True

    async def close(self) -> None:
        with self._held:
            await self._db.close()

    async def backup(self, target: Path) -> None:
        """Write a consistent copy to a new file, without stopping a server that is running."""

        def copy() -> None:
            target.touch(0o600, exist_ok=False)
            try:
                with closing(file.connect(self.path)) as db, closing(file.connect(target)) as to:
                    db.backup(to)
            except BaseException:
                target.unlink()
                raise

        await asyncio.to_thread(copy)

    async def commit(self, writes: Sequence[Write]) -> list[Outcome]:
        now = now_ms()
        return await self._db.write(
            lambda db: [apply_write(db, write, now) for write in writes],
            aside=sum(write.size for write in writes) > _LARGE,
        )

    async def load(self, task_ids: Sequence[str]) -> list[StoredTask]:
        tasks = self._db.read(lambda db: reads.load_tasks(db, task_ids, _LARGE))
        if tasks is None:
            tasks = await self._db.read_aside(lambda db: reads.load_tasks(db, task_ids, math.inf))
        return tasks or []

    async def row(self, task_id: str) -> TaskRow | None:
        found = self._db.first(reads.ROW_BY_ID, (task_id,))
        return TaskRow._make(found) if found else None

    async def records(self, task_id: str) -> dict[str, bytes]:
        query = "SELECT key, value FROM records WHERE task_id = ?"
        return self._db.read(lambda db: dict(db.execute(query, (task_id,))))

    async def read_log(self, task_id: str, after: int, max_bytes: int) -> list[Segment]:
        return self._db.read(lambda db: reads.read_segments(db, task_id, after, max_bytes))

    async def find_receipt(self, key: bytes) -> str | None:
        query = (
            "SELECT id FROM receipts JOIN tasks ON id = task_id WHERE key = ? AND expires_at > ?"
        )
        found = self._db.first(query, (key, now_ms()))
        return found[0] if found else None

    async def heads(self, task_ids: Collection[str]) -> dict[str, Head]:
        query = f"SELECT id, seq, {_OWNED} FROM tasks WHERE id IN (SELECT value FROM json_each(?))"
        rows = self._db.read(lambda db: db.execute(query, (json_list(task_ids),)).fetchall())
        return {task_id: Head(seq, bool(owned)) for task_id, seq, owned in rows}

    async def page(
        self, match: TaskFilter, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        return self._db.read(lambda db: reads.page_rows(db, match, before, limit))

    async def count(self, match: TaskFilter) -> int:
        if match.context_id is None and match.status_since is None:
            return self._db.read(lambda db: reads.count_rows(db, match))
        return await self._db.read_aside(lambda db: reads.count_rows(db, match))

    async def count_unowned(self) -> int:
        query = f"SELECT count(*) FROM tasks INDEXED BY tasks_due WHERE {_MY_BACKLOG}"
        values = {"agents": self._agents}
        return await self._db.read_aside(lambda db: int(db.execute(query, values).fetchone()[0]))

    async def claim(self, limit: int, *, suspect: bool) -> list[TaskRow]:
        values = {"agents": self._agents, "now": now_ms(), "limit": limit, "suspects": suspect}
        take = f"UPDATE tasks SET due_at = NULL, {_NEW_REVISION} WHERE id = ? RETURNING {reads.ROW}"
        if not self._db.read(lambda db: db.execute(_CLAIMABLE, values).fetchall()):
            return []
        return await self._db.write(
            lambda db: [
                TaskRow._make(db.execute(take, (task_id,)).fetchall()[0])
                for task_id, _ in db.execute(_CLAIMABLE, values).fetchall()
            ]
        )

    async def revoke(self, task_id: str) -> None:
        query = f"UPDATE tasks SET due_at = ?, {_NEW_REVISION} WHERE id = ? AND {_OWNED}"
        await self._db.write(lambda db: db.execute(query, (now_ms() + REVOKE_PAUSE_MS, task_id)))
