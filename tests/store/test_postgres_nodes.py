"""What only PostgreSQL has: several nodes, leases, hints, and answers that get lost."""

import asyncio
import random
import time
from collections import Counter
from contextlib import asynccontextmanager

import asyncpg
import pytest

from a2ad.core.lifecycle import COMPLETED, INPUT_REQUIRED, STATES, WORKING
from a2ad.service.store.contract import Head, Queue, StoreUnavailable, WriteResult
from a2ad.service.store.postgres import PostgresStore, lease
from a2ad.service.store.postgres.address import Address
from a2ad.service.store.postgres.database import Route
from a2ad.service.store.postgres.pool import Pool
from a2ad.service.store.retry import retry
from tests.store.kit import (
    EVERYTHING,
    FUTURE,
    add,
    claim,
    create,
    ids,
    receipt,
    update,
    webhook,
    written,
)
from tests.support.leases import LEASE, MANUAL_LEASE, QUICK_BEATS, beat
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import TIMEOUT, eventually, fast_forward, skip

# For the tests of the real clock. A stall may end it, so they must pass all the same.
SHORT_LEASE = 1.0
WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
async def pair(join, postgres_url):
    return [await join(PostgresStore(postgres_url)) for _ in range(2)]


@pytest.fixture
async def sql(postgres_url):
    connection = await asyncpg.connect(postgres_url)
    yield connection
    await connection.close()


@asynccontextmanager
async def counts_locked(sql):
    """Holds every commit just before its end."""
    async with sql.transaction():
        await sql.execute("LOCK a2ad.counts")
        yield


async def abandon(sql, call):
    """Start `call`, and stop waiting for its answer once the database has it."""
    attempt = asyncio.ensure_future(call)
    await eventually(lambda: sql.fetchval(WAITING))
    attempt.cancel()
    await asyncio.wait([attempt])


async def test_nodes_hear_of_each_others_writes(pair):
    a, b = pair
    await eventually(lambda: b.poll_interval >= 1)
    rows = [write.row for write in await commit_all(a, [create() for _ in range(400)])]
    await commit_all(a, [update(row) for row in rows])
    await eventually(lambda: b.heard.changed == set(ids(rows)))
    assert (a.heard.changed, b.heard.work) == (set(), 0)

    await add(a, owned=False)
    await eventually(lambda: b.heard.work)
    await b.revoke(rows[0].id)
    await eventually(lambda: a.heard.changed == {rows[0].id})


async def commit_all(store, writes):
    assert set(await store.commit(writes)) == {WriteResult.WRITTEN}
    return writes


async def test_of_rivals_exactly_one_wins(pair):
    a, b = pair
    rows = [await add(a, state=INPUT_REQUIRED, owned=False) for _ in range(50)]
    answers = await asyncio.gather(
        a.commit([update(row, state=WORKING) for row in rows]),
        b.commit([update(row, state=WORKING) for row in reversed(rows)]),
    )
    assert Counter(answers[0] + answers[1]) == {WriteResult.WRITTEN: 50, WriteResult.CONFLICT: 50}

    keys = [b"%d" % number for number in range(50)]
    sends = await asyncio.gather(
        a.commit([create(receipt=receipt(key)) for key in keys]),
        b.commit([create(receipt=receipt(key)) for key in reversed(keys)]),
    )
    assert Counter(sends[0] + sends[1]) == {WriteResult.WRITTEN: 50, WriteResult.DUPLICATE: 50}


async def test_each_task_and_webhook_is_claimed_by_one_node(pair):
    writes = [create(owned=False) for _ in range(200)]
    for write in writes:
        write.webhook = webhook(write.row)
    await commit_all(pair[0], writes)

    async def drain(store):
        taken = []
        while more := await claim(store, 7) + await store.outbox.claim(7, 7, {}):
            taken += [item[0] for item in more]
        return taken

    first, second = await asyncio.gather(*map(drain, pair))
    assert Counter(first + second) == {write.row.id: 2 for write in writes}


async def test_a_skill_is_left_to_the_node_that_has_it(join, postgres_url):
    old = await join(PostgresStore(postgres_url))
    new = await join(PostgresStore(postgres_url), {"writer": ["draft", "review"]})
    row = await add(new, skill="review", owned=False)
    assert await claim(old) == []
    await new.close()
    assert ids(await claim(old)) == [row.id]


async def test_nodes_that_fight_over_everything_never_deadlock(join, postgres_url, sql):
    nodes = [await join(PostgresStore(postgres_url)) for _ in range(3)]
    task_ids = [f"task-{number}" for number in range(30)]

    async def write(store, dice):
        for _ in range(40):
            chosen = dice.sample(task_ids, 15)
            rows = {task.row.id: task.row for task in await store.load(chosen)}
            writes = []
            for task_id, key in zip(chosen, dice.sample(range(99), 15), strict=True):
                fields = {"state": dice.choice([WORKING, INPUT_REQUIRED, COMPLETED])}
                fields |= {"owned": False, "receipt": receipt(b"%d" % key, dice.choice([-1, 5]))}
                if row := rows.get(task_id):
                    writes.append(update(row, webhook=webhook(row, dice.choice("ab")), **fields))
                elif task_ids.index(task_id) % len(nodes) == nodes.index(store):
                    writes.append(create(id=task_id, caller=dice.choice("xyz"), **fields))
            await store.commit(writes)

    async def tend(store, dice):
        for _ in range(20):
            await claim(store, 3)
            hooks = await store.outbox.claim(20, 20, {})
            await store.outbox.advance(hooks)
            await store.outbox.release([(hook._replace(delivered=FUTURE), 0) for hook in hooks])
            await store.upkeep.delete_finished(["writer"], FUTURE, 3)
            await store.upkeep.purge(dice.choice("xyz"), 3)
            await store.upkeep.expire_receipts(10)

    # A deadlock would surface as StoreUnavailable.
    await asyncio.gather(
        *(
            work(store, random.Random(seed))
            for seed, store in enumerate(nodes)
            for work in (write, tend)
        )
    )
    states = await sql.fetch("SELECT state FROM a2ad.tasks")
    assert await nodes[0].upkeep.tally() == Counter(("writer", state) for (state,) in states)
    parts = "SELECT task_id FROM a2ad.segments UNION SELECT task_id FROM a2ad.webhooks"
    assert await sql.fetch(f"{parts} EXCEPT SELECT id FROM a2ad.tasks") == []


async def test_counts_take_no_more_rows_as_nodes_come_and_go(join, postgres_url, sql):
    for _ in range(3):
        store = await join(PostgresStore(postgres_url))
        await add(store, state=COMPLETED, owned=False)
        await store.close()
    assert await sql.fetchval("SELECT array_agg(tasks) FROM a2ad.counts") == [3]
    await (await join(PostgresStore(postgres_url))).upkeep.purge("alice", 9)
    assert await sql.fetch("SELECT FROM a2ad.counts") == []


async def test_a_retry_that_overtakes_its_first_attempt_is_written_once(pair, sql):
    store, writes = pair[0], [create(receipt=receipt())]
    async with counts_locked(sql):
        await abandon(sql, store.commit(writes))
        retry = asyncio.ensure_future(store.commit(writes))
        await eventually(lambda: sql.fetchval(f"SELECT ({WAITING}) = 2"))
    assert await retry == [WriteResult.WRITTEN]
    assert await store.count(EVERYTHING) == 1


@pytest.mark.parametrize("table", ["tasks", "webhooks"])
async def test_what_an_unanswered_claim_took_comes_with_the_next(pair, sql, table):
    store = pair[0]

    def take(limit):
        if table == "tasks":
            return store.claim({Queue("writer", "draft", "alice"): limit}, 0)
        return store.outbox.claim(limit, limit, {})

    for _ in range(3):
        await store.outbox.put(webhook(await add(store, owned=False)))
    [running] = await take(1)
    await sql.execute(
        f"""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN new; END';
        CREATE TRIGGER stall BEFORE UPDATE ON a2ad.{table} FOR EACH ROW EXECUTE FUNCTION stall()
        """
    )
    async with sql.transaction():
        await sql.execute("SELECT pg_advisory_xact_lock(1)")
        await abandon(sql, take(9))
    await eventually(lambda: sql.fetchval(f"SELECT count(owner) = 3 FROM a2ad.{table}"))

    again = await take(9)
    assert len(again) == 2
    assert running[0] not in [item[0] for item in again]
    assert await take(9) == []


async def test_a_blocked_event_loop_keeps_its_lease(join, postgres_url):
    a, _ = [await join(PostgresStore(postgres_url, lease=SHORT_LEASE)) for _ in range(2)]

    async def keeps_it():
        lapses, row = a.heard.lapses, await add(a)
        time.sleep(1.2 * SHORT_LEASE)
        return a.lease_holds() and (await a.row(row.id), a.heard.lapses) == (row, lapses)

    # A stall of the whole machine does end a lease, and then it gets another try.
    await eventually(keeps_it)


async def test_a_loop_stuck_for_long_loses_its_tasks_and_rejoins(join, postgres_url, monkeypatch):
    a = await join(PostgresStore(postgres_url, lease=SHORT_LEASE))
    row = await add(a)
    monkeypatch.setattr(lease, "STUCK_SECONDS", 0.2)
    while a.lease_holds():
        time.sleep(0.01)
    await eventually(lambda: a.heard.lapses and a.lease_holds())
    await written(a, update(row))


async def test_a_reaped_node_is_fenced_and_joins_again(join, postgres_url, sql):
    a, b = [await join(PostgresStore(postgres_url, lease=MANUAL_LEASE)) for _ in range(2)]
    row = await add(a)
    await a.outbox.put(webhook(row))
    [hook] = await a.outbox.claim(1, 1, {})
    await sql.execute("DELETE FROM a2ad.nodes WHERE id = (SELECT owner FROM a2ad.tasks)")
    # It has not noticed yet, and takes on a task under its dead id.
    late = await add(a)

    await beat(b)
    await eventually(lambda: b.heard.work)
    assert await sql.fetchval("SELECT count(owner) FROM a2ad.tasks") == 0
    assert await b.outbox.claim(1, 1, {}) == [hook]
    assert await a.commit([update(row), update(late)]) == [WriteResult.CONFLICT] * 2
    assert await a.outbox.advance([hook]) == [False]

    await beat(a)
    await eventually(lambda: a.heard.lapses == 1 and a.lease_holds())
    assert len(await claim(a)) == 2
    assert await a.heads([row.id]) == {row.id: Head(1, True)}


async def test_a_silent_node_is_reaped_and_its_locks_are_broken(join, postgres_url, sql):
    store = await join(PostgresStore(postgres_url, lease=SHORT_LEASE))
    row = await add(store)
    frozen = await asyncpg.connect(postgres_url, server_settings={"application_name": "a2ad"})
    await frozen.execute(
        "UPDATE a2ad.tasks SET owner = (SELECT id FROM a2ad.join('{}', '{}', 100))"
    )
    await frozen.execute("BEGIN; SELECT FROM a2ad.tasks FOR UPDATE")

    [claimed] = await eventually(lambda: claim(store, 1))
    assert (claimed.id, claimed.crashes) == (row.id, 1)
    await eventually(frozen.is_closed)


async def test_after_a_database_crash_every_node_keeps_its_tasks(
    join, private_postgres, caplog, monkeypatch
):
    monkeypatch.setattr(lease, "BEATS_PER_LEASE", QUICK_BEATS)
    url = private_postgres.new_database()
    a, b = [await join(PostgresStore(url, lease=LEASE)) for _ in range(2)]
    rows = [await add(a), await add(b)]
    # The database will find, as after a long outage, that the last renewals are long past.
    started = private_postgres.sql(url, "SELECT pg_postmaster_start_time()")
    private_postgres.sql(
        url,
        f"""
        CREATE FUNCTION backdate() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN new.renewed_at := 0; RETURN new; END';
        CREATE TRIGGER backdate BEFORE UPDATE ON a2ad.nodes FOR EACH ROW
        WHEN (pg_postmaster_start_time() = '{started}') EXECUTE FUNCTION backdate();
        UPDATE a2ad.nodes SET renewed_at = 0
        """,
    )

    await asyncio.to_thread(private_postgres.stop, "immediate")
    skip(LEASE)
    await eventually(lambda: a.heard.lapses and b.heard.lapses)
    with pytest.raises(StoreUnavailable) as refusal:
        await a.commit([create()])
    assert not refusal.value.unclear
    assert not a.lease_holds()

    await asyncio.to_thread(private_postgres.start)
    await eventually(lambda: a.lease_holds() and b.lease_holds() and b.poll_interval >= 1)
    await commit_all(a, [update(rows[0])])
    await commit_all(b, [update(rows[1])])
    await eventually(lambda: rows[0].id in b.heard.changed)
    assert "is unavailable" in caplog.text
    assert private_postgres.password not in caplog.text


async def test_a_database_that_falls_silent_is_dialled_afresh(postgres_url):
    pool = Pool(await Route.find(Address(postgres_url)), 3, timeout=TIMEOUT)
    backends = "SELECT pg_backend_pid() FROM pg_sleep(0.05)"
    before = await asyncio.gather(*(retry(lambda: pool.value(backends)) for _ in range(3)))
    with pytest.raises(StoreUnavailable) as silence:
        await fast_forward(pool.fetch("SELECT pg_sleep(60)"))
    assert silence.value.unclear
    assert await retry(lambda: pool.value(backends)) not in before
    pool.close()


@pytest.mark.interop
async def test_behind_a_transaction_pooler_polling_takes_over(join, postgres, postgres_url):
    with pgbouncer(postgres, postgres_url) as url:
        nodes = await asyncio.gather(*(join(PostgresStore(url)) for _ in range(3)))

        async def life(store):
            write = create(owned=False, receipt=receipt(random.randbytes(8)))
            write.webhook = webhook(write.row)
            await written(store, write)
            [row] = await eventually(lambda: claim(store, 1))
            await written(store, update(row, state=COMPLETED, owned=False))
            [hook] = await eventually(lambda: store.outbox.claim(1, 1, {}))
            assert await store.outbox.advance([hook]) == [True]
            assert len((await store.load([row.id]))[0].segments) == 2

        await asyncio.gather(*(life(store) for store in nodes * 20))
        assert await nodes[0].count(EVERYTHING._replace(states=STATES - {WORKING})) == 60
        assert nodes[0].poll_interval < 0.1
        # The pooler's sessions, taken in turn, are as their next clients expect them.
        assert {postgres.sql(url, "SHOW jit") for _ in range(4)} == {"on"}
        for store in nodes:
            await store.close()
