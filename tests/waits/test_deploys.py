"""A task that has waited wakes to code that cannot read what it has stored."""

import asyncio

import pytest
from pydantic import create_model

from a2ad.core.lifecycle import FAILED, WORKING
from a2ad.service.runtime import journal
from tests.support.waiting import TIMEOUT, eventually, fast_forward
from tests.waits.kit import held, post, result, suspended

OLD = create_model("Decision", approved=bool)
NEW = create_model("Decision", approved=bool, reason=str)


async def test_a_task_that_is_held_at_its_last_outcome_fails_in_the_end(agent, boot):
    def decide() -> OLD:
        return OLD(approved=True)

    @agent.skill(durable=True)
    async def skill(run):
        await asyncio.gather(run.sleep("1d"), run.step("decide", decide))

    wire = await boot(hold_for=0.3)
    task = await wire.send(wait=False)
    await suspended(wire, task)
    decide.__annotations__["return"] = NEW
    await wire.advance("1d")

    async def has_failed():
        return (await wire.get(task)).status.state == FAILED

    await eventually(has_failed, 10)
    assert await held(wire, task) == "step result unreadable"


async def test_a_post_that_new_code_cannot_read_waits_for_a_rollback(agent, boot):
    urls, models = [], [OLD]

    @agent.skill(durable=True)
    async def skill(run):
        approval = await run.callback("approval", schema=models[-1])
        urls.append(approval.url)
        await run.sleep("1d")
        return str((await approval.wait()).value.approved)

    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    assert await post(urls[0], {"approved": True}) == 200
    await suspended(wire, task)
    models.append(NEW)
    await wire.advance("2d")
    assert await held(wire, task) == "input unreadable"
    assert (await wire.get(task)).status.state == WORKING

    models.pop()
    wire = await boot()
    await eventually(lambda: is_free(wire, task))
    assert await result(wire, task) == "True"


async def is_free(wire, task):
    return not (await wire.server.store.row(task.id)).held_at


@pytest.mark.parametrize("has_busy_branch", [False, True])
async def test_a_replay_that_raises_shows_no_secret(
    agent, boot, monkeypatch, caplog, has_busy_branch
):
    monkeypatch.setattr(journal, "_LEAST_STALL_SECONDS", TIMEOUT)
    is_new_code, branches, secret = False, [], "hunter2"
    raised = asyncio.Event()

    @agent.skill(durable=True)
    async def skill(run):
        token = (await run.ask("Token?", auth=True)).text
        if is_new_code:
            if has_busy_branch:
                branches.append(asyncio.create_task(asyncio.Event().wait()))
            raised.set()
            int(token)
        await run.step("work", int)
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(secret, task=await wire.send(), wait=False)
    await suspended(wire, task)
    is_new_code = True
    advancing = asyncio.create_task(wire.advance("1d"))
    await raised.wait()
    failure = await fast_forward(eventually(lambda: wire.server.store.upkeep.failure(task.id)))
    await advancing
    assert "ValueError" in failure.detail
    assert secret not in failure.detail + caplog.text
