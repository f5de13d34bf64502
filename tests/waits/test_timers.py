"""`run.sleep` and `run.timeout`."""

import asyncio
import gc
import time
import weakref
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from a2ad import Agent
from a2ad.core.lifecycle import CANCELED, COMPLETED, FAILED, INPUT_REQUIRED, WORKING
from a2ad.service.api.run import handle_of
from a2ad.service.runtime import durable
from a2ad.service.runtime.clock import Clock
from tests.support.durable import both_stores
from tests.support.push_fixtures import inline
from tests.support.receiver import Receiver
from tests.support.waiting import TIMEOUT, eventually
from tests.support.wire import folded, state_of, text_of
from tests.waits.kit import also_replayed, failure, post, result, suspended


@pytest.fixture
def sleeper(agent):
    @agent.skill(durable=True)
    async def sleeper(run):
        async with run.artifact("diary") as out:
            await out.write("evening, ")
            await run.sleep(run.text)
            await out.write("morning")


@pytest.fixture
def hours_in_memory(monkeypatch):
    """A wait of hours counts as short, and so keeps its task in memory."""
    monkeypatch.setattr(durable, "_SHORTEST_SUSPENSION_MS", 12 * 3_600_000)


@pytest.mark.parametrize("when", [7200, "1h 60m", timedelta(hours=2), datetime], ids=str)
async def test_a_sleep_ends_at_its_deadline_and_the_task_stays_working(agent, boot, when):
    when = datetime.now(UTC) + timedelta(hours=2) if when is datetime else when

    @agent.skill(durable=True)
    async def skill(run):
        await run.sleep(when)
        return "awake"

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("1h 59m")
    assert (await wire.get(task)).status.state == WORKING
    await wire.advance("1m")
    assert await result(wire, task) == "awake"


async def test_a_deadline_that_has_passed_is_no_wait(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.sleep(0)
        await run.sleep(datetime(2000, 1, 1, tzinfo=UTC))
        return "awake"

    assert text_of(await (await boot()).send()) == "awake"


async def test_a_suspended_task_wakes_by_the_real_clock_and_not_early(sleeper, boot):
    wire = await boot()
    started = time.monotonic()
    task = await wire.send("1.3s", wait=False)
    await suspended(wire, task)
    assert await result(wire, task) == "evening, morning"
    assert time.monotonic() - started >= 1.3


@pytest.mark.parametrize("seconds", [0.000001, 0.001, 0.002, 0.0025, 3600])
def test_rounding_never_makes_a_wait_shorter(seconds):
    for _ in range(1000):
        began_ns = time.time_ns()
        assert Clock().after(seconds) * 1_000_000 >= began_ns + round(seconds * 1e9)


async def test_short_waits_are_never_early(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        waits = []
        for _ in range(50):
            began = time.time()
            await run.sleep("2ms")
            waits.append(time.time() - began)
            began = time.time()
            with suppress(TimeoutError):
                async with run.timeout("2ms"):
                    await asyncio.Event().wait()
            waits.append(time.time() - began)
        return str(min(waits))

    assert float(text_of(await (await boot()).send())) >= 0.002


async def test_a_deadline_is_recorded_once(agent, boot):
    lengths = {"sleep": "2h", "timeout": "3h"}

    @agent.skill(durable=True)
    async def skill(run):
        with suppress(TimeoutError):
            async with run.timeout(lengths["timeout"]):
                await run.sleep(lengths["sleep"])
                await run.status("slept")
                await run.sleep("9d")

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("1h")
    lengths.update(sleep="5d", timeout="1s")
    wire = await boot()
    await wire.advance("1h")
    assert text_of((await wire.get(task)).status.message) == "slept"
    await wire.advance("59m")
    assert (await wire.get(task)).status.state == WORKING
    await wire.advance("1m")
    assert await result(wire, task) == ""


@pytest.mark.parametrize("wait", ["sleep", "timeout"])
async def test_a_bad_duration_is_an_error_that_names_the_cause(agent, boot, wait):
    cases = [
        (-1, "cannot be -1, which is negative"),
        ("-5", "cannot be '-5', which is negative"),
        (timedelta(-1), "cannot be datetime.timedelta(days=-1), which is negative"),
        (float("nan"), "cannot be nan, which is no time within a century"),
        ("soon", "cannot be 'soon': write a duration such as 90s, 15m, 12h or 7d"),
        (None, "takes seconds, text such as '3d' or a timedelta, not None"),
        (datetime(2030, 1, 1), "cannot take a naive datetime: give it a zone, such as tzinfo=UTC"),
    ]

    @agent.skill(durable=True)
    async def skill(run):
        getattr(run, wait)(cases[int(run.text)][0])

    wire = await boot()
    for number, (_, cause) in enumerate(cases):
        said = await failure(wire, await wire.send(str(number)))
        assert said.partition("Error: ")[2] == f"run.{wait} {cause}"


@pytest.mark.parametrize("wait", ["sleep", "timeout", "callback"])
async def test_a_plain_skill_cannot_wait(agent, boot, wait):
    @agent.skill
    async def skill(run):
        getattr(run, wait)("1s")

    wire = await boot()
    said = await failure(wire, await wire.send())
    assert said == f"RuntimeError: run.{wait} needs @agent.skill(durable=True)"


async def test_a_step_cannot_sleep(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("nap", lambda: run.sleep(1))

    wire = await boot()
    said = await failure(wire, await wire.send())
    assert said.startswith("RuntimeError: run.sleep cannot be used inside a step")


async def test_sleeping_tasks_hold_no_coroutine_and_no_running_place(sleeper, boot):
    wire = await boot(max_running=1)
    await wire.send("0")
    await wire.advance(0)
    before = len(asyncio.all_tasks())
    tasks = [await wire.send("1d", wait=False) for _ in range(20)]

    async def all_have_started():
        return {(await wire.get(task)).status.state for task in tasks} == {WORKING}

    await eventually(all_have_started)
    await eventually(lambda: len(asyncio.all_tasks()) <= before)
    assert wire.server.scheduler.load == 0

    await wire.advance("1d")
    assert {await result(wire, task) for task in tasks} == {"evening, morning"}


async def test_a_sleep_in_memory_gives_up_its_running_place_too(agent, boot, hours_in_memory):
    order = []

    @agent.skill(durable=True)
    async def skill(run):
        await run.sleep(run.text)
        order.append(run.text)

    wire = await boot(max_running=1)
    await wire.send("1h", wait=False)
    await wire.send("0")
    assert order == ["0"]


@both_stores
async def test_subscribers_blocking_sends_and_webhooks_outlast_a_suspension(sleeper, boot, stack):
    hook = await stack.enter_async_context(Receiver())
    wire = await boot(push_allow=hook.address)
    sending = asyncio.create_task(wire.send("3d", configuration=inline(hook.url)))
    await hook.until(lambda: hook.calls)
    [task] = (await wire.list()).tasks
    await suspended(wire, task)
    stream = wire.subscribe(task)
    events = [await anext(stream)]
    assert not sending.done()

    await wire.advance("3d")
    events += [event async for event in stream]
    pushed = [call.notification.proto for call in await hook.until_state(task)]
    for seen in (await sending, folded(events), folded(pushed)):
        assert (seen.status.state, text_of(seen)) == (COMPLETED, "evening, morning")
    assert [state_of(event) for event in events if state_of(event)] == [WORKING, COMPLETED]


async def test_waiting_does_not_count_towards_the_skills_timeout(agent, boot, hours_in_memory):
    @agent.skill(durable=True, timeout=600)
    async def skill(run):
        await run.sleep("1h")
        with suppress(TimeoutError):
            async with run.timeout("1h"):
                await (await run.callback("never")).wait()
        return "in time"

    wire = await boot()
    task = await wire.send(wait=False)
    for _ in range(2):
        await wire.advance(0)
        writer = wire.server.scheduler.execution_of(task.id).writer
        worked = writer.worked
        await wire.get(task)
        assert writer.worked == worked
        await wire.advance("1h")
    assert await result(wire, task) == "in time"


async def test_work_inside_a_timeout_counts_towards_the_skills_timeout(agent, boot):
    @agent.skill(durable=True, timeout=0.05)
    async def skill(run):
        async with run.timeout("1d"):
            await asyncio.Event().wait()

    status = (await (await boot()).send()).status
    assert status.state == FAILED
    assert text_of(status.message) == "The task ran past its time limit of 0.05 s"


@pytest.mark.parametrize("length", ["1h", "1d"])
async def test_a_sleep_does_not_hold_up_a_drain(sleeper, replica, length, hours_in_memory):
    wire = await replica(grace=3600)
    task = await wire.send(length, wait=False)
    await wire.advance(0)
    await wire.server.stop()
    wire = await replica()
    await wire.advance(length)
    assert await result(wire, task) == "evening, morning"


async def test_a_cancelled_sleeper_never_wakes(sleeper, boot):
    wire = await boot()
    task = await wire.send("1d", wait=False)
    await suspended(wire, task)
    await wire.cancel(task)
    await wire.advance("2d")
    task = await wire.get(task)
    assert (task.status.state, text_of(task)) == (CANCELED, "evening, ")
    assert await wire.server.store.upkeep.whereabouts(task.id) == (None, None, [])


@pytest.mark.parametrize("length", ["1m", "1d"], ids=["handed over", "suspended"])
async def test_unwinding_runs_no_step_and_records_no_outcome(agent, replica, monkeypatch, length):
    monkeypatch.setattr(durable, "_SHORTEST_SUSPENSION_MS", 3_600_000)
    tidied = []

    @agent.skill(durable=True)
    async def skill(run):
        try:
            try:
                await run.sleep(length)
            finally:
                await run.step("tidy", lambda: tidied.append(run.cancelled))
        except BaseException:
            return "interrupted"
        return "slept"

    wire = await replica(grace=100)
    task = await wire.send(wait=False)
    await wire.advance(0)
    await wire.server.stop()
    assert tidied == []
    wire = await replica()
    await wire.advance(length)
    assert (await result(wire, task), tidied) == ("slept", [False])


@also_replayed
@pytest.mark.parametrize("wait", ["sleep", "callback", "question"])
async def test_branches_that_make_the_very_same_call_each_get_their_own(agent, boot, wait):
    gates, urls = [asyncio.Event() for _ in range(5)], {}

    async def work(number):
        await gates[number].wait()

    @agent.skill(durable=True)
    async def skill(run):
        woken = []

        async def branch(number):
            await run.step("work", work, number)
            if wait == "sleep":
                await run.sleep("10h")
                woken.append(number)
                return len(woken)
            if wait == "question":
                return int((await run.ask("Which?")).text)
            callback = await run.callback("same")
            urls[number] = callback.url
            return (await callback.wait()).data

        places = await asyncio.gather(*map(branch, range(5)))
        await run.sleep("1d")
        return str(places)

    wire = await boot()
    task = await wire.send(wait=False)
    store, order = wire.server.store, [3, 0, 4, 2, 1]

    async def count_settled_steps():
        return sum(
            o.kind == "step" and o.settled_order > 0 for o in await store.operations(task.id)
        )

    for count, number in enumerate(order, 1):
        gates[number].set()
        while await count_settled_steps() < count:
            await asyncio.sleep(0.002)
        wire.server.clock.ahead_ms += 60_000
    await wire.advance(0)
    first_url, wire = wire.server.url, await boot()
    for place, number in enumerate(order, 1):
        if wait == "callback":
            assert await post(urls[number].replace(first_url, wire.server.url), place) == 200
        elif wait == "question":
            await wire.at_rest(task)
            await wire.send(str(place), task=task, wait=False)
    await wire.advance("2d")
    assert await result(wire, task) == "[2, 5, 4, 1, 3]"


# Timeouts


@also_replayed
@pytest.mark.parametrize("wait", ["sleep", "question", "callback", "child"])
async def test_a_timeout_ends_any_wait_across_a_restart(agent, boot, serve, wait):
    child = await serve_stuck_child(serve) if wait == "child" else None

    @agent.skill(durable=True)
    async def skill(run):
        outcome, callback = "in time", await run.callback("never")
        waits = {
            "sleep": lambda: run.sleep("9d"),
            "question": lambda: run.ask("Well?"),
            "callback": callback.wait,
            "child": lambda: run.delegate(child.url, "go"),
        }
        try:
            async with run.timeout("2d"):
                await waits[wait]()
        except TimeoutError:
            outcome = "timed out"
        await run.sleep("1d")
        return outcome

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("1d")
    state = INPUT_REQUIRED if wait == "question" else WORKING
    assert (await wire.get(task)).status.state == state
    wire = await boot()
    await wire.advance("1d 23h")
    assert (await wire.get(task)).status.state == WORKING
    await wire.advance("1h 1m")
    assert await result(wire, task) == "timed out"


@pytest.fixture
def serve(serve, tmp_path):
    return lambda agent: serve(agent, store=tmp_path / "child.db")


async def serve_stuck_child(serve):
    child = Agent("Child", "Never ends.")

    @child.skill
    async def stuck(run):
        await asyncio.Event().wait()

    return await serve(child)


@also_replayed
async def test_a_timeout_cuts_a_step_off_and_no_replay_runs_it_again(agent, boot):
    calls = []

    async def hang():
        calls.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            calls.append("stopped")

    @agent.skill(durable=True)
    async def skill(run):
        with pytest.raises(TimeoutError):
            async with run.timeout(TIMEOUT):
                await run.step("hang", hang)
                await run.step("later", calls.append, "later")
        await run.ask("Go on?")

    wire = await boot()
    task = await wire.send(wait=False)
    await eventually(lambda: calls)
    wire.skip()
    task = await wire.at_rest(task)
    wire = await boot()
    assert (await wire.send(task=task)).status.state == COMPLETED
    assert calls == ["started", "stopped"]


@also_replayed
async def test_a_block_that_ended_in_time_does_not_time_out_on_a_late_replay(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        async with run.timeout("2h"):
            await run.sleep("1h")
            word = await run.step("word", lambda: "in time")
        await run.sleep("3d")
        return word

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("4d")
    assert await result(wire, task) == "in time"


@also_replayed
@pytest.mark.parametrize(
    ("outer", "inner", "sleep", "first"),
    [("1h", "2h", "3h", "outer"), ("9d", "1h", "2h", "inner"), ("3h", "2h", "1h", "sleep")],
)
async def test_of_timers_that_came_due_during_an_outage_the_earliest_wins(
    agent, boot, outer, inner, sleep, first
):
    @agent.skill(durable=True)
    async def skill(run):
        try:
            async with run.timeout(outer):
                try:
                    async with run.timeout(inner):
                        await run.sleep(sleep)
                except TimeoutError:
                    return "inner"
        except TimeoutError:
            return "outer"
        return "sleep"

    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    wire.server.clock.ahead_ms += 86_400_000
    await wire.advance(0)
    assert await result(wire, task) == first


@also_replayed
async def test_no_step_starts_under_a_timeout_that_has_expired(agent, boot):
    calls = []

    @agent.skill(durable=True)
    async def skill(run):
        with pytest.raises(TimeoutError):
            async with run.timeout(datetime(2000, 1, 1, tzinfo=UTC)):
                await run.step("late", calls.append, "late")

    assert ((await (await boot()).send()).status.state, calls) == (COMPLETED, [])


@also_replayed
async def test_a_timeout_in_a_loop_is_a_new_one_each_time(agent, boot):
    reminders = []

    @agent.skill(durable=True)
    async def skill(run):
        for day in range(3):
            with suppress(TimeoutError):
                async with run.timeout("1d"):
                    await run.sleep("9d")
            await run.step("remind", reminders.append, day)

    wire = await boot()
    await wire.send(wait=False)
    await wire.advance("2d 1h")
    assert reminders == [0, 1]
    await wire.advance("1d")
    assert reminders == [0, 1, 2]


async def test_a_suspended_run_is_freed_without_a_garbage_collection(agent, boot):
    freed = asyncio.Event()

    @agent.skill(durable=True)
    async def skill(run):
        weakref.finalize(handle_of(run), freed.set)
        callback = await run.callback(await run.step("name", asyncio.sleep, 0, "paid"))
        async with run.timeout("1d"):
            await callback.wait()

    wire = await boot()
    gc.disable()
    try:
        await wire.send(wait=False)
        await eventually(freed.is_set)
    finally:
        gc.enable()


async def test_an_answer_in_time_counts_though_its_task_must_wait_for_room(agent, boot):
    go = asyncio.Event()

    @agent.skill(durable=True)
    async def ask(run):
        async with run.timeout("1h"):
            return (await run.ask("Go?")).text

    @agent.skill
    async def busy(run):
        await go.wait()
        wire.server.clock.ahead_ms += 2 * 3_600_000

    wire = await boot(max_running=1)
    task = await wire.send(skill="ask")
    await suspended(wire, task)
    await wire.send(skill="busy", wait=False)
    await wire.send("yes", task=task, wait=False)
    go.set()
    assert await result(wire, task) == "yes"
