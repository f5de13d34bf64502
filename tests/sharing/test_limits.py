"""`@step(limit=Limit(...))`."""

import asyncio
from functools import partial

import pytest

from a2ad import Agent, InputRequired, Limit, Rejected, step
from a2ad.core.lifecycle import FAILED, WORKING
from a2ad.service.runtime.lanes import STAY_SECONDS
from a2ad.service.runtime.threads import Thread
from a2ad.service.store.contract import Signal
from a2ad.service.tasks.places import skill_lane
from tests.sharing.kit import Gates, send_all
from tests.support.durable import both_stores, on_postgres
from tests.support.servers import crash
from tests.support.waiting import POLL, TIMEOUT, eventually, skip
from tests.waits.kit import also_replayed, owes_nothing, result, suspended

ONE = Limit("one", 1)
bank = Gates()


@pytest.fixture
def gates(gates):
    global bank
    bank = gates
    return gates


@step(limit=ONE)
async def call(name):
    return await bank.through(name)


@step(limit=ONE)
async def refund(name):
    await bank.through(f"refund {name}")


@step(limit=ONE, undo=refund)
async def pay(name):
    return await bank.through(name)


@pytest.fixture
def calling(agent, gates):
    @agent.skill(durable=True, default=True)
    async def work(run):
        return await run.step("call", call, run.text)


async def send_in_line(wire, texts):
    """Each task is in the limit's line before the next is sent."""
    tasks = []
    for text in texts:
        tasks.append(await wire.send(text, wait=False))
        await eventually(lambda: wire.server.store.operations(tasks[-1].id))
        await wire.server.committer.idle.wait()
    return tasks


@both_stores
async def test_steps_wait_in_order_without_memory_or_a_running_place(calling, gates, replica):
    wire = await replica(max_running=2)
    tasks = await send_in_line(wire, "abcd")
    skip(STAY_SECONDS)
    for task in tasks[1:]:
        await eventually(lambda: not wire.server.scheduler.execution_of(task.id))  # noqa: B023
        assert (await wire.get(task)).status.state == WORKING
    gates.open_all()
    assert [await result(wire, task) for task in tasks] == gates.entered == list("abcd")
    assert gates.most_inside == 1


@on_postgres
@also_replayed
async def test_it_is_exact_over_replicas_and_branches(agent, gates, replica):
    @step(limit=Limit("three", 3))
    async def fetch(name):
        return await gates.through(name)

    @agent.skill(durable=True)
    async def work(run):
        return "".join(await asyncio.gather(*(run.step("fetch", fetch, n) for n in "abcde")))

    wires = [await replica(), await replica()]
    tasks = [await wire.send(wait=False) for wire in wires * 2]
    await eventually(lambda: len(gates.inside) == 3)
    gates.open_all()
    assert [await result(wires[0], task) for task in tasks] == ["abcde"] * 4
    assert (gates.most_inside, len(gates.entered)) == (3, 20)


@both_stores
async def test_a_dead_replicas_place_is_given_back(calling, gates, replica):
    wire = await replica()
    tasks = await send_in_line(wire, "ab")
    await gates.has("a")
    await crash(wire.server)
    wire = await replica()
    gates.open_all()
    assert [await result(wire, task) for task in tasks] == ["a", "b"]


async def test_a_def_step_keeps_its_place_until_it_really_returns(
    agent, calling, gates, replica, monkeypatch
):
    timed_out, returned = asyncio.Queue(), Thread.returned

    async def note_timeout(thread):
        timed_out.put_nowait(None)
        await returned(thread)

    monkeypatch.setattr(Thread, "returned", note_timeout)

    @step(limit=ONE, timeout=TIMEOUT, tries=3, backoff=0)
    def slow():
        gates.block(f"try {len(gates.entered) + 1}")

    @agent.skill(durable=True)
    async def overrun(run):
        await run.step("slow", slow)

    wire = await replica()
    task = await wire.send(skill="overrun", wait=False)
    for number in (1, 2):
        await gates.has(f"try {number}")
        skip()
        await timed_out.get()
        gates.open(f"try {number}")
    await gates.has("try 3")
    skip()
    assert (await wire.at_rest(task)).status.state == FAILED
    gates.open("next")
    waiter = await wire.send("next", wait=False)
    await eventually(lambda: not wire.server.scheduler.load)
    gates.open("try 3")
    assert await result(wire, waiter) == "next"
    assert gates.most_inside == 1


async def test_a_step_with_an_undo_keeps_its_place_and_the_undo_waits_for_one(
    agent, calling, gates, replica
):
    @agent.skill(durable=True)
    async def paying(run):
        await run.step("pay", pay, "pay")

    wire = await replica()
    task = await wire.send(skill="paying", wait=False)
    await gates.has("pay")
    await send_in_line(wire, ["next"])
    await wire.cancel(task)
    for name in ("pay", "next", "refund pay"):
        await gates.has(name)
        gates.open(name)
    assert gates.most_inside == 1


async def put_back(name):
    bank.entered.append(f"put back {name}")


@step(undo=put_back)
async def take(name):
    return name


@step(undo=refund)
async def charge(name):
    return name


@both_stores
async def test_undos_wait_in_order_without_holding_other_undos_up(
    agent, calling, gates, replica, monkeypatch
):
    monkeypatch.setattr("a2ad.service.runtime.scheduler._MOST_CLEANUPS", 1)
    monkeypatch.setattr("a2ad.service.runtime.lanes.STAY_SECONDS", 0)

    @agent.skill(durable=True)
    async def regret(run):
        await run.step("do", take if run.text == "free" else charge, run.text)
        raise Rejected

    wire = await replica()
    await wire.send("holder", wait=False)
    await gates.has("holder")
    tasks = [await wire.send(name, skill="regret") for name in ("a", "b", "free")]
    await eventually(lambda: "put back free" in gates.entered, 20)
    gates.open_all()
    for task in tasks:
        await owes_nothing(wire.server.store, task)
    assert gates.entered == ["holder", "put back free", "refund a", "refund b"]
    assert gates.most_inside == 1


async def test_a_nested_step_shares_its_parents_place(agent, gates, replica):
    @agent.skill(durable=True)
    async def work(run):
        @step(limit=ONE)
        async def outer():
            return await run.step("inner", call, "inner")

        return await run.step("outer", outer) + await run.step("after", call, " after")

    gates.open_all()
    wire = await replica()
    assert await result(wire, await wire.send()) == "inner after"


@pytest.mark.parametrize("orders", [["ab", "ba"], ["ab", "bc", "ca"], ["abc", "ca"]])
async def test_limits_that_are_nested_in_a_circle_fail_a_step_and_never_deadlock(
    agent, replica, caplog, orders
):
    @agent.skill(durable=True)
    async def work(run):
        async def within(names):
            inner = step(limit=Limit(names[0], 1))(partial(within, names[1:])) if names else str
            return await run.step("nested", inner)

        return await within(run.text) + "done"

    wire = await replica()
    *consistent, opposite = orders
    for order in consistent:
        assert await result(wire, await wire.send(order)) == "done"
    assert (await wire.send(opposite)).status.state == FAILED
    assert "Steps nest limits in a circle" in caplog.text
    assert await result(wire, await wire.send(orders[0])) == "done"


async def test_a_retrys_pause_has_no_place(agent, calling, gates, replica):
    @step(limit=ONE, tries=2, backoff="1h")
    async def flaky():
        raise ConnectionError

    @agent.skill(durable=True)
    async def retrying(run):
        await run.step("flaky", flaky)

    gates.open_all()
    wire = await replica()
    await suspended(wire, await wire.send(skill="retrying", wait=False))
    assert await result(wire, await wire.send("other")) == "other"


@both_stores
async def test_a_waiter_that_times_out_leaves_the_line(agent, calling, gates, replica):
    @agent.skill(durable=True)
    async def impatient(run):
        try:
            async with run.timeout(TIMEOUT):
                return await run.step("call", call, "never")
        except TimeoutError:
            await gates.through("given up")

    wire = await replica(lease="1h")
    await wire.send("holder", wait=False)
    await gates.has("holder")
    task = await wire.send(skill="impatient", wait=False)
    await eventually(lambda: wire.server.store.operations(task.id))
    wire.skip()
    await gates.has("holder", "given up")
    gates.open("holder")
    gates.open("last")
    assert await result(wire, await wire.send("last")) == "last"
    assert gates.entered == ["holder", "given up", "last"]


@both_stores
async def test_with_concurrency_and_few_running_places_nothing_waits_for_ever(
    agent, gates, replica
):
    @agent.skill(durable=True, concurrency=2)
    async def work(run):
        first = await run.step("call", call, run.text)
        await run.sleep(0.01)
        return first + await run.step("call", call, "!")

    wire = await replica(max_running=2)
    tasks = await send_all(wire, "abcdef")
    await eventually(lambda: not wire.server.scheduler.execution_of(tasks[1].id))
    gates.open_all()
    assert [await result(wire, task) for task in tasks] == [f"{name}!" for name in "abcdef"]
    assert gates.most_inside == 1


async def test_a_waiter_whose_timeout_passed_while_it_was_away_leaves_the_line(
    agent, calling, gates, replica
):
    @agent.skill(durable=True)
    async def impatient(run):
        try:
            async with run.timeout("1h"):
                return await run.step("call", call, "never")
        except TimeoutError:
            await run.step("instead", gates.through, "given up")

    wire = await replica()
    await wire.send("holder", wait=False)
    await gates.has("holder")
    task = await wire.send(skill="impatient", wait=False)
    await eventually(lambda: wire.server.store.operations(task.id))
    skip(STAY_SECONDS)
    await eventually(lambda: not wire.server.scheduler.execution_of(task.id))
    wire.server.clock.ahead_ms += 2 * 3_600_000
    await wire.server.store.signal(Signal(task.id, "wake", b"", [WORKING]))
    await gates.has("holder", "given up")
    gates.open("holder")
    await wire.send("last", wait=False)
    await gates.has("given up", "last")


async def test_a_step_keeps_its_turn_while_its_task_waits_for_its_concurrency(
    agent, calling, gates, replica
):
    @agent.skill(durable=True, concurrency=1)
    async def single(run):
        if run.text == "busy":
            return await gates.through("busy")
        return (await asyncio.gather(run.step("call", call, run.text), stay_in_memory()))[0]

    async def stay_in_memory():
        if "in memory" not in gates.entered:
            await gates.through("in memory")

    wire = await replica()
    await send_in_line(wire, ["holder"])
    first = await wire.send("first", skill="single", wait=False)
    await wire.send("busy", skill="single", wait=False)
    await gates.has("holder", "in memory", "busy")
    [second] = await send_in_line(wire, ["second"])
    gates.open("in memory")
    gates.open("holder")
    await eventually(lambda: not wire.server.scheduler.execution_of(first.id))
    gates.open_all()
    assert [await result(wire, task) for task in (first, second)] == gates.entered[-2:]


async def test_a_task_that_raises_a_question_keeps_no_grant(agent, calling, gates, replica):
    @agent.skill(durable=True, concurrency=1)
    async def single(run):
        if run.text == "busy":
            return await gates.through("busy")
        return await asyncio.gather(run.step("call", call, "never"), ask())

    async def ask():
        await gates.through("ask")
        raise InputRequired("Sure?")

    async def waits_for_its_concurrency():
        return asking.id in await wire.server.store.line(skill_lane("subject", "single"), 2)

    wire = await replica()
    await send_in_line(wire, ["holder"])
    asking, _ = await send_all(wire, ["ask", "busy"], skill="single")
    await gates.has("holder", "ask", "busy")
    gates.open("holder")
    await eventually(waits_for_its_concurrency)
    gates.open("ask")
    await wire.send("next", wait=False)
    await gates.has("busy", "next")


@both_stores
async def test_an_agent_that_is_no_longer_served_blocks_no_other(calling, gates, boot):
    wire = await boot()
    await send_in_line(wire, "abc")
    other = Agent("Other", "Uses the same bank.")

    @other.skill(durable=True)
    async def other_work(run):
        return await run.step("call", call, run.text)

    wire = await boot(other)
    gates.open_all()
    assert await result(wire, await wire.send("other")) == "other"


@both_stores
async def test_a_place_whose_return_the_store_has_lost_is_given_back_again(
    calling, gates, replica, monkeypatch
):
    wire = await replica()
    tasks = await send_in_line(wire, "ab")
    await gates.has("a")
    store, lost = wire.server.store, []
    grant = store.grant

    def grant_as_before_a_failover(given_back, widths):
        if not lost:
            lost.extend(given_back)
            given_back = []
        return grant(given_back, widths)

    monkeypatch.setattr(store, "grant", grant_as_before_a_failover)
    gates.open_all()
    await eventually(lambda: lost)
    skip(POLL)
    assert [await result(wire, task) for task in tasks] == ["a", "b"]


def test_bad_limits_are_named():
    with pytest.raises(ValueError, match="the width of Limit 'bank' must be a whole number"):
        Limit("bank", 0)
    with pytest.raises(TypeError, match="takes a name first"):
        Limit(5, "bank")
    with pytest.raises(TypeError, match="limit takes a Limit"):
        step(limit=5)
