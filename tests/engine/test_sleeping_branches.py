"""Plain sleeps of concurrent branches end on a replay in the order in which they first did."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count

import pytest

from a2ad.service.runtime.branches import MOST_NAMED_SLEEPS
from tests.support.durable import outcome

SOON, NEVER = 0.001, 3600


@dataclass
class Order:
    """A step that closes over one looks the same whichever it is."""

    name: str


@pytest.mark.parametrize("guard", [nullcontext, asyncio.Lock])
async def test_a_branch_does_not_take_the_record_of_one_that_first_woke_before_it(deploy, guard):
    charged, runs, one_is_charged = [], count(), asyncio.Event()

    async def work(run):
        is_replay, turn = next(runs), guard()

        async def buy(order, seconds):
            await asyncio.sleep(seconds)
            async with turn:
                await run.step("charge", lambda: charged.append(order.name))
            one_is_charged.set()

        first, second = (NEVER, SOON) if is_replay else (SOON, NEVER)
        await asyncio.gather(buy(Order("tea"), first), buy(Order("jam"), second))

    task = await (await deploy(work)).send(wait=False)
    await one_is_charged.wait()

    assert outcome(await (await deploy(work)).at_rest(task)) == ("COMPLETED", "")
    assert charged == ["tea", "jam"]


async def test_workers_take_the_same_items_again(deploy):
    seen, tickets = [], count()

    async def work(run):
        orders, got = iter("abcdef"), {}

        async def worker(number):
            await asyncio.sleep(NEVER if seen else SOON * number)
            for order in map(Order, orders):
                await asyncio.sleep(NEVER if seen else SOON * (3 - number))
                got[order.name] = number, await run.step("ticket", lambda: next(tickets))

        await asyncio.gather(*map(worker, range(1, 3)))
        seen.append(got)
        await run.ask("And now?")

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "")
    assert seen[-1] == seen[0]


async def test_a_sleep_that_a_deploy_has_made_longer_is_not_cut_short(deploy):
    beats, has_beaten = [], asyncio.Event()

    async def beside_heartbeat(run, seconds):
        async def beat():
            await asyncio.sleep(seconds)
            beats.append(seconds)
            has_beaten.set()

        heartbeat = asyncio.create_task(beat())
        await run.step("first", has_beaten.wait)
        await run.ask("And now?")
        heartbeat.cancel()

    async def old(run):
        await beside_heartbeat(run, SOON)

    async def new(run):
        await beside_heartbeat(run, NEVER)

    task = await (await deploy(old)).send()

    assert outcome(await (await deploy(new)).send("done", task=task)) == ("COMPLETED", "")
    assert beats == [SOON]


async def test_a_branch_that_polls_adds_only_so_much_to_the_records(deploy):
    async def work(run):
        async def poll():
            for _ in range(2 * MOST_NAMED_SLEEPS):
                await asyncio.sleep(SOON / 100)

        await asyncio.gather(poll())
        await run.ask("And now?")

    wire = await deploy(work)
    task = await wire.send()

    [question] = await wire.server.store.operations(task.id)
    assert question.payload.count(b"~") == MOST_NAMED_SLEEPS
    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "")
