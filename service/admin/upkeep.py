"""Erasing one caller's data, and copying or sealing a store."""

import asyncio
import sqlite3
import time
from pathlib import Path

from a2ad.core.errors import SetupError

from ..store import bare_store_at
from ..store.contract import Store
from ..store.sealing import keyring
from ..store.sealing.keys import Keys
from ..store.sqlite import SqliteStore, file

_BATCH = 200


async def purge(store: Store, caller: str) -> int:
    """Delete every task of this caller, with all that belongs to it. Returns how many."""
    total = 0
    while True:
        began = time.monotonic()
        removed = await store.upkeep.purge(caller, _BATCH)
        if not removed:
            return total
        total += removed
        # Servers get the store for at least half of the time.
        await asyncio.sleep(time.monotonic() - began)


def backup(store: Store, target: Path) -> None:
    """`store` is not open, so that one of an earlier format can be copied before its upgrade."""
    if not isinstance(store, SqliteStore):
        raise SetupError("backup copies a SQLite store; for PostgreSQL, use pg_dump --schema a2ad")
    try:
        file.backup(store.path, target)
    except FileExistsError:
        raise SetupError(f"{target} exists, and is left as it is: name a new file") from None
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot write {target} ({cause})") from None


async def seal(location: str, keys: Keys, progress: keyring.Progress) -> None:
    """It opens the store as a server does, which keeps servers out and upgrades its format."""
    store = bare_store_at(location, may_be_sealed=True)
    await store.check_exists()
    await store.open(serving=True)
    try:
        await keyring.seal(store, keys, progress)
    finally:
        await store.close()


async def rewrap(location: str, keys: Keys) -> None:
    store = bare_store_at(location, may_be_sealed=True)
    await store.open(serving=False)
    try:
        await keyring.rewrap(store, keys)
    finally:
        await store.close()
