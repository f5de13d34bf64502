"""A failover to a standby that lags takes commits back. No task or caller may hang for it."""

import asyncio
from contextlib import aclosing

import pytest

from a2ad.core import errors
from a2ad.core.lifecycle import COMPLETED, FAILED
from tests.support.durable import both_stores, forever, on_postgres
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import send_request, text_of


async def test_tasks_are_resumed_or_failed_and_no_caller_hangs(
    agent, boot, stack, private_postgres
):
    lagging, noted = asyncio.Event(), []

    @agent.skill
    async def plain(run):
        noted.append(run.text)
        await lagging.wait()
        for note in "abc":
            await run.status(note)
        if run.text != "ends":
            await forever()

    @agent.skill(durable=True)
    async def durable(run):
        noted.append("durable")
        await run.step("wait", lagging.wait)
        await run.step("note", noted.append, "step")
        await failed_over.wait()
        return "done"

    old, url, failed_over = private_postgres, private_postgres.new_database(), asyncio.Event()
    front = await stack.enter_async_context(Proxy(old.port))
    wire = await boot(store=url.replace(f":{old.port}/", f":{front.port}/"))
    ends = await wire.send("ends", skill="plain", wait=False)
    resumes = await wire.send(skill="durable", wait=False)
    blocked = asyncio.ensure_future(wire.send("blocked", skill="plain"))
    streamed = wire.events("SendStreamingMessage", send_request("streamed", skill="plain"))
    await stack.enter_async_context(aclosing(streamed))
    await anext(streamed)
    await eventually(lambda: len(noted) == 4)

    new = stack.enter_context(Postgres(standby_of=url))
    await asyncio.to_thread(new.promote)
    lagging.set()
    assert (await wire.at_rest(ends)).status.state == COMPLETED
    unknown = asyncio.ensure_future(wire.send("unknown", skill="plain"))
    await eventually(lambda: {"unknown", "step"} <= set(noted))
    while text_of((await anext(streamed)).status_update.status.message) != "c":
        pass
    await wire.server.committer.idle.wait()
    front.target = new.port
    front.cut()
    failed_over.set()

    with pytest.raises(errors.Unavailable):
        await anext(streamed)
    # A call that meets the very moment of the failover is told to try again.
    with pytest.raises((errors.TaskNotFound, errors.Unavailable)):
        await unknown
    [reply] = await asyncio.gather(blocked, return_exceptions=True)
    assert isinstance(reply, errors.Unavailable) or reply.status.state == FAILED
    on_new = new.url(url.rpartition("/")[2])
    states = "SELECT array_agg(state ORDER BY state) FROM a2ad.tasks"
    await eventually(lambda: new.sql(on_new, states) == "{3,4,4,4}")
    assert text_of(await wire.at_rest(resumes)) == "done"
    assert [noted.count(text) for text in ("ends", "blocked", "streamed")] == [1, 1, 1]
    await wire.server.stop()


@both_stores
async def test_an_audit_takes_nothing_that_is_on_its_way(replica, monkeypatch, caplog):
    """It looks just after each claim and each commit has landed, before the node has heard."""

    async def work(run):
        await run.step("note", runs.append, run.text)
        await run.ask("More?")

    wire, runs, audits = await replica(work, max_running=1), [], []
    store, watcher = wire.server.store, wire.server.watcher
    owned = store.owned

    def audited(method):
        async def call(*arguments):
            if result := await method(*arguments):
                listed = asyncio.Event()

                async def owned_and_tell():
                    try:
                        return await owned()
                    finally:
                        listed.set()

                monkeypatch.setattr(store, "owned", owned_and_tell)
                audits.append(asyncio.ensure_future(watcher.audit()))
                await asyncio.sleep(0)
                await listed.wait()
                await asyncio.wait(audits[-1:], timeout=0.02)
            return result

        return call

    for name in ("claim", "commit"):
        monkeypatch.setattr(store, name, audited(getattr(store, name)))
    tasks = await asyncio.gather(*(wire.send(text) for text in "abc"))
    for task in tasks:
        assert (await wire.send("no", task=task)).status.state == COMPLETED
    await asyncio.gather(*audits)
    assert sorted(runs) == ["a", "b", "c"]
    assert "not running" not in caplog.text


@on_postgres
async def test_a_stream_on_another_replica_ends_if_it_has_missed_the_end(
    agent, boot, serve, dial, store, postgres
):
    @agent.skill
    async def work(run):
        await forever()

    wire = await boot()
    task = await wire.send(wait=False)
    async with aclosing((await dial(await serve(agent))).subscribe(task)) as stream:
        await anext(stream)
        # As if its latest event had been lost, and the task's end had been given that number.
        postgres.sql(store, f"UPDATE a2ad.tasks SET state = {FAILED}, owner = NULL")
        skip(POLL)
        with pytest.raises(errors.Unavailable, match="lost"):
            await anext(stream)
