"""Opening the file: whose it is, who else serves it, and which version it has."""

import fcntl
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from a2ad.core.errors import SetupError

from ... import forks
from .schema import APPLICATION_ID, MIGRATIONS

# 3.35 brought RETURNING, MATERIALIZED and ON CONFLICT without a target, and its patches mend them.
OLDEST_SQLITE = (3, 35, 5)


def check_library() -> None:
    """Python uses the system's SQLite, which may be too old for the store's statements."""
    advice = (
        "use a Python that brings its own, as those of uv and conda do, or --store postgresql://..."
    )
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise SetupError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and a2ad needs "
            f"{'.'.join(map(str, OLDEST_SQLITE))} or later: {advice}"
        )
    # Before 3.38, a build had to ask for them.
    with closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:
            raise SetupError(f"this Python's SQLite lacks the JSON functions: {advice}") from None


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.executescript(
        """
        PRAGMA synchronous = FULL;
        PRAGMA fullfsync = ON;
        PRAGMA temp_store = MEMORY;
        PRAGMA secure_delete = ON;
        PRAGMA cache_size = -8192;
        PRAGMA wal_autocheckpoint = 4000;
        PRAGMA journal_size_limit = 67108864;
        """
    )
    return db


def claim_or_create(path: Path) -> IO[bytes]:
    """Take the one server's lock on the store, and bring its schema up to date."""
    check_library()
    if path.exists():
        check_is_ours(path)
    lock = path.with_name(path.name + ".lock").open("ab")
    forks.withhold_file(lock.fileno())
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"the store {path} is in use by another server: stop it, or choose another --store"
            ) from None
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        _migrate(path)
    except BaseException:
        lock.close()
        raise
    return lock


def check_exists(path: Path) -> None:
    """An empty file is none yet, though a server would make it one."""
    if not (path.is_file() and path.stat().st_size):
        raise SetupError(f"there is no store at {path}: name it with --store")


def check_is_ours(path: Path) -> int:
    """Return the file's version. Nothing is written, not even a journal beside it."""
    check_library()
    foreign = SetupError(f"{path} is not an a2ad store: choose another --store")
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        try:
            # Until a checkpoint is over, the header counts pages that only the log has. Without
            # this, SQLite takes that for damage. The file is still only read.
            db.execute("PRAGMA writable_schema = ON")
            if path.stat().st_size and _pragma(db, "application_id") != APPLICATION_ID:
                raise foreign
            return _version(db, path)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            raise


def backup(path: Path, target: Path) -> None:
    """Copy a store of any format to a new file, as of one moment, even while it is served."""
    check_exists(path)
    check_is_ours(path)
    target.touch(0o600, exist_ok=False)
    try:
        with closing(connect(path)) as db, closing(connect(target)) as copy:
            db.backup(copy)
    except BaseException:
        target.unlink()
        raise


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _version(db: sqlite3.Connection, path: Path) -> int:
    version = _pragma(db, "user_version")
    if version > len(MIGRATIONS):
        raise SetupError(f"the store {path} was written by a newer a2ad: upgrade a2ad")
    return version


def _migrate(path: Path) -> None:
    with closing(connect(path)) as db:
        for version in range(_version(db, path), len(MIGRATIONS)):
            # The checkpoint puts the new version where `check_is_ours` can see it.
            db.executescript(
                f"""
                BEGIN IMMEDIATE;
                {MIGRATIONS[version]}
                PRAGMA application_id = {APPLICATION_ID};
                PRAGMA user_version = {version + 1};
                COMMIT;
                PRAGMA wal_checkpoint(TRUNCATE);
                """
            )
        db.execute("PRAGMA journal_mode = WAL")
