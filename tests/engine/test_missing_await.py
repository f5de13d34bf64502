"""A task never completes without a call that its skill forgot to await."""

import asyncio

import pytest

from a2ad.core import lifecycle
from tests.support.wire import text_of

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

CALLS = {
    "write": lambda run, out: out.write("x"),
    "run.step": lambda run, out: run.step("a", len, "x"),
    "run.ask": lambda run, out: run.ask("Go ahead?"),
    "run.delegate": lambda run, out: run.delegate("http://127.0.0.1:0", "x"),
}


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("name", CALLS)
async def test_the_task_fails_before_its_next_step(agent, boot, caplog, name, goes_on):
    charges = []

    @agent.skill(durable=True)
    async def forgetful(run):
        async with run.artifact("a") as out:
            if CALLS[name](run, out) and goes_on:
                await run.step("pay", charges.append, 1)
        return "done"

    task = await (await boot()).send()

    assert (task.status.state, charges) == (lifecycle.FAILED, [])
    assert f"{name}(...) never ran: an `await` is missing" in caplog.text


async def test_a_call_that_is_scheduled_or_cancelled_is_not_a_mistake(agent, boot):
    @agent.skill(durable=True)
    async def careful(run):
        unwanted = asyncio.create_task(run.step("unwanted", len, "x"))
        unwanted.cancel()
        await asyncio.wait([unwanted])
        del unwanted
        async with run.artifact("a") as out:
            await asyncio.gather(out.write("a"), out.write("b"))
            await run.step("write", out.write, "c")

    task = await (await boot()).send()

    assert (task.status.state, text_of(task)) == (lifecycle.COMPLETED, "abc")
