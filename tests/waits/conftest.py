import os

import pytest

from a2ad import Agent, Server
from a2ad.core import durations
from a2ad.testing import MovableClock
from tests.support.durable import store
from tests.support.servers import copy_empty_store, crash
from tests.support.waiting import TIMEOUT, skip

__all__ = ["store"]


@pytest.fixture
def replay():
    return False


@pytest.fixture
def agent():
    return Agent("Subject", "Has the skills that a test gives it.")


@pytest.fixture
def replica(agent, stack, store, dial, replay):
    """`wire = await replica()` serves `agent`. `await wire.advance("3d")` moves the timers on.

    That waits for steps to end. `wire.skip()` lets a TIMEOUT run out around a step in flight.
    """
    clock = MovableClock()

    def skip_both_clocks():
        clock.ahead_ms += TIMEOUT * 1000
        skip()

    async def replica(*agents, **settings):
        copy_empty_store(store)
        own = {"store": store, "port": 0, "grpc_port": 0, "grace": 0, "audit_log": os.devnull}
        server = Server(*agents or [agent], **own | settings)
        server.clock = clock
        await stack.enter_async_context(server)
        server.scheduler.replays_often = replay
        wire = await dial(server)
        wire.server = server
        wire.advance = lambda by: clock.advance(server, durations.seconds(by, "advance"))
        wire.skip = skip_both_clocks
        return wire

    return replica


@pytest.fixture
def boot(replica):
    """As `replica`, but a later call first crashes the server that the last one started."""
    wires = []

    async def boot(*agents, **settings):
        if wires:
            await crash(wires[-1].server)
        wires.append(await replica(*agents, **settings))
        return wires[-1]

    return boot
