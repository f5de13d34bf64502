"""The metrics for service levels, as a scrape shows them."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from a2ad import Failed, Rejected, step
from a2ad.core.lifecycle import STATES
from a2ad.service.store.contract import Signal, StoreUnavailable
from tests.support.durable import both_stores, forever
from tests.support.metrics import scrape
from tests.support.servers import crash
from tests.support.waiting import eventually
from tests.waits.kit import also_replayed, held, owes_nothing, result, suspended

WAITING, AGE = "a2ad_waiting_tasks", "a2ad_queue_age_seconds"
TRIES, LATENESS = "a2ad_step_tries_total", "a2ad_timer_lateness_seconds"


async def shows(wire, expected, *query):
    async def agrees():
        return (await scrape(wire.server)).by(*query) == expected

    await eventually(agrees)


async def broken_refund(receipt):
    raise ConnectionError


@step(undo=broken_refund)
async def pay():
    return "receipt"


async def test_each_task_ends_once_with_its_time_since_acceptance(agent, replica):
    @agent.skill(durable=True)
    async def work(run):
        if run.text == "fail":
            await run.step("pay", pay)
            raise Failed("No")
        if run.text == "reject":
            raise Rejected("No")
        await run.ask("Sure?")

    wire = await replica()
    assert (await scrape(wire.server))("a2ad_tasks_ended_total", outcome="FAILED") == 0
    began = time.time()
    asking = await wire.send()
    accepted = time.time()
    failed = await wire.send("fail")
    await wire.send("reject")
    await wire.cancel(await wire.send())
    await eventually(lambda: wire.server.store.upkeep.failed_operations(1))
    waited = time.time() - accepted
    await wire.send("yes", task=asking)
    took = time.time() - began

    metric = await scrape(wire.server)
    once = dict.fromkeys(["COMPLETED", "FAILED", "REJECTED", "CANCELED"], 1)
    labels = {"agent": "subject", "skill": "work"}
    assert metric.by("outcome", "a2ad_tasks_ended_total", **labels) == once
    assert metric.by("outcome", "a2ad_task_seconds_bucket", **labels, le="300.0") == once
    assert waited - 0.002 <= metric("a2ad_task_seconds_sum", outcome="COMPLETED") <= took + 0.002
    assert metric.by("outcome", TRIES, kind="undo") == {"FAILED": 1}
    assert failed.id not in metric.text


@also_replayed
async def test_tries_count_by_outcome_and_not_on_a_replay(agent, replica):
    errors, started = [ConnectionError(), ConnectionError()], asyncio.Event()

    @step(tries=3, backoff=0.001)
    async def flaky():
        if errors:
            raise errors.pop()

    async def hang():
        started.set()
        await forever()

    @agent.skill(durable=True)
    async def work(run):
        await run.step(f"flaky for {run.text}", flaky)
        with pytest.raises(ZeroDivisionError):
            await run.step("divide", lambda: 1 / 0)
        await run.step("hang", hang)

    wire = await replica()
    task = await wire.send("a caller's words", wait=False)
    await started.wait()
    await wire.cancel(task)

    await shows(wire, {"RETRIED": 2, "OK": 1, "FAILED": 1, "CUT_OFF": 1}, "outcome", TRIES)
    await owes_nothing(wire.server.store, task)
    metric = await scrape(wire.server)
    assert metric(f"{LATENESS}_count") == 2
    assert "words" not in metric.text


@also_replayed
async def test_a_timer_is_late_by_the_time_that_no_server_fired_it(agent, replica):
    @agent.skill(durable=True)
    async def work(run):
        await run.sleep("1h")
        await run.sleep(datetime(2000, 1, 1, tzinfo=UTC))
        await run.step("after", lambda: None)

    wire = await replica()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    await wire.server.stop()
    wire.server.clock.ahead_ms += 3 * 3_600_000
    wire = await replica()
    await wire.advance(0)
    await result(wire, task)

    metric = await scrape(wire.server)
    assert metric(f"{LATENESS}_count", agent="subject", skill="work") == 2
    # The second is only as late as the test's clock is ahead, and not by decades.
    assert 2 * 3600 <= metric(f"{LATENESS}_sum") < 6 * 3600


@both_stores
async def test_waiting_tasks_count_by_what_they_wait_for(agent, replica):
    amount, chatting, release = 5, asyncio.Event(), asyncio.Event()

    @agent.skill(durable=True)
    async def waits(run):
        if run.text == "timer":
            await run.sleep("1d")
        elif run.text == "callback":
            await (await run.callback("approval")).wait()
        elif run.text == "departs":
            await run.step("pay", lambda amount: None, amount)
        await run.ask("And now?")

    @agent.skill(conversation="queue")
    async def chat(run):
        chatting.set()
        await release.wait()

    wire = await replica(max_running=1)
    for text in ("timer", "callback", "question"):
        await suspended(wire, await wire.send(text, skill="waits", wait=False))
    departing = await wire.send("departs", skill="waits")
    await suspended(wire, departing)
    amount = 6
    await wire.send("go", task=departing, wait=False)
    await held(wire, departing)
    for context in ("one", "one"):
        await wire.send(skill="chat", context_id=context, wait=False)
        await chatting.wait()
    began = time.time()
    await wire.send(skill="waits", wait=False)
    accepted = time.time()

    await shows(wire, {"event": 2, "answer": 1, "lane": 1, "room": 1}, "reason", WAITING)
    waited = time.time() - accepted
    metric = await scrape(wire.server)
    assert metric.by("skill", "a2ad_held_tasks", agent="subject") == {"waits": 1}
    assert metric.by("skill", WAITING) == {"waits": 4, "chat": 1}
    age = metric(AGE, skill="waits", reason="room")
    assert waited - 0.002 <= age <= time.time() - began + 0.002
    assert metric(AGE, skill="chat", reason="lane") >= waited - 0.002

    release.set()
    await shows(wire, {}, "reason", AGE)
    assert (await scrape(wire.server))(AGE, reason="room") == 0


@both_stores
async def test_the_time_that_a_task_slept_is_not_its_time_in_the_queue(agent, replica):
    @agent.skill(durable=True)
    async def work(run):
        await (run.sleep("1d") if run.text == "sleep" else forever())

    wire = await replica(max_running=1)
    sleeper = await wire.send("sleep", wait=False)
    await suspended(wire, sleeper)
    await wire.send(wait=False)
    began = time.time()
    await wire.server.store.signal(Signal(sleeper.id, "wake", b"", STATES))

    await shows(wire, {"room": 1}, "reason", WAITING)
    seen = time.time()
    await wire.get(sleeper)
    waited = time.time() - seen
    assert waited - 0.002 <= (await scrape(wire.server))(AGE) <= time.time() - began + 0.002


async def test_a_takeover_counts_and_a_handover_does_not(agent, replica):
    runs = []

    @agent.skill(durable=True)
    async def work(run):
        runs.append(run.task_id)
        await forever()

    first = await replica()
    await first.send(wait=False)
    await eventually(lambda: len(runs) == 1)
    await first.server.stop()
    second = await replica()
    await eventually(lambda: len(runs) == 2)
    assert (await scrape(second.server))("a2ad_takeovers_total") == 0

    await crash(second.server)
    third = await replica()
    assert (await scrape(third.server))("a2ad_takeovers_total", agent="subject", skill="work") == 1


async def test_a_paused_agent_shows(agent, replica):
    agent.skill(lambda run: None, id="nothing")
    wire = await replica()
    assert (await scrape(wire.server))("a2ad_paused", agent="subject") == 0
    await wire.server.store.upkeep.set_paused("subject", True)
    assert (await scrape(wire.server))("a2ad_paused", agent="subject") == 1


async def test_an_outage_leaves_out_what_only_the_store_knows(agent, replica, monkeypatch):
    async def unavailable():
        raise StoreUnavailable

    agent.skill(lambda run: None, id="nothing")
    wire = await replica()
    await wire.send()
    assert (await scrape(wire.server))("a2ad_store_up") == 1
    monkeypatch.setattr(wire.server.store.upkeep, "tally", unavailable)

    metric = await scrape(wire.server)
    assert (metric("a2ad_store_up"), metric("a2ad_tasks_ended_total")) == (0, 1)
    assert metric("a2ad_tasks") is metric("a2ad_held_tasks") is metric(AGE) is None
