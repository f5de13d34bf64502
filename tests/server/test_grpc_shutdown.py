"""What stock gRPC callers get from a server that stops under load."""

import asyncio

import grpc

from a2ad import Agent
from a2ad.generated import a2a_pb2 as pb
from a2ad.generated.a2a_pb2_grpc import A2AServiceStub


async def test_calls_that_are_still_queued_get_a_code_that_clients_retry(serve):
    agent = Agent("Subject", "Stops.")
    agent.skill(lambda run: "", id="work")
    server = await serve(agent)
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:
        await channel.channel_ready()
        calls = [A2AServiceStub(channel).GetTask(pb.GetTaskRequest(id="x")) for _ in range(300)]
        await calls[0].code()
        await server.stop()
        codes = set(await asyncio.gather(*(call.code() for call in calls)))
    assert codes <= {grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE}
