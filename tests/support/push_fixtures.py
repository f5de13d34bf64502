"""Fixtures that the webhook tests and the operator tests share."""

import asyncio

import pytest

from a2ad import Agent, Failed, InputRequired, Run
from a2ad.service.operations.webhooks import resolver
from tests.support.receiver import Receiver


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The only name server that an in-process server has: addresses by host name."""
    table = {"localhost": ["127.0.0.1"]}
    monkeypatch.setattr(resolver, "look_up", lambda host: table.get(host, []))
    return table


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, store):
    return request.getfixturevalue("postgres_store") if request.param == "postgres" else store


sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def receiver(stack):
    return lambda *arguments, **options: stack.enter_async_context(Receiver(*arguments, **options))


@pytest.fixture
async def hook(receiver):
    return await receiver()


@pytest.fixture
def agent():
    agent = Agent("Subject", "Has something to report.")

    @agent.skill(default=True)
    async def echo(run: Run) -> str:
        """Repeat the message."""
        return run.text

    @agent.skill
    async def ask(run: Run) -> str:
        """Ask until the answer is "done"."""
        if run.text != "done":
            raise InputRequired("More?")
        return "ok"

    @agent.skill
    async def count(run: Run) -> None:
        """Write this many chunks."""
        async with run.artifact("numbers") as out:
            for number in range(int(run.text)):
                await out.write(f"{number} ")

    @agent.skill
    async def wait(run: Run) -> None:
        """Work until cancelled."""
        await asyncio.Event().wait()

    @agent.skill
    async def fail(run: Run) -> None:
        """Fail, giving the message as the reason."""
        raise Failed(run.text)

    return agent


@pytest.fixture
def start(agent, hook, serve, dial):
    """`wire = await start(**settings)` serves `agent` and dials it. `wire.server` is the server."""

    async def start(binding="GRPC", **settings):
        server = await serve(agent, **{"push_allow": "127.0.0.1", "push_backoff": 0.01, **settings})
        wire = await dial(server, binding)
        wire.server = server
        return wire

    return start


@pytest.fixture
def two_callers(start, dial, tmp_path):
    """`alice, bob = await two_callers(**settings)`: wires to one server, with API keys."""

    async def two_callers(binding="GRPC", **settings):
        api_keys = tmp_path / "keys.toml"
        api_keys.write_text(f'alice = "{"a" * 20}"\nbob = "{"b" * 20}"\n')
        server = (await start(api_keys=api_keys, **settings)).server
        wires = [await dial(server, binding, headers={"x-api-key": n * 20}) for n in "ab"]
        for wire in wires:
            wire.server = server
        return wires

    return two_callers


def inline(url, **fields):
    """The `configuration` of a send that brings a webhook."""
    return {"task_push_notification_config": {"url": url, **fields}}


async def create(wire, task, url, **fields):
    request = {"task_id": task.id, "url": url, **fields}
    return await wire.call("CreateTaskPushNotificationConfig", request)


async def configs(wire, task):
    return (await wire.call("ListTaskPushNotificationConfigs", {"task_id": task.id})).configs


async def delete(wire, task, config_id):
    await wire.call("DeleteTaskPushNotificationConfig", {"task_id": task.id, "id": config_id})


async def settled(server, task):
    """The task's webhooks, once none has anything more to be sent."""
    store = server.store
    while True:
        row, webhooks = await store.row(task.id), await store.outbox.of_task(task.id)
        if all(each.error or each.delivered == row.seq for each in webhooks):
            return webhooks
        await asyncio.sleep(0.01)
