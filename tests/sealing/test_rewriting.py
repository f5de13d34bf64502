"""Sealing a store of many rows and large ones, and keeping replicas out of it meanwhile."""

import asyncio
import hashlib
import os

import pytest

from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import STATES
from a2ad.service.store import store_at
from a2ad.service.store.contract import Place, PlaceChanges, Signal, WriteResult
from a2ad.service.store.postgres import sealing
from tests.store.kit import SKILLS, Heard, add, create, ids, operation, receipt, update, written
from tests.support.durable import both_stores, on_postgres
from tests.support.leases import MANUAL_LEASE, shorten_wait_for
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import Postgres
from tests.support.sealing import shown
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop


@pytest.fixture
def opened(stack, store):
    async def opened(*keys, location=store):
        node = store_at(location, keys=keys, lease=MANUAL_LEASE)
        await node.open(serving=True)
        stack.push_async_callback(node.close)
        return node

    return opened


@both_stores
async def test_every_row_is_sealed(opened, store, command, key, next_key):
    node = await opened()
    await node.join(SKILLS, [], Heard())
    receipts = [receipt(os.urandom(16)) for _ in range(3000)]
    writes = [create(owned=False, receipt=each, origin=b"plain origin") for each in receipts]
    assert set(await node.commit(writes)) == {WriteResult.WRITTEN}
    rows = [write.row for write in writes]
    for _ in range(3):
        large = update(await add(node), owned=False, body=b"plain body" * 300_000)
        rows.append(await written(node, large))
    before = [task[:3] for task in await node.load(ids(rows))]
    await node.close()

    for keys in (key, f"{next_key},{key}"):
        await command("seal", "--encryption-keys", keys)
    assert not shown(store, ["plain origin", "plain body"])
    node = await opened(next_key)
    assert [task[:3] for task in await node.load(ids(rows))] == before
    again = [create(receipt=each) for each in receipts]
    assert set(await node.commit(again)) == {WriteResult.DUPLICATE}


@both_stores
@pytest.mark.parametrize("was_sealed", [False, True])
async def test_digests_in_keys_are_hidden_and_still_match(
    was_sealed, opened, store, command, key, next_key
):
    digest = "0123456789abcdef" * 2
    step, record = f"top.step.{digest}", f"webhook:{digest}"
    nested = operation("inner")._replace(scope=step)
    guessable = [digest, hashlib.sha256(record.encode()).digest()]
    node = await opened(*[key] * was_sealed)
    await node.join(SKILLS, [], Heard())
    places = PlaceChanges(join=[Place(step, b"lane", b"", 1)], keep=[step])
    first = update(
        await add(node), owned=False, operations=[nested], records={record: b"old"}, places=places
    )
    row = await written(node, first)
    assert shown(store, guessable[:1]) == guessable[:1] * (not was_sealed)
    await node.close()

    await command("seal", "--encryption-keys", f"{next_key},{key}")
    assert shown(store, guessable) == []
    node = await opened(next_key)
    await node.join(SKILLS, [], Heard())
    assert await node.operations(row.id) == [nested]
    assert await node.signal(Signal(row.id, record, b"again", STATES)) is WriteResult.CONFLICT
    assert (await node.upkeep.whereabouts(row.id)).awaited_places == [step]
    await node.grant([], {})
    assert await node.granted(row.id) == {step}
    last = update(await node.row(row.id), places=PlaceChanges(take={step: 7}))
    await written(node, last)
    assert await node.taken() == {7}


@on_postgres
async def test_no_replica_runs_beside_a_change_of_the_data_key(opened, command, key, monkeypatch):
    running, starting = await opened(), await opened()
    await running.join(SKILLS, [], Heard())
    shorten_wait_for(running, monkeypatch)
    for attempt in (opened(key), command("seal", "--encryption-keys", key)):
        with pytest.raises(SetupError, match="only while no replica runs"):
            await attempt
    await running.close()

    sealed = await opened(key)
    await command("seal", "--encryption-keys", key)
    for late in (starting, sealed):
        with pytest.raises(SetupError, match="sealed since this server started"):
            await late.join(SKILLS, [], Heard())


async def test_old_rows_leave_the_files_of_postgresql_even_through_a_pooler(
    opened, postgres, postgres_url, key
):
    node = await opened(location=postgres_url)
    row = await add(node, owned=False, origin=b"plain origin")
    await node.close()

    def is_on_disk():
        query = "SELECT pg_read_binary_file(pg_relation_filepath('a2ad.tasks'))"
        return b"plain origin".hex() in postgres.sql(postgres_url, f"CHECKPOINT; {query}")

    assert is_on_disk()
    with pgbouncer(postgres, postgres_url) as url:
        for node in await asyncio.gather(opened(key, location=url), opened(key, location=url)):
            assert await node.row(row.id) == row
            await node.close()
    assert not is_on_disk()


async def test_rows_that_a_standby_keeps_from_being_erased_are_reported(
    opened, private_postgres, key, caplog, monkeypatch
):
    monkeypatch.setattr(sealing, "_LOOKS_FOR_READERS", 3)
    url = private_postgres.new_database()
    await (await opened(location=url)).close()
    with Postgres(standby_of=url) as standby:
        standby.configure(hot_standby_feedback="on")
        # From now on it needs the same rows, however often it reports.
        pause = "SELECT pg_wal_replay_pause(); SELECT pg_get_wal_replay_pause_state()"
        await eventually(lambda: standby.sql(standby.url("postgres"), pause) == "paused")
        holding = "SELECT count(backend_xmin) FROM pg_stat_replication"
        await eventually(lambda: private_postgres.sql(url, holding) == "1")
        await (await opened(key, location=url)).close()
    assert "Old rows may be left" in caplog.text
