"""The same agents, as the official SDK has them written."""

from a2a import types as pb
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from google.protobuf.json_format import MessageToDict, ParseDict

from benchmarks.servers import work

CARD = pb.AgentCard(
    name="Bench",
    description="Does little, so that the server is what is measured.",
    version="1.0.0",
    capabilities={"streaming": True},
    supported_interfaces=[{"url": "/", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}],
    default_input_modes=["*/*"],
    default_output_modes=["*/*"],
    skills=[{"id": "work", "name": "Work", "description": "Works.", "tags": ["work"]}],
)


class Executor(AgentExecutor):
    def __init__(self, skill):
        self._chunks = work.CHUNKED.get(skill)
        self._skill = self._write if self._chunks else getattr(self, f"_{skill}")

    async def execute(self, context, event_queue):
        ids = {"id": context.task_id, "context_id": context.context_id}
        if not context.current_task:
            submitted = pb.TaskStatus(state=pb.TaskState.TASK_STATE_SUBMITTED)
            task = pb.Task(**ids, status=submitted, history=[context.message])
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, *ids.values())
        await updater.start_work()
        if question := await self._skill(context, updater):
            await updater.requires_input(updater.new_agent_message([pb.Part(text=question)]))
        else:
            await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def _shout(self, context, updater):
        await updater.add_artifact([pb.Part(text=context.get_user_input().upper())])

    async def _echo(self, context, updater):
        part = context.message.parts[0]
        if part.HasField("data"):
            part = ParseDict({"data": {"echoed": MessageToDict(part.data)}}, pb.Part())
        await updater.add_artifact([part])

    async def _write(self, context, updater):
        append = False
        async for chunk in self._chunks(context.get_user_input()):
            await updater.add_artifact([pb.Part(text=chunk)], "result", append=append)
            append = True

    async def _converse(self, context, updater):
        text = context.get_user_input()
        return work.question(int(text) + 1 if text.isdigit() else 1, text)
