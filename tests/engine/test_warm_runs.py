"""A long conversation stays in memory between its turns, and behaves as if it did not."""

import asyncio

import pytest

from a2ad import Caller
from a2ad.core.errors import UnsupportedOperation
from a2ad.core.lifecycle import COMPLETED, SUBMITTED
from a2ad.service.runtime import warm_runs
from tests.support.durable import both_stores, on_postgres
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import message, text_of


@pytest.fixture
def chat(monkeypatch):
    """A skill that is warm from its second question on. `chat.runs` counts its replays."""
    monkeypatch.setattr(warm_runs, "FEWEST_OUTCOMES", 2)
    monkeypatch.setattr(warm_runs, "STAY_SECONDS", 3600)

    async def chat(run):
        chat.runs += 1
        said = []
        while (answer := (await run.ask(f"{len(said)}?")).text) != "bye":
            said.append(answer)
        return " ".join(said)

    chat.runs = 0
    return chat


async def warmed(wire):
    return await wire.send("a", task=await wire.send())


@both_stores
async def test_quick_answers_need_no_replay_and_survive_a_crash(chat, deploy):
    wire = await deploy(chat)
    task = await warmed(wire)
    for number, answer in enumerate("bcd", 2):
        task = await wire.send(answer, task=task)
        assert text_of(task.status.message) == f"{number}?"
        assert task == await wire.get(task)
    assert chat.runs == 2

    wire = await deploy(chat)
    await wire.send("bye", task=task)
    assert text_of(await wire.at_rest(task)) == "a b c d"


async def test_a_repeated_answer_is_not_taken_for_the_next(chat, deploy):
    wire = await deploy(chat)
    task = await warmed(wire)
    request = {"message": message("b", task=task)}
    for _ in range(2):
        assert text_of((await wire.call("SendMessage", request)).task.status.message) == "2?"
    assert text_of(await wire.send("bye", task=task)) == "a b"


@on_postgres
async def test_of_rival_answers_on_two_replicas_each_accepted_one_is_used(chat, replica):
    wires = [await replica(chat), await replica(chat)]
    task, accepted = await warmed(wires[0]), ["a"]

    async def answer(wire, text):
        try:
            await wire.send(text, task=task)
        except UnsupportedOperation:
            return
        accepted.append(text)

    for turn in range(8):
        await asyncio.gather(*(answer(wire, f"{turn}.{n}") for n, wire in enumerate(wires)))
    task = await wires[1].send("bye", task=task)

    assert task.status.state == COMPLETED
    assert len(accepted) > 8
    assert sorted(text_of(task).split()) == sorted(accepted)


@pytest.mark.parametrize("limit", ["STAY_SECONDS", "_SHARE_OF_BUDGET"])
async def test_it_leaves_memory_in_time_or_for_lack_of_room(chat, deploy, monkeypatch, limit):
    monkeypatch.setattr(warm_runs, limit, 0.05 if limit == "STAY_SECONDS" else 2**40)
    wire = await deploy(chat)
    task = await warmed(wire)

    await eventually(lambda: not wire.server.scheduler.running(task.id))
    assert text_of(await wire.send("bye", task=task)) == "a"
    assert chat.runs == 3


async def test_the_skill_sees_the_scopes_that_the_latest_answer_came_with(chat, deploy):
    async def work(run):
        await chat(run)
        return " ".join(run.caller.scopes)

    wire = await deploy(
        work, authenticator=lambda call: Caller("ada", frozenset([call.headers["authorization"]]))
    )
    wire.headers["authorization"] = "admin"
    task = await warmed(wire)
    wire.headers["authorization"] = "guest"
    assert (text_of(await wire.send("bye", task=task)), chat.runs) == ("guest", 2)


async def test_a_pause_stops_the_conversation(chat, deploy, command):
    wire = await deploy(chat)
    task = await warmed(wire)
    await command("pause", "subject")
    skip(POLL)
    await eventually(lambda: wire.server.scheduler.paused)
    await wire.server.committer.idle.wait()
    assert (await wire.send("bye", task=task, wait=False)).status.state == SUBMITTED
    await command("unpause", "subject")
    skip(POLL)
    assert text_of(await wire.at_rest(task)) == "a"
