"""The proxy configurations in deploy/, in the real programs."""

import asyncio
import re
import signal

import pytest

from a2ad import Agent, Run, connect
from a2ad.client import Chunk
from a2ad.core.errors import A2AError, TaskNotFound, Unauthenticated
from a2ad.core.methods import GRPC
from a2ad.service.auth.sources import LONGEST_TOKEN
from a2ad.service.bindings import grpc_port
from tests.cluster.ledger import WITNESS, Ledger, chunk_text
from tests.support.balancers import Balancer
from tests.support.certificates import Authority
from tests.support.processes import run_command
from tests.support.waiting import eventually
from tests.support.wire import BINDINGS, folded, text_of

pytestmark = pytest.mark.interop

KEY = "k" * LONGEST_TOKEN


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture(params=["haproxy", "nginx"])
def balancer(request, closed_port, tmp_path, authority):
    return Balancer(request.param, closed_port, tmp_path, authority)


@pytest.fixture
def release():
    return asyncio.Event()


@pytest.fixture
def start(balancer, authority, serve, dial, stack, release, tmp_path):
    """Returns a wire for each binding, to one server that stands for both replicas."""
    agent = Agent("Subject", "Serves behind a proxy.")

    @agent.skill(default=True)
    async def echo(run: Run) -> str:
        """Return the text."""
        return run.text

    @agent.skill
    async def wait(run: Run) -> str:
        """Stay silent until released."""
        await release.wait()
        return "released"

    async def start(**settings):
        (keys := tmp_path / "keys.toml").write_text(f'alice = "{KEY}"')
        server = await serve(agent, api_keys=keys, **balancer.settings, **settings)
        await stack.enter_async_context(balancer.before(server, server))
        headers = {"authorization": f"Bearer {KEY}"}
        return [
            await dial(balancer, binding, headers=headers, **authority.dialing(binding))
            for binding in BINDINGS
        ]

    return start


async def test_one_port_serves_every_binding(start, balancer, authority):
    for wire in await start(trusted_proxies="127.0.0.1"):
        large = "x" * 5 * 2**20
        assert text_of(await wire.send(large)) == large
        assert text_of(folded([event async for event in wire.stream("Hi")])) == "Hi"
        with pytest.raises(TaskNotFound):
            await wire.call("GetTask", {"id": "é" * 200})
        claimed = {"authorization": None, "x-forwarded-client-cert": "URI=spiffe://test/alice"}
        with pytest.raises(Unauthenticated):
            await wire.call("ListTasks", {}, claimed)

    for binding in BINDINGS:
        async with connect(balancer.url, binding=binding, ca=authority.path, token=KEY) as client:
            assert (await client.send("by the card")).text == "by the card"
    health = (balancer.grpc_address, "grpc.health.v1.Health/Check")
    assert "SERVING" in (await run_command("grpcurl", "-cacert", authority.path, *health))[1]


@pytest.fixture
def frequent_pings(monkeypatch):
    monkeypatch.setitem(grpc_port._OPTIONS, "grpc.keepalive_time_ms", 100)


async def whole_stream(wire):
    return folded([event async for event in wire.stream(skill="wait")])


async def test_silence_cuts_nothing(start, balancer, release):
    """Every timeout of a minute, be it written or a default, is made a second."""
    if balancer.name == "haproxy":
        balancer.config = balancer.config.replace(" 60s", " 1s")
    else:
        unwritten = ("client_header", "client_body", "send", "keepalive")
        unwritten += ("grpc_read", "grpc_send", "proxy_read", "proxy_send")
        balancer.config += "".join(f"{name}_timeout 1s;" for name in unwritten)
    wires = await start(max_connection_age=1, grpc_connection_age=1)
    calls = [*map(whole_stream, wires), *(wire.send(skill="wait") for wire in wires)]
    asyncio.get_running_loop().call_later(3, release.set)
    assert [text_of(task) for task in await asyncio.gather(*calls)] == ["released"] * 6


@pytest.mark.parametrize("balancer", ["haproxy"], indirect=True)
async def test_pings_do_not_save_a_stream_from_a_short_timeout(start, balancer, frequent_pings):
    balancer.config = re.sub(r"timeout server \w+", "timeout server 1s", balancer.config)
    wire = (await start())[BINDINGS.index(GRPC)]
    with pytest.raises(A2AError):
        await asyncio.wait_for(whole_stream(wire), 10)


async def test_no_call_meets_a_connection_that_has_grown_old(start):
    async def keep_sending(wire):
        until = asyncio.get_running_loop().time() + 2
        while asyncio.get_running_loop().time() < until:
            assert text_of(await wire.send()) == "hello"

    await asyncio.gather(*map(keep_sending, await start(max_connection_age=0.2) * 2))


@pytest.mark.parametrize("balancer", ["haproxy"], indirect=True)
async def test_a_rolling_restart_fails_no_call(
    balancer, authority, postgres_store, spawn, dial, stack, tmp_path
):
    ledger, done, sent = Ledger(tmp_path), asyncio.Event(), []
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in balancer.settings.items()]
    replicas = [await spawn(WITNESS, *flags, "--drain-delay=5", store=postgres_store) for _ in "ab"]
    await stack.enter_async_context(balancer.before(*replicas))

    async def keep_sending(binding):
        """With no retries: it is the proxy that must avoid a replica which is going."""
        wire = await dial(balancer, binding, **authority.dialing(binding))
        while not done.is_set():
            sent.append(key := f"{binding} {len(sent)}")
            assert text_of(await wire.send(key)) == chunk_text("a")
            await asyncio.sleep(0.02)

    async def follow(binding):
        async with connect(balancer.url, binding=binding, ca=authority.path) as client:
            options = {"skill": "durable", "metadata": {"gate": "open", "chunks": 20}}
            async with client.stream(binding, **options) as stream:
                return "".join([each.text async for each in stream if isinstance(each, Chunk)])

    async def roll():
        await eventually(lambda: all(ledger.pids(key, "recorded first") for key in BINDINGS))
        for replica in replicas:
            assert await replica.kill(signal.SIGTERM) == 0
            await replica.start()
            # Once it is sent calls again, the next may go.
            await eventually(lambda pid=replica.process.pid: pid in pids_that_served())
        (tmp_path / "open").touch()
        done.set()

    def pids_that_served():
        return {entry.pid for entry in ledger.entries() if entry.what == "called"}

    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(follow(binding)) for binding in BINDINGS]
        for job in (*map(keep_sending, BINDINGS), roll()):
            group.create_task(job)

    assert [stream.result() for stream in streams] == [chunk_text("a", 20)] * 3
    assert [len(ledger.pids(key, "ran first")) for key in BINDINGS] == [1] * 3
    assert {len(ledger.values(key, "called")) for key in sent} == {1}
    assert len(pids_that_served()) == 4
