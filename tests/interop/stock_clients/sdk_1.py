"""The official Python SDK, 1.x, with the example agent: `sdk_1.py URL BINDING TEXT`."""

import asyncio
import json
import sys
import uuid

import grpc
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.utils.errors import A2AError


async def stream(client, text, task_id=""):
    message = types.Message(
        message_id=str(uuid.uuid4()), role="ROLE_USER", task_id=task_id, parts=[{"text": text}]
    )
    return [e async for e in client.send_message(types.SendMessageRequest(message=message))]


def state(holder):
    return types.TaskState.Name(holder.status.state)


async def error_of(call):
    try:
        await call
    except A2AError as error:
        return type(error).__name__


async def main(url, binding, text):
    config = ClientConfig(
        supported_protocol_bindings=[binding], grpc_channel_factory=grpc.aio.insecure_channel
    )
    async with await create_client(url, config) as client:
        asked = await stream(client, text)
        answered = await stream(client, "2", asked[0].task.id)
        stored = await client.get_task(types.GetTaskRequest(id=asked[0].task.id))

        second = (await stream(client, text))[0].task.id
        watching = client.subscribe(types.SubscribeToTaskRequest(id=second))
        await anext(watching)
        cancelled = await client.cancel_task(types.CancelTaskRequest(id=second))
        watched = [event async for event in watching]
        missing = await error_of(anext(client.subscribe(types.SubscribeToTaskRequest(id="none"))))

    chunks = [part.text for event in answered for part in event.artifact_update.artifact.parts]
    report = {
        "question": asked[-1].status_update.status.message.parts[0].text,
        "streamed": "".join(chunks),
        "stored": "".join(part.text for part in stored.artifacts[0].parts),
        "states": [
            state(asked[-1].status_update),
            state(answered[-1].status_update),
            state(cancelled),
            state(watched[-1].status_update),
        ],
        "missing": missing,
    }
    print(json.dumps(report))


asyncio.run(main(*sys.argv[1:]))
