"""The CPU that a2ad's client and the official one spend on the same calls to the same server."""

import os
import uuid

import grpc

from a2ad import connect
from a2ad.generated import a2a_pb2

from ..load.reply import WrongReply
from ..load.rounds import summarise
from ..load.wires import WIRES
from .registry import case

BINDINGS = ("grpc", "jsonrpc")


async def _ours(bench, server, binding, way):
    client = await bench.enter_async_context(connect(server.url, binding=binding))

    async def call(text):
        reply = await client.call("SendMessage", _request(a2a_pb2, text))
        return reply.task.artifacts[0].parts[0].text

    async def send(text):
        return (await client.send(text)).text

    async def stream(text):
        return "".join([event.text async for event in client.stream(text)])

    return {"call": call, "send": send, "stream": stream}[way]


def _request(pb, text):
    message = pb.Message(
        message_id=str(uuid.uuid4()), role=pb.Role.ROLE_USER, parts=[pb.Part(text=text)]
    )
    return pb.SendMessageRequest(message=message)


async def _official(bench, server, binding, way):
    # The SDK reads this as it is imported.
    os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
    from a2a import types as pb
    from a2a.client import ClientConfig, create_client

    config = ClientConfig(
        streaming=way != "call",
        supported_protocol_bindings=[binding.upper()],
        grpc_channel_factory=grpc.aio.insecure_channel,
    )
    client = await create_client(server.url, config)
    bench.push_async_callback(client.close)

    async def call(text):
        texts = []
        async for event in client.send_message(_request(pb, text)):
            for artifact in event.task.artifacts or [event.artifact_update.artifact]:
                texts += [part.text for part in artifact.parts]
        return "".join(texts)

    return call


def _checked(call, text, expected):
    async def operation():
        if (reply := await call(text)) != expected:
            raise WrongReply(expected[:100], reply)

    return operation


async def _compare(bench, binding, way, per, skill, text, expected, count=1):
    server = await bench.serve("a2ad", skill)
    entrants = {
        name: (server, _checked(await make(bench, server, binding, way), text, expected))
        for name, make in (("a2ad's", _ours), ("the official", _official))
    }
    rounds = await bench.take_turns(entrants, 4, length=0.4)
    costs = {name: summarise(its)["load_cpu_us"] / count for name, its in rounds.items()}
    work = f"Client CPU per {per}, {WIRES[binding].title}"
    for name, cost in costs.items():
        bench.find(f"{work}, {name}", cost, "µs")
    ours, theirs = costs.values()
    limit = 1 if binding == "grpc" else 0.5
    bench.find(f"{work}, against the official", ours / theirs, "x", at_most=limit)


@case("features", "client-call", *BINDINGS, needs="a2ad")
async def calls(bench, binding):
    await _compare(bench, binding, "call", "unary SendMessage", "shout", "hello", "HELLO")


@case("features", "client-send", *BINDINGS, needs="a2ad")
async def sends(bench, binding):
    """With their defaults, both clients wait for a task by stream."""
    await _compare(bench, binding, "send", "send with defaults", "shout", "hello", "HELLO")


@case("features", "client-stream", *BINDINGS, needs="a2ad")
async def streams(bench, binding):
    chunks = bench.size(200)
    text = "".join(f"token {n} " for n in range(chunks))
    await _compare(bench, binding, "stream", "streamed event", "tokens", str(chunks), text, chunks)
