"""Costs that are counted, not timed."""

import asyncio
import gc
import sqlite3
from contextlib import closing

from a2ad import InputRequired
from a2ad.service.store.contract import StoreUnavailable
from a2ad.service.tasks import batching
from a2ad.service.tasks.shared_reads import SharedReads
from a2ad.service.tasks.writer import TaskWriter
from tests.support.waiting import eventually


def stored_bytes(store):
    with closing(sqlite3.connect(store)) as db:
        log = db.execute("SELECT total(length(body)) + total(length(message)) FROM log").fetchone()
        return log[0] + db.execute("SELECT total(length(body)) FROM snapshots").fetchone()[0]


async def test_a_parked_task_holds_no_coroutine_and_no_memory(agent, boot):
    @agent.skill(durable=True)
    async def durable(run):
        await run.ask("?")

    @agent.skill
    async def plain(run):
        raise InputRequired("?")

    wire = await boot()
    await asyncio.gather(*(wire.send(skill=skill) for skill in list(agent.skills) * 100))

    await eventually(lambda: not [t for t in asyncio.all_tasks() if "skill" in t.get_name()])
    gc.collect()
    server = wire.server
    lives = [
        o for o in gc.get_objects() if isinstance(o, TaskWriter) and o._queue is server.committer
    ]
    assert not lives
    assert (server.scheduler.load, server.tasks.feeds.by_task) == (0, {})


async def test_large_parts_are_written_once(agent, boot, store):
    agent.skill(lambda run: run.text, id="echo")
    await (await boot()).send("x" * 1_000_000)
    assert 2_000_000 < stored_bytes(store) < 2_010_000


async def test_stored_bytes_grow_in_step_with_chunks(agent, boot, store):
    @agent.skill
    async def write(run):
        async with run.artifact("out") as out:
            for _ in range(int(run.text)):
                await out.write("chunk")

    wire = await boot()
    await wire.send("1000")
    small = stored_bytes(store)
    await wire.send("10000")
    assert stored_bytes(store) - small <= 10 * small


def calls_of(monkeypatch, store, method, gate):
    """The first argument of each call from now on. None returns before `gate` is set."""
    calls, original = [], getattr(store, method)

    async def gated(items, *rest):
        calls.append(items)
        await gate.wait()
        return await original(items, *rest)

    monkeypatch.setattr(store, method, gated)
    return calls


async def test_all_that_gathers_during_a_commit_shares_the_next(agent, boot, monkeypatch):
    @agent.skill
    async def hang(run):
        await asyncio.Event().wait()

    wire, gate = await boot(), asyncio.Event()
    commits = calls_of(monkeypatch, wire.server.store, "commit", gate)
    sends = asyncio.gather(*(wire.send(wait=False) for _ in range(200)))
    await eventually(lambda: len(wire.server.committer.task_ids()) == 200)
    gate.set()
    await sends

    assert len(commits) <= 2
    assert sum(map(len, commits)) == 200


async def test_reads_that_wait_for_the_store_share_its_next_answer(agent, boot, monkeypatch):
    agent.skill(lambda run: run.text, id="echo")
    wire, gate = await boot(), asyncio.Event()
    tasks = await asyncio.gather(*(wire.send(str(n)) for n in range(50)))
    loads = calls_of(monkeypatch, wire.server.store, "load", gate)
    reads = asyncio.gather(*map(wire.get, tasks))
    waiting = wire.server.tasks.queries._small_tasks._waiting
    await eventually(lambda: sum(map(len, loads)) + len(waiting) == 50)
    gate.set()

    assert await reads == tasks
    assert len(loads) <= 4


async def test_a_task_that_cannot_be_read_spoils_no_read_that_it_shares():
    async def read(task_ids):
        return {task_id: 1 / int(task_id) for task_id in task_ids}

    reads = SharedReads(read)
    one, bad, two = await asyncio.gather(*map(reads.get, "102"), return_exceptions=True)
    assert (one, type(bad), two) == (1, ZeroDivisionError, 0.5)


async def test_reads_that_queue_for_a_silent_store_wait_out_one_timeout():
    trips = []

    async def read(task_ids):
        trips.append(task_ids)
        await asyncio.sleep(0)
        raise StoreUnavailable

    waiting = map(SharedReads(read).get, map(str, range(1000)))
    errors = await asyncio.gather(*waiting, return_exceptions=True)
    assert (set(map(type, errors)), len(trips)) == ({StoreUnavailable}, 1)


async def test_chunks_gather_under_load_but_a_first_chunk_and_an_end_never_wait(
    agent, boot, monkeypatch
):
    monkeypatch.setattr(batching, "CHUNK_WRITES_A_SECOND", 1e-6)
    monkeypatch.setattr(batching, "LONGEST_CHUNK_DELAY", 3600)
    seen = asyncio.Queue()

    @agent.skill
    async def write(run):
        for name in "ab":
            async with run.artifact(name) as out:
                await out.write("first ")
                await seen.get()
                await out.write("second ")
                if name == "a":  # This one uses up the rate.
                    await seen.get()
                for _ in range(20):
                    await out.write("more ")
                    await asyncio.sleep(0.001)

    wire, gate = await boot(), asyncio.Event()
    gate.set()
    commits = calls_of(monkeypatch, wire.server.store, "commit", gate)
    chunks = []
    async for event in wire.stream():
        chunks += [part.text for part in event.artifact_update.artifact.parts]
        if event.HasField("artifact_update") and chunks[-1] in ("first ", "second "):
            seen.put_nowait(None)

    assert "".join(chunks) == 2 * ("first second " + 20 * "more ")
    assert len(commits) <= 7


async def test_a_silent_task_outlasts_the_check_on_who_owns_it(agent, boot):
    finish = asyncio.Event()

    @agent.skill
    async def silent(run):
        await finish.wait()

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.server.watcher._check_all()
    assert not wire.server.scheduler.running(task.id).closed
