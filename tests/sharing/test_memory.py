"""`run.memory`."""

import asyncio

import pytest
from pydantic import BaseModel

from a2ad import step
from a2ad.core.errors import InternalError
from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import FAILED
from tests.support.durable import both_stores, on_postgres
from tests.support.wire import text_of
from tests.waits.kit import also_replayed, failure, result

TALK = {"context_id": "talk"}


@pytest.fixture(params=[False, True], ids=["plain", "durable"])
def durable(request):
    return request.param


@pytest.fixture
def cart(agent, durable):
    @agent.skill(conversation="queue", durable=durable)
    async def cart(run):
        if run.text == "clear":
            await run.memory.delete("items")
        items = await run.memory.get("items", "") + run.text
        await run.memory.set("items", items)
        return items


@on_postgres
async def test_no_update_is_lost_over_replicas(cart, replica):
    wires = [await replica(), await replica()]
    tasks = await asyncio.gather(*(wire.send("x", **TALK) for wire in wires * 6))
    assert sorted(len(text_of(task)) for task in tasks) == list(range(1, 13))


@both_stores
@pytest.mark.parametrize("durable", [False])
async def test_it_is_one_callers_and_goes_with_purge_or_the_last_task(cart, callers, command):
    alice, bob = await callers("alice", "bob")
    first = await alice.send("a", **TALK)
    assert text_of(await bob.send("b", **TALK)) == "b"
    assert text_of(await alice.send("c", context_id="another")) == "c"
    await asyncio.sleep(0.002)  # So that the next task is younger, in milliseconds.
    between = now_ms()
    assert text_of(await alice.send("a", **TALK)) == "aa"

    upkeep = alice.server.store.upkeep
    assert await upkeep.delete_finished(["subject"], between, 9) == 3
    assert text_of(await bob.send("b", context_id=first.context_id)) == "b"
    assert text_of(await alice.send("a", **TALK)) == "aaa"
    await command("purge", "custom:alice", "--yes")
    assert text_of(await alice.send("a", **TALK)) == "a"
    assert text_of(await bob.send("b", **TALK)) == "bb"
    assert text_of(await bob.send("clear", **TALK)) == "clear"


@also_replayed
async def test_a_replay_reads_what_it_first_read_and_changes_nothing_again(agent, gates, boot):
    @agent.skill(conversation="queue", durable=True)
    async def count(run):
        await run.memory.set("count", (before := await run.memory.get("count", 0)) + 1)
        await run.step("wait", gates.through, f"after {before}")
        return str(await run.memory.get("count"))

    task = await (await boot()).send(wait=False, **TALK)
    await gates.has("after 0")
    wire = await boot()
    gates.open_all()
    assert await result(wire, task) == "1"
    assert text_of(await wire.send(**TALK)) == "2"


async def test_each_try_of_a_step_changes_it(agent, replica):
    @agent.skill(conversation="queue", durable=True)
    async def work(run):
        @step(tries=3, backoff=0)
        async def flaky():
            await run.memory.set("tries", tries := await run.memory.get("tries", 0) + 1)
            if tries < 3:
                raise ConnectionError

        await run.step("flaky", flaky)
        return str(await run.memory.get("tries"))

    wire = await replica()
    assert text_of(await wire.send()) == "3"


async def test_a_task_that_has_been_interrupted_changes_nothing_more(
    agent, durable, gates, replica
):
    @agent.skill(conversation="interrupt", durable=durable)
    async def chat(run):
        if run.text == "read":
            return await run.memory.get("said")
        await run.memory.set("said", "in time")
        try:
            await gates.through("owner")
        finally:
            await run.memory.set("said", "too late")

    wire = await replica()
    await wire.send(wait=False, **TALK)
    await gates.has("owner")
    for _ in range(2):
        assert text_of(await wire.send("read", **TALK)) == "in time"


class Item(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("kept", "x" * 4 * 2**20, "past its limit of 4 MiB"),
        ("kept", object(), "the value of 'kept' in run.memory cannot be recorded"),
        (7, "", "a key of run.memory is a string"),
        ("k" * 257, "", "a key of run.memory is a string"),
    ],
    ids=["large", "object", "key type", "key length"],
)
async def test_what_it_cannot_take_is_an_error_that_changes_nothing(
    agent, durable, replica, key, value, error
):
    @agent.skill(conversation="queue", durable=durable)
    async def work(run):
        await run.memory.set("kept", [Item(name="é\0"), None])
        with pytest.raises((TypeError, ValueError), match=error):
            await run.memory.set(key, value)
        return repr(await run.memory.get("kept"))

    wire = await replica()
    assert text_of(await wire.send()) == repr([{"name": "é\0"}, None])


async def test_outside_a_conversation_it_is_an_error(agent, replica, caplog):
    async def remember(run):
        await run.memory.set("key", 1)

    agent.skill(remember, id="plain")
    agent.skill(remember, id="direct", task=False)
    wire = await replica()
    task = await wire.send(skill="plain")
    assert task.status.state == FAILED
    assert "run.memory needs a conversation skill" in await failure(wire, task)
    with pytest.raises(InternalError):
        await wire.send(skill="direct")
    assert caplog.text.count("RuntimeError: run.memory needs a conversation skill") == 2
