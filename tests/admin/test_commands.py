"""`a2ad tasks`, `abort`, `pause` and `replicas`, beside a running server."""

import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from a2ad import Agent, Failed, InputRequired, Limit, step
from a2ad.core.errors import SetupError, Unavailable
from a2ad.core.lifecycle import CANCELED, INPUT_REQUIRED, SUBMITTED
from a2ad.service.admin import dead_letters
from a2ad.service.admin import tasks as admin
from tests.support.durable import both_stores
from tests.support.metrics import scrape
from tests.support.sealing import new_key
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import text_of
from tests.waits.kit import held, owes_nothing, result

undone = []


def ids(records):
    return [record["id"] for record in records]


@both_stores
async def test_tasks_lists_every_callers_by_filter(agent, gates, callers, operator, command):
    @agent.skill
    async def work(run):
        if run.text == "fail":
            raise Failed("As asked")
        return run.text if run.text == "echo" else await gates.through(run.text)

    other = Agent("Other", "Echoes.")
    other.skill(lambda run: run.text, id="echo")
    alice, bob = await callers("alice", "bob", agents=[agent, other])
    alice.tenant = bob.tenant = agent.tenant
    made = [await wire.send(text) for wire in (alice, bob) for text in ("echo", "fail", "echo")]
    made.append(await alice.send("wait", wait=False))
    alice.tenant = other.tenant
    made.append(await alice.send())

    def expected(*places):
        return [made[place].id for place in places]

    assert ids(await operator("tasks")) == expected(7, 6, 5, 4, 3, 2, 1, 0)
    assert ids(await operator("tasks", "--state", "failed,Working")) == expected(6, 4, 1)
    assert ids(await operator("tasks", "--agent", "other")) == expected(7)
    assert ids(await operator("tasks", "--caller", "custom:alice", "--limit", 3)) == expected(
        7, 6, 2
    )
    assert await command("tasks", "--held") == "No tasks.\n"
    heading, first, *_ = (await command("tasks")).splitlines()
    assert heading.split() == ["TASK", "STATE", "SKILL", "CALLER", "SINCE"]
    assert first.split()[:4] == [made[7].id, "COMPLETED", "other/echo", "custom:alice"]

    store, paged, after = alice.server.store, [], ""
    while page := await admin.list_tasks(store, after=after, limit=3):
        paged, after = paged + [each.id for each in page], page[-1].cursor
    assert paged == expected(7, 6, 5, 4, 3, 2, 1, 0)
    with pytest.raises(SetupError, match="there is no state 'busy': use SUBMITTED, WORKING"):
        await command("tasks", "--state", "busy")


@both_stores
async def test_tasks_lists_those_that_are_held(agent, gates, boot, operator):
    argument = "old"

    @agent.skill(durable=True)
    async def work(run):
        await run.step("work", gates.through, argument)

    task = await (await boot()).send(wait=False)
    await gates.has("old")
    argument = "new"
    wire = await boot()
    await held(wire, task)
    await wire.send(wait=False)
    assert ids(await operator("tasks", "--held", "--agent", "subject")) == [task.id]
    await dead_letters.dismiss(wire.server.store, task.id)
    assert [each["kind"] for each in await operator("dead-letters")] == ["held"]
    assert await operator("tasks", "--held", "--state", "failed") == []
    assert await operator("tasks", "--held", "--caller", "key:alice") == []


async def refund(receipt):
    undone.append(receipt)


@step(undo=refund)
async def pay(text):
    return f"receipt for {text}"


@both_stores
async def test_abort_cancels_with_undos_and_children(agent, gates, replica, command):
    @agent.skill(durable=True, default=True)
    async def parent(run):
        await run.step("pay", pay, run.task_id)
        await run.delegate(wire.server.url, "child", skill="child")

    @agent.skill(concurrency=1)
    async def child(run):
        await gates.through(run.text)

    wire = await replica()
    task = await wire.send(wait=False)
    await gates.has("child")
    waiter = await wire.send("next", skill="child", wait=False)
    with pytest.raises(SetupError, match="the store has no task 'none'"):
        await command("abort", task.id, "none")

    assert await command("abort", f" {task.id.upper()}\n") == f"Aborted {task.id}\n"
    status = (await wire.get(task)).status
    assert (status.state, text_of(status.message)) == (
        CANCELED,
        "An operator has cancelled this task",
    )
    await gates.has("next")
    await eventually(lambda: f"receipt for {task.id}" in undone)
    with pytest.raises(SetupError, match="is already CANCELED"):
        await command("abort", waiter.id, task.id)
    assert gates.inside == ["next"]


@both_stores
async def test_a_paused_agent_accepts_work_and_starts_none(agent, gates, boot, command, operator):
    agent.skill(lambda run: gates.block(run.text), id="work", default=True)
    agent.skill(lambda run: "direct", id="direct", task=False)
    wire = await boot()
    running = await wire.send("running", wait=False)
    assert await command("pause", "subject") == "Paused subject\n"
    gates.open_all()
    assert await result(wire, running) == "running"
    first = await wire.send("first", wait=False)
    with pytest.raises(Unavailable, match="paused"):
        await wire.send(skill="direct")

    wire = await boot()
    second = await wire.send("second", wait=False)
    await wire.server.scheduler.claim()
    assert [(await wire.get(task)).status.state for task in (first, second)] == [SUBMITTED] * 2
    [shown] = await operator("inspect", first.id)
    assert shown["waiting_for"] == [{"what": "its agent to be unpaused", "until": None}]
    for arguments, error in [
        (("pause", "subject"), "is paused already"),
        (("pause", "subjct"), "has no agent 'subjct': it has subject"),
        (("unpause", "subjct"), "is not paused"),
    ]:
        with pytest.raises(SetupError, match=error):
            await command(*arguments)

    await command("unpause", "subject")
    skip(POLL)
    assert [await result(wire, task) for task in (first, second)] == ["first", "second"]


@both_stores
async def test_a_paused_agent_keeps_no_place_in_a_limit_from_others(agent, gates, replica, command):
    @step(limit=Limit("shared", 1))
    async def call(name):
        return await gates.through(name)

    async def work(run):
        return await run.step("call", call, run.text)

    other = Agent("Other", "Uses the same limit.")
    for each in (agent, other):
        each.skill(work, durable=True)
    wire = await replica(agent, other)
    wire.tenant = "subject"
    await wire.send("holder", wait=False)
    await gates.has("holder")
    waiter = await wire.send("paused", wait=False)
    await eventually(lambda: not wire.server.scheduler.execution_of(waiter.id))
    await command("pause", "subject")
    gates.open_all()
    wire.tenant = "other"
    assert await result(wire, await wire.send("other")) == "other"
    await command("unpause", "subject")
    skip(POLL)
    wire.tenant = "subject"
    assert await result(wire, waiter) == "paused"


@both_stores
async def test_replicas_shows_host_version_load_and_lease(agent, gates, replica, operator, command):
    @agent.skill
    async def work(run):
        await gates.through(run.text)

    wire = await replica(max_running=7)
    task = await wire.send(wait=False)
    skip(POLL)

    async def loaded():
        return [each for each in await operator("replicas") if each["running"]]

    [shown] = await eventually(loaded)
    assert (shown["pid"], shown["version"], shown["url"]) == (
        os.getpid(),
        version("a2ad"),
        wire.server.url,
    )
    assert shown["lease_left_seconds"] > 0
    cells = (await command("replicas")).splitlines()[1].split()
    assert cells[1:4] == [f"{shown['host']}:{os.getpid()}", shown["version"], "1/7"]
    assert (await operator("inspect", task.id))[0]["replica"]["id"] == shown["id"]
    await wire.server.stop()
    assert await command("replicas") == "No server is running on this store.\n"


async def test_abort_goes_on_past_a_task_that_ends_meanwhile(agent, replica, operator, monkeypatch):
    @agent.skill(durable=True)
    async def work(run):
        await run.ask("Sure?")

    async def abort_twice(*arguments):
        monkeypatch.undo()
        await admin.abort(*arguments)
        await admin.abort(*arguments)

    wire = await replica()
    first, second = await wire.send(), await wire.send()
    monkeypatch.setattr(admin, "abort", abort_twice)
    shown = await operator("abort", first.id, second.id)
    assert [each["aborted"] for each in shown] == [False, True]
    assert (await wire.get(second)).status.state == CANCELED


@both_stores
async def test_a_server_finishes_an_abort_that_was_made_without_one(agent, boot, command):
    told = []

    async def tell(task, caller, headers):
        told.append((task.status.state, text_of(task.status.message), len(task.history)))

    @agent.skill
    async def work(run):
        raise InputRequired("Sure?")

    agent.skills["work"] = replace(agent.skills["work"], on_idle_cancel=tell)
    wire = await boot()
    task = await wire.send()
    await wire.server.stop()
    await command("abort", task.id)
    wire = await boot()
    await owes_nothing(wire.server.store, task)

    async def is_counted():
        return (await scrape(wire.server))("a2ad_tasks_ended_total", outcome="CANCELED") == 1

    await eventually(is_counted)
    assert told == [(INPUT_REQUIRED, "Sure?", len(task.history))]


@both_stores
async def test_no_command_makes_a_store(store, command, tmp_path, postgres_url):
    key = ["--encryption-keys", new_key(tmp_path / "store.key")]
    lines = [["seal", *key], ["seal", "--rewrap", *key], ["purge", "key:alice", "--yes", *key]]
    lines += [[name] for name in ("tasks", "replicas", "dead-letters")]
    lines += [[name, "x"] for name in ("inspect", "abort", "resume", "pause", "unpause")]
    if "://" not in store:
        Path(store).touch()
        lines.insert(0, ["backup", tmp_path / "copy.db"])
    for line in lines:
        with pytest.raises(SetupError, match="there is no store at"):
            await command(*line)
