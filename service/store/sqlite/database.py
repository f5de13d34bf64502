"""Transactions on the file, and which thread each part of them runs on.

sqlite3 gives up the GIL at every statement, and a thread then waits milliseconds to get it back
from a busy event loop. So short statements run on the loop, where they cost microseconds. What can
take long goes to a thread: every COMMIT, which waits for the disk, and whatever is marked `aside`.
"""

import asyncio
import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import orjson

from ..contract import LARGE_BYTES, StoreUnavailable
from .file import connect

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

log = logging.getLogger("a2ad.store")

_BUSY_PAUSE = 0.005
_BUSY_TRIES = 1000


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = connect(path)
        self._writer.execute("PRAGMA busy_timeout = 0")
        self._reader = connect(path)
        self._aside_reader = connect(path)
        self._large_reader = connect(path)
        self._write_thread = ThreadPoolExecutor(1, "a2ad-commit")
        self._read_thread = ThreadPoolExecutor(1, "a2ad-read")
        self._large_read_thread = ThreadPoolExecutor(1, "a2ad-large-read")
        self._write_turn = asyncio.Lock()
        self._large_turn = asyncio.Lock()
        self._open = True

    def read(self, work: Work[T]) -> T:
        self._check_open()
        return _read(self._reader, work)

    def first(self, query: str, values: tuple[object, ...]) -> Any:
        """The only row of one statement, or None. That needs no transaction around it."""
        self._check_open()
        try:
            return self._reader.execute(query, values).fetchone()
        except sqlite3.OperationalError as error:
            raise _unavailable(error) from error

    async def read_aside(self, work: Work[T]) -> T:
        self._check_open()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._read_thread, _read, self._aside_reader, work)

    async def read_large(self, work: Work[T]) -> T:
        self._check_open()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._large_read_thread, _read, self._large_reader, work)

    async def write(self, work: Work[T], *, aside: bool = False, size: int = 0) -> T:
        """`size` is the bytes that it stores. Large writes take turns, with small ones between."""
        if size <= LARGE_BYTES:
            return await self._write(work, aside)

        def if_there_is_room(db: sqlite3.Connection) -> T:
            self._check_room(db, size)
            return work(db)

        async with self._large_turn:
            return await self._write(if_there_is_room, aside=True)

    def _check_room(self, db: sqlite3.Connection, size: int) -> None:
        """A write goes to the log, and from there to the file, so it needs its room twice.

        Trying is no way to find out: a log that has filled the disk can never be emptied.
        """
        page, pages, free_pages = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_size", "page_count", "freelist_count")
        )
        size += size // 50  # For the pages' headers.
        growth = pages * page + max(0, size - free_pages * page) - self._path.stat().st_size
        if (needed := size + growth + LARGE_BYTES) > (free := shutil.disk_usage(self._path).free):
            raise _unavailable(f"a write needs {needed} bytes of the disk, which has {free} free")

    async def _write(self, work: Work[T], aside: bool) -> T:
        await self._write_turn.acquire()
        try:
            self._check_open()
            await self._begin()
            if not aside:
                result = self._in_transaction(work)
                work = lambda db: result  # noqa: E731
            loop = asyncio.get_running_loop()
            commit = loop.run_in_executor(self._write_thread, self._finish, work)
        except BaseException:
            self._write_turn.release()
            raise
        # The connection stays taken until the thread is done, even if this caller is cancelled.
        commit.add_done_callback(lambda _: self._write_turn.release())
        return await asyncio.shield(commit)

    async def _begin(self) -> None:
        """Wait, without blocking the loop, for an operator's command to finish its own write."""
        for _ in range(_BUSY_TRIES):
            try:
                self._writer.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                    raise _unavailable(error) from error
            await asyncio.sleep(_BUSY_PAUSE)
        raise _unavailable("another process holds its write lock")

    def _finish(self, work: Work[T]) -> T:
        result = self._in_transaction(work)
        self._in_transaction(sqlite3.Connection.commit)
        return result

    def _in_transaction(self, work: Work[T]) -> T:
        try:
            return work(self._writer)
        except BaseException as error:
            self._writer.rollback()
            if isinstance(error, sqlite3.OperationalError):
                raise _unavailable(error) from error
            raise

    def _check_open(self) -> None:
        """A call's handler can outlive its port, since grpcio does not wait for it."""
        if not self._open:
            raise StoreUnavailable("it is closed")

    async def close(self) -> None:
        async with self._write_turn:
            if self._open:
                self._open = False
                # Here on the loop, which uses it: closing it under a statement kills the process.
                self._reader.close()
                await asyncio.get_running_loop().run_in_executor(self._write_thread, self._close)
        self._write_thread.shutdown()

    def _close(self) -> None:
        self._read_thread.shutdown()
        self._large_read_thread.shutdown()
        for db in (self._aside_reader, self._large_reader, self._writer):
            db.close()


def _read(db: sqlite3.Connection, work: Work[T]) -> T:
    try:
        db.execute("BEGIN")
        try:
            return work(db)
        finally:
            db.rollback()
    except sqlite3.OperationalError as error:
        raise _unavailable(error) from error


def _unavailable(cause: object) -> StoreUnavailable:
    log.error("The SQLite store failed: %s", cause)
    return StoreUnavailable(str(cause))


def json_list(items: Iterable[object]) -> str:
    """Binds a collection to one parameter, for `IN (SELECT value FROM json_each(?))`."""
    return orjson.dumps(list(items)).decode()
