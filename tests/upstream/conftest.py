import pytest

from a2ad import Agent, connect
from tests.client.scripted import ScriptedAgent
from tests.delegation.conftest import start_worker, worker
from tests.support.durable import store

__all__ = ["start_worker", "store", "worker"]


@pytest.fixture
def front(serve, stack):
    """`client = await front(url, **options)` serves that upstream; see `client.server`."""

    async def front(url, settings=None, caller=None, **options):
        server = await serve(Agent.from_upstream(url, **options), **settings or {})
        client = await stack.enter_async_context(connect(server.url, **caller or {}))
        client.server = server
        return client

    return front


@pytest.fixture
def scripted(stack):
    return lambda *replies: stack.enter_async_context(ScriptedAgent(*replies))
