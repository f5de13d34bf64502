"""What a skill returns or raises, as its caller sees it."""

import asyncio
import logging
import re
import threading

import pytest
from pydantic import BaseModel

from a2ad import AuthRequired, Failed, File, InputRequired, Rejected
from a2ad.core import errors, lifecycle
from a2ad.core.parts import Content
from a2ad.generated import a2a_pb2 as pb
from tests.support.waiting import TIMEOUT, skip
from tests.support.wire import folded, message, state_of, text_of


class Point(BaseModel):
    x: int
    y: int = 0


async def test_a_return_value_becomes_the_artifact_of_a_completed_task(agent, start):
    @agent.skill
    async def shout(run):
        return run.text.upper()

    wire = await start()
    task = await wire.send("tides", message_id="m1")

    assert task.status.state == lifecycle.COMPLETED
    assert (task.artifacts[0].name, text_of(task)) == ("shout", "TIDES")
    [sent] = task.history
    assert (sent.message_id, sent.task_id, sent.context_id) == ("m1", task.id, task.context_id)
    assert await wire.get(task) == task


async def test_every_kind_of_part_goes_in_and_comes_out(agent, start):
    files = [
        File(b"\x00\xff", "a.bin", "application/octet-stream"),
        File(url="https://files.invalid/a.pdf", name="a.pdf", media_type="application/pdf"),
    ]
    data = {"n": 3, "x": 0.5, "list": [None, True, "é"], "empty": {}}

    @agent.skill(input_modes=["*/*"])
    async def mirror(run):
        assert type(run.data["n"]) is int
        return [run.text, run.data, *run.files]

    task = await (await start()).send(["nul \0 stays", data, *files])

    output = Content(task.artifacts[0].parts)
    assert (output.text, output.data, output.files) == ("nul \0 stays", data, files)


async def test_return_immediately_replies_while_the_skill_works(agent, start):
    finish = asyncio.Event()

    @agent.skill
    async def slow(run):
        await finish.wait()
        return "done"

    wire = await start()
    task = await wire.send(wait=False)
    assert task.status.state == lifecycle.WORKING
    finish.set()
    assert text_of(await wire.at_rest(task)) == "done"


async def test_a_def_skill_runs_off_the_event_loop(agent, start):
    @agent.skill
    def where(run):
        return {"main": threading.current_thread() is threading.main_thread()}

    task = await (await start()).send()
    assert Content(task.artifacts[0].parts).data == {"main": False}


async def test_a_skill_ends_its_task_in_the_state_that_it_raises(agent, start):
    endings = {
        lifecycle.REJECTED: Rejected,
        lifecycle.FAILED: Failed,
        lifecycle.INPUT_REQUIRED: InputRequired,
        lifecycle.AUTH_REQUIRED: AuthRequired,
    }

    @agent.skill
    async def end(run):
        raise endings[int(run.text)]("the reason")

    wire = await start()
    for state in endings:
        status = (await wire.send(str(state))).status
        assert (status.state, text_of(status.message)) == (state, "the reason")


async def test_an_exception_reaches_the_log_and_not_the_caller(agent, start, caplog):
    kinds = {k.__name__: k for k in (ValueError, SystemExit, asyncio.CancelledError, StopIteration)}

    @agent.skill(default=True)
    async def leak(run):
        raise kinds[run.text]("password=hunter2")

    @agent.skill
    def leak_in_thread(run):
        raise kinds[run.text]("password=hunter2")

    wire = await start()
    for skill in agent.skills:
        for kind in kinds:
            caplog.clear()
            task = await wire.send(kind, skill=skill)
            assert task.status.state == lifecycle.FAILED
            assert b"hunter2" not in task.SerializeToString()
            reference = re.search(r"reference (\w+)", text_of(task.status.message))[1]
            [record] = [r for r in caplog.records if r.levelno == logging.ERROR]
            assert reference in record.getMessage()
            assert "hunter2" in caplog.text


async def test_output_that_cannot_be_stored_fails_the_task_and_leaves_it_readable(agent, start):
    deep = {}
    for _ in range(40):
        deep = {"a": deep}
    outputs = [deep, {"n": float("nan")}, {"id": 2**53 + 1}, "\ud800", object(), pb.Part()]

    @agent.skill
    async def bad(run):
        return outputs[int(run.text)]

    wire = await start()
    for index in range(len(outputs)):
        task = await wire.get(await wire.send(str(index)))
        assert (task.status.state, list(task.artifacts)) == (lifecycle.FAILED, [])


async def test_typed_input_is_checked_before_a_task_is_made(agent, start):
    @agent.skill
    async def double(run, point: Point) -> Point:
        return {"x": point.x * 2} if point.x else {"x": "none"}

    wire = await start()
    for content, field in [({"x": "a"}, "message.parts[0].data.x"), ("text", "message.parts")]:
        with pytest.raises(errors.InvalidParams) as refusal:
            await wire.send(content)
        assert refusal.value.field == field
    assert (await wire.list()).total_size == 0

    assert Content((await wire.send({"x": 2})).artifacts[0].parts).data == {"x": 4, "y": 0}
    assert (await wire.send({"x": 0})).status.state == lifecycle.FAILED


async def test_a_direct_skill_replies_with_a_message_and_stores_nothing(agent, start):
    @agent.skill(task=False)
    async def ping(run):
        if run.text == "no":
            raise Rejected("not that")
        return "pong" if run.text == "ping" else 1 / 0

    wire = await start()
    reply = await wire.send("ping", context_id="c1")
    assert (reply.role, reply.context_id, text_of(reply)) == (pb.ROLE_AGENT, "c1", "pong")
    assert [text_of(event.message) async for event in wire.stream("ping")] == ["pong"]
    with pytest.raises(errors.InvalidParams, match="not that"):
        await wire.send("no")
    with pytest.raises(errors.InternalError, match=r"^The agent hit an internal error"):
        await wire.send("crash")
    assert (await wire.list()).total_size == 0


async def test_a_plain_skill_is_called_again_with_the_answer_and_its_state(agent, start):
    @agent.skill
    async def add(run):
        run.state["sum"] = run.state.get("sum", 0) + int(run.text)
        if len(run.history) < 5:
            raise InputRequired("More?")
        return f"{run.state['sum']} from {[text_of(each) for each in run.history]}"

    wire = await start()
    task = await wire.send("1")
    with pytest.raises(errors.InvalidParams) as refusal:
        await wire.send("100", task=task, context_id="another")
    assert refusal.value.field == "message.contextId"
    await wire.send("2", task=task)
    events = [event async for event in wire.stream("3", task=task)]

    assert (events[0].task.id, state_of(events[0])) == (task.id, lifecycle.WORKING)
    assert text_of(folded(events)) == "6 from ['1', 'More?', '2', 'More?', '3']"
    assert folded(events) == await wire.get(task)


async def test_only_a_waiting_task_takes_a_message(agent, start):
    @agent.skill
    async def work(run):
        if run.text == "hang":
            await asyncio.Event().wait()

    wire = await start()
    for task, state in [
        (await wire.send("hang", wait=False), "WORKING"),
        (await wire.send(), "COMPLETED"),
    ]:
        with pytest.raises(errors.UnsupportedOperation, match=state):
            await wire.send(task=task)
    with pytest.raises(errors.TaskNotFound):
        await wire.send(task_id="nothing")


async def test_a_credential_reaches_the_skill_and_stays_out_of_the_history(agent, start):
    @agent.skill
    async def unlock(run):
        if len(run.history) == 1:
            raise AuthRequired("Token?")
        return str(run.text == "s3cret")

    wire = await start()
    task = await wire.send("s3cret", task=await wire.send())

    assert text_of(task) == "True"
    log = [event async for _, event in wire.resume(task, 0)]
    assert b"s3cret" not in b"".join(m.SerializeToString() for m in [await wire.get(task), *log])
    assert await wire.server.store.records(task.id) == {}


async def test_the_time_limit_leaves_out_parked_time(agent, start):
    @agent.skill(timeout=TIMEOUT)
    async def limited(run):
        if run.text == "ask":
            raise InputRequired("?")
        if run.text == "hang":
            skip()
            await asyncio.Event().wait()
        await asyncio.sleep(0.01)

    wire = await start(lease="1h")
    parked = await wire.send("ask")
    late = await wire.send("hang")

    assert late.status.state == lifecycle.FAILED
    assert f"time limit of {TIMEOUT} s" in text_of(late.status.message)
    assert (await wire.send("finish", task=parked)).status.state == lifecycle.COMPLETED


async def test_a_skill_reads_earlier_and_referenced_tasks(agent, start):
    @agent.skill
    async def recall(run):
        earlier, referenced = await run.earlier_tasks(), await run.referenced_tasks()
        return {"earlier": [t.id for t in earlier], "referenced": [t.id for t in referenced]}

    wire = await start()
    first, second = [await wire.send(context_id="c" * 200) for _ in range(2)]
    elsewhere = await wire.send()
    task = await wire.send(context_id="c" * 200, reference_task_ids=[elsewhere.id, "unknown"])

    seen = Content(task.artifacts[0].parts).data
    assert seen == {"earlier": [first.id, second.id], "referenced": [elsewhere.id]}


async def test_request_metadata_reaches_the_skill_on_each_turn(agent, start):
    @agent.skill
    async def echo(run):
        raise InputRequired(run.metadata)

    wire = await start()
    task = None
    for metadata in ({"turn": 1}, {"turn": 2}, {}):
        request = {"message": message(task=task), "metadata": metadata}
        task = (await wire.call("SendMessage", request)).task
        assert Content(task.status.message.parts).data == metadata


async def test_a_task_cannot_outgrow_its_limit(agent, start):
    @agent.skill
    async def flood(run):
        async with run.artifact("endless") as out:
            while True:
                await out.write("x" * 1000)

    wire = await start(max_task_bytes="50kB")
    task = await wire.send()
    assert task.status.state == lifecycle.FAILED
    assert "limit of 50000 bytes" in text_of(task.status.message)
    with pytest.raises(errors.InvalidParams, match="limit of 50000 bytes"):
        await wire.send("x" * 60_000)


async def test_history_is_trimmed_as_asked_or_to_fit_a_stock_client(agent, start):
    @agent.skill
    async def again(run):
        raise InputRequired("More?")

    wire = await start()
    task = await wire.send("x" * 3_000_000, configuration={"history_length": 0})
    assert not task.history
    task = await wire.send("y" * 3_000_000, task=task)

    assert [text_of(each)[0] for each in task.history] == ["M", "y", "M"]
    assert len((await wire.get(task, history_length=1)).history) == 1
    assert len((await wire.get(task, history_length=99)).history) == 4
