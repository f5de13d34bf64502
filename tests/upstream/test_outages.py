"""The upstream, the connection to it or a2ad itself goes away."""

import asyncio
import gc

import pytest
from aiohttp import web

from a2ad import Agent
from a2ad.client import Chunk, TaskFailed, Unreachable
from a2ad.service.operations.peers import Peers
from tests.client.scripted import (
    CARD_PATH,
    DEDUPE,
    chunk,
    done,
    error,
    events,
    hang_up,
    result,
    said,
    status,
    task,
)
from tests.support.durable import both_stores
from tests.support.servers import crash
from tests.support.waiting import eventually

WAITING = "The agent is not available just now. This task waits for it."


async def never(request):
    await asyncio.Event().wait()


async def waiting_task(client):
    async with client.stream("hi") as stream:
        while (await anext(stream)).text != WAITING:
            pass
    return stream.task


async def failure_of(waiting):
    with pytest.raises(TaskFailed) as failed:
        await waiting
    return failed.value.task.note


@both_stores
async def test_work_waits_for_an_upstream_that_is_down_at_the_start(
    front, start_worker, closed_port
):
    first = await front(f"http://127.0.0.1:{closed_port}")
    accepted, cancelled = await waiting_task(first), await waiting_task(first)
    await first.cancel(cancelled)
    await crash(first.server)
    second = await front(f"http://127.0.0.1:{closed_port}")
    worker = await start_worker(port=closed_port)
    assert (await second.wait(accepted.id)).text == "HI"
    assert worker.calls == ["hi"]


async def test_a_message_that_found_the_upstream_gone_is_not_in_doubt(front, scripted):
    """The second upstream also stands for one that has moved."""
    gone = await scripted(events({"task": done()}))
    first = await front(gone.url)
    await first.send("So that the connection is open")
    await gone.__aexit__()
    accepted = await waiting_task(first)
    await crash(first.server)
    upstream = await scripted(events({"task": done()}))
    assert (await (await front(upstream.url)).wait(accepted.id)).text == "Done"


async def test_no_message_is_risked_on_a_proxy_whose_agent_is_down(front, scripted, monkeypatch):
    monkeypatch.setattr("a2ad.service.operations.peers._CHECK_SECONDS", 0)
    upstream = await scripted(events({"task": done()}), events({"task": done()}))
    client = await front(upstream.url)
    await client.send("So that the connection is open")
    page, upstream.pages[CARD_PATH] = upstream.pages[CARD_PATH], lambda _: web.Response(status=503)
    accepted = await waiting_task(client)
    assert len(upstream.calls) == 1
    upstream.pages[CARD_PATH] = page
    assert (await client.wait(accepted.id)).state == "COMPLETED"


async def test_the_wait_has_an_end_and_hides_the_address(front, closed_port, caplog):
    client = await front(f"http://127.0.0.1:{closed_port}", wait_for=0.05)
    assert await failure_of(client.send("hi")) == "The agent stayed unavailable for too long"
    assert f"{closed_port}/.well-known/agent-card.json: connection refused" in caplog.text


async def test_a_connection_that_fails_after_its_task_has_left_logs_nothing(caplog):
    refuse = asyncio.Event()

    async def connection():
        await refuse.wait()
        raise Unreachable("refused")

    async def use():
        async with peers.use("a", "upstream"):
            pass

    agent = Agent("A", "Has an upstream.")
    agent.peers["upstream"] = connection()
    peers = Peers({"a": agent})
    user = asyncio.create_task(use())
    await eventually(lambda: peers._background)
    user.cancel()
    await asyncio.gather(user, return_exceptions=True)
    refuse.set()
    await eventually(lambda: not peers._background)
    await peers.close()
    peers = user = None
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_busy_upstream_is_waited_for(front, scripted):
    upstream = await scripted(web.Response(status=429), events({"task": done()}))
    assert (await (await front(upstream.url)).send("hi")).state == "COMPLETED"
    assert upstream.methods == ["SendStreamingMessage"] * 2


@pytest.mark.parametrize("cut", ["connection", "server"])
@pytest.mark.parametrize("lists", [True, False])
async def test_a_message_that_may_have_arrived_is_not_sent_again(front, scripted, cut, lists):

    async def list_tasks(request):
        mine = task("WORKING", history=[upstream.calls[0]["params"]["message"]])
        return result({"tasks": [task(id="earlier"), mine]}) if lists else error(-32601)

    first_reply = hang_up if cut == "connection" else never
    upstream = await scripted(first_reply, list_tasks, events({"task": done()}))
    client = await front(upstream.url)
    accepted = await client.send("hi", wait=False)
    if cut == "server":
        await eventually(lambda: upstream.calls)
        await crash(client.server)
        client = await front(upstream.url)
    if lists:
        assert (await client.wait(accepted)).text == "Done"
    else:
        assert "was not sent again" in await failure_of(client.wait(accepted))
    assert upstream.methods.count("SendStreamingMessage") == 1


async def test_a_task_in_doubt_is_cancelled_though_the_search_for_it_was_refused(front, scripted):
    async def list_tasks(request):
        return result(
            {"tasks": [task("WORKING", history=[upstream.calls[0]["params"]["message"]])]}
        )

    upstream = await scripted(
        hang_up, web.Response(status=403), list_tasks, result(task("CANCELED"))
    )
    await failure_of((await front(upstream.url)).send("hi"))
    await eventually(lambda: upstream.methods[-1] == "CancelTask", 10)


async def test_an_answer_that_may_have_arrived_is_not_sent_again(front, scripted, monkeypatch):
    monkeypatch.setattr("a2ad.service.operations.children._SECONDS_TO_TAKE_ANSWER", 0)
    asking = task(status=said("INPUT_REQUIRED", "Pay?"))

    async def reply(request):
        call = upstream.calls[-1]
        if not call["params"].get("message", {}).get("taskId"):
            is_get = call["method"] == "GetTask"
            return result(asking) if is_get else await events({"task": asking})(request)
        answers.append(call["params"]["message"]["parts"][0]["text"])
        return await (hang_up if len(answers) == 1 else events({"task": done()}))(request)

    answers = []
    upstream = await scripted(*[reply] * 20)
    client = await front(upstream.url)
    again = await client.send("Yes", task=await client.send("hi"))
    assert again.question.startswith("Pay?")
    assert "may not have arrived" in again.question
    assert (await client.send("Yes, again", task=again)).state == "COMPLETED"
    assert answers == ["Yes", "Yes, again"]


@pytest.mark.parametrize("dedupes", [False, True])
async def test_an_answer_is_sent_again_where_that_is_safe(front, scripted, dedupes):
    """One that is turned away has not arrived; one that is cut off is taken for a repeat."""
    asking = {"task": task(status=said("INPUT_REQUIRED", "Pay?"))}
    upstream = await scripted(
        *(events(asking), events(asking), hang_up if dedupes else web.Response(status=429)),
        *(events(asking), events({"task": done()})),
    )
    upstream.card["capabilities"]["extensions"] += [DEDUPE] * dedupes
    client = await front(upstream.url)
    asked = await client.send("hi")
    await eventually(lambda: not client.server.scheduler.running(asked.id))
    assert (await client.send("Yes", task=asked)).state == "COMPLETED"
    assert upstream.calls[2]["params"] == upstream.calls[4]["params"]


@pytest.mark.parametrize("cut", ["connection", "server"])
async def test_each_chunk_comes_once_though_the_upstream_joins_them(front, scripted, dial, cut):
    begun = {"task": task("WORKING")}, chunk("a", append=False), chunk("b")
    joined = {"task": task("WORKING", {"text": "abc"})}
    upstream = await scripted(
        events(*begun, cut=cut == "connection", hold=cut == "server"),
        events(joined, chunk("d"), status("COMPLETED")),
        result(task("COMPLETED", {"text": "abcd"})),
    )
    client = await front(upstream.url)
    async with client.stream("hi") as stream:
        while (await anext(stream)).text != "b":
            pass
    if cut == "server":
        await crash(client.server)
        client = await front(upstream.url)
    await client.wait(stream.task.id)

    log = [event async for _, event in (await dial(client.server)).resume(stream.task.proto, 1)]
    updates = [event.artifact_update for event in log if event.HasField("artifact_update")]
    assert [(u.artifact.parts[0].text, u.append) for u in updates] == [
        ("a", False),
        ("b", True),
        ("c", True),
        ("d", True),
    ]


@pytest.mark.parametrize("cut", ["connection", "server"])
@pytest.mark.parametrize("start", [chunk("a", append=False), {"message": said("", "a")["message"]}])
async def test_output_that_the_upstream_did_not_store_is_no_success(front, scripted, start, cut):
    begun = events({"task": task("WORKING")}, start, cut=cut == "connection", hold=cut == "server")
    upstream = await scripted(begun, error(-32004), result(task()))
    client = await front(upstream.url)
    async with client.stream("hi") as stream:
        while (await anext(stream)).text != "a":
            pass
    if cut == "server":
        await crash(client.server)
        client = await front(upstream.url)
    assert "did not store the output" in await failure_of(client.wait(stream.task.id))


async def test_a_drain_hands_a_running_task_over_at_once(front, worker):
    first = await front(worker.url)
    async with first.stream("slow") as stream:
        while not isinstance(await anext(stream), Chunk):
            pass
    await asyncio.wait_for(first.server.stop(grace=600), 60)
    worker.go.set()
    assert (await (await front(worker.url)).wait(stream.task.id)).text == "one two"
    assert worker.calls == ["slow"]


async def test_a_task_that_the_upstream_has_forgotten_fails(front, scripted):
    begun = events({"task": task("WORKING")}, cut=True)
    upstream = await scripted(begun, *(error(-32001) for _ in range(3)))
    assert "has lost this task" in await failure_of((await front(upstream.url)).send("hi"))
