"""Tasks whose agent is no longer served."""

import pytest

from a2ad import Agent, InputRequired, Run, connect
from a2ad.core.errors import SetupError
from tests.support.durable import on_postgres, store
from tests.support.servers import crash
from tests.support.waiting import eventually

__all__ = ["store"]

UNSERVED = "1 unfinished task of the tenant 'greeter', which no server serves"


def agent_called(name, skill="greet", **options):
    async def greet(run: Run) -> str:
        if len(run.history) == 1:
            raise InputRequired("Who?")
        return f"Hello, {run.text}"

    agent = Agent(name, "Greets.", **options)
    agent.skill(greet, id=skill)
    return agent


async def has_reported(server):
    return all(node.about for node in await server.store.upkeep.nodes())


@pytest.fixture
async def greeter(serve):
    """A server with one task that asks."""
    server = await serve(agent_called("Greeter"))
    async with connect(server.url) as client:
        server.task = await client.send("Hi")
    return server


async def test_a_rename_that_would_leave_tasks_behind_stops_the_start(greeter, serve):
    await crash(greeter)
    with pytest.raises(SetupError, match=f"{UNSERVED}.*tenant='greeter'"):
        await serve(agent_called("Welcomer"))
    async with connect((await serve(agent_called("Welcomer", tenant="greeter"))).url) as client:
        assert (await client.send("Ada", task=greeter.task)).text == "Hello, Ada"


@on_postgres
async def test_so_it_does_on_postgresql(greeter, serve):
    await greeter.stop()
    with pytest.raises(SetupError, match=f"{UNSERVED}.*give it tenant='welcomer'"):
        await serve(agent_called("Welcomer"))


@pytest.mark.parametrize("way_on", ["pause", "abort"])
async def test_they_may_be_left_or_ended(greeter, serve, command, way_on):
    await greeter.stop()
    await command(way_on, "greeter" if way_on == "pause" else greeter.task.id)
    assert (await serve(agent_called("Welcomer"))).card().name == "Welcomer"


async def test_another_agent_starts_and_tells_of_them(greeter, serve, caplog):
    await greeter.stop()
    await serve(agent_called("Shouter", skill="shout"))
    await eventually(lambda: UNSERVED in caplog.text)


async def test_agents_with_the_same_skill_share_postgresql(
    serve, postgres_url, caplog, monkeypatch
):
    monkeypatch.setattr("a2ad.service.admin.unserved._SECONDS_BETWEEN_LOOKS", 0.02)
    first = await serve(agent_called("Greeter"), store=postgres_url)
    async with connect(first.url) as client:
        await client.send("Hi")
    await eventually(lambda: has_reported(first))
    await serve(agent_called("Welcomer"), store=postgres_url)
    assert UNSERVED not in caplog.text
    await first.stop()
    await eventually(lambda: UNSERVED in caplog.text)
    await serve(agent_called("Host", tenant="host"), store=postgres_url)
