"""The client and a2ad over a bad network."""

import random
import signal

import pytest

from a2ad import Agent, File, Run, connect
from a2ad.client import Chunk, State, Status
from a2ad.core import errors
from tests.client.sample_agent import agent
from tests.client.sample_servers import SAMPLE_AGENT
from tests.client.test_calls import counted, shown
from tests.support.proxy import ProxiedAgent


async def test_5000_chunks_survive_random_cuts_and_a_killed_server(spawn, binding, tmp_path):
    server, dice = await spawn(SAMPLE_AGENT), random.Random(5)
    async with (
        ProxiedAgent(server.url, allowance=lambda: dice.randint(1, 60_000)) as proxied,
        connect(proxied.url, binding=binding) as client,
    ):
        stream, events = client.stream(str(tmp_path / "restarted"), skill="stall"), []
        async for event in stream:
            events.append(event)
            if "2400 " in event.text and not (tmp_path / "restarted").exists():
                (tmp_path / "restarted").touch()
                await server.restart(signal.SIGKILL)
    assert proxied.cuts > 10
    assert shown(events) == (await stream.result()).text == counted(5000)
    assert not any(isinstance(event, Chunk) and event.restart for event in events)


async def test_a_cursor_brings_back_even_the_notes_that_a_snapshot_lacks(serve, binding):
    noting = Agent("Noting", "Reports progress.")

    @noting.skill
    async def note(run: Run) -> None:
        """Count in notes."""
        for n in range(300):
            await run.status(str(n))

    server, dice = await serve(noting), random.Random(8)
    async with (
        ProxiedAgent(server.url, allowance=lambda: dice.randint(1, 20_000)) as proxied,
        connect(proxied.url, binding=binding) as client,
    ):
        stream = client.stream("Go")
        notes = [event.text async for event in stream if isinstance(event, Status) and event.text]
        assert proxied.cuts
    assert notes == [str(n) for n in range(300)]


async def test_a_send_whose_reply_is_lost_runs_once(serve, binding):
    runs, once = [], Agent("Once", "Counts its runs.")

    @once.skill
    async def work(run: Run) -> str:
        """Cut the caller off."""
        runs.append(run.text)
        proxied.cut()
        return "done"

    server = await serve(once)
    async with ProxiedAgent(server.url) as proxied, connect(proxied.url, binding=binding) as client:
        assert (await client.send("Hi")).text == "done"
        assert proxied.cuts
    assert runs == ["Hi"]


@pytest.mark.parametrize(("binding", "keepalive"), [("rest", 0.05), ("jsonrpc", 60), ("grpc", 60)])
async def test_a_silent_skill_outlasts_a_proxys_idle_limit(serve, binding, keepalive):
    server = await serve(agent, sse_keepalive=keepalive)
    async with (
        ProxiedAgent(server.url, idle=0.3) as proxied,
        # The task is silent for longer than any one run of failures may last.
        connect(proxied.url, binding=binding, retry_for=2.5) as client,
    ):
        task = await client.send("1", {"pause": 0.5 if keepalive < 1 else 3.5}, skill="count")
        assert task.state is State.COMPLETED
        assert proxied.cuts or keepalive < 1


async def test_large_events_and_tasks_pass(serve, reach, binding):
    bulky, mebibyte = Agent("Bulky", "Writes a lot."), random.Random(1).randbytes(2**20)

    @bulky.skill
    async def write(run: Run) -> str:
        """Write five large chunks, and echo the text."""
        async with run.artifact("big.bin") as out:
            for _ in range(5):
                await out.write(mebibyte)
        return run.text

    client = await reach((await serve(bulky)).url, binding=binding)
    streamed = await client.send("é" * 100_000)
    for task in (streamed, await client.get(streamed)):
        assert task.text == "é" * 100_000
        assert task.files == [File(mebibyte * 5, "big.bin", "application/octet-stream")]


async def test_a_request_past_the_limit_is_not_retried(serve, reach, binding):
    client = await reach((await serve(agent, max_request_bytes=10_000)).url, binding=binding)
    with pytest.raises(errors.RequestTooLarge):
        await client.send("x" * 20_000, skill="echo")


@pytest.mark.parametrize("binding", ["jsonrpc", "rest"])
async def test_streams_reuse_their_connection(url, binding):
    async with ProxiedAgent(url) as proxied, connect(proxied.url, binding=binding) as client:
        for _ in range(20):
            await client.send("Hi")
        assert sum(proxy.connections for proxy in proxied.proxies.values()) < 10
