"""One message, one task."""

import asyncio

import pytest

from a2ad import InputRequired
from a2ad.core import errors, lifecycle
from tests.support.wire import BINDINGS, message, text_of


@pytest.fixture
def runs(agent):
    runs = []

    @agent.skill(default=True)
    async def note(run):
        runs.append(run.text)
        if run.text.startswith("ask"):
            raise InputRequired("?")
        await asyncio.sleep(0.01)
        return run.text

    return runs


async def test_repeats_attach_in_turn_at_once_on_any_binding_and_after_a_restart(runs, start, dial):
    wire = await start()
    others = [await dial(wire.server, binding) for binding in BINDINGS]
    sent = message(["once", dict.fromkeys("abcdefgh", 1), message().parts[0]])

    tasks = await asyncio.gather(*(each.send(sent) for each in others * 4))
    tasks += [await wire.send(sent) for _ in range(10)]
    tasks += [event.task async for event in wire.stream(sent)]
    await wire.server.stop()
    tasks.append(await (await start()).send(sent))

    assert len(runs) == 1
    assert tasks[0].status.state == lifecycle.COMPLETED
    assert all(task == tasks[0] for task in tasks)


async def test_the_same_id_with_other_content_or_another_skill_is_new(agent, runs, start):
    @agent.skill
    async def other(run): ...

    wire = await start()
    tasks = [await wire.send(text, message_id="m") for text in ("a", "b")]
    for skill in ("other", "note"):
        request = {"message": message("a", message_id="m"), "metadata": {"skillId": skill}}
        tasks.append((await wire.call("SendMessage", request)).task)

    assert len({task.id for task in tasks[:3]}) == 3
    assert tasks[3] == tasks[0]


async def test_a_repeated_answer_is_not_applied_to_the_next_question(runs, start):
    wire = await start()
    task = await wire.send("ask")
    answer = message("ask again", task=task)
    replies = await asyncio.gather(*(wire.send(answer) for _ in range(5)))
    replies.append(await wire.send(answer))

    assert runs == ["ask", "ask again"]
    assert all(reply == replies[0] for reply in replies)


async def test_of_racing_answers_exactly_one_wins(agent, start):
    finish = asyncio.Event()

    @agent.skill
    async def choose(run):
        if len(run.history) == 1:
            raise InputRequired("Which?")
        await finish.wait()
        return run.text

    wire = await start()
    task = await wire.send()
    answers = (wire.send(str(n), task=task, wait=False) for n in range(8))
    results = await asyncio.gather(*answers, return_exceptions=True)
    finish.set()

    [winner] = [n for n, r in enumerate(results) if not isinstance(r, errors.UnsupportedOperation)]
    assert text_of(await wire.at_rest(task)) == str(winner)


async def test_a_router_that_changes_its_mind_makes_no_second_task(agent, runs, start):
    choices = iter(["note", "other"])
    agent.router(lambda run: next(choices))

    @agent.skill
    async def other(run): ...

    wire = await start()
    sent = message()
    assert await wire.send(sent) == await wire.send(sent)


async def test_a_repeat_attaches_even_when_the_queue_is_full(agent, start):
    @agent.skill
    async def hang(run):
        await asyncio.Event().wait()

    wire = await start(max_running=1, max_queued=0)
    sent = message()
    task = await wire.send(sent, wait=False)
    with pytest.raises(errors.ResourceExhausted):
        await wire.send(wait=False)
    assert await wire.send(sent, wait=False) == task


@pytest.mark.parametrize("settings", [{"dedupe": False}, {"dedupe_window": "1ms"}])
async def test_without_the_window_a_repeat_is_new(runs, start, settings):
    wire = await start(**settings)
    sent = message()
    assert (await wire.send(sent)).id != (await wire.send(sent)).id
