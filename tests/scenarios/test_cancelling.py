"""Terminal is final, whatever races."""

import asyncio
import threading
from contextlib import suppress

import pytest

from a2ad import InputRequired
from a2ad.core import errors, lifecycle
from tests.support.wire import state_of


async def test_cancel_stops_the_coroutine_and_keeps_nothing_it_does_afterwards(agent, start):
    started, unwound = asyncio.Event(), asyncio.Event()

    @agent.skill
    async def stubborn(run):
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        with pytest.raises(asyncio.CancelledError):
            await run.status("still here")
        unwound.set()
        return "too late"

    wire = await start()
    stream = wire.stream()
    task = (await anext(stream)).task
    await started.wait()
    cancelled = await wire.cancel(task)
    await unwound.wait()

    assert (cancelled.status.state, list(cancelled.artifacts)) == (lifecycle.CANCELED, [])
    assert [state_of(event) async for event in stream] == [lifecycle.WORKING, lifecycle.CANCELED]
    assert await wire.cancel(task) == await wire.get(task) == cancelled


async def test_a_thread_sees_the_cancel_and_its_result_is_discarded(agent, start):
    started, ended = threading.Event(), threading.Event()

    @agent.skill
    def spin(run):
        started.set()
        while not run.cancelled:
            ended.wait(0.005)
        ended.set()
        return "too late"

    wire = await start()
    task = await wire.send(wait=False)
    await asyncio.to_thread(started.wait)
    await wire.cancel(task)
    await asyncio.to_thread(ended.wait)

    assert not (await wire.get(task)).artifacts


async def test_parked_and_queued_tasks_cancel_and_finished_ones_do_not(agent, start):
    runs = []

    @agent.skill
    async def work(run):
        runs.append(run.text)
        if run.text == "ask":
            raise InputRequired("?")
        if run.text == "hang":
            await asyncio.Event().wait()

    wire = await start(max_running=1)
    done, parked = await wire.send("done"), await wire.send("ask")
    running, queued = await wire.send("hang", wait=False), await wire.send("never", wait=False)
    assert queued.status.state == lifecycle.SUBMITTED

    for task in (queued, parked, running):
        assert (await wire.cancel(task)).status.state == lifecycle.CANCELED
    with pytest.raises(errors.TaskNotCancelable):
        await wire.cancel(done)
    await wire.send("last")
    assert runs == ["done", "ask", "hang", "last"]


async def test_a_cancel_that_races_the_end_has_one_result(agent, start):
    @agent.skill
    async def brief(run):
        await asyncio.sleep(float(run.text))
        return "done"

    wire = await start()

    async def race(delay):
        task = await wire.send(str(delay), wait=False)
        expected = lifecycle.CANCELED
        try:
            await wire.cancel(task)
        except errors.TaskNotCancelable:
            expected = lifecycle.COMPLETED
        states = [state_of(event) async for _, event in wire.resume(task, 0)]
        assert [state for state in states if state in lifecycle.TERMINAL] == [expected]

    await asyncio.gather(*(race(n / 1000) for n in range(40)))


async def test_tasks_past_the_cap_wait_their_turn(agent, start):
    gate = asyncio.Event()
    running = set()

    @agent.skill
    async def work(run):
        running.add(run.task_id)
        assert len(running) <= 2
        await gate.wait()
        running.remove(run.task_id)

    wire = await start(max_running=2, max_queued=4)
    tasks = [await wire.send(wait=False) for _ in range(6)]
    assert [task.status.state for task in tasks] == [lifecycle.WORKING] * 2 + [
        lifecycle.SUBMITTED
    ] * 4
    with pytest.raises(errors.ResourceExhausted) as refusal:
        await wire.send()
    assert refusal.value.retry_after > 0

    gate.set()
    assert {(await wire.at_rest(task)).status.state for task in tasks} == {lifecycle.COMPLETED}
