"""`a2ad purge` and `a2ad backup`, beside a server that is running."""

import asyncio
import os
import sqlite3
import stat
from contextlib import closing

import pytest

from a2ad.core.errors import SetupError, TaskNotFound
from a2ad.core.lifecycle import COMPLETED
from tests.support.durable import on_postgres
from tests.support.processes import a2ad, run_command
from tests.support.push_fixtures import create, inline, sqlite_only
from tests.support.waiting import eventually
from tests.support.wire import message, text_of


async def test_purge_takes_one_callers_tasks_and_stops_those_that_run(two_callers, hook, command):
    alice, bob = await two_callers()
    sent = message()
    doomed = await asyncio.gather(
        alice.send(sent),
        alice.send(skill="ask"),
        alice.send(skill="fail"),
        alice.send(skill="wait", wait=False, configuration=inline(hook.url)),
        *(alice.send() for _ in range(246)),
    )
    kept = await bob.send(skill="ask")

    assert await command("purge", "key:alice", "--yes") == "Deleted 250 tasks of 'key:alice'.\n"
    for task in doomed[:4]:
        with pytest.raises(TaskNotFound):
            await alice.get(task)
    assert (await alice.list()).total_size == 0
    assert await command("dead-letters") == "No dead letters.\n"
    await eventually(lambda: alice.server.scheduler.load == 0)
    assert (await bob.send("done", task=kept)).status.state == COMPLETED
    with pytest.raises(SetupError, match="'alice' has no task"):
        await command("purge", "alice", "--yes")
    assert (await alice.send(sent)).id != doomed[0].id


@sqlite_only
async def test_purged_text_is_gone_from_the_files(two_callers, hook, command, store):
    alice, bob = await two_callers(resume_window=0.01)
    for size in (1, 100, 60_000):
        task = await alice.send("hunter2 " * size, skill="ask")
        await create(alice, task, hook.url, token="hunter2")
        for _ in range(10):
            await alice.send("hunter2 " * size, task=task)
            await bob.send()
        await alice.send("hunter2 " * size, skill="fail")
    await alice.server.store.upkeep.drop_folded_logs(2**60, 100)

    async def is_on_disk():
        # From another process: closing the file in this one would drop SQLite's locks on it.
        return (await run_command("grep", "-q", "hunter2", store, f"{store}-wal"))[0] == 0

    assert await is_on_disk()
    await command("purge", "key:alice", "--yes")
    assert not await is_on_disk()
    # A receipt is a digest of a message, and names its task.
    assert (await run_command("grep", "-q", task.id, store, f"{store}-wal"))[0] == 1


@sqlite_only
async def test_purge_outwaits_a_reader_that_keeps_the_text_on_disk(start, command, store, caplog):
    await (await start()).send("hunter2")
    with closing(sqlite3.connect(store)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM tasks")
        purging = asyncio.create_task(command("purge", "anonymous", "--yes"))
        await eventually(lambda: purging.done() or "Waiting to overwrite" in caplog.text)
    await purging
    assert (await run_command("grep", "-q", "hunter2", store, f"{store}-wal"))[0] == 1


@sqlite_only
async def test_the_real_commands_read_the_variable_and_purge_asks_first(start, store):
    wire = await start()
    await wire.send(skill="fail")
    options = {"env": {**os.environ, "A2AD_STORE": store}, "stdin": asyncio.subprocess.DEVNULL}
    code, out, _ = await a2ad("purge", "anonymous", **options)
    assert code == 1 and "for good?" in out
    code, out, _ = await a2ad("dead-letters", **options)
    assert code == 0 and "1 task of subject/fail failed" in out


@sqlite_only
async def test_a_backup_taken_under_load_serves_every_task_that_had_been_accepted(
    start, command, tmp_path
):
    wire, copy = await start(), tmp_path / "copy.db"
    parked = await wire.send(skill="ask")

    async def load():
        while not backing_up.done():
            await wire.send()

    before = await asyncio.gather(*(wire.send("kept") for _ in range(100)))
    backing_up = asyncio.create_task(command("backup", copy))
    await asyncio.gather(*(load() for _ in range(8)))
    assert "copy.db" in await backing_up
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    assert [path.name for path in tmp_path.glob("copy.db*")] == ["copy.db"]

    restored = await start(store=str(copy))
    assert {text_of(await restored.get(task)) for task in before} == {"kept"}
    assert (await restored.send("done", task=parked)).status.state == COMPLETED


@sqlite_only
async def test_a_backup_overwrites_nothing(start, command, store, tmp_path):
    task = await (wire := await start()).send()
    for target, cause in [(store, "exists"), (tmp_path / "no" / "copy.db", "cannot write")]:
        with pytest.raises(SetupError, match=cause):
            await command("backup", target)
    assert await wire.get(task) == task


@on_postgres
async def test_backup_points_postgres_to_its_own_tool(start, command, tmp_path):
    await start()
    with pytest.raises(SetupError, match="pg_dump"):
        await command("backup", tmp_path / "copy.db")
