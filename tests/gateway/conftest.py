import asyncio

import aiohttp
import pytest

from a2ad import Agent, InputRequired, Run


@pytest.fixture
def release():
    return asyncio.Event()


@pytest.fixture
def agent(release):
    agent = Agent("Subject", "Serves the gateway's tests.")

    @agent.skill(default=True, input_modes=["*/*"])
    async def echo(run: Run):
        """Return the message's parts."""
        return list(run.message.parts)

    @agent.skill
    async def ask(run: Run):
        """Ask once, then return the answer."""
        if not run.state.setdefault("asked", False):
            run.state["asked"] = True
            raise InputRequired("Which?")
        return run.text

    @agent.skill
    async def wait(run: Run):
        """Stay silent until released."""
        await release.wait()
        return "released"

    @agent.skill(task=False)
    async def reply(run: Run):
        """Reply with no task."""
        return run.text

    return agent


@pytest.fixture
def start(agent, serve, stack):
    """`http = await start(**settings)`: a session on a new server, which is `start.server`."""

    async def start(*agents, version="1.0", **settings):
        server = await serve(*agents or [agent], **settings)
        start.server = server
        headers = {"A2A-Version": version} if version else {}
        return await stack.enter_async_context(aiohttp.ClientSession(server.url, headers=headers))

    return start
