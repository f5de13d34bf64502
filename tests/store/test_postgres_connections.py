"""Connections that are abandoned, go silent, or lead to a server that is no longer the primary."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest

from a2ad.service.store.contract import StoreUnavailable
from a2ad.service.store.postgres import PostgresStore, pool
from a2ad.service.store.postgres.address import Address
from a2ad.service.store.postgres.database import Route
from a2ad.service.store.postgres.pool import Lookout, Pool
from a2ad.service.store.retry import retry
from tests.store.kit import add
from tests.store.test_postgres_setup import refusal
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

BACKENDS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE application_name = 'a2ad' AND datname = current_database()
"""
WAITING = f"{BACKENDS} AND wait_event_type = 'Lock'"


@pytest.fixture
async def sql(postgres_url):
    connection = await asyncpg.connect(postgres_url)
    yield connection
    await connection.close()


@pytest.fixture
def open_pool(stack, monkeypatch):
    monkeypatch.setattr(pool, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(pool, "CANCEL_SECONDS", 60)

    async def open_pool(url, size, *, pooled=False, **options):
        route = Route(Address(url), pooled=pooled)
        stack.callback((lookout := Lookout(route)).close)
        stack.callback((opened := Pool(route, size, lookout, **options)).close)
        return opened

    return open_pool


async def test_an_abandoned_read_is_cancelled_and_keeps_its_connection(
    open_pool, postgres_url, sql, monkeypatch
):
    monkeypatch.setattr(pool, "QUIET_SECONDS", 60)
    reads = await open_pool(postgres_url, 1)
    backend = await reads.value("SELECT pg_backend_pid()")
    await sql.execute("SELECT pg_advisory_lock(1)")
    for _ in range(3):
        read = asyncio.ensure_future(reads.fetch("SELECT pg_advisory_xact_lock(1)"))
        await eventually(lambda: sql.fetchval(WAITING))
        read.cancel()
        assert await reads.value("SELECT pg_backend_pid()") == backend
        assert await sql.fetchval(WAITING) == 0


async def test_a_write_that_runs_out_of_time_is_cancelled(open_pool, postgres_url, sql):
    writes = await open_pool(postgres_url, 1, writes=True, timeout=1)
    await retry(lambda: writes.fetch("SELECT"))
    await sql.execute("SELECT pg_advisory_lock(1)")
    with pytest.raises(StoreUnavailable):
        await writes.fetch("SELECT pg_advisory_xact_lock(1)")
    await eventually(lambda: sql.fetchval(f"SELECT ({WAITING}) = 0"))


@pytest.mark.parametrize("pooled", [False, True])
async def test_silent_connections_are_replaced_and_slow_ones_are_not(
    join, open_pool, postgres, postgres_url, pooled
):
    await (await join(PostgresStore(postgres_url))).close()
    async with Proxy(postgres.port) as link:
        url = postgres_url.replace(f":{postgres.port}/", f":{link.port}/")
        reads = await open_pool(url, 3, pooled=pooled, timeout=3600)
        slow = "SELECT pg_backend_pid() FROM pg_sleep(0.6)"
        before = await asyncio.gather(*(retry(lambda: reads.value(slow)) for _ in range(3)))
        link.silence()
        with pytest.raises(StoreUnavailable) as silence:
            await reads.fetch("SELECT")
        assert "silent" in silence.value.cause
        assert await retry(lambda: reads.value("SELECT pg_backend_pid()")) not in before


async def test_a_commit_that_waits_for_its_standby_is_never_cancelled(open_pool, private_postgres):
    url = private_postgres.url("postgres")
    private_postgres.sql(url, "CREATE TABLE notes ()")
    writes = await open_pool(url, 1, writes=True, timeout=0.5)
    private_postgres.configure(synchronous_standby_names="absent")

    async def is_held_up():
        private_postgres.sql(url, "SET synchronous_commit = local; DELETE FROM notes")
        with suppress(StoreUnavailable):
            await writes.fetch("INSERT INTO notes DEFAULT VALUES")
        return private_postgres.sql(url, f"{BACKENDS} AND wait_event = 'SyncRep'") == "1"

    await eventually(is_held_up)
    with pytest.raises(StoreUnavailable):
        await writes.fetch("SELECT")
    assert private_postgres.sql(url, "SELECT count(*) FROM notes") == "0"
    private_postgres.configure(synchronous_standby_names="")
    assert await retry(lambda: writes.value("SELECT count(*) FROM notes")) == 1


@pytest.mark.interop
@pytest.mark.parametrize("pooled", [False, True])
async def test_nor_is_it_if_its_caller_leaves(
    join, leave, open_pool, private_postgres, pooled, monkeypatch
):
    """Neither a pooler nor a server that refuses connections says what the statement is doing."""
    url = private_postgres.new_database()
    await leave(await join(PostgresStore(url)))
    writes = await open_pool(url, 1, pooled=pooled, writes=True)
    await writes.fetch("CREATE TABLE notes ()")
    monkeypatch.setattr(pool, "QUIET_SECONDS", 1)
    sql = await asyncpg.connect(url)
    if not pooled:
        closing = f"ALTER DATABASE {url.rpartition('/')[2]} ALLOW_CONNECTIONS false"
        private_postgres.sql(private_postgres.url("postgres"), closing)
    private_postgres.configure(synchronous_standby_names="absent")

    async def is_held_up():
        await sql.execute("SET synchronous_commit = local; DELETE FROM notes")
        write = asyncio.ensure_future(writes.fetch("INSERT INTO notes DEFAULT VALUES"))
        await asyncio.wait([write], timeout=0.05)
        write.cancel()
        return await sql.fetchval(f"{BACKENDS} AND wait_event = 'SyncRep'")

    await eventually(is_held_up)
    following = asyncio.ensure_future(writes.value("SELECT count(*) FROM notes"))
    await asyncio.wait([following], timeout=1.5)
    assert await sql.fetchval("SELECT count(*) FROM notes") == 0
    await sql.close()
    private_postgres.configure(synchronous_standby_names="")
    assert await following == 1


async def test_only_a_server_that_takes_writes_is_used(join, nodes, leave, private_postgres):
    old, url = private_postgres, private_postgres.new_database()
    with Postgres(standby_of=url) as new:
        assert "standby" in await refusal(url.replace(f":{old.port}/", f":{new.port}/"))
        store = await join(PostgresStore(url.replace("@", f"@127.0.0.1:{new.port},")))
        row = await add(store)
        assert await store.row(row.id) == row

        on_new = new.url(url.rpartition("/")[2])
        position = old.sql(url, "SELECT pg_current_wal_lsn()")
        caught_up = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
        await eventually(lambda: new.sql(new.url("postgres"), caught_up) == "t")
        # The old one stays up, and so do the connections to it.
        old.configure(default_transaction_read_only="on")
        await asyncio.to_thread(new.promote)
        later = await add(await join(PostgresStore(on_new)))

        await eventually(lambda: retry(lambda: store.row(later.id)))
        await retry(lambda: add(store))
        for node in nodes[:]:
            await leave(node)
