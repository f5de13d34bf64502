"""The settings in deploy/, run as plain processes on loopback."""

import os
import signal

import aiohttp
import pytest
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from a2ad.core.errors import Unauthenticated
from a2ad.service.settings import Settings
from tests.support.processes import ROOT
from tests.support.waiting import eventually

KEY = "k" * 32


def documents(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def settings_from(variables, monkeypatch):
    assert {name.removeprefix("A2AD_").lower() for name in variables} <= {*Settings.model_fields}
    monkeypatch.setattr(os, "environ", variables)
    settings = Settings.load()
    monkeypatch.undo()
    return settings


def test_compose_publishes_the_ports_that_its_replicas_serve(monkeypatch):
    services = documents("compose.yaml")[0]["services"]
    for replica in (services["first"], services["second"]):
        del replica["environment"]["PGPASSWORD"]
        settings = settings_from(replica["environment"], monkeypatch)
        ports = (settings.port, settings.grpc_port)
        assert replica["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports]
        assert int(replica["stop_grace_period"].rstrip("s")) > settings.grace
        assert replica["configs"][0]["target"] == str(settings.api_keys)


def the_pod():
    """With its container and that one's variables, among them the link to its Service."""
    pod = documents("kubernetes.yaml")[0]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    return pod, container, variables | {"A2AD_PORT": "tcp://10.0.0.1:8000"}


def test_the_pods_limits_fit_its_memory(monkeypatch):
    _, container, variables = the_pod()
    settings, resources = settings_from(variables, monkeypatch), container["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    large_calls = max(4 * settings.memory_budget, 8 * settings.max_task_bytes)
    small_ones = (settings.max_running + settings.max_streams) * 2**19
    assert large_calls + small_ones <= int(resources["limits"]["memory"].removesuffix("Gi")) * 2**30


async def test_the_pods_probes_follow_a_drain(replicas, dial, closed_port, tmp_path, monkeypatch):
    pod, container, variables = the_pod()
    settings = settings_from(variables, monkeypatch)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_delay + settings.grace
    assert [port["containerPort"] for port in container["ports"]] == [
        *(settings.port, settings.grpc_port, settings.metrics_port)
    ]

    (tmp_path / "keys.toml").write_text(f'demo = "{KEY}"')
    local = {"A2AD_API_KEYS": "keys.toml", "A2AD_METRICS_PORT": str(closed_port)}
    [server] = await replicas(1, "--drain-delay=10m", env=variables | local)
    stranger = await dial(server)
    with pytest.raises(Unauthenticated):
        await stranger.send()
    async with aiohttp.request("GET", f"http://127.0.0.1:{closed_port}/metrics") as scrape:
        assert scrape.status == 200

    async def fails(probe):
        target = container[probe]["grpc"]
        assert target["port"] == settings.grpc_port
        request = HealthCheckRequest(service=target.get("service"))
        reply = await HealthStub(stranger.channel).Check(request)
        return reply.status != HealthCheckResponse.SERVING

    assert not await fails("startupProbe")
    assert not await fails("readinessProbe")
    server.process.send_signal(signal.SIGTERM)
    await eventually(lambda: fails("readinessProbe"))
    assert not await fails("livenessProbe")
    await (await dial(server, headers={"x-api-key": KEY})).send()
