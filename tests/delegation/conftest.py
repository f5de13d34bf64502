import asyncio
from dataclasses import dataclass, field

import pytest

from a2ad import Agent, AuthRequired, Failed, InputRequired, Rejected, Run, connect
from tests.support.durable import deploy, replica, store
from tests.support.ports import held_port
from tests.support.waiting import eventually

__all__ = ["deploy", "replica", "store"]


@dataclass
class Worker:
    """An agent to delegate to. `calls` has the first message of each task that it has run."""

    agent: Agent = field(default_factory=lambda: Agent("Worker", "Does as it is told."))
    calls: list = field(default_factory=list)
    stopped: list = field(default_factory=list)
    go: asyncio.Event = field(default_factory=asyncio.Event)

    async def tasks(self):
        return [task async for task in self.client.tasks()]

    async def states(self):
        return sorted(task.state for task in await self.tasks())

    async def comes_to(self, *states):
        async def is_there():
            return await self.states() == list(states)

        await eventually(is_there)


@pytest.fixture
def start_worker(serve, stack, tmp_path):
    """A worker that is started again has the same store and addresses."""
    own = {name: stack.enter_context(held_port()) for name in ("port", "grpc_port")}
    own["store"] = str(tmp_path / "worker.db")

    async def start(**settings):
        worker = Worker()

        @worker.agent.skill(input_modes=["text/plain"])
        async def work(run: Run):
            order = run.history[0].parts[0].text
            word = order.split()[0]
            if len(run.history) > 1:
                return f"{order}: {len(run.text) if word == 'login' else run.text}"
            worker.calls.append(order)
            worker.last_run = run
            if ending := {"ask": InputRequired, "login": AuthRequired}.get(word):
                raise ending("Which one?")
            if ending := {"fail": Failed, "reject": Rejected}.get(word):
                raise ending("Out of ink")
            if word != "slow":
                return order.upper()
            async with run.artifact("slow.txt") as out:
                await run.status("Thinking")
                await out.write("one ")
                try:
                    await worker.go.wait()
                except asyncio.CancelledError:
                    worker.stopped.append(order)
                    raise
                await out.write("two")
            return None

        worker.server = await serve(worker.agent, **own | settings)
        worker.url = worker.server.url
        worker.client = await stack.enter_async_context(connect(worker.url))
        return worker

    return start


@pytest.fixture
async def worker(start_worker):
    return await start_worker()


@pytest.fixture
def boss():
    return Agent("Boss", "Delegates.")


@pytest.fixture
def start(boss, serve, stack):
    """`client = await start()` serves `boss`. `client.server` is the server."""

    async def start(**settings):
        server = await serve(boss, **settings)
        client = await stack.enter_async_context(connect(server.url))
        client.server = server
        return client

    return start
