"""`@agent.skill(concurrency=n)`."""

import asyncio

import pytest

from a2ad import Agent
from a2ad.core.errors import ResourceExhausted
from a2ad.core.lifecycle import COMPLETED, SUBMITTED, WORKING
from a2ad.service.runtime import durable
from tests.sharing.kit import send_all, states
from tests.support.durable import both_stores, on_postgres
from tests.support.servers import crash
from tests.support.waiting import TIMEOUT, eventually, fast_forward, skip
from tests.waits.kit import held, result, suspended


def gated(gates, **options):
    agent = Agent("Subject", "Waits at a gate.")

    @agent.skill(**options, default=True)
    async def work(run):
        return await gates.through(run.text)

    @agent.skill(concurrency=1)
    async def other(run):
        return run.text

    return agent


@both_stores
async def test_the_rest_wait_in_order_and_callers_take_turns(gates, callers):
    alice, bob = await callers("alice", "bob", agents=[gated(gates, concurrency=1)])
    tasks = await send_all(alice, ["a0", "a1", "a2", "a3", "a4"])
    assert states(tasks) == [WORKING] + [SUBMITTED] * 4
    await send_all(bob, ["b1", "b2"])
    assert b"a2ad_queued_tasks 6.0" in await alice.server.dispatcher.render_metrics()
    gates.open_all()
    await result(alice, tasks[-1])
    assert gates.entered == ["a0", "a1", "a2", "b1", "a3", "b2", "a4"]
    assert gates.most_inside == 1


@on_postgres
@pytest.mark.parametrize("width", [1, 3])
async def test_it_is_exact_over_replicas_that_are_sent_tasks_at_once(gates, replica, width):
    wires = [await replica(gated(gates, concurrency=width)) for _ in range(2)]
    tasks = await asyncio.gather(*(wires[n % 2].send(str(n), wait=False) for n in range(20)))
    assert states(tasks).count(WORKING) == width
    gates.open_all()
    for task in tasks:
        await result(wires[0], task)
    assert gates.most_inside == width


@both_stores
@pytest.mark.parametrize("how", ["cancel", "abort", "purge", "timeout", "kill"])
async def test_the_next_starts_however_the_holder_goes(gates, callers, command, dial, how):
    agent = gated(gates, concurrency=1, timeout=TIMEOUT if how == "timeout" else None)
    alice, bob = await callers("alice", "bob", agents=[agent], lease="1h")
    holder = await alice.send("holder", wait=False)
    await gates.has("holder")
    gates.open("next")
    waiter = await bob.send("next", wait=False)
    if how == "cancel":
        await alice.cancel(holder)
    elif how == "abort":
        await command("abort", holder.id)
    elif how == "purge":
        await command("purge", "custom:alice", "--yes")
    elif how == "timeout":
        skip()
    elif how == "kill":
        await crash(alice.server)
        [bob] = await callers("bob", agents=[agent])
    assert await result(bob, waiter) == "next"
    assert gates.most_inside == 1


@on_postgres
async def test_a_cancel_on_another_replica_frees_the_place_only_once_the_run_stops(gates, replica):
    here, there = [await replica(gated(gates, concurrency=1)) for _ in range(2)]
    holder = await here.send("holder", wait=False)
    await there.send("next", wait=False)
    await there.cancel(holder)
    await gates.has("next")
    assert gates.most_inside == 1


@both_stores
async def test_a_long_line_holds_no_other_lane_up(gates, replica):
    wire = await replica(gated(gates, concurrency=1), max_running=2, max_queued=80)
    sends = (wire.send(str(n), wait=False) for n in range(90))
    outcomes = await asyncio.gather(*sends, return_exceptions=True)
    assert any(isinstance(each, ResourceExhausted) for each in outcomes)
    assert await result(wire, await wire.send("free", skill="other")) == "free"


async def test_a_cancelled_waiter_leaves_the_line(gates, replica):
    wire = await replica(gated(gates, concurrency=1))
    _, second, third = await send_all(wire, "abc")
    await wire.cancel(second)
    gates.open_all()
    await result(wire, third)
    assert gates.entered == ["a", "c"]


@pytest.mark.parametrize("width", [3, None])
async def test_a_deploy_changes_it_for_the_tasks_that_wait(gates, boot, width):
    await send_all(await boot(gated(gates, concurrency=1)), "abcde")
    await boot(gated(gates, concurrency=width))
    await gates.has(*"bcde"[:width])


@both_stores
async def test_a_task_that_waits_has_no_place_and_is_not_refused_one(agent, gates, replica):
    @agent.skill(durable=True, concurrency=1)
    async def work(run):
        if run.text == "ask":
            await run.ask("Go on?")
        elif run.text == "sleep":
            await run.sleep("1d")
        return await gates.through(run.text)

    wire = await replica(max_queued=1)
    asking = await wire.send("ask")
    await suspended(wire, sleeping := await wire.send("sleep", wait=False))
    busy = await wire.send("busy", wait=False)
    await gates.has("busy")
    await eventually(lambda: not wire.server.scheduler.backlog.room.used)
    queued = await wire.send("queued", wait=False)

    await wire.send("yes", task=asking, wait=False)
    await wire.advance("1d")
    await suspended(wire, sleeping)
    assert (await wire.get(sleeping)).status.state == WORKING
    gates.open_all()
    tasks = [asking, sleeping, busy, queued]
    assert [await result(wire, task) for task in tasks] == ["ask", "sleep", "busy", "queued"]
    assert gates.most_inside == 1


async def test_a_task_that_wakes_in_memory_leaves_it_if_no_place_comes(
    agent, gates, replica, monkeypatch
):
    monkeypatch.setattr(durable, "_SHORTEST_SUSPENSION_MS", 3_600_000)

    @agent.skill(durable=True, concurrency=1)
    async def work(run):
        if run.text == "nap":
            await run.step("ready", gates.through, "ready")
            await run.sleep(TIMEOUT)
        return await gates.through(run.text)

    wire = await replica()
    napping, _ = await send_all(wire, ["nap", "busy"])
    gates.open("ready")
    await gates.has("busy")
    assert wire.server.scheduler.execution_of(napping.id)
    wire.skip()
    await fast_forward(eventually(lambda: not wire.server.scheduler.execution_of(napping.id)))
    gates.open_all()
    assert await result(wire, napping) == "nap"
    assert (gates.entered, gates.most_inside) == (["ready", "busy", "nap"], 1)


async def test_a_task_that_waits_for_a_place_takes_its_answer_at_once(agent, gates, replica):
    @agent.skill(durable=True, concurrency=1)
    async def work(run):
        if run.text == "busy":
            return await gates.through("busy")
        return (await asyncio.gather(run.ask("Which?"), run.sleep("1h")))[0].text

    wire = await replica()
    asking = await wire.send("ask")
    await wire.send("busy", wait=False)
    await gates.has("busy")
    await wire.advance("1h")
    await suspended(wire, asking)
    async with asyncio.timeout(20):
        assert (await wire.send("red", task=asking, wait=False)).status.state == WORKING
    gates.open_all()
    assert await result(wire, asking) == "red"


async def test_a_held_task_has_no_place(agent, gates, boot):
    version = 1

    @agent.skill(durable=True, concurrency=1)
    async def work(run):
        return await run.step("work", gates.through, f"{run.text} {version}")

    task = await (await boot()).send("old", wait=False)
    await gates.has("old 1")
    version = 2
    wire = await boot()
    await held(wire, task)
    gates.open_all()
    assert (await wire.send("new")).status.state == COMPLETED


async def test_a_skill_of_one_can_delegate_to_itself(agent, replica):
    @agent.skill(durable=True, concurrency=1)
    async def count_down(run):
        if run.text == "0":
            return "done"
        return (await run.delegate(wire.server.url, str(int(run.text) - 1))).text

    wire = await replica()
    assert await result(wire, await wire.send("2")) == "done"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"concurrency": 0}, "concurrency must be a whole number from 1 up"),
        ({"concurrency": "5"}, "concurrency must be a whole number from 1 up"),
        ({"conversation": True}, 'conversation takes "queue"'),
        ({"concurrency": 1, "task": False}, "needs task=True"),
        ({"conversation": "queue", "task": False}, "needs task=True"),
    ],
)
def test_bad_options_are_named(agent, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        agent.skill(lambda run: "", id="work", **options)
