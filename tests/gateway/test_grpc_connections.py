"""Connections to the gRPC port that stall or die, spoken to in bare HTTP/2."""

import asyncio
from contextlib import suppress

import pytest

from a2ad.core.methods import METHODS
from a2ad.service.bindings import grpc_port, grpc_transfers
from tests.support.waiting import eventually
from tests.support.wire import text_of

DATA, HEADERS, SETTINGS, PING, GOAWAY = 0, 1, 4, 6, 7
ACK, END_HEADERS = 1, 4


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def half_a_call(method):
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": METHODS[method].grpc_path,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    return frame(HEADERS, END_HEADERS, 1, block) + frame(DATA, 0, 1, b"\0\0\0\1\0half")


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)


@pytest.fixture
def shorten(monkeypatch):
    """Those of grpcio's limits whose names end so. Its clock cannot skip."""

    def shorten(ending):
        for name, value in grpc_port._OPTIONS.items():
            if name.endswith(ending):
                monkeypatch.setitem(grpc_port._OPTIONS, name, min(value, 300))

    return shorten


@pytest.fixture
def frames_until_closed(stack):
    async def frames_until_closed(server, sent, answers_pings):
        host, _, port = server.grpc_address.rpartition(":")
        reader, writer = await asyncio.open_connection(host, port)
        stack.callback(writer.close)
        writer.write(sent)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readexactly(9):
                payload = await reader.readexactly(int.from_bytes(head[:3]))
                kind, flags = head[3:5]
                if kind in (SETTINGS, PING) and answers_pings and not flags & ACK:
                    writer.write(frame(kind, ACK, 0, payload if kind == PING else b""))
                yield kind, payload

    return frames_until_closed


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("sent", "answers_pings"),
    [
        pytest.param(b"", False, id="silent"),
        pytest.param(PREFACE[:9], False, id="half a preface"),
        pytest.param(PREFACE + half_a_call("SendMessage"), False, id="vanished in a call"),
        pytest.param(PREFACE, True, id="idle"),
    ],
)
async def test_a_connection_that_does_nothing_is_closed(
    agent, serve, shorten, frames_until_closed, sent, answers_pings
):
    shorten("_ms")
    frames = frames_until_closed(await serve(agent), sent, answers_pings)
    assert GOAWAY in [kind async for kind, _ in frames]


async def test_a_call_in_progress_is_spared(
    agent, serve, shorten, dial, release, frames_until_closed
):
    shorten(("idle_ms", "keepalive_time_ms"))
    server = await serve(agent)
    call = asyncio.create_task((await dial(server)).send(skill="wait"))
    await eventually(lambda: server.scheduler.load)
    async for _ in frames_until_closed(server, PREFACE, True):
        pass
    release.set()
    assert text_of(await call) == "released"


@pytest.mark.timeout(30)
@pytest.mark.parametrize("method", ["SendMessage", "SubscribeToTask"])
async def test_a_request_that_stalls_is_refused(
    agent, serve, frames_until_closed, monkeypatch, method
):
    monkeypatch.setattr(grpc_transfers, "_MESSAGE_SECONDS", 0.05)
    frames = frames_until_closed(await serve(agent), PREFACE + half_a_call(method), True)
    assert await anext((True async for _, payload in frames if b"did not arrive" in payload), False)
