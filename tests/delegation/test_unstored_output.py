"""A parent that restarts while another server streams output which it may never store."""

import pytest

from a2ad import Agent, Run, connect
from a2ad.client import InvalidResult
from tests.client.scripted import ScriptedAgent, events
from tests.client.test_answers import (
    FILE,
    HELLO,
    OTHER_ID,
    START,
    TOKENS,
    WORLD,
    history,
    note,
    snapshot,
    stored,
)
from tests.support.servers import crash
from tests.support.waiting import eventually

LOST = "part of it is lost"
LAST = WORLD["artifactUpdate"]["artifact"]
CASES = {
    "chunks that are not stored": ([HELLO], {}, LOST),
    "chunks, and only other output is stored": ([HELLO], {"artifacts": [FILE]}, LOST),
    "chunks, and only the last is stored": ([HELLO, WORLD], {"artifacts": [LAST]}, LOST),
    "a draft that is replaced": ([HELLO], {"artifacts": [LAST]}, "world"),
    "messages that are not stored": (TOKENS[:2], {}, LOST),
    "tokens as notes that are not stored": ([note("Hello "), note("wor")], {}, LOST),
    "chunks that are stored": ([HELLO], {"artifacts": [OTHER_ID[0] | {"artifactId": "a"}]}, None),
    "chunks that are stored under another id": ([HELLO], {"artifacts": OTHER_ID}, None),
    "chunks that are stored as a message": ([HELLO], {"history": history("Hello world")}, None),
    "messages that are stored": (TOKENS[:2], {"history": history("Hello world")}, None),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_result_is_whole_or_an_error(case, serve, stack):
    streamed, kept, expected = CASES[case]
    replies = events(START, *streamed, note("Wait"), hold=True), events(snapshot(**kept))
    child = await stack.enter_async_context(ScriptedAgent(*replies, stored(**kept)))
    agent = Agent("Parent", "Delegates.")

    @agent.skill(durable=True)
    async def lead(run: Run) -> str:
        try:
            return f"[{(await run.delegate(child.url, 'Hi', stream=True)).text}]"
        except InvalidResult:
            return f"[{LOST}]"

    async def has_had_it_all():
        return (await client.get(task)).note == "Wait"

    async with connect((first := await serve(agent)).url) as client:
        task = await client.send("Go", wait=False)
        await eventually(has_had_it_all)
    await crash(first)
    async with connect((await serve(agent)).url) as client:
        assert (await client.wait(task)).artifacts[-1].text == f"[{expected or 'Hello world'}]"
