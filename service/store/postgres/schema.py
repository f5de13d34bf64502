"""Creates and migrates the `a2ad` schema. Files in migrations/ are never changed once released."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files

from a2ad.core.errors import SetupError

from ..sealing.contract import keys_are_needed
from .database import CANNOT_CONNECT, PLANNER, Connection, Route, describe

# Each entry is a version: its files, in order.
MIGRATIONS = [
    ("1_tables.sql", "1_writes.sql", "1_leases.sql"),
    ("2_lanes.sql", "2_operations.sql", "2_queues.sql", "2_clocks.sql", "2_sealing.sql"),
]
OLDEST_SERVER = 14

# Functions carry the planner's settings themselves, for sessions that belong to a pooler.
_PIN_PLANS = f"""
    DO $$ DECLARE name regprocedure; BEGIN
        FOR name IN
            SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
            WHERE p.pronamespace = 'a2ad'::regnamespace AND l.lanname = 'plpgsql'
        LOOP
            EXECUTE 'ALTER FUNCTION ' || name || ' SET work_mem = 65536
                {" ".join(f"SET {name} = {value}" for name, value in PLANNER.items())}';
        END LOOP;
    END $$
"""
_RELATIONS = """
    SELECT c.relname, obj_description(c.oid, 'pg_class') FROM pg_namespace n
    LEFT JOIN pg_class c ON c.relnamespace = n.oid WHERE n.nspname = 'a2ad'
"""
# As in `a2ad.reap`, a lease runs from the database's start if that is later.
_LONGEST_LIVE_LEASE = """
    SELECT max(lease_ms) / 1000.0 FROM a2ad.nodes WHERE a2ad.now_ms() <= lease_ms
        + greatest(renewed_at, extract(epoch FROM pg_postmaster_start_time()) * 1000)
"""
_MISSING_RIGHT = """
    SELECT needed || ' on a2ad.' || relname
    FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) needed
    WHERE relnamespace = 'a2ad'::regnamespace AND relkind = 'r' AND relname <> 'version'
        AND NOT has_table_privilege(oid, needed)
    ORDER BY relname LIMIT 1
"""
_LOOK_AGAIN_SECONDS = 0.2
_MARK = "The version of the a2ad schema"


async def check_exists(route: Route) -> None:
    """Of any version."""
    async with _connected(route) as connection:
        if ("version", _MARK) not in map(tuple, await connection.fetch(_RELATIONS)):
            raise _no_store(route)


def _no_store(route: Route) -> SetupError:
    return SetupError(f"there is no store at {route.address}: name it with --store")


async def prepare(route: Route, *, create: bool, may_be_sealed: bool = False) -> None:
    """Bring the schema to this version. Without `create`, only check that it is there."""
    async with _connected(route) as connection:
        await _check_server(connection, route)
        await _migrate_once_alone(connection, route, create)
        if create and (lacking := await connection.fetchval(_MISSING_RIGHT)):
            raise SetupError(f"cannot use {route.address}: the role lacks the right to {lacking}")
        if not may_be_sealed and await connection.fetchval("SELECT true FROM a2ad.keyring"):
            raise keys_are_needed()


@asynccontextmanager
async def _connected(route: Route) -> AsyncIterator[Connection]:
    try:
        connection = await route.connect()
        try:
            yield connection
        finally:
            connection.terminate()
    except CANNOT_CONNECT as error:
        raise SetupError(f"cannot set up {route.address}: {describe(error)}") from None


async def _check_server(connection: Connection, route: Route) -> None:
    if connection.get_server_version().major < OLDEST_SERVER:
        raise SetupError(f"{route.address} is too old: a2ad needs version {OLDEST_SERVER} or later")
    needed = {
        "server_encoding": "UTF8",
        "transaction_isolation": "read committed",
    }
    for name, value in needed.items():
        found = await connection.fetchval("SELECT current_setting($1)", name)
        if found != value:
            raise SetupError(f"{route.address} has {name} '{found}'; a2ad needs '{value}'")


async def _migrate_once_alone(connection: Connection, route: Route, create: bool) -> None:
    """Two formats do not run side by side, so replicas of the older one get a lease to lapse."""
    if not await once_alone(connection, partial(_migrate, connection, route, create)):
        raise SetupError(
            f"{route.address} is in use by replicas of an older a2ad, which cannot run beside "
            "this one: stop them all, and then start this one"
        )


async def once_alone(
    connection: Connection, attempt: Callable[[], Awaitable[float | None]]
) -> bool:
    """Repeat a transaction while it returns the lease of a live node. False if that is renewed."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        # Behind a pooler, only a transaction keeps the lock and the work in one session.
        async with connection.transaction():
            if (lease := await attempt()) is None:
                return True
        if waited > lease + _LOOK_AGAIN_SECONDS:
            return False
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)


async def remove_dead_nodes(connection: Connection) -> float | None:
    """None may join during this transaction. If one is alive, returns the seconds of its lease."""
    await connection.execute("LOCK a2ad.nodes IN EXCLUSIVE MODE")
    if lease := await connection.fetchval(_LONGEST_LIVE_LEASE):
        return float(lease)
    await connection.execute("DELETE FROM a2ad.nodes")
    return None


async def _migrate(connection: Connection, route: Route, create: bool) -> float | None:
    """If older replicas are alive, this changes nothing and returns the seconds of their lease."""
    await connection.execute(
        "SET LOCAL idle_in_transaction_session_timeout = '10s';"
        "SELECT pg_advisory_xact_lock(hashtext('a2ad'), hashtext('migrate'))"
    )
    relations = {row[0]: row[1] for row in await connection.fetch(_RELATIONS)}
    version = 0
    if relations.get("version") == _MARK:
        version = await connection.fetchval("SELECT number FROM a2ad.version")
    elif any(relations):
        raise SetupError(
            f"{route.address} has a schema named a2ad that a2ad did not make; use another database"
        )
    if version == len(MIGRATIONS):
        return None
    if version > len(MIGRATIONS):
        raise SetupError(
            f"{route.address} has schema version {version}, and this a2ad knows up to "
            f"{len(MIGRATIONS)}; upgrade a2ad"
        )
    if not create:
        outdated = SetupError(f"the store at {route.address} is out of date: serve it once first")
        raise outdated if version else _no_store(route)

    if not relations:
        await connection.execute("CREATE SCHEMA a2ad")
    if version == 0:
        await connection.execute(
            "CREATE TABLE a2ad.version (number integer PRIMARY KEY);"
            f"COMMENT ON TABLE a2ad.version IS '{_MARK}'; INSERT INTO a2ad.version VALUES (0)"
        )
    elif lease := await remove_dead_nodes(connection):
        return lease
    for names in MIGRATIONS[version:]:
        for name in names:
            await connection.execute((files(__package__) / "migrations" / name).read_text())
    await connection.execute(_PIN_PLANS)
    await connection.execute("UPDATE a2ad.version SET number = $1", len(MIGRATIONS))
    return None
