"""What the sweeper removes, and what it must leave."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from a2ad.core.errors import TaskNotFound
from a2ad.core.lifecycle import CANCELED, COMPLETED, INPUT_REQUIRED, WORKING
from tests.support.push_fixtures import inline, settled, sqlite_only
from tests.support.receiver import hang
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import message, text_of


async def until_deleted(wire, task):
    async def is_deleted():
        return await wire.server.store.row(task.id) is None

    await eventually(is_deleted)


async def log_of(wire, task):
    return await wire.server.store.read_log(task.id, 0, 1)


@sqlite_only
async def test_by_default_nothing_is_deleted_or_expired(start, monkeypatch):
    wire = await start()
    done, parked = await wire.send(), await wire.send(skill="ask")
    monkeypatch.setattr("a2ad.service.tasks.sweeper.now_ms", lambda: 2**50)
    await wire.server.sweeper.sweep()
    assert [await wire.get(done), await wire.get(parked)] == [done, parked]


async def test_retention_spares_live_work_and_undelivered_events(start, hook, receiver):
    may_answer, gone = asyncio.Event(), await receiver(lambda call: 410)

    async def slow(call):
        await may_answer.wait()

    hook.answer = slow
    wire = await start(retention=0.1, push_timeout=100)
    running, parked = await wire.send(skill="wait", wait=False), await wire.send(skill="ask")
    pending = await wire.send(configuration=inline(hook.url))
    given_up = await wire.send(configuration=inline(gone.url))
    await settled(wire.server, given_up)
    await until_deleted(wire, latest := await wire.send(sent := message()))

    with pytest.raises(TaskNotFound):
        await wire.get(latest)
    states = [(await wire.get(each)).status.state for each in (running, parked, pending, given_up)]
    assert states == [WORKING, INPUT_REQUIRED, COMPLETED, COMPLETED]
    assert (await wire.send(sent)).id != latest.id

    may_answer.set()
    gone.answer = lambda call: 200
    await wire.server.store.outbox.revive(None)
    for each, task in [(hook, pending), (gone, given_up)]:
        await until_deleted(wire, task)
        assert [call.seq for call in each.accepted(task)] == [1, 2, 3, 4]


async def test_batches_get_past_held_tasks_and_miss_no_other(two_callers, receiver):
    gone, wires = await receiver(lambda call: 410), await two_callers()
    held, free = [], []
    for wire in wires * 3:
        held.append(await wire.send(configuration=inline(gone.url)))
        free += [await wire.send(), await wire.send(skill="fail")]
        await settled(wire.server, held[-1])
    store = wire.server.store
    batches = [await store.upkeep.delete_finished(["subject"], 2**60, 5) for _ in range(3)]
    assert batches == [5, 5, 2]
    assert (await store.heads([task.id for task in held + free])).keys() == {t.id for t in held}
    await store.outbox.delete(held[0].id, (await store.outbox.of_task(held[0].id))[0].id)
    assert await store.upkeep.delete_finished(["subject"], 2**60, 5) == 1


async def test_an_unanswered_question_expires_and_its_webhook_is_told(start, hook):
    wire = await start(parked_expiry=0.2)
    running = await wire.send(skill="wait", wait=False)
    task = await wire.send(skill="ask", configuration=inline(hook.url))
    last = (await hook.until_state(task))[-1]
    assert (last.state, last.notification.status.text) == (CANCELED, "No answer came within 0.2 s")
    assert (await wire.get(task)).status.state == CANCELED
    assert (await wire.get(running)).status.state == WORKING


async def test_a_log_is_dropped_only_once_its_webhooks_have_it(start, hook):
    hook.answer = hang
    wire = await start(resume_window=0.05, push_timeout=0.3)
    held = await wire.send("40", skill="count", configuration=inline(hook.url))
    plain = await wire.send("40", skill="count")

    async def is_dropped(task):
        return not await log_of(wire, task)

    await eventually(lambda: is_dropped(plain))
    assert await wire.get(plain) == plain
    hook.answer = lambda call: 200
    numbers = [call.seq for call in await hook.until_state(held)]
    assert set(numbers) == set(range(1, numbers[-1] + 1))
    await eventually(lambda: is_dropped(held))
    assert await wire.get(held) == held


async def test_a_webhook_behind_a_dropped_log_gets_the_whole_task(start, hook):
    """As when one is registered in the moment in which its task ends and is swept."""
    wire = await start()
    model = await wire.send(configuration=inline(hook.url))
    store = wire.server.store
    [webhook] = await settled(wire.server, model)
    task = await wire.send("40", skill="count")
    assert await store.upkeep.drop_folded_logs(2**60, 10) == 1
    await store.outbox.put(webhook._replace(task_id=task.id, delivered=2))
    skip(POLL)
    [call] = await hook.until_state(task)
    assert call.notification.task.text == text_of(task)


@sqlite_only
async def test_receipts_expire_behind_others_that_last_longer(start):
    wire = await start()
    await asyncio.gather(*(wire.send() for _ in range(20)))
    await wire.server.stop()
    wire = await start(dedupe_window=0.001)
    await asyncio.gather(*(wire.send() for _ in range(30)))
    await asyncio.sleep(0.002)
    upkeep = wire.server.store.upkeep
    assert [await upkeep.expire_receipts(20) for _ in range(3)] == [20, 10, 0]


@sqlite_only
async def test_with_retention_the_file_levels_off(start, hook, store):
    wire = await start(retention=0.2)
    pages = []
    for _ in range(5):
        sends = [wire.send("x" * 4000, configuration=inline(hook.url)) for _ in range(40)]
        sends += [wire.send(skill="fail"), wire.send("40", skill="count")]
        for task in await asyncio.gather(*sends):
            await until_deleted(wire, task)
        with closing(sqlite3.connect(store)) as db:
            pages += db.execute("PRAGMA page_count").fetchone()
    # Five rounds without reuse would take five times the room.
    assert pages[-1] < 2 * pages[0]

    def is_empty():
        with closing(sqlite3.connect(store)) as db:
            query = "SELECT name FROM sqlite_schema WHERE type = 'table'"
            # These have a row for each skill, and for the server.
            tables = db.execute(f"{query} AND name NOT IN ('lanes', 'nodes')").fetchall()
            return not any(db.execute(f"SELECT * FROM {name}").fetchone() for (name,) in tables)

    await eventually(is_empty)
