"""An agent's resources are open for as long as its skills may run, and an embedded server's loop
outlives whatever they raise."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest

from a2ad import Agent, testing
from a2ad.core.errors import InternalError
from a2ad.core.lifecycle import FAILED
from a2ad.service.store.sqlite import SqliteStore
from tests.support.servers import crash
from tests.support.waiting import eventually
from tests.support.wire import text_of


async def test_it_opens_before_tasks_resume_and_closes_after_they_have_drained(
    serve, dial, monkeypatch
):
    log, release, join = [], asyncio.Event(), SqliteStore.join
    # A server is given no task until it has joined the store's nodes.
    monkeypatch.setattr(SqliteStore, "join", lambda *args: log.append("join") or join(*args))

    @asynccontextmanager
    async def lifespan(agent):
        await asyncio.sleep(0)
        log.append("open")
        yield "pool"
        log.append("close")

    agent = Agent("Subject", "Has resources.", lifespan=lifespan)

    async def use():
        log.append(agent.resources)
        await release.wait()
        log.append(f"{agent.resources} still")

    @agent.skill(durable=True)
    async def work(run):
        await run.step("use", use)

    server = await serve(agent)
    await (await dial(server)).send(wait=False)
    await eventually(lambda: "pool" in log)
    await crash(server)
    server = await serve(agent, grace=30)
    await eventually(lambda: log.count("pool") == 2)
    stopping = asyncio.create_task(server.stop())
    await eventually(lambda: server.scheduler.draining)
    release.set()
    await stopping
    assert log == ["open", "join", "pool", "close", "open", "join", "pool", "pool still", "close"]
    with pytest.raises(RuntimeError, match="only while a server runs it"):
        _ = agent.resources


async def test_one_that_fails_stops_the_start_and_leaves_nothing_open(serve):
    closed = []

    async def lifespan(agent):
        if agent.name == "Broken":
            raise OSError("no database")
        try:
            yield
        finally:
            closed.append(agent.name)

    good, broken = (Agent(name, "Has resources.", lifespan=lifespan) for name in ("Good", "Broken"))
    for agent in (good, broken):
        agent.skill(lambda run: "", id="work")
    with pytest.raises(OSError, match="no database"):
        await serve(good, broken)
    assert closed == ["Good"]
    assert (await serve(good)).dispatcher.ready


def test_one_with_a_task_group_works_in_a_blocking_test():
    async def lifespan(agent):
        async with anyio.create_task_group():
            yield "pool"

    agent = Agent("Subject", "Has resources.", lifespan=lifespan)
    agent.skill(lambda run: agent.resources, id="work")
    with testing.serve_blocking(agent) as client:
        assert client.send("hello").text == "pool"


def test_what_is_no_lifespan_is_refused():
    async def with_no_yield(agent): ...

    async def right(agent):
        yield

    def not_async(agent):
        yield

    for wrong in (with_no_yield, asynccontextmanager(right)(None), contextmanager(not_async), 1):
        with pytest.raises(TypeError, match="lifespan takes a function"):
            Agent("Subject", "Has resources.", lifespan=wrong)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
async def test_an_exit_in_a_skills_asyncio_task_leaves_the_hosts_loop_running(serve, dial, kind):
    agent = Agent("Subject", "Exits.")

    async def leave():
        await asyncio.sleep(0)
        raise kind

    async def in_a_task(run):
        await asyncio.gather(leave())

    @agent.skill(durable=True)
    async def in_a_step(run):
        async with asyncio.TaskGroup() as group:
            group.create_task(run.step("leave", in_a_task, run))

    @agent.skill
    async def unawaited(run):
        done, _ = await asyncio.wait([asyncio.create_task(leave())])
        return str(done.pop().exception())

    agent.skill(in_a_task, id="plain")
    agent.skill(in_a_task, id="durable", durable=True)
    agent.skill(in_a_task, id="direct", task=False)
    agent.router(in_a_task)
    wire = await dial(await serve(agent))
    for skill in ("plain", "durable", "in_a_step"):
        assert (await wire.send(skill=skill)).status.state == FAILED
    for skill in ("direct", None):
        with pytest.raises(InternalError, match="reference"):
            await wire.send(skill=skill)
    assert kind.__name__ in text_of(await wire.send(skill="unawaited"))


def test_the_hosts_own_tasks_may_still_exit():
    agent = Agent("Subject", "Does nothing.")
    agent.skill(lambda run: "", id="work")

    async def leave():
        raise SystemExit(3)

    async def host():
        async with testing.serve(agent):
            pass
        await asyncio.create_task(leave())

    with pytest.raises(SystemExit), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(host())
