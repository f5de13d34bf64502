import asyncio

import pytest

from a2ad.core.errors import Unavailable
from a2ad.core.methods import HTTP_JSON, JSONRPC
from tests.gateway.documents import fetch, send
from tests.support.http_wire import frames
from tests.support.proxy import Proxy
from tests.support.waiting import TIMEOUT, eventually, fast_forward


async def test_comments_hold_a_silent_stream_open_through_a_proxy(start, release):
    http = await start(sse_keepalive=TIMEOUT / 2)
    async with Proxy(start.server.addresses.port, idle=TIMEOUT) as proxy:
        url = f"http://127.0.0.1:{proxy.port}/message:stream"
        async with http.post(url, json=send(skill="wait")) as response:
            assert response.headers["X-Accel-Buffering"] == "no"
            for _ in range(3):
                await fast_forward(response.content.readuntil(b": keep-alive\n\n"))
            release.set()
            events = [frame.data async for frame in frames(response)]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_a_caller_that_leaves_ends_its_stream_and_not_its_task(start, release):
    http = await start()
    async with http.post("/message:stream", json=send(skill="wait")) as response:
        first = await anext(frames(response))
        response.close()
    await eventually(lambda: not start.server.tasks.feeds.by_task)
    release.set()
    path = f"/tasks/{first.data['task']['id']}:subscribe"
    async with http.get(path, headers={"Last-Event-ID": str(first.id)}) as response:
        rest = [frame async for frame in frames(response)]
    assert [frame.id for frame in rest] == list(range(first.id + 1, rest[-1].id + 1))
    assert rest[-1].data["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("binding", [JSONRPC, HTTP_JSON])
async def test_a_stream_cut_short_by_a_stop_ends_in_an_error_event(serve, dial, agent, binding):
    server = await serve(agent)
    wire = await dial(server, binding)
    events = wire.subscribe(await wire.send(skill="ask"))
    await anext(events)
    stopping = asyncio.create_task(server.stop())
    with pytest.raises(Unavailable) as caught:
        await anext(events)
    await stopping
    assert caught.value.__cause__ is None, "the connection broke before the server said why"


async def test_a_direct_reply_has_no_event_id(start):
    async with (await start()).post("/message:stream", json=send(skill="reply")) as response:
        (frame,) = [frame async for frame in frames(response)]
    assert (frame.id, frame.data["message"]["parts"][0]["text"]) == (None, "hello")


async def test_no_character_of_a_text_can_break_its_line(start):
    text = "a\nb\r\n\ndata: c\x0b\x0c\x1c\x85\u2028\u2029é"
    http = await start()
    async with http.post("/message:stream", json=send(text)) as response:
        body = await response.text()
    assert body.splitlines() == body.split("\n")[:-1]
    _, page = await fetch(http, "GET", "/tasks")
    path = f"/tasks/{page['tasks'][0]['id']}:subscribe"
    async with http.get(path, headers={"Last-Event-ID": "0"}) as response:
        updates = [frame.data.get("artifactUpdate") async for frame in frames(response)]
    assert next(filter(None, updates))["artifact"]["parts"][0]["text"] == text
