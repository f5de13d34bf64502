"""Connections that stall, lie or stop reading, spoken to over a bare socket."""

import asyncio
import json
import socket
import sys
from types import SimpleNamespace

import pytest

from a2ad import InputRequired, Run
from a2ad.core.lifecycle import INPUT_REQUIRED
from a2ad.service.bindings.gateway import connections, sse
from tests.gateway.documents import fetch, send
from tests.support.waiting import TIMEOUT, eventually, fast_forward, skip

HEADERS = "Host: localhost\r\nA2A-Version: 1.0\r\nContent-Type: application/json\r\n"


def post_head(length, extra=""):
    return (
        f"POST /message:send HTTP/1.1\r\n{HEADERS}Content-Length: {length}\r\n{extra}\r\n".encode()
    )


@pytest.fixture
def connect(start, stack):
    async def connect(first_bytes):
        reader, writer = await asyncio.open_connection("127.0.0.1", start.server.addresses.port)
        stack.callback(writer.close)
        writer.write(first_bytes)
        return reader, writer

    return connect


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nHost: loc"])
async def test_a_connection_with_no_whole_head_is_closed(start, connect, sent):
    await start(http_idle_timeout=TIMEOUT)
    reader, _ = await connect(sent)
    assert await fast_forward(reader.read()) == b""


async def test_the_idle_timeout_spares_a_call_in_progress(start, connect, release):
    http = await start(http_idle_timeout=TIMEOUT)
    call = asyncio.create_task(fetch(http, "POST", "/message:send", json=send(skill="wait")))
    await eventually(lambda: start.server.scheduler.load)
    idle, _ = await connect(b"")
    await fast_forward(idle.read())
    release.set()
    assert (await call)[1]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_a_body_that_trickles_is_refused(start, connect):
    await start(http_stall_timeout=TIMEOUT)
    reader, writer = await connect(post_head(100_000))
    reply = asyncio.create_task(reader.readuntil(b"}}"))
    while not reply.done():
        writer.write(b" ")
        await asyncio.wait([reply], timeout=0.01)
        skip(1)
    assert b"the body stalled" in reply.result()


async def test_a_large_body_is_refused_before_it_is_sent(start, connect):
    await start()
    reader, _ = await connect(post_head(2**30, "Expect: 100-continue\r\n"))
    assert (await reader.readline()).startswith(b"HTTP/1.1 413")


async def test_a_caller_that_waits_to_be_asked_for_its_body_is_asked(start, connect):
    await start()
    body = json.dumps(send()).encode()
    reader, writer = await connect(post_head(len(body), "Expect: 100-continue\r\n"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(body)
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize("platform", [sys.platform, "without TCP_USER_TIMEOUT"])
async def test_a_subscriber_that_never_reads_is_dropped(start, agent, dial, monkeypatch, platform):
    @agent.skill
    async def flood(run: Run):
        """Write more than the sockets' buffers hold, then wait."""
        async with run.artifact("large") as out:
            await out.write("x" * 12_000_000)
        raise InputRequired("More?")

    async def has_written(task):
        return (await start.server.store.row(task.id)).state == INPUT_REQUIRED

    monkeypatch.setattr(connections, "sys", SimpleNamespace(platform=platform))
    await start(http_stall_timeout=0.2)  # Really so short, since the kernel's clock cannot skip.
    task = await (await dial(start.server)).send(skill="flood", wait=False)
    await eventually(lambda: has_written(task))
    streams = start.server.tasks.feeds.by_task
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", start.server.addresses.port))
        deaf.sendall(f"GET /tasks/{task.id}:subscribe HTTP/1.1\r\n{HEADERS}\r\n".encode())
        assert await asyncio.to_thread(deaf.recv, 12) == b"HTTP/1.1 200"
        await eventually(lambda: not streams)


async def test_malformed_http_is_refused_and_not_logged(start, connect, caplog):
    await start()
    reader, _ = await connect(b"GET / HTTP/1.1\r\nAuthorization: Bearer secret\x01\r\n\r\n")
    assert b" 400 " in await reader.readline()
    assert "secret" not in caplog.text


async def test_a_caller_that_hangs_up_during_a_write_is_no_error(
    start, connect, monkeypatch, caplog
):
    relay, relayed = sse.relay, asyncio.Event()

    async def relay_to_closing_socket(stream, response, *rest):
        response._req.transport.close()
        relayed.set()
        await relay(stream, response, *rest)

    monkeypatch.setattr(sse, "relay", relay_to_closing_socket)
    await start()
    body = json.dumps(send()).encode()
    reader, _ = await connect(post_head(len(body)).replace(b":send", b":stream") + body)
    await reader.read()
    assert relayed.is_set() and "Traceback" not in caplog.text


async def test_bytes_that_are_not_text_cause_no_internal_error(start, connect):
    await start(cors_origins=["http://app.test"])
    card = b"GET /.well-known/agent-card.json"
    for line, header in [
        (b"GET /tasks/%ff%00?historyLength=%ff", b"X: y"),
        (b"GET /\xff/tasks", b"X: y"),
        (b"GET /tasks", b"A2A-Extensions: \xff"),
        (b"GET /tasks/t:subscribe", b"Last-Event-ID: \xff"),
        (card, b"If-None-Match: \xff"),
        (card, b"If-Modified-Since: Mon, 99 Jan 99999 00:00:00 GMT"),
        (b"OPTIONS /", b"Origin: \xff"),
        (b"OPTIONS /", b"Origin: http://app.test\r\nAccess-Control-Request-Headers: \xff"),
        (b"OPTIONS *", b"X: y"),
    ]:
        reader, _ = await connect(b"%b HTTP/1.1\r\n%b%b\r\n\r\n" % (line, HEADERS.encode(), header))
        assert int((await reader.readline()).split()[1]) < 500, (line, header)


@pytest.mark.parametrize("value", [b"\xff", b"a=\xed\xa0\x80", "a=\u00b2".encode()])
async def test_a_send_is_served_whatever_bytes_its_headers_hold(start, connect, value):
    await start()
    body = json.dumps(send()).encode()
    parent = f"traceparent: 00-{'1' * 32}-{'1' * 16}-01\r\n"
    for name in ("traceparent", "tracestate", "baggage", "a2ad-hops", "A2A-Extensions", "Cookie"):
        head = post_head(len(body), f"{name}: ODD\r\n{parent}").replace(b"ODD", value)
        reader, _ = await connect(head + body)
        assert b"TASK_STATE_COMPLETED" in await reader.readuntil(b"}}"), name
        body = json.dumps(send()).encode()
