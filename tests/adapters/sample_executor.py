"""An executor as the SDK's samples write them, for whichever generation is installed.

Its first word says what to do. It notes what it sees in events.log, in the working directory.
"""

import asyncio
import json
import os
from pathlib import Path

from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.utils import errors

from a2ad import Agent

LEGACY = hasattr(types, "TextPart")
CARD = {
    "name": "Sampler",
    "description": "Does what its first word says.",
    "version": "2.5.0",
    "provider": {"organization": "Example", "url": "https://example.com"},
    "capabilities": {"extensions": [{"uri": "urn:example:extra"}]},
    "defaultInputModes": ["text"],
    "defaultOutputModes": ["text"],
    "skills": [
        {"id": "one", "name": "One", "description": "The first.", "tags": ["a"]},
        {"id": "two", "name": "Two", "description": "The second.", "tags": ["b"]},
    ],
}

if LEGACY:
    from a2a.utils import new_task

    card = types.AgentCard.model_validate(CARD | {"url": "http://127.0.0.1:9"})
    WORKING, ASKING = types.TaskState.working, types.TaskState.input_required
    refusal = errors.ServerError(types.InvalidParamsError(message="No such order"))
else:
    from a2a.helpers.proto_helpers import new_task_from_user_message as new_task
    from google.protobuf.json_format import ParseDict

    card = ParseDict(CARD, types.AgentCard())
    WORKING, ASKING = types.TaskState.TASK_STATE_WORKING, types.TaskState.TASK_STATE_INPUT_REQUIRED
    refusal = errors.InvalidParamsError("No such order")


def text(words):
    return [types.Part(root=types.TextPart(text=words)) if LEGACY else types.Part(text=words)]


def note(event):
    with Path("events.log").open("a") as log:
        print(event, file=log)


class Sampler(AgentExecutor):
    async def execute(self, context, event_queue):
        task = context.current_task or new_task(context.message)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        word = getattr(task.history[0].parts[0], "root", task.history[0].parts[0]).text
        if word != "message":
            await event_queue.enqueue_event(task)
        await getattr(self, f"do_{word}")(context, updater)

    async def cancel(self, context, event_queue):
        note(f"cancel {context.current_task.id} {os.getpid()}")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def do_message(self, context, updater):
        await updater.event_queue.enqueue_event(updater.new_agent_message(text("Hello")))

    async def do_stream(self, context, updater):
        progress = updater.new_agent_message(text("Busy"), {"step": 1})
        await updater.update_status(WORKING, progress, metadata={"model": "m1"})
        for n in range(300):
            await updater.add_artifact(
                text(f"{n},"), "numbers", "Numbers", append=n > 0, last_chunk=n == 299
            )
        await updater.complete(updater.new_agent_message(text("Done")))
        await asyncio.sleep(0.01)
        note(f"tidied {context.task_id}")

    async def do_echo(self, context, updater):
        await updater.add_artifact(list(context.message.parts))
        await updater.complete()

    async def do_notes(self, context, updater):
        for words in ("Said ", "in passing"):
            await updater.start_work(updater.new_agent_message(text(words)))
        await updater.complete()

    async def do_whole(self, context, updater):
        task = new_task(context.message)
        task.status.state = types.TaskState.completed if LEGACY else "TASK_STATE_COMPLETED"
        task = type(task)(
            id=task.id,
            context_id=task.context_id,
            status=task.status,
            artifacts=[types.Artifact(artifact_id="all", parts=text("Whole"))],
        )
        await updater.event_queue.enqueue_event(task)

    async def do_ask(self, context, updater):
        task = context.current_task
        if task is None:
            await updater.add_artifact(text("Draft. "))
            question = updater.new_agent_message(text("Which city?"))
            await updater.update_status(ASKING, question, metadata={"draft": "kept"})
        else:
            assert task.status.state == ASKING
            assert len(task.history) == (3 if LEGACY else 1)
            await updater.add_artifact(text(f"{context.get_user_input()} {task.metadata['draft']}"))
            await updater.complete()

    async def do_login(self, context, updater):
        if context.current_task is None:
            await updater.requires_auth(updater.new_agent_message(text("Token?")))
        else:
            assert context.current_task.status.state not in (ASKING, WORKING)
            await updater.add_artifact(text(str(len(context.get_user_input()))))
            await updater.complete()

    async def do_elsewhere(self, context, updater):
        await updater.requires_auth(updater.new_agent_message(text("Sign in at the portal")))
        while not Path(context.task_id).exists():
            await asyncio.sleep(0.02)
        await updater.add_artifact(text("Signed in"))
        await updater.complete()

    async def do_hang(self, context, updater):
        note(f"hanging {context.task_id}")
        try:
            await asyncio.Event().wait()
        finally:
            note(f"stopped {context.task_id}")

    async def do_who(self, context, updater):
        seen = {
            "user": context.call_context.user.user_name,
            "context": context.context_id,
            "metadata": context.metadata,
            "extensions": sorted(context.requested_extensions),
        }
        await updater.add_artifact(text(json.dumps(seen)))

    async def do_thread(self, context, updater):
        await asyncio.to_thread(asyncio.run, self.do_echo(context, updater))

    async def do_refuse(self, context, updater):
        raise refusal

    async def do_crash(self, context, updater):
        raise ValueError("hunter2")

    async def do_exit(self, context, updater):
        raise SystemExit(1)

    async def do_nothing(self, context, updater):
        await updater.start_work()

    async def do_deep(self, context, updater):
        nested = {}
        for _ in range(31):
            nested = {"in": nested}
        await updater.add_artifact(text("x"), metadata=nested)
        await updater.complete()


agent = Agent.from_executor(Sampler(), card)
