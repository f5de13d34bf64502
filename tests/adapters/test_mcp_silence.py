"""A server that hangs is noticed, and a tool that is slow is left alone."""

import asyncio
import os
import shlex
import signal
import sys

import pytest
from aiohttp import web

from a2ad import connect
from a2ad.client import TaskFailed
from a2ad.service.adapters import mcp_link
from tests.adapters.test_mcp import SAMPLE, hanging
from tests.support.waiting import TIMEOUT, eventually, fast_forward, skip

SILENCE = 2 * TIMEOUT


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(mcp_link, "_LONGEST_SILENCE", SILENCE)
    monkeypatch.setattr(mcp_link, "_SECONDS_BETWEEN_PINGS", 0.02)


class HttpServer:
    """It has sessions and one tool, which returns once `may_reply` is set."""

    def __init__(self):
        self.methods, self.hung_sessions, self.may_reply = [], 0, asyncio.Event()

    async def handle(self, request):
        session = int(request.headers.get("mcp-session-id", 0))
        if 0 < session <= self.hung_sessions:
            await asyncio.Event().wait()
        if request.method != "POST":
            return web.Response(status=405)
        call = await request.json()
        self.methods.append(method := call["method"])
        if "id" not in call:
            return web.Response(status=202)
        if method == "tools/call":
            await self.may_reply.wait()
        about = {"serverInfo": {"name": "Slow", "version": "1"}, "capabilities": {"tools": {}}}
        results = {
            "initialize": about | {"protocolVersion": "2025-06-18"},
            "tools/list": {"tools": [{"name": "work", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "Done"}]},
            "ping": {},
        }
        unknown = {"error": {"code": -32601, "message": "No such method"}}
        reply = {"result": results[method]} if method in results else unknown
        new = {"mcp-session-id": str(self.methods.count(method))} if method == "initialize" else {}
        return web.json_response({"jsonrpc": "2.0", "id": call["id"], **reply}, headers=new)


@pytest.fixture
async def mcp(stack):
    mcp = HttpServer()
    server = web.Server(mcp.handle, handler_cancellation=True)
    await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    mcp.url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
    return mcp


async def test_a_slow_tool_takes_its_time(mcp, serve):
    async with connect((await serve(mcp=mcp.url)).url) as client:
        task = await client.send({}, wait=False)
        await eventually(lambda: "tools/call" in mcp.methods)
        for _ in range(3):
            skip(SILENCE / 2)
            mcp.methods.clear()
            await eventually(lambda: mcp.methods.count("ping") > 1)
        mcp.may_reply.set()
        assert (await client.wait(task)).text == "Done"


async def test_a_call_may_have_a_time_limit(mcp, serve):
    async with connect((await serve(mcp=mcp.url, mcp_timeout=TIMEOUT)).url) as client:
        task = await client.send({}, wait=False)
        await eventually(lambda: "tools/call" in mcp.methods)
        skip()
        with pytest.raises(TaskFailed, match=f"{TIMEOUT} s"):
            await client.wait(task)
    await eventually(lambda: "notifications/cancelled" in mcp.methods)


async def test_a_session_that_hangs_fails_its_calls_and_is_replaced(mcp, serve, monkeypatch):
    monkeypatch.setattr(mcp_link, "_SECONDS_TO_CLOSE", 0.1)
    async with connect((await serve(mcp=mcp.url)).url) as client:
        mcp.hung_sessions = 1
        with pytest.raises(TaskFailed, match="some of its work may be done"):
            await fast_forward(client.send({}))
        mcp.may_reply.set()
        assert (await client.send({}, timeout=10)).text == "Done"


@pytest.mark.interop
async def test_a_command_that_hangs_is_started_again(serve, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mcp_link, "_LONGEST_SILENCE", 3)
    server = await serve(mcp=shlex.join([sys.executable, str(SAMPLE)]))
    async with connect(server.url) as client:
        first = int((await client.send({}, skill="pid")).text)
        stream = await hanging(client, "slow")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.wait(stream.task.id), 4)
        os.kill(first, signal.SIGSTOP)
        with pytest.raises(TaskFailed, match="some of its work may be done"):
            await stream.result(timeout=20)
        assert int((await client.send({}, skill="pid")).text) != first
    assert "it has answered nothing for 3 s" in caplog.text
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
