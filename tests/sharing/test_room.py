"""Running places and the queue are shared among agents and callers."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2ad import Agent, InputRequired
from a2ad.core.errors import ResourceExhausted
from a2ad.core.lifecycle import COMPLETED, SUBMITTED, WORKING
from a2ad.service.runtime.room import Room
from tests.sharing.kit import send_all, states
from tests.support.durable import both_stores
from tests.support.waiting import eventually
from tests.waits.kit import result


def fill(room, user):
    before = room.used
    while room.fits(user):
        room.take(user)
    return room.used - before


@given(st.integers(0, 300), st.integers(1, 3), st.lists(st.tuples(*[st.sampled_from("abc")] * 2)))
def test_a_lone_user_gets_nine_tenths_and_all_together_never_pass_the_size(size, agents, others):
    room = Room(size, agents=agents)
    assert fill(room, ("agent", "first")) == size - size // 10
    for user in others:
        fill(room, user)
    assert room.used <= size


@given(st.integers(30, 1000))
def test_a_crowd_leaves_room_for_other_agents_and_a_caller_of_many_for_other_callers(size):
    crowded, spread = Room(size, agents=2), Room(size, agents=100)
    for number in range(100):
        fill(crowded, ("busy", f"caller {number}"))
        fill(spread, (f"agent {number}", "alice"))
    assert crowded.fits(("quiet", "bob"))
    assert spread.fits(("agent 99", "bob"))


@pytest.mark.parametrize("agents", [1, 2])
async def test_a_crowd_that_waits_is_served_in_order_and_not_searched_for_each_place(agents):
    room, served, looks = Room(10, agents=agents), [], []
    fits = room.fits
    room.fits = lambda user: looks.append(user) or fits(user)

    async def use(user):
        await room.acquire(user)
        served.append(user)
        await asyncio.sleep(0)
        room.give_back(user)

    crowd = [("agent", f"caller {number}") for number in range(500)]
    await asyncio.gather(*map(use, crowd))
    assert (served, room.used) == (crowd, 0)
    assert len(looks) < 5 * len(crowd)


@pytest.fixture
def gated(agent, gates):
    @agent.skill(default=True)
    async def work(run):
        return await gates.through(run.text)


async def flood(wire):
    tasks = []
    with pytest.raises(ResourceExhausted, match="your share of its queue"):
        while True:
            tasks.append(await wire.send(f"flood {len(tasks)}", wait=False))
    return tasks


@both_stores
async def test_a_flood_gets_the_refusals_and_others_are_served(gated, gates, callers):
    alice, bob = await callers("alice", "bob", max_running=10, max_queued=10)
    assert states(await flood(alice)) == [WORKING] * 9 + [SUBMITTED] * 9

    first, second = await send_all(bob, ["first", "second"])
    assert states([first, second]) == [WORKING, SUBMITTED]
    gates.open("first")
    gates.open("second")
    assert await result(bob, second) == "second"
    assert gates.most_inside == 10


async def test_a_flood_leaves_room_for_the_same_callers_other_agents(agent, gated, replica):
    other = Agent("Other", "Echoes.")
    other.skill(lambda run: run.text, id="echo")
    wire = await replica(agent, other, max_running=30, max_queued=10)
    wire.tenant = agent.tenant
    await flood(wire)
    wire.tenant = other.tenant
    assert (await wire.send()).status.state == COMPLETED


@both_stores
async def test_callers_take_turns_and_each_keeps_its_order(gated, gates, callers):
    alice, bob = await callers("alice", "bob", max_running=1)
    tasks = await send_all(alice, ["a0", "a1", "a2", "a3", "a4"])
    await send_all(bob, ["b1", "b2"])
    gates.open_all()
    await result(alice, tasks[-1])
    assert gates.entered == ["a0", "a1", "b1", "a2", "b2", "a3", "a4"]


async def test_a_freed_place_goes_to_the_caller_who_has_fewest(gated, gates, callers):
    alice, bob = await callers("alice", "bob", max_running=4)
    await send_all(alice, ["a0", "a1", "a2", "a3", "a4", "a5"])
    await send_all(bob, ["b0", "b1", "b2"])
    gates.open("a0")
    await gates.has("a1", "a2", "a3", "b0")
    gates.open("a1")
    await gates.has("a2", "a3", "b0", "b1")
    gates.open("a2")
    await gates.has("a3", "a4", "b0", "b1")


async def test_an_answer_is_never_refused_for_a_full_queue(agent, gated, gates, replica):
    @agent.skill
    async def interview(run):
        if len(run.history) == 1:
            raise InputRequired("Which?")
        return run.text

    wire = await replica(max_running=1, max_queued=0)
    asking = await wire.send(skill="interview")
    await eventually(lambda: not wire.server.scheduler.load)
    await wire.send("busy", wait=False)
    assert (await wire.send("this", task=asking, wait=False)).status.state == SUBMITTED
    gates.open_all()
    assert await result(wire, asking) == "this"


@both_stores
async def test_a_clock_that_steps_back_strands_no_queued_task(
    store, gated, gates, boot, monkeypatch
):
    wire = await boot(max_running=1)
    tasks = await send_all(wire, "ab")
    if store.startswith("postgres"):
        await wire.server.store._session.writes.fetch(
            "CREATE OR REPLACE FUNCTION a2ad.now_ms() RETURNS bigint LANGUAGE sql AS 'SELECT 1000'"
        )
    else:
        monkeypatch.setattr("a2ad.service.store.sqlite.store.now_ms", lambda: 1000)
    gates.open_all()
    assert await result(wire, tasks[1]) == "b"


@both_stores
async def test_large_tasks_wait_for_memory_and_small_ones_pass_them(agent, gates, callers):
    @agent.skill
    async def work(run):
        return await gates.through(run.text.strip())

    # Nine tenths of half the budget hold four of them, the last in part.
    [alice] = await callers("alice", memory_budget=2**24)
    tasks = await send_all(alice, [f"{name:{2 * 2**20}}" for name in "abcdefghij"])
    assert states(tasks) == [WORKING] * 4 + [SUBMITTED] * 6
    gates.open("small")
    assert await result(alice, await alice.send("small")) == "small"
    for name in "abcd":
        gates.open(name)
    await eventually(lambda: "h" in gates.inside)
    await alice.server.scheduler.claim()
    assert "j" not in gates.entered
    gates.open_all()
    assert [await result(alice, task) for task in tasks] == list("abcdefghij")
