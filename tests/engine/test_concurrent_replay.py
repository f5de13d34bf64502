"""Skills that use gather, task groups and timeouts replay as they first ran."""

import asyncio
import random

import pytest

from a2ad import Rejected
from a2ad.core import lifecycle
from tests.support.servers import begin_drain
from tests.support.waiting import TIMEOUT, eventually, skip
from tests.support.wire import text_of


async def answered(wire, *answers):
    task = await wire.send()
    for answer in answers:
        task = await wire.send(answer, task=task)
    return task


@pytest.mark.parametrize("seed", range(5))
async def test_branches_that_share_a_name_in_turn_keep_their_own_results(agent, boot, seed):
    places, turns = random.Random(seed).sample(range(4), 4), [asyncio.Event() for _ in range(5)]
    tickets, seen = iter(range(100)), []
    turns[0].set()

    @agent.skill(durable=True)
    async def work(run):
        one_at_a_time = asyncio.Lock()

        async def branch(n):
            await asyncio.wait_for(run.step(f"prepare {n}", turns[places[n]].wait), 60)
            await asyncio.sleep(0.005 * (n % 2))  # A replay must wait for it, however long.
            async with one_at_a_time:
                turns[places[n] + 1].set()
                return await run.step("ticket", next, tickets)

        seen.append(await asyncio.gather(*map(branch, range(4))))
        await run.ask("?")

    await answered(await boot(), "yes")
    assert seen[0] == seen[1]


async def test_calls_that_come_in_another_order_are_matched_by_their_arguments(agent, boot):
    items = ["a", "b", "c"]

    @agent.skill(durable=True)
    async def work(run):
        prices = {item: await run.step("price", str.upper, item) for item in items}
        items.reverse()
        await run.ask("?")
        return str(prices)

    assert text_of(await answered(await boot(), "yes")) == "{'c': 'C', 'b': 'B', 'a': 'A'}"


async def test_a_loop_over_as_completed_resumes_where_it_was(agent, boot):
    paid, halfway = [], asyncio.Event()

    async def get(item):
        await eventually(lambda: item == "fast" or paid)
        return item

    @agent.skill(durable=True)
    async def work(run):
        fetches = [
            asyncio.create_task(run.step(f"fetch {item}", get, item)) for item in ("slow", "fast")
        ]
        for fetch in asyncio.as_completed(fetches):
            item = await fetch
            if paid and not halfway.is_set():
                halfway.set()
                await asyncio.Event().wait()
            await run.step("pay", paid.append, item)

    task = await (await boot()).send(wait=False)
    await halfway.wait()
    await (await boot()).at_rest(task)
    assert paid == ["fast", "slow"]


async def test_branches_that_ask_alike_each_get_their_own_answer(agent, boot):
    one_is_done = asyncio.Event()

    @agent.skill(durable=True)
    async def work(run):
        async def branch(name, work):
            await asyncio.wait_for(run.step(name, work), 60)
            one_is_done.set()
            return f"{name}: {(await run.ask('Approve?')).text}"

        return ", ".join(
            await asyncio.gather(branch("slow", one_is_done.wait), branch("fast", str))
        )

    assert text_of(await answered(await boot(), "first", "second")) == "slow: second, fast: first"


async def test_a_step_that_timed_out_times_out_again_without_running(agent, boot):
    booked, timed_out = [], asyncio.Event()

    async def book():
        if not timed_out.is_set():
            skip()
        await timed_out.wait()
        booked.append("a room")
        return f"booking {len(booked)}"

    @agent.skill(durable=True)
    async def work(run):
        try:
            async with asyncio.timeout(TIMEOUT):
                booking = await run.step("book", book)
        except TimeoutError:
            timed_out.set()
            booking = await run.step("book", book)
        await run.ask("Confirm?")
        return booking

    assert (text_of(await answered(await boot(), "yes")), booked) == ("booking 1", ["a room"])


async def test_a_question_cuts_off_no_step_that_depends_on_a_later_one(agent, boot):
    asked = asyncio.Event()

    @agent.skill(durable=True)
    async def work(run):
        fed = asyncio.Event()

        async def feeder():
            await asked.wait()
            await run.step("feed", asyncio.sleep, 0)
            fed.set()

        await asyncio.gather(run.step("consume", fed.wait), run.ask("?"), feeder())

    wire = await boot()
    task = await wire.send()
    asked.set()
    assert (await wire.send("yes", task=task)).status.state == lifecycle.COMPLETED


async def test_being_held_by_a_drain_does_not_trip_the_skills_own_timeout(agent, boot):
    started, draining, limits = asyncio.Event(), asyncio.Event(), []

    async def slow():
        started.set()
        await eventually(lambda: limits)
        skip()

    @agent.skill(durable=True)
    async def work(run):
        async def hurried():
            await draining.wait()
            async with asyncio.timeout(3600 if limits else TIMEOUT) as limit:
                limits.append(limit)
                await run.step("quick", asyncio.sleep, 0)

        await asyncio.gather(run.step("slow", slow), hurried())

    wire = await boot()
    task = await wire.send(wait=False)
    await started.wait()
    stopping = await begin_drain(wire.server)
    draining.set()
    await stopping

    assert (await (await boot()).at_rest(task)).status.state == lifecycle.COMPLETED


async def test_a_call_held_by_a_drain_does_not_take_the_record_of_one_that_was_cancelled(
    agent, boot
):
    tickets, has_begun, is_draining = iter(range(9)), asyncio.Event(), asyncio.Event()

    @agent.skill(durable=True)
    async def work(run):
        async def outlast_the_drain():
            has_begun.set()
            await is_draining.wait()

        await run.step("first", outlast_the_drain)
        kept, dropped = (asyncio.create_task(run.step("draw", next, tickets)) for _ in "12")
        await asyncio.sleep(0)
        dropped.cancel()
        return str(await kept)

    wire = await boot()
    task = await wire.send(wait=False)
    await has_begun.wait()
    stopping = await begin_drain(wire.server)
    is_draining.set()
    await stopping

    assert text_of(await (await boot()).at_rest(task)) == "0"


async def test_branches_that_all_reject_reject_the_task(agent, boot):
    async def decline(reason):
        raise Rejected(reason)

    @agent.skill
    async def work(run):
        async with asyncio.TaskGroup() as group:
            for reason in "ab":
                group.create_task(decline(reason))

    assert (await answered(await boot())).status.state == lifecycle.REJECTED


@pytest.mark.parametrize("join", [asyncio.gather, lambda done: asyncio.wait([done])])
async def test_a_wait_for_what_is_done_is_not_taken_for_a_missed_call(agent, boot, join):
    @agent.skill(durable=True)
    async def work(run):
        done = asyncio.get_running_loop().create_future()
        done.set_result(None)
        first = await run.step("first", str, 1)
        await join(done)
        second = await run.step("second", str, 2)
        return first + second + (await run.ask("?")).text

    assert text_of(await answered(await boot(), "3")) == "123"
