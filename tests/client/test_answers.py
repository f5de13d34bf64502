"""Answers in the places where other servers put them."""

from asyncio.subprocess import DEVNULL
from functools import partial

import pytest
from aiohttp import web

from a2ad import Agent, Run
from a2ad.client import Chunk, InvalidResult, TaskFailed
from a2ad.core import errors
from tests.client.scripted import chunk, error, events, result, status, task
from tests.support import processes
from tests.support.waiting import TIMEOUT

IMAGE = {"url": "https://images.test/a.png"}
NOT_STORED = -32001


def said(text, role="AGENT", message_id=None):
    return {"messageId": message_id or text, "role": f"ROLE_{role}", "parts": [{"text": text}]}


def message(text, message_id=None):
    return {"message": said(text, message_id=message_id)}


def note(text, state="WORKING"):
    update = status(state)
    update["statusUpdate"]["status"]["message"] = said(text)
    return update


def snapshot(state="COMPLETED", *parts, **members):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"task": task(state, *parts, **members)}


def stored(*parts, state="COMPLETED", **members):
    return result(snapshot(state, *parts, **members)["task"])


def history(*texts):
    return [said("Hi", "USER"), *map(said, texts)]


START, END = snapshot("WORKING"), status("COMPLETED")
HELLO, WORLD = chunk("Hello ", append=False), chunk("world")
TOKENS = [message("Hel", "m"), message("lo ", "m"), message("world", "m")]
FILE = {"artifactId": "f", "parts": [IMAGE]}
OTHER_ID = [{"artifactId": "b", "parts": [{"text": "Hello world"}]}]

# The replies to the send, and to each GetTask that must follow.
REPLIES = {
    "a snapshot after the end": lambda: [
        events(
            status("WORKING"),
            message("Hmm."),
            *TOKENS,
            END,
            snapshot(history=history("Hello world")),
        )
    ],
    "messages alone": lambda: [events(START, *TOKENS, END), error(NOT_STORED)],
    "messages, with the store down": lambda: [
        events(START, *TOKENS, END),
        web.Response(status=503),
    ],
    "messages and no end": lambda: [events(START, *TOKENS)],
    "messages and no task": lambda: [events(*TOKENS)],
    "messages and a bare snapshot": lambda: [events(START, *TOKENS, snapshot()), stored()],
    "messages that the store lacks": lambda: [
        events(START, note("Thinking"), message("Hello world"), END),
        stored(history=history("Thinking")),
    ],
    "a message before the task": lambda: [events(message("On it"), START, HELLO, WORLD, END)],
    "a message after the end": lambda: [events(START, END, message("Hello world")), stored()],
    "a message on a stream held open": lambda: [events(message("Hello world"), hold=True)],
    "the last note": lambda: [events(START, note("Thinking"), note("Hello world"), END), stored()],
    "tokens as notes": lambda: [events(START, note("Hello"), note(" world"), END), stored()],
    "the stored artifacts": lambda: [
        events(START, note("Done", "COMPLETED")),
        stored("Hello world"),
    ],
    "the stored history": lambda: [
        events(START, END, hold=True),
        stored(history=history("Thinking", "Hello world")),
    ],
    "tokens in the history": lambda: [result(snapshot(history=history("Hello ", "world")))],
    "tokens and their sum in the history": lambda: [
        result(snapshot(history=history("Hello ", "world", "Hello world")))
    ],
    "a store that lags": lambda: [
        events(START, END),
        stored(state="WORKING"),
        stored("Hello world"),
    ],
    "the history, beside a file": lambda: [
        result(snapshot("COMPLETED", IMAGE, history=history("Hello world")))
    ],
    "a bare snapshot between chunks": lambda: [events(START, HELLO, START, WORLD, END)],
    "a bare snapshot at the end": lambda: [events(START, HELLO, WORLD, snapshot())],
    "a snapshot with the first chunk": lambda: [
        events(START, HELLO, WORLD, snapshot("COMPLETED", "Hello "))
    ],
    "a snapshot with the last chunk": lambda: [
        events(START, HELLO, WORLD, snapshot("COMPLETED", "world"))
    ],
    "a snapshot that corrects": lambda: [
        events(START, chunk("Helo", append=False), snapshot("COMPLETED", "Hello world"))
    ],
    "a snapshot with another id": lambda: [
        events(START, HELLO, WORLD, snapshot(artifacts=OTHER_ID))
    ],
    "a snapshot without the first artifact": lambda: [
        events(START, chunk("Hello world", append=False), snapshot(artifacts=[FILE]))
    ],
    "a bare stored task": lambda: [events(START, HELLO, WORLD), stored()],
    "a time with no zone": lambda: [
        result(
            snapshot(
                "COMPLETED",
                "Hello world",
                status={"state": "TASK_STATE_COMPLETED", "timestamp": "2030-01-31T12:00:00.123456"},
            )
        )
    ],
}


HELD_OPEN = ("a message on a stream held open", "the stored history")


@pytest.fixture(autouse=True)
def set_grace(monkeypatch):
    set_grace = partial(monkeypatch.setattr, "a2ad.client.stream._GRACE_SECONDS")
    set_grace(TIMEOUT)
    return set_grace


@pytest.fixture
def answering(scripted, set_grace):
    def answering(place):
        set_grace(0.05 if place in HELD_OPEN else TIMEOUT)
        return scripted(*REPLIES[place]())

    return answering


@pytest.mark.parametrize("place", REPLIES)
async def test_the_answer_is_found(answering, reach, place):
    agent = await answering(place)
    expected_calls = len(agent.replies)
    assert (await (await reach(agent.url)).send("Hi")).text == "Hello world"
    assert len(agent.calls) == expected_calls


@pytest.fixture
async def boss(serve, reach):
    agent = Agent("Boss", "Delegates to the URL that it is sent.")

    @agent.skill(durable=True)
    async def returns(run: Run):
        return (await run.delegate(run.text, "Hi")).text

    @agent.skill(durable=True)
    async def streams(run: Run):
        await run.delegate(run.text, "Hi", stream=True)

    return await reach((await serve(agent)).url)


async def test_a_parent_gets_the_answer(answering, boss):
    for place in REPLIES:
        agent = await answering(place)
        assert (await boss.send(agent.url, skill="returns")).text == "Hello world", place


async def test_a_parent_passes_the_answer_on(answering, boss):
    for place in REPLIES:
        agent = await answering(place)
        assert (await boss.send(agent.url, skill="streams")).text == "Hello world", place


@pytest.mark.parametrize("place", ["a snapshot after the end", "the history, beside a file"])
async def test_the_command_prints_the_answer_once(answering, tmp_path, place):
    agent = await answering(place)
    code, out, err = await processes.a2ad(
        "send", agent.url, "Hi", "--live", cwd=tmp_path, stdin=DEVNULL
    )
    assert (code, out) == (0, "Hello world\n")
    assert "Hello world" not in err


async def test_a_snapshot_that_says_less_starts_no_artifact_over(scripted, reach):
    agent = await scripted(events(START, HELLO, START, WORLD, snapshot("COMPLETED", "Hello ")))
    chunks = [e async for e in (await reach(agent.url)).stream("Hi") if isinstance(e, Chunk)]
    assert [(each.text, each.restart) for each in chunks] == [("Hello ", False), ("world", False)]


async def test_a_polled_artifact_may_shrink(scripted, reach):
    agent = await scripted(result(snapshot("WORKING", "10")), stored("1"))
    assert (await (await reach(agent.url, streaming=False)).send("Hi")).text == "1"


@pytest.mark.parametrize(
    ("texts", "answer"),
    [(("潮", "汐", "来自", "月亮"), "潮汐来自月亮"), (("1%", "50%", "99%", "Done"), "Done")],
)
async def test_tokens_need_no_spaces_between_them(scripted, reach, texts, answer):
    agent = await scripted(stored(history=history(*texts)))
    assert (await (await reach(agent.url)).get("t")).text == answer


async def test_get_reads_the_history_too(scripted, reach):
    agent = await scripted(stored(history=history("Hello world")), stored(history=history()))
    client = await reach(agent.url)
    assert [(await client.get("t")).text for _ in range(2)] == ["Hello world", ""]


async def test_a_reason_and_a_question_are_found_in_the_history(scripted, reach):
    agent = await scripted(
        events(START, status("FAILED"), snapshot("FAILED", history=history("Out of ink"))),
        events(START, status("INPUT_REQUIRED")),
        stored(state="INPUT_REQUIRED", history=history("Which?")),
        events(START, END),
        stored(history=history("Which?")),
    )
    client = await reach(agent.url)
    with pytest.raises(TaskFailed, match="Out of ink"):
        await client.send("Hi")
    asked = await client.send("Hi")
    assert asked.question == "Which?"
    assert (await client.send("That", task=asked)).text == ""


async def test_an_answer_may_be_met_with_a_message(scripted, reach):
    agent = await scripted(events(snapshot("INPUT_REQUIRED", "Earlier"), message("Hello world")))
    assert (await (await reach(agent.url)).send("That", task="t")).text == "Hello world"


@pytest.mark.parametrize("start", [HELLO, message("Hello ")])
async def test_output_lost_with_a_connection_is_no_success(scripted, reach, start):
    def replies(*parts):
        return [events(START, start, cut=True), error(-32004), stored(*parts)]

    agent = await scripted(*replies(), *replies("Hello world"))
    client = await reach(agent.url)
    with pytest.raises(InvalidResult, match="did not store"):
        await client.send("Hi")
    assert (await client.send("Hi")).text == "Hello world"


NOT_OPEN = -32004
# What comes before the break, and the replies after it.
LOSSES = {
    "an artifact's start": lambda: [[], events(START, WORLD, END), stored()],
    "the first messages": lambda: [[], events(START, *TOKENS[1:], END), stored()],
    "all but a file": lambda: [[HELLO], error(NOT_OPEN), stored(artifacts=[FILE])],
    "all but a note": lambda: [
        [note("Thinking"), message("Hello ")],
        error(NOT_OPEN),
        stored(history=history("Thinking")),
    ],
    "all but a start": lambda: [[HELLO, chunk("wor")], error(NOT_OPEN), stored("Hello ")],
}


@pytest.mark.parametrize("lost", LOSSES)
async def test_what_is_left_after_a_break_does_not_pass_for_the_whole(scripted, reach, lost):
    before, *after = LOSSES[lost]()
    agent = await scripted(events(START, *before, cut=True), *after)
    with pytest.raises(InvalidResult, match="did not store"):
        await (await reach(agent.url)).send("Hi")


@pytest.mark.parametrize("start", [HELLO, message("Hello ")])
async def test_output_lost_before_a_task_is_rejoined_is_no_success(scripted, reach, start):
    agent = await scripted(
        events(START, start, hold=True),
        *(error(NOT_OPEN), stored()),
        *(error(NOT_OPEN), stored(artifacts=OTHER_ID)),
    )
    client = await reach(agent.url)
    async with client.stream("Hi") as stream:
        while (await anext(stream)).text != "Hello ":
            pass
    with pytest.raises(InvalidResult, match="did not store"):
        await client.wait(stream.task)
    assert (await client.wait(stream.task)).text == "Hello world"


async def test_a_rejoined_task_with_stored_notes_may_end_on_a_message(scripted, reach):
    working = snapshot("WORKING", history=history("Thinking"))
    agent = await scripted(result(working), events(working, message("Hello world")))
    client = await reach(agent.url)
    assert (await client.wait(await client.send("Hi", wait=False))).text == "Hello world"


async def test_a_direct_reply_that_is_cut_short_is_no_success(scripted, reach):
    agent = await scripted(events(*TOKENS[:2], cut=True))
    with pytest.raises(errors.Unavailable):
        await (await reach(agent.url)).send("Hi")


async def test_an_empty_result_needs_the_stores_word(scripted, reach):
    agent = await scripted(events(START, END), error(-32603), events(START, END), error(NOT_STORED))
    client = await reach(agent.url)
    with pytest.raises(errors.InternalError) as raised:
        await client.send("Hi")
    assert raised.value.task_id == "t"
    assert (await client.send("Hi")).outputs == []


async def test_a2ads_progress_notes_are_no_answer(serve, reach):
    agent = Agent("Quiet", "Returns nothing.")

    @agent.skill
    async def work(run: Run):
        await run.status("Thinking")

    server = await serve(agent)
    for address in (server.url, f"grpc://{server.grpc_address}"):
        assert (await (await reach(address)).send("Hi")).outputs == []
