"""Servers in the test's own process."""

from contextlib import asynccontextmanager

from a2ad import Server


@asynccontextmanager
async def local_server(*agents, **settings):
    async with Server(*agents, **{"port": 0, "grpc_port": 0, "grace": 0, **settings}) as server:
        yield server


async def crash(server):
    """Stop without draining, which leaves the store as a kill would."""
    server.dispatcher.serving = False
    await server.engine.close()
    await server.stop()
