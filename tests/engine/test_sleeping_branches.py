"""Plain sleeps of concurrent branches end on a replay in the order in which they first did."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import anyio
import pytest

from a2ad.service.runtime.branches import MOST_NAMED_SLEEPS
from tests.support.durable import outcome
from tests.support.waiting import TIMEOUT, skip

SOON, NEVER = 0.001, 3600


@dataclass
class Order:
    """A step that closes over one looks the same whichever it is."""

    name: str


@pytest.mark.parametrize(("guard", "pause"), [(nullcontext, 0), (asyncio.Lock, SOON)])
async def test_a_branch_does_not_take_the_record_of_one_that_first_woke_before_it(
    deploy, guard, pause
):
    charged, runs, one_is_charged = [], count(), asyncio.Event()

    async def work(run):
        is_replay, turn = next(runs), guard()

        async def buy(order, seconds):
            await asyncio.sleep(seconds)
            async with turn:
                await run.step("charge", lambda: charged.append(order.name))
            one_is_charged.set()

        await asyncio.sleep(pause)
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


async def test_a_garbage_collection_changes_no_order(deploy):
    async def numbers():
        yield 1

    garbage, woken = [numbers()], []
    await anext(garbage[0])

    async def work(run):
        is_replay = not garbage
        garbage.clear()  # asyncio closes it, in a task that has the context of this branch.
        await run.step("first", int)

        async def doze(name, seconds):
            await asyncio.sleep(seconds)
            woken.append(name)

        first, second = (0.2, SOON) if is_replay else (SOON, 0.02)
        await asyncio.gather(doze("tea", first), doze("jam", second))
        await run.ask("And now?")

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "")
    assert woken[-2:] == ["tea", "jam"]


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


async def test_so_does_a_loop_that_keeps_starting_branches(deploy, monkeypatch):
    monkeypatch.setattr("a2ad.service.runtime.sleeps._BYTES_AT_FIRST", 100, raising=False)

    async def work(run):
        for _ in range(10):
            await asyncio.gather(*(asyncio.sleep(SOON) for _ in range(10)))
        await run.ask("And now?")

    wire = await deploy(work)
    task = await wire.send()

    [question] = await wire.server.store.operations(task.id)
    assert b"~" not in question.payload
    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "")


async def test_a_sleep_may_be_for_any_kind_of_number(deploy):
    async def work(run):
        await asyncio.gather(asyncio.sleep(Fraction(1, 1000)))
        return await run.step("after", lambda: "done")

    assert outcome(await (await deploy(work)).send()) == ("COMPLETED", "done")


async def test_sleeps_end_before_timeouts_that_came_due_after_them(deploy):
    async def work(run):
        async def nap():
            async with asyncio.timeout(TIMEOUT):
                await asyncio.sleep(SOON)

        async def block_the_loop():
            skip()

        await asyncio.gather(nap(), nap(), nap(), block_the_loop())

    assert outcome(await (await deploy(work)).send()) == ("COMPLETED", "")


@pytest.mark.parametrize("clock", ["asyncio", "run"])
async def test_a_sleep_that_beat_its_timeout_does_so_again(deploy, clock):
    calls, runs = [], count()

    async def work(run):
        try:
            async with (asyncio if clock == "asyncio" else run).timeout(NEVER / 2):
                await asyncio.sleep(NEVER if next(runs) else SOON)
                await run.step("buy", lambda: calls.append("buy"))
        except TimeoutError:
            await run.step("apologise", lambda: calls.append("apologise"))
        await run.ask("And now?")

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "")
    assert calls == ["buy"]


async def test_a_sleep_ends_though_outcomes_keep_coming(deploy):
    async def work(run):
        rounds, nap = iter(range(2000)), None

        async def worker():
            nonlocal nap
            for number in rounds:
                await run.step("busy", asyncio.sleep, 0)
                if number == 0:
                    nap = asyncio.create_task(asyncio.sleep(SOON))
                if nap and nap.done():
                    return

        await asyncio.gather(*(worker() for _ in range(200)))
        return "in time" if next(rounds, 2000) < 1000 else "late"

    assert outcome(await (await deploy(work)).send()) == ("COMPLETED", "in time")


async def test_many_sleeps_take_few_turns_of_the_event_loop(deploy):
    async def work(run):
        async def block_the_loop():
            time.sleep(2 * SOON)

        naps = asyncio.gather(*(asyncio.sleep(SOON) for _ in range(100)), block_the_loop())
        for _ in range(500):
            await asyncio.sleep(0)
        return str(naps.done())

    assert outcome(await (await deploy(work)).send()) == ("COMPLETED", "True")


async def test_sleeps_do_not_overtake_a_timer_that_is_not_recorded(deploy):
    async def work(run):
        async def nap_twice():
            with anyio.move_on_after(0.15) as limit:
                await anyio.sleep(0.1)
                await anyio.sleep(0.1)
            return limit.cancelled_caught

        [was_late] = await asyncio.gather(nap_twice())
        return await run.ask("Why so late?" if was_late else "And now?") and str(was_late)

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("so", task=task)) == ("COMPLETED", "True")
