"""The official Python SDK, 0.3, with the example agent: `sdk_0_3.py URL TEXT`."""

import asyncio
import json
import sys

from a2a.client import ClientFactory, create_text_message_object
from a2a.client.errors import A2AClientJSONRPCError
from a2a.types import TaskIdParams, TaskQueryParams


async def stream(client, text, task_id=None):
    """The task as the SDK has put it together from the events."""
    message = create_text_message_object(content=text)
    message.task_id = task_id
    *_, (task, last) = [event async for event in client.send_message(message)]
    assert last.final
    return task


def text_of(task):
    return "".join(part.root.text for part in task.artifacts[0].parts)


async def main(url, text):
    client = await ClientFactory.connect(url)
    asked = await stream(client, text)
    answered = await stream(client, "2", asked.id)
    stored = await client.get_task(TaskQueryParams(id=asked.id))

    second = TaskIdParams(id=(await stream(client, text)).id)
    watching = client.resubscribe(second)
    await anext(watching)
    cancelled = await client.cancel_task(second)
    *_, (watched, _) = [event async for event in watching]
    try:
        await anext(client.resubscribe(TaskIdParams(id="none")))
    except A2AClientJSONRPCError as error:
        missing = error.error.code

    report = {
        "question": asked.status.message.parts[0].root.text,
        "streamed": text_of(answered),
        "stored": text_of(stored),
        "states": [task.status.state.value for task in (asked, answered, cancelled, watched)],
        "missing": missing,
    }
    print(json.dumps(report))


asyncio.run(main(*sys.argv[1:]))
