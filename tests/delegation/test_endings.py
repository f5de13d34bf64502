"""What becomes of a child when its parent ends, parks, moves or dies."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from a2ad import Agent, Run
from a2ad.client import TaskFailed
from a2ad.service.tasks.writer import TaskWriter
from tests.support.servers import crash
from tests.support.waiting import TIMEOUT, eventually, skip


@pytest.fixture
def relay(boss):
    """Gives `boss` a skill that passes its message on to this URL."""

    def relay(url, **options):
        @boss.skill(durable=True, **options)
        async def lead(run: Run):
            return (await run.delegate(url, run.text)).text

    return relay


@pytest.mark.parametrize("order", ["slow", "ask"])
@pytest.mark.parametrize("where", ["here", "on another replica"])
async def test_cancel_reaches_the_child(relay, worker, start, request, order, where):
    relay(worker.url)
    settings = {} if where == "here" else {"store": request.getfixturevalue("postgres_store")}
    client = await start(**settings)
    task = await client.send(order, wait=order == "ask")
    await eventually(lambda: worker.calls)
    await (await start(**settings) if settings else client).cancel(task)
    await worker.comes_to("CANCELED")


async def test_a_cancel_at_any_moment_leaves_no_child_running(relay, worker, start):
    relay(worker.url)
    client = await start()

    async def cancel_after(delay):
        task = await client.send("slow", wait=False)
        await asyncio.sleep(delay)
        await client.cancel(task)

    for n in range(20):
        await cancel_after(n / 2000)
    await client.server.stop()
    assert set(await worker.states()) == {"CANCELED"}


async def test_a_time_limit_cancels_the_child(relay, worker, start):
    relay(worker.url, timeout=TIMEOUT)
    client = await start()
    task = await client.send("slow", wait=False)
    await eventually(lambda: worker.calls)
    skip()
    with pytest.raises(TaskFailed, match="time limit"):
        await client.wait(task)
    await worker.comes_to("CANCELED")


async def test_an_expired_question_cancels_the_child(relay, worker, start):
    relay(worker.url)
    await (await start(parked_expiry=0.1)).send("ask")
    await worker.comes_to("CANCELED")


async def test_a_task_that_cannot_be_resumed_cancels_its_child_when_it_fails(
    boss, relay, worker, start, serve
):
    relay(worker.url)
    client = await start()
    await client.send("slow", wait=False)
    await eventually(lambda: worker.calls)
    await crash(client.server)
    successor = Agent("Boss", "Has lost its skill.")
    successor.skill(lambda run: "", id="other")
    await serve(successor, hold_for=0)
    await worker.comes_to("CANCELED")


async def test_the_loser_of_a_race_is_cancelled_and_loses_again_on_replay(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        slow = asyncio.create_task(run.delegate(worker.url, "slow"))
        await eventually(lambda: worker.calls)
        quick = await run.delegate(worker.url, "quick")
        slow.cancel()
        await run.ask("Good?")
        return quick.text

    client = await start()
    task = await client.send("go")
    await worker.comes_to("CANCELED", "COMPLETED")
    assert (await client.send("yes", task=task)).text == "QUICK"
    assert worker.calls == ["slow", "quick"]


@pytest.mark.parametrize("dedupe", [True, False])
@pytest.mark.parametrize("how", ["drain", "crash"])
async def test_a_restart_re_attaches(relay, start_worker, start, how, dedupe):
    worker = await start_worker(dedupe=dedupe)
    relay(worker.url)
    client = await start()
    task = await client.send("slow", wait=False)
    await eventually(lambda: worker.calls)
    await (crash(client.server) if how == "crash" else client.server.stop(grace=30))
    client = await start()
    worker.go.set()
    assert (await client.wait(task)).text == "one two"
    assert (worker.calls, worker.stopped) == (["slow"], [])


@pytest.mark.parametrize("seed", range(3))
async def test_crashes_at_any_moment_start_each_child_once(boss, worker, start, seed):
    orders, moments = [f"shout {n}" for n in range(6)], random.Random(seed)

    @boss.skill(durable=True)
    async def lead(run: Run):
        for pair in zip(orders[::2], orders[1::2], strict=True):
            await asyncio.gather(*(run.delegate(worker.url, each, stream=True) for each in pair))

    client = await start()
    task = await client.send("go", wait=False)
    for _ in range(2):
        await asyncio.sleep(moments.uniform(0, 0.03))
        await crash(client.server)
        client = await start()
    assert sorted((await client.wait(task)).text.lower().splitlines()) == orders
    assert sorted(worker.calls) == orders


class Foreign:
    """A JSON-RPC agent that makes a task for every message, and replies once it is let."""

    def __init__(self, *, lists=True, takes_contexts=True, garbles=False, ends=True):
        self.lists, self.takes_contexts, self.garbles = lists, takes_contexts, garbles
        self.ends = ends
        self.tasks, self.cancelled = [], []
        self.may_reply, self.shows_card = asyncio.Event(), asyncio.Event()
        self.shows_card.set()

    async def start(self, stack):
        runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self

    async def handle(self, request):
        if request.method == "GET":
            await self.shows_card.wait()
            interface = {"url": self.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            return web.json_response({"name": "Foreign", "supportedInterfaces": [interface]})
        call = json.loads(await request.read())
        reply = await self.answer(call["method"], call["params"])
        return web.json_response({"jsonrpc": "2.0", "id": call["id"], **reply})

    async def answer(self, method, params):
        if method == "SendMessage":
            context_id = params["message"].get("contextId")
            if context_id and not self.takes_contexts:
                return {"error": {"code": -32602, "message": "Unknown contextId"}}
            task = {"id": f"t{len(self.tasks)}", "contextId": context_id or "c"}
            self.tasks.append(task | {"status": {"state": "TASK_STATE_WORKING"}})
            await self.may_reply.wait()
            return {"result": {"task": 3 if self.garbles else self.tasks[-1]}}
        if method == "ListTasks":
            found = [task for task in self.tasks if task["contextId"] == params["contextId"]]
            refusal = {"error": {"code": -32601, "message": "No such method"}}
            return {"result": {"tasks": found}} if self.lists else refusal
        if method == "CancelTask":
            self.cancelled.append(params["id"])
        elif not self.ends:
            return {"result": self.tasks[-1]}
        closing = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "Done"}]}
        status = {"state": "TASK_STATE_COMPLETED", "message": closing}
        return {"result": {"id": params["id"], "status": status}}


@pytest.mark.parametrize("lists", [True, False])
async def test_a_crash_before_the_reply_never_starts_a_second(relay, start, stack, lists, caplog):
    foreign = await Foreign(lists=lists).start(stack)
    relay(foreign.url)
    client = await start()
    task = await client.send("go", wait=False)
    await eventually(lambda: foreign.tasks)
    await crash(client.server)
    client = await start()
    if lists:
        assert (await client.wait(task)).text == "Done"
    else:
        with pytest.raises(TaskFailed):
            await client.wait(task)
        assert "may have arrived" in caplog.text
    assert len(foreign.tasks) == 1


async def test_a_child_that_is_named_after_the_cancel_is_still_cancelled(relay, start, stack):
    foreign = await Foreign(lists=False).start(stack)
    relay(foreign.url)
    client = await start()
    task = await client.send("go", wait=False)
    await eventually(lambda: foreign.tasks)
    await client.cancel(task)
    foreign.may_reply.set()
    assert await eventually(lambda: foreign.cancelled) == ["t0"]


async def test_an_agent_that_makes_its_own_context_ids(boss, start, stack):
    foreign = await Foreign(takes_contexts=False).start(stack)
    foreign.may_reply.set()

    @boss.skill(durable=True)
    async def lead(run: Run):
        await run.delegate(foreign.url, "go", stream=True)

    assert (await (await start()).send("go")).text == "Done"
    assert len(foreign.tasks) == 1


async def test_a_child_that_is_named_after_another_replica_took_the_task_is_cancelled(
    relay, start, stack, postgres_url, monkeypatch
):
    # A child that ended before that write failed would need no cancel.
    foreign = await Foreign(lists=False, ends=False).start(stack)
    relay(foreign.url)
    client = await start(store=postgres_url)
    task = await client.send("go", wait=False)
    await eventually(lambda: foreign.tasks)
    other = await start(store=postgres_url)
    lose = TaskWriter.lose

    def lose_once_named(live, *outcome):
        if live.observer and not foreign.may_reply.is_set():
            return
        lose(live, *outcome)

    # The first replica hears of the cancel only when it fails to record the child's id.
    monkeypatch.setattr(TaskWriter, "lose", lose_once_named)
    await other.cancel(task)
    foreign.may_reply.set()
    assert await eventually(lambda: foreign.cancelled) == ["t0"]


async def test_a_child_whose_first_reply_is_unreadable_is_cancelled(relay, start, stack):
    foreign = await Foreign(garbles=True).start(stack)
    foreign.may_reply.set()
    relay(foreign.url)
    with pytest.raises(TaskFailed):
        await (await start()).send("go")
    # Twice, if the task ends before the first cancel is on record.
    assert set(await eventually(lambda: foreign.cancelled)) == {"t0"}


async def test_a_child_is_cancelled_when_the_agent_that_was_to_answer_it_fails(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        await run.delegate(worker.url, "ask", answer=lambda _: run.delegate(worker.url, "fail"))

    with pytest.raises(TaskFailed):
        await (await start()).send("go")
    await worker.comes_to("CANCELED", "FAILED")


async def test_a_call_that_timed_out_while_connecting_does_so_again(boss, start, stack):
    foreign = await Foreign().start(stack)
    foreign.may_reply.set()
    foreign.shows_card.clear()

    @boss.skill(durable=True)
    async def lead(run: Run):
        try:
            async with asyncio.timeout(0.2):
                return (await run.delegate(foreign.url, "go")).text
        except TimeoutError:
            return (await run.ask("What instead?")).text

    client = await start()
    task = await client.send("go")
    foreign.shows_card.set()
    assert (await client.send("Nothing", task=task)).text == "Nothing"
    assert foreign.tasks == []


async def test_a_parent_waits_for_an_agent_that_drops_its_connections(
    boss, start, start_worker, closed_port
):
    dropped = asyncio.Event()

    def drop(_, connection):
        connection.close()
        dropped.set()

    async with await asyncio.start_server(drop, "127.0.0.1", closed_port):

        @boss.skill(durable=True)
        async def lead(run: Run):
            return (await run.delegate(f"http://127.0.0.1:{closed_port}", "shout")).text

        sending = asyncio.create_task((await start()).send("go"))
        await dropped.wait()
    await start_worker(port=closed_port)
    assert (await sending).text == "SHOUT"
