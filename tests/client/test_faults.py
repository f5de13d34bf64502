"""Retries, and agents that misbehave."""

import asyncio
import json

import pytest
from aiohttp import web

from a2ad.client import Chunk, InvalidResult, State, TaskFailed, retry
from a2ad.core import errors, extensions
from a2ad.core.ids import new_id
from a2ad.generated import a2a_pb2 as pb
from tests.client.scripted import (
    DEDUPE,
    chunk,
    error,
    events,
    hang_up,
    interface,
    result,
    status,
    task,
)
from tests.support.waiting import eventually

WORKING = {"task": task("WORKING")}
DONE = {"task": task("COMPLETED", {"text": "ok"})}


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between tries."""
    seconds = []

    async def note(delay):
        seconds.append(delay)

    monkeypatch.setattr(retry, "sleep", note)
    return seconds


async def test_retries_back_off_and_honour_retry_after(scripted, reach, waits):
    busy = web.Response(status=429, headers={"Retry-After": "7"})
    agent = await scripted(*(web.Response(status=502) for _ in range(5)), busy, result(task()))
    assert (await (await reach(agent.url)).get("t")).done
    assert waits[0] < waits[2] < waits[4] < 7 <= waits[5]


async def test_a_wait_past_the_time_allowed_is_left_to_the_caller(scripted, reach):
    later = {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}
    agent = await scripted(web.Response(status=429, headers=later))
    with pytest.raises(errors.ResourceExhausted) as raised:
        await (await reach(agent.url)).send("Hi")
    assert raised.value.retry_after > 60


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("fault", ["cut", "gateway"])
async def test_a_send_in_doubt_is_repeated_only_if_the_agent_dedupes(
    scripted, reach, streaming, fault
):
    def replies():
        return hang_up if fault == "cut" else web.Response(status=504), result(DONE)

    plain, careful = await scripted(*replies()), await scripted(*replies(), extensions=[DEDUPE])
    with pytest.raises(errors.Unavailable, match="may have arrived"):
        await (await reach(plain.url, streaming=streaming)).send("Hi")
    assert len(plain.calls) == 1
    assert (await (await reach(careful.url, streaming=streaming)).send("Hi")).text == "ok"
    assert careful.calls[0]["params"] == careful.calls[1]["params"]


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("slow", ["the call", "the pause"])
async def test_a_send_is_not_repeated_once_the_agent_may_have_forgotten_it(
    scripted, reach, streaming, slow
):
    async def break_late(request):
        if slow == "the pause":
            return web.Response(status=504, headers={"Retry-After": "0.15"})
        await asyncio.sleep(0.15)
        return await hang_up(request)

    forgetful = DEDUPE | {"params": {"windowSeconds": 0.2, "skills": ["work"]}}
    agent = await scripted(break_late, result(DONE), extensions=[forgetful])
    with pytest.raises(errors.Unavailable, match="may have arrived"):
        await (await reach(agent.url, streaming=streaming)).send("Hi")
    assert len(agent.calls) == 1


async def test_a_refused_send_is_repeated_to_any_agent(scripted, reach):
    agent = await scripted(web.Response(status=429), result(DONE))
    assert (await (await reach(agent.url)).send("Hi")).text == "ok"


async def test_dedupe_is_assumed_only_for_the_skills_that_the_card_names(url, reach):
    client = await reach(url)
    assert [client.dedupes(skill) for skill in ("echo", "direct", None)] == [True, False, False]


@pytest.mark.parametrize("streaming", [True, False])
async def test_an_answer_in_doubt_is_looked_for_in_the_history(scripted, reach, streaming):
    history = [{"messageId": "m"}]
    agent = await scripted(hang_up, *(result(task(history=history)) for _ in range(2)))
    client = await reach(agent.url, streaming=streaming)
    assert (await client.send("Yes", task="t", message_id="m")).done
    agent.replies = [hang_up, result(task("INPUT_REQUIRED"))]
    with pytest.raises(errors.Unavailable, match="may have arrived"):
        await client.send("Yes", task="t", message_id="m")


async def test_a_foreign_stream_resumes_by_snapshot_and_is_checked_at_its_end(scripted, reach):
    a, b, c, d = ({"text": letter} for letter in "abcd")
    agent = await scripted(
        events(WORKING, chunk(a, append=False), cut=True),
        events({"task": task("WORKING", a, b)}, chunk(c), status("COMPLETED")),
        result(task("COMPLETED", a, b, c, d)),
    )
    stream = (await reach(agent.url)).stream("Hi")
    assert [event.text async for event in stream if isinstance(event, Chunk)] == list("abcd")
    assert agent.methods == ["SendStreamingMessage", "SubscribeToTask", "GetTask"]
    assert "Last-Event-ID" not in agent.requests[2].headers


async def test_a_task_that_ended_during_the_drop_is_fetched(scripted, reach):
    agent = await scripted(events(WORKING, cut=True), error(-32004), result(DONE["task"]))
    assert (await (await reach(agent.url)).send("Hi")).text == "ok"


async def test_a_stream_that_closes_early_is_not_taken_for_the_end(scripted, reach):
    agent = await scripted(events(WORKING), result(task("WORKING")), events(DONE))
    assert (await (await reach(agent.url)).send("Hi")).text == "ok"


async def test_a_stream_that_outlives_its_task_is_given_up(scripted, reach, monkeypatch):
    monkeypatch.setattr("a2ad.client.stream._FIRST_LOOKOUT", 0.01)
    looks = [result(task("WORKING")), result(task("CANCELED"))]
    agent = await scripted(events(WORKING, hold=True), *looks, events({"task": task("CANCELED")}))
    assert (await (await reach(agent.url)).send("Hi")).state is State.CANCELED


async def test_a_question_ends_a_stream_that_is_held_open(scripted, reach):
    agent = await scripted(events(WORKING, status("AUTH_REQUIRED"), hold=True))
    assert (await (await reach(agent.url)).send("Hi")).state is State.AUTH_REQUIRED


async def test_a_stream_may_begin_with_an_update(scripted, reach):
    agent = await scripted(events(chunk("ok"), {"news": {}}, status("COMPLETED")))
    done = await (await reach(agent.url)).send("Hi")
    assert (done.id, done.text) == ("t", "ok")


async def test_a_message_is_the_result_only_if_it_ends_the_stream(scripted, reach):
    remark = {"message": {"parts": [{"text": "thinking"}]}}
    agent = await scripted(events(status("WORKING"), remark, chunk("ok"), status("COMPLETED")))
    client = await reach(agent.url)
    assert (await client.send("Hi")).text == "ok"
    agent.replies = [events(WORKING, remark)]
    assert (await client.send("Hi")).text == "thinking"


async def test_an_agent_that_stays_away_gives_an_error_that_names_the_task(scripted, reach):
    agent = await scripted(events(WORKING, cut=True), *[hang_up] * 50)
    with pytest.raises(errors.Unavailable) as raised:
        await (await reach(agent.url, retry_for=0.1)).send("Hi")
    assert raised.value.metadata["taskId"] == "t"


async def test_a_rejected_task_raises(scripted, reach):
    agent = await scripted(result({"task": task("REJECTED")}))
    with pytest.raises(TaskFailed, match="was rejected") as raised:
        await (await reach(agent.url)).send("Hi", wait=False)
    assert raised.value.task.state is State.REJECTED


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
@pytest.mark.parametrize(
    "body",
    ["<html>", "[]", "null", "{}", {"task": 3}, {"task": {}}, {"task": {"id": "t", "status": []}}],
)
async def test_a_malformed_reply_is_one_clear_error(scripted, reach, binding, content_type, body):
    if not isinstance(body, str):
        body = json.dumps({"result": body} if binding == "JSONRPC" else body)
    text = f"data: {body}\n\n" if content_type == "text/event-stream" else body
    agent = await scripted(web.Response(text=text, content_type=content_type))
    agent.card["supportedInterfaces"] = [interface(agent.url, binding)]
    with pytest.raises(errors.InvalidAgentResponse):
        await (await reach(agent.url)).send("Hi")


async def test_an_error_inside_a_rest_stream_keeps_its_type(scripted, reach):
    body = 'event: error\ndata: {"error": {"code": 403, "message": "no"}}\n\n'
    agent = await scripted(web.Response(text=body, content_type="text/event-stream"))
    agent.card["supportedInterfaces"] = [interface(agent.url, "HTTP+JSON")]
    with pytest.raises(errors.PermissionDenied):
        await (await reach(agent.url)).send("Hi")


async def test_pages_that_never_end_are_an_error(scripted, reach):
    agent = await scripted(*(result({"nextPageToken": "same"}) for _ in range(2)))
    with pytest.raises(errors.InvalidAgentResponse, match="circle"):
        await anext((await reach(agent.url)).tasks())


async def send_under_schema(scripted, reach, schema, data):
    published = {"uri": extensions.SCHEMAS, "params": {"skills": {"work": {"output": schema}}}}
    reply = result({"task": task("COMPLETED", {"data": data})})
    agent = await scripted(reply, extensions=[published])
    return await (await reach(agent.url)).send("Hi")


async def test_a_result_is_held_to_its_published_schema(scripted, reach):
    schema = {"properties": {"n": {"items": {"type": "integer"}}}}
    assert (await send_under_schema(scripted, reach, schema, {"n": [1]})).data == {"n": [1]}
    with pytest.raises(InvalidResult, match=r"data\.n\[1\].*integer") as raised:
        await send_under_schema(scripted, reach, schema, {"n": [1, "2"]})
    assert raised.value.task.data == {"n": [1, "2"]}


async def test_a_schema_can_neither_fetch_nor_hang(scripted, reach):
    elsewhere = await scripted()
    for schema in ({"$ref": f"{elsewhere.url}/s"}, {"type": 3}, {"pattern": r"^(a+)+\1$"}):
        with pytest.raises(InvalidResult):
            await send_under_schema(scripted, reach, schema, "a" * 50 + "b")
    assert elsewhere.requests == []


async def test_a_callers_mistake_is_refused_before_anything_is_sent(scripted, reach):
    agent = await scripted()
    agent.card["skills"] = [{"id": "a", "tags": ["x"]}, {"id": "b", "tags": ["X"]}]
    client = await reach(agent.url)
    for content, options, problem in [
        (["Hi"], {"skill": "c"}, "not one of: a, b"),
        (["Hi"], {"tag": "x"}, "several skills: a, b"),
        (["Hi"], {"tag": "y"}, "not one of"),
        (["Hi"], {"task": ""}, "has no id"),
        (["Hi"], {"headers": {"x": "a\r\nb: c"}}, "printable ASCII"),
        (["Hi"], {"context_id": "\ud800"}, "Unicode"),
        ([{"id": 2**60}], {}, r"data\.id"),
        ([], {}, "needs some content"),
    ]:
        with pytest.raises(errors.InvalidParams, match=problem):
            await client.send(*content, **options)
    with pytest.raises(TypeError, match="skil"):
        await client.send("Hi", skil="a")
    assert agent.calls == []


@pytest.mark.parametrize("unary", [True, False])
async def test_closing_the_client_ends_a_call_alike_on_every_binding(url, reach, binding, unary):
    client, onlooker = await reach(url, binding=binding), await reach(url)
    message = pb.Message(message_id="m", context_id=new_id(), role=pb.ROLE_USER)
    message.parts.add(text="Hi")
    message.metadata["skillId"] = "hang"
    waiting = asyncio.create_task(
        client.call("SendMessage", pb.SendMessageRequest(message=message))
        if unary
        else client.send("Hi", skill="hang", context_id=message.context_id)
    )
    task = await eventually(lambda: anext(onlooker.tasks(context_id=message.context_id), None))
    await client.close()
    [error] = await asyncio.gather(waiting, return_exceptions=True)
    await onlooker.cancel(task)
    assert repr(error) == "RuntimeError('the client is closed')"
