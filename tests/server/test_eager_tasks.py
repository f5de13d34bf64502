"""An application that embeds the server may have its loop start each asyncio task at once."""

import asyncio
import sys

import pytest

from a2ad import Agent
from tests.support.wire import text_of


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.12 added eager tasks")
async def test_a_task_is_answered_replayed_and_read_on_a_loop_with_eager_tasks(serve, dial):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    agent, shouted = Agent("Shouter", "Shouts twice."), []

    async def shout(word):
        shouted.append(word)
        return word.upper()

    @agent.skill(durable=True)
    async def work(run):
        words = await asyncio.gather(*(run.step("shout", shout, word) for word in "ab"))
        return "".join(words) + (await run.ask("And?")).text

    wire = await dial(await serve(agent))
    task = await wire.send("c", task=await wire.send())

    assert (text_of(await wire.get(task)), shouted) == ("ABc", ["a", "b"])
