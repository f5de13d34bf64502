"""What is refused at the door, with the same error on every binding."""

import pytest
from pydantic import BaseModel

from a2ad import Agent, Extension, File, InputRequired
from a2ad.core import errors, extensions, lifecycle
from a2ad.core.methods import METHODS
from a2ad.generated import a2a_pb2 as pb
from tests.support.wire import GrpcWire, message, send_request, text_of

PDF = File(b"%PDF", "paper.pdf")


class Order(BaseModel):
    item: str


def nested(levels):
    part = pb.Part()
    value = part.data
    for _ in range(levels):
        value = value.struct_value.fields["a"]
    value.number_value = 1
    return part


def skills(agent, **options_by_id):
    for skill_id, options in options_by_id.items():

        async def name_itself(run, skill_id=skill_id):
            if run.text == "ask":
                raise InputRequired("?")
            return skill_id

        agent.skill(name_itself, id=skill_id, **options)


async def test_bad_input_is_refused_by_field_and_stores_nothing(agent, start):
    skills(agent, any={})
    wire = await start(max_parts=3)

    def send(**fields):
        return "SendMessage", send_request(message(**fields))

    not_a_number = pb.Part(data={"list_value": {"values": [{"number_value": float("inf")}]}})
    for (method, request), field in [
        (("SendMessage", {}), "message"),
        (send(message_id=""), "message.messageId"),
        (send(message_id="a\0b"), "message.messageId"),
        (send(context_id="a\0b"), "message.contextId"),
        (send(context_id="c" * 257), "message.contextId"),
        (send(reference_task_ids=["ok", "\0"]), "message.referenceTaskIds[1]"),
        (send(extensions=["urn:x"] * 4), "message.extensions"),
        (send(role=0), "message.role"),
        (send(role=99), "message.role"),
        (send(parts=[]), "message.parts"),
        (send(parts=[{"text": "a"}] * 4), "message.parts"),
        (send(parts=[{"text": "a"}, {}]), "message.parts[1]"),
        (send(parts=[nested(31)]), "message.parts[0].data" + ".a" * 30),
        (("GetTask", {"id": "a\0b"}), "id"),
        (("GetTask", {"id": "a", "history_length": -1}), "historyLength"),
        (("ListTasks", {"page_size": 0}), "pageSize"),
        (("ListTasks", {"page_size": 101}), "pageSize"),
        (("ListTasks", {"status": 99}), "status"),
        (("ListTasks", {"context_id": "\0"}), "contextId"),
    ] + [(send(parts=[not_a_number]), "message.parts[0].data[0]")] * isinstance(wire, GrpcWire):
        with pytest.raises(errors.InvalidParams) as refusal:
            await wire.call(method, request)
        assert refusal.value.field == field
    assert (await wire.list()).total_size == 0

    deepest = await wire.send(parts=[nested(30)])
    assert list((await wire.list()).tasks[0].history) == list(deepest.history)


async def test_a_request_past_the_size_limit_is_refused(agent, start):
    skills(agent, any={})
    wire = await start(max_request_bytes="100kB")

    with pytest.raises(errors.RequestTooLarge, match="100000"):
        await wire.send("x" * 100_001)
    assert (await wire.send("x" * 99_000)).status.state == lifecycle.COMPLETED


async def test_values_are_counted_across_the_whole_request(agent, start):
    skills(agent, any={"input_modes": ["*/*"]})
    wire = await start(max_values=100)
    some = {"a": [0] * 40}
    assert text_of(await wire.send(message([some, some]))) == "any"
    assert text_of(await wire.send('[0, "\\", {' * 1000)) == "any"
    for method, request in [
        ("SendMessage", {"message": message([some] * 3)}),
        ("SendMessage", {"message": message(some, metadata=some), "metadata": some}),
        ("SendMessage", {"message": message({str(n): n for n in range(101)})}),
        ("CancelTask", {"id": "a", "metadata": {"a": [0] * 101}}),
    ]:
        with pytest.raises(errors.RequestTooLarge, match="limit of 100 JSON values"):
            await wire.call(method, request)


async def test_an_unknown_version_is_refused_by_every_method(agent, start):
    skills(agent, any={})
    wire = await start()

    for name, method in METHODS.items():
        ids = {
            key: "x" for key in ("id", "task_id") if key in method.request.DESCRIPTOR.fields_by_name
        }
        with pytest.raises(errors.VersionNotSupported, match=r"A2A-Version: 1\.0"):
            await wire.any(name, ids, {"a2a-version": "9.9"})
    assert (await wire.call("ListTasks", {}, {"a2a-version": "1.0.7"})).page_size == 50


async def test_extensions_are_negotiated(agent, start):
    agent.extensions = (Extension("urn:needed", required=True), Extension("urn:optional"))

    @agent.skill
    async def tell(run):
        return " ".join(run.extensions)

    wire = await start()
    with pytest.raises(errors.ExtensionSupportRequired, match="urn:needed"):
        await wire.send()

    wire.headers["a2a-extensions"] = f"urn:unknown, urn:needed,{extensions.RESUME}"
    active = f"urn:needed,{extensions.RESUME}"
    assert text_of(await wire.send()) == active.replace(",", " ")
    assert wire.reply_headers["a2a-extensions"].replace(" ", "") == active
    wire.reply_headers = {}
    await wire.any("SendStreamingMessage", send_request())
    assert wire.reply_headers["a2a-extensions"].replace(" ", "") == active


async def test_routing_goes_by_id_then_router_then_fit_then_default(agent, start):
    skills(
        agent,
        chat={"default": True},
        memo={},
        paper={"input_modes": ["text/plain", "application/pdf"]},
    )
    agent.router(lambda run: "memo" if "memo" in run.text else None)

    @agent.skill
    async def buy(run, order: Order):
        return "buy"

    wire = await start()
    assert text_of(await wire.send("memo", skill="paper")) == "paper"
    assert text_of(await wire.send("memo")) == "memo"
    assert text_of(await wire.send(["read this", PDF])) == "paper"
    assert text_of(await wire.send({"item": "tea"})) == "buy"
    assert text_of(await wire.send("anything")) == "chat"
    parked = await wire.send("ask", skill="paper")
    assert text_of(await wire.send("memo", task=parked)) == "paper"


async def test_a_tie_or_an_unknown_skill_is_refused_with_the_choices(agent, start):
    skills(agent, left={}, right={})
    wire = await start()

    for skill in (None, "middle"):
        with pytest.raises(errors.InvalidParams, match="left, right"):
            await wire.send(skill=skill)


async def test_media_types_must_fit(agent, start):
    skills(agent, draw={"input_modes": ["image/*"], "output_modes": ["image/png"]}, chat={})
    wire = await start()
    photo = File(b"x", media_type="Image/JPEG; q=1")

    for content, options in [
        (PDF, {}),
        (PDF, {"skill": "chat"}),
        (photo, {"configuration": {"accepted_output_modes": ["text/plain"]}}),
        ("hi", {"configuration": {"accepted_output_modes": ["video/mp4"]}}),
    ]:
        with pytest.raises(errors.ContentTypeNotSupported):
            await wire.send(content, **options)
    assert (
        text_of(await wire.send(photo, configuration={"accepted_output_modes": ["*/*"]})) == "draw"
    )
    assert (
        text_of(await wire.send("hi", configuration={"accepted_output_modes": ["text"]})) == "chat"
    )


async def test_an_answer_to_a_removed_skill_is_refused_and_the_task_kept(agent, start):
    skills(agent, old={}, new={})
    wire = await start()
    task = await wire.send("ask", skill="old")
    del agent.skills["old"]

    with pytest.raises(errors.UnsupportedOperation, match="'old'"):
        await wire.send(task=task)
    assert await wire.get(task) == task


async def test_a_task_belongs_to_its_agent(serve, dial, binding):
    agents = [Agent(name, "One of two.") for name in ("Left", "Right")]
    for agent in agents:
        skills(agent, any={})
    server = await serve(*agents)
    left, right, nowhere = [await dial(server, binding, tenant=t) for t in ("left", "right", "")]
    sent = message("ask")
    task = await left.send(sent)

    for call in (
        right.get,
        right.cancel,
        lambda t: right.send(task=t),
        lambda t: anext(right.subscribe(t)),
    ):
        with pytest.raises(errors.TaskNotFound):
            await call(task)
    assert (await right.list()).total_size == 0
    assert (await right.send(sent)).id != task.id
    with pytest.raises(errors.InvalidParams, match="left, right"):
        await nowhere.send()
