"""`testing.serve(replay=True)` and `testing.advance`."""

import asyncio
from itertools import count

import pytest

from a2ad import testing
from a2ad.client import TaskFailed
from tests.support.waiting import skip
from tests.waits.kit import also_replayed, post


@pytest.fixture
def days(agent):
    """Gives the agent a skill that notes each of three days."""
    days = []

    @agent.skill(durable=True)
    async def daily(run):
        for day in (1, 2, 3):
            await run.sleep("1d")
            await run.step("note", days.append, day)
        return "done"

    return days


@pytest.mark.parametrize(("replay", "runs"), [(False, 1), (True, 5)])
async def test_a_skill_is_replayed_after_every_step_and_wait(agent, replay, runs):
    starts, posts = [], []

    @agent.skill(durable=True)
    async def skill(run):
        starts.append(1)
        callback = await run.callback("go")
        posts.append(await run.step("post", post, callback.url))
        await run.sleep(0.01)
        return (await callback.wait()).data

    async with testing.serve(agent, replay=replay) as client:
        assert (await client.send("go")).text == "yes"
    assert (len(starts), set(posts)) == (runs, {200})


@pytest.mark.parametrize("changes", ["argument", "name"])
async def test_a_skill_that_cannot_be_replayed_fails_at_once(agent, caplog, changes):
    numbers = count()

    @agent.skill(durable=True)
    async def skill(run):
        number = next(numbers)
        call = ("echo", str, number) if changes == "argument" else (f"echo {number}", str)
        await run.step(*call)

    async with testing.serve(agent) as client:
        assert (await client.send("go")).done
    async with testing.serve(agent, replay=True) as client:
        with pytest.raises(TaskFailed, match="could not resume this task"):
            await client.send("go")
    assert "The replay calls step 'echo" in caplog.text


@also_replayed
async def test_advance_runs_the_timers_that_earlier_ones_lead_to(agent, days, replay):
    async with testing.serve(agent, replay=replay) as client:
        task = await client.send("go", wait=False)
        await testing.advance(client, "2d 23h")
        assert days == [1, 2]
        await testing.advance(client, "1h")
        assert ((await client.get(task)).text, days) == ("done", [1, 2, 3])


@also_replayed
async def test_advancing_by_the_sum_of_the_sleeps_ends_them_all(agent, days, replay):
    async with testing.serve(agent, replay=replay) as client:
        task = await client.send("go", wait=False)
        await testing.advance(client, "3d")
        assert (await client.get(task)).text == "done"


@also_replayed
def test_advance_has_a_blocking_form(agent, days, replay):
    with testing.serve_blocking(agent, replay=replay) as client:
        task = client.send("go", wait=False)
        testing.advance_blocking(client, "1d")
        assert days == [1]
        testing.advance_blocking(client, "2d")
        assert client.get(task).text == "done"


async def test_advance_moves_only_its_own_server(agent, days):
    async with testing.serve(agent) as moved, testing.serve(agent) as other:
        tasks = [(each, await each.send("go", wait=False)) for each in (moved, other)]
        await testing.advance(moved, "4d")
        assert [(await each.get(task)).done for each, task in tasks] == [True, False]


async def test_advance_expires_a_timeout_around_a_step_that_hangs(agent, monkeypatch):
    monkeypatch.setattr(testing, "_SECONDS_TO_SETTLE", 0.1)
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    @agent.skill(durable=True)
    async def skill(run):
        with pytest.raises(TimeoutError):
            async with run.timeout("1h"):
                await run.step("hang", hang)
        return "timed out"

    async with testing.serve(agent) as client:
        task = await client.send("go", wait=False)
        await began.wait()
        await testing.advance(client, "1h")
        assert (await client.wait(task)).text == "timed out"


async def test_advance_waits_for_the_tasks_though_the_machine_stalls(agent):
    async def stall():
        skip()

    @agent.skill(durable=True)
    async def skill(run):
        for _ in range(3):
            await run.sleep("1h")
            for _ in range(10):
                await run.step("stall", stall)

    async with testing.serve(agent) as client:
        task = await client.send("go", wait=False)
        await testing.advance(client, "4h")
        assert (await client.get(task)).done


async def test_advance_refuses_a_bad_duration_and_a_client_whose_server_has_gone(agent, days):
    async with testing.serve(agent) as client:
        with pytest.raises(ValueError, match="advance cannot be -1, which is negative"):
            await testing.advance(client, -1)
    with pytest.raises(ValueError, match=r"the client that testing\.serve gave, within its block"):
        await testing.advance(client, "1d")
