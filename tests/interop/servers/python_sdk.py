"""The agent of tests/client/sample_agent.py on the official Python SDK 1.x. Prints its URL."""

import asyncio
import socket

import grpc
import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import a2a_pb2 as pb
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from starlette.applications import Starlette


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        message, text = context.message, context.get_user_input()
        skill = dict(message.metadata).get("skillId", "echo")

        def say(words):
            return task.new_agent_message([pb.Part(text=words)])

        if context.current_task:
            await task.start_work()
            await task.add_artifact([pb.Part(text=f"Hello, {text}")], name="greeting")
            return await task.complete()
        if skill == "direct":
            reply = say(text.upper())
            reply.ClearField("task_id")
            return await event_queue.enqueue_event(reply)
        status = pb.TaskStatus(state=pb.TASK_STATE_SUBMITTED)
        await event_queue.enqueue_event(
            pb.Task(id=task.task_id, context_id=task.context_id, status=status, history=[message])
        )
        await task.start_work()
        if skill == "greet":
            await task.add_artifact([pb.Part(text="One moment")], name="preamble")
            return await task.requires_input(say("Your name?"))
        if skill == "fail":
            return await task.failed(say(text))
        if skill == "crash":
            raise RuntimeError(text)
        if skill == "hang":
            await asyncio.sleep(100)
        if skill == "count":
            for n in range(int(text)):
                await task.add_artifact([pb.Part(text=f"{n} ")], "n", "numbers", append=n > 0)
                await asyncio.sleep(0.002)
        else:
            await task.add_artifact(list(message.parts), name="echo")
        return await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    rpc = grpc.aio.server()
    grpc_address = f"127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
    places = {"GRPC": grpc_address, "JSONRPC": f"{url}/rpc", "HTTP+JSON": url}
    skills = ("echo", "count", "greet", "fail", "crash", "hang", "direct")
    card = pb.AgentCard(
        name="Sample",
        description="Does small things.",
        version="1",
        capabilities={"streaming": True, "push_notifications": True},
        skills=[{"id": s, "name": s, "description": s, "tags": [s]} for s in skills],
        supported_interfaces=[
            {"url": place, "protocol_binding": binding, "protocol_version": "1.0"}
            for binding, place in places.items()
        ],
    )
    handler = DefaultRequestHandler(
        Executor(),
        InMemoryTaskStore(),
        card,
        push_config_store=InMemoryPushNotificationConfigStore(),
    )
    add_A2AServiceServicer_to_server(GrpcHandler(handler), rpc)
    await rpc.start()
    routes = create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/rpc")
    app = Starlette(routes=routes + create_rest_routes(handler))
    print(url, flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="critical")).serve([listener])


asyncio.run(main())
