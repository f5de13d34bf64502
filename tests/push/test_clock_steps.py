"""A step of the wall clock, on this host or the database's, strands nothing and kills nobody."""

import time

import pytest

from a2ad.service.operations.webhooks import worker
from a2ad.service.store.postgres import PostgresStore
from a2ad.service.store.postgres.lease import Lease
from tests.store.kit import SKILLS, Heard, add, claim
from tests.support.durable import on_postgres
from tests.support.leases import MANUAL_LEASE, beat
from tests.support.push_fixtures import create, inline
from tests.support.waiting import eventually

HOUR, DAY = 3600, 86400


@pytest.fixture
def step_host(monkeypatch):
    def step(seconds):
        time_ns = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: time_ns() + seconds * 10**9)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)

    return step


@pytest.fixture
def step_store(store, step_host, request):
    def step_database(seconds):
        request.getfixturevalue("postgres").sql(
            store,
            f"""
            CREATE OR REPLACE FUNCTION a2ad.now_ms() RETURNS bigint LANGUAGE sql STABLE
            AS 'SELECT ((extract(epoch FROM statement_timestamp()) + {seconds}) * 1000)::bigint'
            """,
        )

    return step_database if store.startswith("postgres") else step_host


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(worker, "_CLOCK_CHECK_SECONDS", 0.05)


async def test_a_webhook_that_was_due_is_sent_after_a_step_while_no_server_ran(
    start, hook, step_store, monkeypatch
):
    async def claim_none(_): ...

    with monkeypatch.context() as patch:
        patch.setattr(worker.WebhookWorker, "_claim", claim_none)
        wire = await start()
        task = await wire.send(configuration=inline(hook.url))
        await wire.server.stop()
    step_store(-HOUR)
    await start()
    await hook.until_state(task)


async def test_a_task_from_before_a_step_has_its_later_events_sent(start, hook, step_store):
    wire = await start()
    task = await wire.send(skill="ask")
    await create(wire, task, hook.url)
    step_store(-HOUR)
    await wire.send("done", task=task)
    await hook.until_state(task)


async def test_a_step_back_does_not_lengthen_a_retrys_pause(start, hook, step_store):
    wire = await start(push_backoff=600)
    await hook.stop()
    task = await wire.send(configuration=inline(hook.url))

    async def has_failed():
        return (await wire.server.store.outbox.of_task(task.id))[0].attempts

    await eventually(has_failed)
    await hook.start()
    step_store(-600)
    await hook.until_state(task)


@on_postgres
async def test_a_repeat_is_known_on_a_host_whose_clock_is_behind_the_databases(start, step_host):
    wire = await start()
    step_host(-2 * DAY)
    first, again = [await wire.send(message_id="once") for _ in range(2)]
    assert first.id == again.id


async def node(stack, url, lease):
    store = PostgresStore(url, lease=lease)
    await store.open(serving=True)
    stack.push_async_callback(store.close)
    await store.join(SKILLS, (), Heard())
    return store


@on_postgres
async def test_a_dead_nodes_work_is_released_after_a_step_back(
    stack, store, step_store, monkeypatch
):
    async def die(_): ...

    dead = await node(stack, store, lease=1)
    row = await add(dead)
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_leave", die)
        await dead.close()
    step_store(-HOUR)
    survivor = await node(stack, store, lease=1)
    assert [each.id for each in await eventually(lambda: claim(survivor))] == [row.id]


@on_postgres
async def test_a_step_forward_makes_no_live_node_look_dead(stack, store, step_store):
    first, second = [await node(stack, store, lease=MANUAL_LEASE) for _ in range(2)]
    row = await add(second)
    step_store(DAY)
    await beat(first)
    assert (await second.heads([row.id]))[row.id].owned
