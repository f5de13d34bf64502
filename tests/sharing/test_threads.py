"""Threads: those that hang, and the tasks that wait for one."""

import asyncio

from a2ad import step
from a2ad.core.lifecycle import COMPLETED, SUBMITTED, WORKING
from tests.sharing.kit import send_all, states
from tests.support.durable import on_postgres
from tests.support.waiting import TIMEOUT, eventually, skip
from tests.waits.kit import request, result


async def test_hung_threads_are_replaced_up_to_a_bound_and_then_the_server_says_so(
    agent, gates, replica, caplog
):
    agent.skill(lambda run: gates.block(run.text), id="work")
    wire = await replica(threads=1)
    for name in "abcde":
        assert (await request("GET", f"{wire.server.url}/readyz"))[0] == 200
        task = await wire.send(name, wait=False)
        await eventually(lambda: name in gates.inside)  # noqa: B023
        await wire.cancel(task)

    status, reason = await request("GET", f"{wire.server.url}/readyz")
    assert (status, "threads" in reason) == (503, True)
    assert "More than 4 skill threads still run" in caplog.text
    last = await wire.send("last", wait=False)
    assert last.status.state == SUBMITTED

    gates.open("b")
    gates.open("last")
    assert await result(wire, last) == "last"
    assert wire.server.dispatcher.ready


async def test_a_hung_step_or_direct_skill_gives_its_thread_up(agent, gates, replica):
    @agent.skill(durable=True)
    async def stepping(run):
        return await run.step("block", gates.block, run.text)

    agent.skill(lambda run: gates.block(run.text), id="direct", task=False)
    wire = await replica(threads=1)
    task = await wire.send("step", skill="stepping", wait=False)
    await gates.has("step")
    await wire.cancel(task)
    call = asyncio.ensure_future(wire.send("direct", skill="direct"))
    await gates.has("step", "direct")
    call.cancel()

    gates.open("next")
    assert await result(wire, await wire.send("next", skill="stepping")) == "next"


async def test_routers_and_authenticators_wait_behind_no_skill(agent, gates, callers):
    @agent.skill(durable=True)
    async def stepping(run):
        await run.step("block", gates.block, "step")

    @agent.skill
    async def echo(run):
        return run.text

    agent.skill(lambda run: gates.block("skill"), id="blocking")
    agent.router(lambda run: "echo")
    [wire] = await callers("alice", threads=1)
    for skill in ("stepping", "blocking") * 2:
        await wire.send(skill=skill, wait=False)
    await gates.has("step", "skill")
    assert (await wire.send()).status.state == COMPLETED


async def test_threads_are_shared_among_callers(agent, gates, callers):
    @agent.skill(durable=True)
    async def stepping(run):
        return await run.step("block", gates.block, run.text)

    agent.skill(lambda run: gates.block(run.text), id="blocking")
    alice, bob = await callers("alice", "bob", threads=10)
    gates.open("bob")
    for skill in ("stepping", "blocking"):
        await send_all(alice, [skill] * 12, skill=skill)
        await eventually(lambda: gates.inside.count(skill) == 9)  # noqa: B023
        assert await result(bob, await bob.send("bob", skill=skill)) == "bob"


async def test_waiting_for_a_thread_is_no_part_of_a_steps_timeout(agent, gates, replica):
    @step(timeout=TIMEOUT)
    def quick():
        return "done"

    @agent.skill(durable=True)
    async def work(run):
        if run.text == "hog":
            return await run.step("block", gates.block, "hog")
        return await run.step("quick", quick)

    wire = await replica(threads=1)
    await wire.send("hog", wait=False)
    await gates.has("hog")
    task = await wire.send(wait=False)
    await eventually(lambda: wire.server.scheduler.step_threads.room._waiting)
    skip(2 * TIMEOUT)
    gates.open("hog")
    assert await result(wire, task) == "done"


@on_postgres
async def test_a_task_without_a_thread_is_queued_for_any_replica(agent, gates, replica):
    agent.skill(lambda run: gates.block(run.text), id="work")
    wire = await replica(threads=1)
    assert states(await send_all(wire, "abc")) == [WORKING, SUBMITTED, SUBMITTED]
    assert b"a2ad_queued_tasks 2.0" in await wire.server.dispatcher.render_metrics()
    await replica(threads=1)
    await gates.has("a", "b")
