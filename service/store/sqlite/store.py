"""The store contract on SQLite. A lock keeps other servers out, so the lease never lapses."""

import math
import sqlite3
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from a2ad.core.errors import SetupError
from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import TERMINAL

from ..contract import (
    ANY_SIZE,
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
    resume_delay_ms,
)
from ..sealing.contract import Keyring, keys_are_needed, sealing_failed
from . import file, lanes, queues, reads
from .database import Database, Work, json_list
from .outbox import SqliteOutbox
from .schema import MIGRATIONS
from .sealing import SqliteRewriter, read_keyring
from .upkeep import SqliteUpkeep
from .writes import COUNT_SIGNAL, NEW_REVISION, apply_signal, apply_write, change_memory

T = TypeVar("T")

# Past this many bytes, a read or a write would hold up the event loop.
_LARGE = 512 * 1024
_FEW_QUEUES = 100
_UNOWNED = f"owned = 0, executing = 0, revision = {NEW_REVISION}"
_RELEASE = f"""
    UPDATE tasks SET {_UNOWNED}, crashes = crashes + executing,
        due_at = ifnull(? + nullif(executing * resume_delay(crashes + 1), 0), 0)
    WHERE owned AND
"""
_ACTIVE = "(agent, caller, state) IN (SELECT agent, caller, state FROM counts WHERE state <= 2)"


class SqliteStore:
    poll_interval = 1.0

    def __init__(self, path: str | Path, *, may_be_sealed: bool = False) -> None:
        self._may_be_sealed = may_be_sealed
        self.path = Path(path).expanduser().resolve()
        self._agents = json_list([])
        self._tenants: set[str] = set()
        self._listener: Listener | None = None
        self._held = ExitStack()

    async def check_exists(self) -> None:
        file.check_exists(self.path)

    async def open(self, *, serving: bool) -> None:
        try:
            with ExitStack() as held:
                if serving:
                    held.enter_context(file.claim_or_create(self.path))
                else:
                    file.check_exists(self.path)
                    if file.check_is_ours(self.path) < len(MIGRATIONS):
                        raise SetupError(
                            f"the store {self.path} is out of date: serve it once first"
                        )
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
        if not self._may_be_sealed and await self.keyring():
            await self.close()
            raise keys_are_needed()

    async def keyring(self) -> Keyring | None:
        return self._db.read(read_keyring)

    @asynccontextmanager
    async def rewriter(self) -> AsyncIterator[SqliteRewriter]:
        try:
            yield SqliteRewriter(self._db, self.path)
        except (StoreUnavailable, sqlite3.Error) as error:
            raise sealing_failed(getattr(error, "cause", error)) from None

    async def join(
        self, skills: Mapping[str, Collection[str]], tags: Collection[str], listener: Listener
    ) -> None:
        self._agents = self.outbox.agents = json_list(list(skills))
        self._tenants, self._listener = set(skills), listener

        def release_what_the_last_server_held(db: sqlite3.Connection) -> list[tuple[str, str]]:
            db.create_function("resume_delay", 1, resume_delay_ms)
            orphans: list[tuple[str, str]] = []
            for condition in (_ACTIVE, "state > 2"):
                orphans += db.execute(f"{_RELEASE} {condition} RETURNING agent, skill", (now_ms(),))
            db.execute("UPDATE webhooks SET held = 0 WHERE held > 0")
            db.execute("DELETE FROM places WHERE token IS NOT NULL")
            return orphans

        listener.tasks_orphaned(await self._db.write(release_what_the_last_server_held))

    async def report(self, about: bytes) -> None:
        query = "REPLACE INTO nodes VALUES (1, ?, ?)"
        await self._db.write(lambda db: db.execute(query, (about, now_ms())))

    async def paused(self) -> set[str]:
        return self._db.read(
            lambda db: {name for (name,) in db.execute("SELECT agent FROM paused")}
        )

    async def other_node_has(self, tag: str) -> bool:
        return False

    def lease_holds(self) -> bool:
        return True

    async def close(self) -> None:
        with self._held:
            if self._listener:
                self._listener = None
                with suppress(StoreUnavailable):
                    await self._db.write(lambda db: db.execute("DELETE FROM nodes"))
            await self._db.close()

    async def commit(self, writes: Sequence[Write]) -> list[WriteResult]:
        now, sizes = now_ms(), [write.size for write in writes]
        results = await self._db.write(
            lambda db: [apply_write(db, write, now) for write in writes],
            aside=sum(sizes) > _LARGE,
            size=max(sizes, default=0),
        )
        if self._listener and any(write.places for write in writes):
            self._listener.lanes_changed()
        return results

    async def probe(self, task_id: str, revision: int) -> bool:
        def write_in_vain(db: sqlite3.Connection) -> bool:
            db.execute("REPLACE INTO records VALUES ('', '', zeroblob(?))", (LARGE_BYTES,))
            db.execute("DELETE FROM records WHERE task_id = ''")
            query = "SELECT 1 FROM tasks WHERE id = ? AND revision = ?"
            return db.execute(query, (task_id, revision)).fetchone() is not None

        return await self._db.write(write_in_vain, size=LARGE_BYTES + 1)

    async def signal(self, signal: Signal) -> WriteResult:
        size = len(signal.value)
        return await self._db.write(
            lambda db: apply_signal(db, signal, now_ms()), aside=size > _LARGE, size=size
        )

    async def load(self, task_ids: Sequence[str], largest: int = ANY_SIZE) -> list[StoredTask]:
        def read(budget: float) -> "Work[list[StoredTask] | None]":
            return lambda db: reads.load_tasks(db, task_ids, largest, budget)

        tasks = self._db.read(read(_LARGE))
        if tasks is None:
            tasks = await self._db.read_large(read(math.inf))
        return tasks or []

    async def row(self, task_id: str) -> TaskRow | None:
        found = self._db.first(reads.ROW_BY_ID, (task_id,))
        return TaskRow._make(found) if found else None

    async def records(self, task_id: str) -> dict[str, bytes]:
        query = "SELECT key, value FROM records WHERE task_id = ?"
        return await self._read_of(task_id, lambda db: dict(db.execute(query, (task_id,))))

    async def operations(self, task_id: str, *, owed: bool = False) -> list[OperationRow]:
        query = f"SELECT {', '.join(OperationRow._fields)} FROM operations WHERE task_id = ?"
        query += " AND owed" * owed
        return await self._read_of(
            task_id, lambda db: list(map(OperationRow._make, db.execute(query, (task_id,))))
        )

    async def _read_of(self, task_id: str, work: Work[T]) -> T:
        query = "SELECT 1 FROM tasks WHERE id = ? AND size > ?"
        is_large = self._db.first(query, (task_id, _LARGE))
        return await self._db.read_large(work) if is_large else self._db.read(work)

    async def memory(self, row: TaskRow) -> dict[str, bytes]:
        return self._memory((row.context_id, row.agent, row.caller))

    async def notes(self, owner: str) -> dict[str, bytes]:
        return self._memory(("", owner, ""))

    def _memory(self, whose: tuple[str, str, str]) -> dict[str, bytes]:
        query = "SELECT key, value FROM memory WHERE (context_id, agent, caller) = (?, ?, ?)"
        return self._db.read(lambda db: dict(db.execute(query, whose)))

    async def set_note(self, owner: str, key: str, value: bytes | None) -> None:
        await self._db.write(lambda db: change_memory(db, ("", owner, ""), {key: value}))

    async def read_log(self, task_id: str, after: int, max_bytes: int) -> list[Segment]:
        def read(largest: float) -> "Work[list[Segment] | None]":
            return lambda db: reads.read_segments(db, task_id, after, max_bytes, largest)

        segments = self._db.read(read(LARGE_BYTES))
        if segments is None:
            segments = await self._db.read_large(read(math.inf))
        return segments or []

    async def find_receipt(self, key: bytes) -> str | None:
        query = (
            "SELECT id FROM receipts JOIN tasks ON id = task_id WHERE key = ? AND expires_at > ?"
        )
        found = self._db.first(query, (key, now_ms()))
        return found[0] if found else None

    async def find_token(self, token_hash: bytes) -> str | None:
        found = self._db.first("SELECT task_id FROM tokens WHERE hash = ?", (token_hash,))
        return found[0] if found else None

    async def heads(self, task_ids: Collection[str]) -> dict[str, Head]:
        query = """
            SELECT id, seq, owned, signals, state FROM tasks
            WHERE id IN (SELECT value FROM json_each(?))
        """
        rows = self._db.read(lambda db: db.execute(query, (json_list(task_ids),)).fetchall())
        return {
            task_id: Head(seq, bool(owned), signals, state in TERMINAL)
            for task_id, seq, owned, signals, state in rows
        }

    async def owned(self) -> dict[str, int]:
        mine = "SELECT id, revision FROM tasks WHERE owned AND"
        query = f"{mine} {_ACTIVE} UNION ALL {mine} state > 2"
        return await self._db.read_aside(lambda db: dict(db.execute(query)))

    async def page(
        self, match: TaskFilter, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        return self._db.read(lambda db: reads.page_rows(db, match, before, limit))

    async def count(self, match: TaskFilter) -> int:
        if match.context_id is None and match.status_since is None:
            return self._db.read(lambda db: reads.count_rows(db, match))
        return await self._db.read_aside(lambda db: reads.count_rows(db, match))

    async def count_queued(self) -> dict[tuple[str, str], int]:
        return await self._db.read_aside(lambda db: queues.count(db, self._agents))

    async def queues(self, most: int) -> dict[Queue, int]:
        if self._db.read(lambda db: queues.any_has_come_due(db, now_ms())):
            await self._db.write(lambda db: queues.queue_those_due(db, now_ms()))
        found = self._db.read(lambda db: queues.lengths(db, most, _FEW_QUEUES))
        if found is None:
            found = await self._db.read_aside(lambda db: queues.lengths(db, most, math.inf))
        return {queue: n for queue, n in (found or {}).items() if queue.agent in self._tenants}

    async def claim(self, unfinished: Mapping[Queue, int], ended: int) -> list[TaskRow]:
        def owing(db: sqlite3.Connection) -> list[tuple[str]]:
            return queues.ended_and_due(db, self._agents, now_ms(), ended)

        if not unfinished and len(self._db.read(owing)) == 0:
            return []
        return await self._db.write(lambda db: queues.claim(db, unfinished, owing(db)))

    async def grant(self, given_back: Collection[int], widths: Mapping[bytes, int]) -> Grants:
        def grant(db: sqlite3.Connection) -> Grants:
            grants = lanes.grant(db, self._agents, given_back, widths)
            db.executemany(COUNT_SIGNAL, [(task_id,) for task_id in grants.task_ids])
            return grants

        if not (given_back or widths or self._db.read(lanes.have_changed)):
            return Grants((), unfinished=False)
        return await self._db.write(grant)

    async def drop_stranded(self) -> None:
        if found := await self._db.read_aside(lambda db: lanes.stranded(db, self._agents)):
            await self._db.write(lambda db: lanes.drop_if_stranded(db, self._agents, found))

    async def taken(self) -> set[int]:
        query = "SELECT token FROM places WHERE token IS NOT NULL"
        return await self._db.read_aside(lambda db: {token for (token,) in db.execute(query)})

    async def granted(self, task_id: str) -> set[str]:
        query = "SELECT key FROM places WHERE task_id = ? AND turn = 0 AND token IS NULL"
        return self._db.read(lambda db: {key for (key,) in db.execute(query, (task_id,))})

    async def line(self, lane: bytes, limit: int) -> list[str]:
        query = "SELECT task_id FROM places WHERE lane = ? ORDER BY turn, id LIMIT ?"
        return self._db.read(lambda db: [task for (task,) in db.execute(query, (lane, limit))])

    async def held(self) -> list[tuple[str, int]]:
        query = """
            SELECT id, held_at FROM tasks INDEXED BY tasks_held
            WHERE held_at > 0 AND agent IN (SELECT value FROM json_each(?))
        """
        return await self._db.read_aside(lambda db: db.execute(query, (self._agents,)).fetchall())

    async def revoke(self, task_id: str) -> None:
        query = f"UPDATE tasks SET {_UNOWNED}, due_at = ? WHERE id = ? AND owned"
        await self._db.write(lambda db: db.execute(query, (now_ms() + REVOKE_PAUSE_MS, task_id)))
