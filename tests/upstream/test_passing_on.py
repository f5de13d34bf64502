"""What reaches the upstream, and what its caller gets back."""

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic import BaseModel

from a2ad import Agent, Run, connect
from a2ad.client import TaskFailed
from a2ad.core.methods import GRPC, HTTP_JSON
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.runtime.warm_runs import WarmRuns
from tests.client.scripted import chunk, done, error, events, result, said, task
from tests.support.durable import both_stores
from tests.support.waiting import eventually


def update(status, **members):
    return {"statusUpdate": {"taskId": "t", "status": status, **members}}


def sent(upstream, number=-1):
    return upstream.calls[number]["params"]


@pytest.fixture
def two_callers(front, stack, tmp_path):
    async def start(url):
        keys = tmp_path / "keys.toml"
        keys.write_text(
            '[alice]\nkey = "alice-0123456789abcdef"\n[bob]\nkey = "bob-0123456789abcdefgh"'
        )
        alice = await front(url, {"api_keys": str(keys)}, {"api_key": "alice-0123456789abcdef"})
        bob = connect(alice.server.url, api_key="bob-0123456789abcdefgh")
        return alice, await stack.enter_async_context(bob)

    return start


async def test_a_repeat_on_another_binding_reaches_the_upstream_once(front, worker, dial):
    client = await front(worker.url)
    first = await (await dial(client.server, GRPC)).send("hi", message_id="once")
    again = await (await dial(client.server, HTTP_JSON)).send("hi", message_id="once")
    assert again == first
    assert first.artifacts[0].parts[0].text == "HI"
    assert worker.calls == ["hi"]


@pytest.mark.parametrize("state", ["COMPLETED", "FAILED", "REJECTED", "CANCELED"])
async def test_events_come_through_with_all_but_their_ids(front, scripted, dial, state):
    header = {"name": "n", "description": "d", "metadata": {"a": 1}, "extensions": ["urn:x"]}
    first = chunk("one", append=False)
    first["artifactUpdate"]["artifact"] |= header
    first["artifactUpdate"]["metadata"] = {"partial": True}
    note = update(said("WORKING", "la", metadata={"b": 2}, referenceTaskIds=["other"]))
    ending = update(said(state, "Because", metadata={"c": 3}), metadata={"cost": 4})
    begun = {"task": task("WORKING", metadata={"model": "m1"})}
    upstream = await scripted(events(begun, first, note, note, chunk("two"), ending))
    wire = await dial((await front(upstream.url)).server)

    seen = [event async for event in wire.stream()]
    chunks = [MessageToDict(e.artifact_update) for e in seen if e.HasField("artifact_update")]
    ids = {"taskId": seen[0].task.id, "contextId": seen[0].task.context_id}
    assert chunks == [
        ids | {"artifact": first["artifactUpdate"]["artifact"], "metadata": {"partial": True}},
        chunk("two")["artifactUpdate"] | ids,
    ]
    messages = [e.status_update.status.message for e in seen]
    assert [(m.parts[0].text, dict(m.metadata)) for m in messages if m.parts] == [
        ("la", {"b": 2}),
        ("la", {"b": 2}),
        ("Because", {"c": 3}),
    ]
    assert {(m.task_id, *m.reference_task_ids) for m in messages if m.parts} == {(ids["taskId"],)}
    stored = await wire.get(seen[0].task)
    assert stored.status.state == pb.TaskState.Value(f"TASK_STATE_{state}")
    assert dict(stored.metadata) == {"model": "m1", "cost": 4}


async def test_the_request_arrives_whole_with_the_servers_credentials(front, scripted):
    upstream = await scripted(events({"task": done()}))
    upstream.card["capabilities"]["extensions"].append({"uri": "urn:x"})
    caller = {"extensions": ["urn:x", "urn:unknown"], "headers": {"x-secret": "mine"}}
    client = await front(upstream.url, caller=caller, token="the-servers")
    message = {
        "role": "ROLE_USER",
        "contextId": "c",
        "parts": [{"text": "hi", "metadata": {"p": 1}}],
        "metadata": {"m": 2},
        "extensions": ["urn:x"],
    }
    rest = {"metadata": {"skillId": "unlisted"}, "configuration": {"acceptedOutputModes": ["a/b"]}}
    request = ParseDict({"message": message | {"messageId": "1"}, **rest}, pb.SendMessageRequest())
    await client.call("SendMessage", request)

    assert sent(upstream)["message"].pop("messageId") != "1"
    assert sent(upstream) == {"message": message, **rest}
    headers = upstream.requests[-1].headers
    assert (headers["Authorization"], headers["A2A-Extensions"]) == ("Bearer the-servers", "urn:x")
    assert "x-secret" not in headers


async def test_named_headers_are_passed_on_even_with_a_cancel(front, scripted):
    upstream = await scripted(events({"task": task("WORKING")}, chunk("a"), hold=True))
    upstream.replies.append(result(task("CANCELED")))
    caller = {"headers": {"x-region": "eu", "x-other": "mine"}}
    client = await front(
        upstream.url, None, caller, headers=["X-Region"], own_headers={"X-Via": "a"}
    )
    async with client.stream("hi") as stream:
        while (await anext(stream)).text != "a":
            pass
    await client.cancel(stream.task)
    await eventually(lambda: "CancelTask" in upstream.methods)
    calls = [each.headers for each in upstream.requests if each.method == "POST"]
    assert [(h["x-region"], h["x-via"], h.get("x-other")) for h in calls] == [("eu", "a", None)] * 2


async def test_a_direct_reply_becomes_a_completed_task(front, scripted):
    reply = said("COMPLETED", "Hello", metadata={"a": 1})["message"]
    client = await front((await scripted(events({"message": reply}))).url)
    stored = await client.get(await client.send("hi"))
    assert (stored.state, stored.text) == ("COMPLETED", "Hello")
    assert [dict(each.metadata) for each in stored.proto.artifacts] == [{"a": 1}]


async def test_an_upstream_that_does_not_stream_is_polled(front, scripted):
    one, two = {"text": "one "}, {"text": "two"}
    upstream = await scripted(
        result({"task": task("SUBMITTED")}),
        result(task("WORKING", one, status=said("WORKING", "Busy"))),
        result(task("WORKING", one, status=said("WORKING", "Busy"))),
        result(task("COMPLETED", {"text": "one two"})),
    )
    upstream.card["capabilities"]["streaming"] = False
    stream = (await front(upstream.url)).stream("hi")
    assert [event.text async for event in stream if event.text] == ["one ", "Busy", two["text"]]
    assert upstream.methods == ["SendMessage", "GetTask", "GetTask", "GetTask"]


@pytest.mark.parametrize(
    ("reply", "state", "note"),
    [
        (lambda: error(-32005), "REJECTED", "no"),
        (lambda: error(-32602, "context length exceeded"), "REJECTED", "length exceeded"),
        (lambda: error(-32603), "FAILED", "no"),
        (lambda: result("nonsense"), "FAILED", "its operator has the cause in the log"),
    ],
)
async def test_an_error_ends_the_task(front, scripted, reply, state, note):
    upstream = await scripted(reply(), *(result({"tasks": []}) for _ in range(9)))
    with pytest.raises(TaskFailed) as failed:
        await (await front(upstream.url)).send("hi")
    assert failed.value.task.state == state
    assert failed.value.task.note.endswith(note)
    assert upstream.methods.count("SendStreamingMessage") == 1


@both_stores
async def test_callers_are_kept_apart(two_callers, scripted):
    upstream = await scripted(*(events({"task": done(id=f"t{n}")}) for n in range(3)))
    alice, bob = await two_callers(upstream.url)
    first = await alice.send("hi", context_id="chat", message_id="1")
    await alice.send("more", context_id="chat", references=[first, "t0", "unknown"])
    await bob.send("hi", context_id="chat", message_id="1", references=[first, "t0"])

    hers, her_next, his = (sent(upstream, n)["message"] for n in range(3))
    assert first.context_id == "chat"
    assert hers["contextId"] == her_next["contextId"] != his["contextId"]
    assert "chat" not in (hers["contextId"], his["contextId"])
    assert hers["messageId"] != his["messageId"]
    assert (her_next["referenceTaskIds"], his.get("referenceTaskIds")) == (["t0"], None)


async def test_a_conversation_goes_on_in_a_context_that_the_upstream_insists_on(front, scripted):
    async def reply(request):
        context_id = sent(upstream)["message"].get("contextId")
        if context_id not in (None, *made):
            return error(-32602, "unknown contextId")
        made.append(context_id or f"own-{len(made)}")
        return await events({"task": done(contextId=made[-1])})(request)

    made = []
    upstream = await scripted(*[reply] * 8)
    client = await front(upstream.url)
    for context_id in ("a", "b", "a", "a"):
        assert (await client.send("hi", context_id=context_id)).context_id == context_id
    assert made == ["own-0", "own-1", "own-0", "own-0"]


async def test_a_question_and_its_answer_keep_their_metadata(front, scripted):
    asking = task(status=said("INPUT_REQUIRED", "Which?", "q1", metadata={"form": 1}))

    upstream = await scripted(*(events({"task": each}) for each in (asking, asking, done())))
    client = await front(upstream.url)
    asked = await client.send("hi")
    assert (asked.question, dict(asked.proto.status.message.metadata)) == ("Which?", {"form": 1})
    await eventually(lambda: not client.server.scheduler.running(asked.id))

    assert (await client.send("This", task=asked, metadata={"by": "me"})).text == "Done"
    answer = sent(upstream)["message"]
    assert (answer["taskId"], answer["parts"]) == ("t", [{"text": "This"}])
    assert answer["metadata"] == {"by": "me", "a2adQuestionId": "q1"}
    assert asked.context_id not in str(answer)


@pytest.mark.parametrize("is_in_memory", [False, True])
async def test_an_answer_keeps_the_metadata_of_its_request(
    front, scripted, monkeypatch, is_in_memory
):
    monkeypatch.setattr(WarmRuns, "seconds_to_stay", lambda *_: 3600 * is_in_memory)
    asking = task(status=said("INPUT_REQUIRED", "Which?"))
    replies = (asking, done()) if is_in_memory else (asking, asking, done())
    upstream = await scripted(*(events({"task": each}) for each in replies))
    client = await front(upstream.url)
    asked = await client.send("hi")
    await eventually(lambda: bool(client.server.scheduler.running(asked.id)) == is_in_memory)

    answer = {"message": {"parts": [{"text": "This"}]}, "metadata": {"route": "a\nb"}}
    assert (
        await client.send(ParseDict(answer, pb.SendMessageRequest()), task=asked)
    ).text == "Done"
    assert sent(upstream)["metadata"] == {"route": "a\nb"}


async def test_an_answer_may_refer_to_earlier_tasks(front, scripted):
    asking = task(status=said("INPUT_REQUIRED", "Which?"))
    replies = done(id="earlier"), asking, asking, done()
    upstream = await scripted(*(events({"task": each}) for each in replies))
    client = await front(upstream.url)
    earlier, asked = await client.send("draw"), await client.send("edit")
    await eventually(lambda: not client.server.scheduler.running(asked.id))
    await client.send("This", task=asked, references=[earlier, "unknown"])
    assert sent(upstream)["message"]["referenceTaskIds"] == ["earlier"]


async def test_a_credential_is_passed_on_and_not_kept_in_the_history(front, worker):
    client = await front(worker.url)
    asked = await client.send("login")
    assert asked.state == "AUTH_REQUIRED"
    assert (await client.send("hunter2-secret", task=asked)).text == "login: 14"
    assert "hunter2" not in str((await client.get(asked)).proto)


async def test_a_credential_that_the_upstream_gets_out_of_band_ends_the_wait(front, worker):
    client = await front(worker.url)
    asked = await client.send("login")
    [child] = await worker.tasks()
    await worker.client.send("abc", task=child.id)

    async def has_ended():
        return (await client.get(asked)).done

    await eventually(has_ended)
    assert (await client.get(asked)).text == "login: 3"


async def test_a_typed_question_keeps_its_schema(front, serve, tmp_path):
    class Size(BaseModel):
        inches: int

    shop = Agent("Shop", "Sells.")

    @shop.skill(durable=True)
    async def order(run: Run) -> str:
        return str((await run.ask("What size?", schema=Size)).inches)

    client = await front((await serve(shop, store=str(tmp_path / "shop.db"))).url)
    asked = await client.send("one")
    assert asked.schema["required"] == ["inches"]
    again = await client.send({"inches": "big"}, task=asked)
    assert again.errors[0]["instanceLocation"] == "/inches"
    assert (await client.send({"inches": 12}, task=again)).text == "12"


@pytest.mark.parametrize("order", ["slow", "ask"])
async def test_a_cancel_reaches_the_upstream(front, worker, order):
    client = await front(worker.url)
    started = await client.send(order, wait=False)
    await eventually(lambda: worker.calls)
    assert (await client.cancel(started)).state == "CANCELED"
    await worker.comes_to("CANCELED")


async def test_concurrency_limits_the_tasks_at_the_upstream(front, worker):
    client = await front(worker.url, concurrency=1)
    async with client.stream("slow 1") as first:
        while (await anext(first)).text != "one ":
            pass
        second = await client.send("slow 2", wait=False)
        assert (second.state, worker.calls) == ("SUBMITTED", ["slow 1"])
        worker.go.set()
    assert (await client.wait(second)).text == "one two"


async def test_resume_sends_a_failed_task_again(front, scripted, command):
    half = [{"artifactId": "first try", "parts": [{"text": "Half"}]}]
    broken = task(status=said("FAILED", "Out of ink"), artifacts=half)
    upstream = await scripted(events({"task": broken}), events({"task": done()}))
    client = await front(upstream.url)
    with pytest.raises(TaskFailed) as failed:
        await client.send("hi")
    successor = (await command("resume", failed.value.task.id)).split()[-1]
    assert (await client.wait(successor)).text == "Done"
    assert sent(upstream, 0)["message"]["messageId"] != sent(upstream, 1)["message"]["messageId"]
