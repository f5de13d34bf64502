"""What platforms expect of a server: their variables, their probes and their balancers."""

import asyncio
import gc
import socket
from itertools import count
from types import SimpleNamespace

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from a2ad import Agent, Settings, connect
from a2ad.client.transports import grpc as grpc_client
from a2ad.core.errors import SetupError
from a2ad.core.methods import GRPC, JSONRPC, SERVICE
from a2ad.service.bindings.gateway import pages
from a2ad.service.settings.platforms import assigned_port
from tests.support.processes import ROOT
from tests.support.proxy import ProxiedAgent, Proxy
from tests.support.waiting import eventually
from tests.support.wire import folded, text_of

SHOUT = ROOT / "examples/shout.py"


def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch):
    for service in ("A2AD", "A2AD_GRPC", "A2AD_METRICS", "A2AD_RPC"):
        monkeypatch.setenv(f"{service}_PORT", "tcp://10.0.0.1:80")
        monkeypatch.setenv(f"{service}_PORT_80_TCP_PORT", "80")
        monkeypatch.setenv(f"{service}_SERVICE_HOST", "10.0.0.1")
        monkeypatch.setenv(f"{service}_SERVICE_PORT", "80")
    settings = Settings.load()
    assert (settings.port, settings.grpc_port, settings.metrics_port) == (8000, 50051, None)
    monkeypatch.setenv("A2AD_PORT", "eighty")
    with pytest.raises(SetupError, match="A2AD_PORT"):
        Settings.load()


async def test_the_command_takes_the_platforms_port_unless_given_one(spawn, closed_port):
    variables = {"PORT": str(closed_port), "A2AD_PORT": "tcp://10.0.0.1:80"}
    server = await spawn(SHOUT, ports=["--grpc-port=0"], env=variables)
    assert server.url == f"http://127.0.0.1:{closed_port}"
    assert (await spawn(SHOUT, store="other.db", env=variables)).url != server.url


@pytest.mark.parametrize("value", ["http", "65536", "-1", "²"])
def test_a_bad_platform_port_is_named(monkeypatch, value):
    monkeypatch.setenv("PORT", value)
    assert Settings.load().port == 8000
    with pytest.raises(SetupError, match="variable PORT"):
        assigned_port()


async def test_without_grpc_its_port_is_neither_taken_nor_offered(agent, serve, spawn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = await serve(agent, grpc=False, grpc_port=port)
        options = {"store": "other.db", "ports": ["--port=0", f"--grpc-port={port}"]}
        supervised = await spawn(SHOUT, "--no-grpc", "--reload", **options)
    assert (server.grpc_address, supervised.grpc_address) == (None, "off")
    assert GRPC not in [each.protocol_binding for each in server.card().supported_interfaces]
    async with connect(server.url) as client:
        assert (await client.send("Hi")).text == "Hi"
    with pytest.raises(SetupError, match="--public-grpc-url does not go with --no-grpc"):
        Settings.load(grpc=False, public_grpc_url="agents.test:443")


async def test_ping_says_whether_tasks_run_and_since_when(start, dial, release, monkeypatch):
    monkeypatch.setattr(pages, "time", type("Clock", (), {"time": count(100).__next__}))
    http = await start()
    wire = await dial(start.server)

    async def pings(status, since):
        async with http.get("/ping", headers={"Host": "platform.test"}) as reply:
            assert reply.status == 200
            return await reply.json() == {"status": status, "time_of_last_update": since}

    assert await pings("Healthy", 100) and await pings("Healthy", 100)
    await wire.send(skill="wait", wait=False)
    assert await pings("HealthyBusy", 101) and await pings("HealthyBusy", 101)
    await wire.send(skill="ask")
    release.set()
    await eventually(lambda: pings("Healthy", 102))


async def test_an_agent_may_be_called_ping(agent, serve):
    ping = Agent("Ping", "Answers.")
    ping.skill(id="ping", description="Answer.")(lambda run: "pong")
    async with connect(f"{(await serve(agent, ping)).url}/ping", binding=JSONRPC) as client:
        assert (await client.send("Hi")).text == "pong"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
async def test_reflection_has_both_versions(agent, serve, dial, version):
    service = f"grpc.reflection.{version}.ServerReflection"
    ask = (await dial(await serve(agent))).channel.stream_stream(
        f"/{service}/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    requests = ({"list_services": ""}, {"file_containing_symbol": service})
    listed, found = [each async for each in ask(ServerReflectionRequest(**r) for r in requests)]
    assert {SERVICE, service} <= {each.name for each in listed.list_services_response.service}
    file = FileDescriptorProto.FromString(found.file_descriptor_response.file_descriptor_proto[0])
    assert file.service[0].method[0].input_type.startswith(f".grpc.reflection.{version}.")


async def test_an_old_connection_is_replaced_and_its_calls_go_on(
    agent, serve, dial, binding, release
):
    server = await serve(agent, max_connection_age=0.1, grpc_connection_age=0.1)
    port = (server.grpc_address if binding == GRPC else server.url).rpartition(":")[2]
    async with Proxy(int(port)) as proxy:
        address = f"127.0.0.1:{proxy.port}"
        wire = await dial(SimpleNamespace(url=f"http://{address}", grpc_address=address), binding)
        stream = wire.stream(skill="wait")
        first = await anext(stream)

        async def has_reconnected():
            assert text_of(await wire.send()) == "hello"
            return proxy.connections > 3

        await eventually(has_reconnected, 20)
        release.set()
        assert text_of(folded([first, *[event async for event in stream]])) == "released"


async def test_a_long_reply_on_an_old_connection_reaches_a_slow_caller(serve, dial):
    """With --grpc-connection-age it would not: grpcio closes before the reply has left."""
    agent = Agent("Slow", "Outlasts the age of its connection.")
    text = "x" * 1_000_000

    @agent.skill(task=False)
    async def answer(run) -> str:
        """Answer late."""
        await asyncio.sleep(0.2)
        return text

    server = await serve(agent, max_connection_age=0.05)
    async with Proxy(int(server.grpc_address.rpartition(":")[2]), pace=0.005) as proxy:
        wire = await dial(SimpleNamespace(grpc_address=f"127.0.0.1:{proxy.port}"), GRPC)
        assert (await wire.send()).parts[0].text == text


async def test_our_client_replaces_its_grpc_connection_and_cuts_no_call(
    agent, serve, release, monkeypatch
):
    monkeypatch.setattr(grpc_client, "_CHANNEL_SECONDS", 0.05)
    server = await serve(agent)
    async with ProxiedAgent(server.url) as far, connect(far.url, binding=GRPC) as client:
        proxy = far.proxies[int(server.grpc_address.rpartition(":")[2])]
        waiting = asyncio.create_task(client.send("hello", skill="wait"))

        async def has_reconnected():
            assert (await client.send("hello")).text == "hello"
            return proxy.connections > 6

        await eventually(has_reconnected, 20)
        gc.collect()  # grpcio's finished calls keep their connection until they are collected.
        await eventually(lambda: proxy.open_connections <= 3, 20)
        release.set()
        assert (await waiting).text == "released"
