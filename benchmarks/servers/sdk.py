"""The official SDK's server on all three bindings, set up for speed."""

import resource
import socket

import uvicorn
import uvloop
from a2a.server import cluster, routes, tasks
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette

from .executor import CARD, Executor
from .imitation import announce, grpc_server, read_flags


async def open_store(location, in_cluster):
    """The request handler's keywords."""
    if location == "memory":
        return {"task_store": tasks.InMemoryTaskStore()}
    if location.startswith("postgresql:"):
        url = location.replace("postgresql:", "postgresql+asyncpg:")
        engine = create_async_engine(url, pool_size=32, max_overflow=0)
    else:
        engine = create_async_engine(f"sqlite+aiosqlite:///{location}", pool_size=5, max_overflow=0)

        @event.listens_for(engine.sync_engine, "connect")
        def use_wal(connection, _):
            connection.cursor().execute("PRAGMA journal_mode=WAL")

    if in_cluster:
        parts = {
            "task_store": cluster.VersionedDatabaseTaskStore(engine),
            "event_stream": cluster.DatabaseTaskEventStream(engine),
        }
    else:
        parts = {"task_store": tasks.DatabaseTaskStore(engine)}
    for part in parts.values():
        await part.initialize()
    return parts


async def serve(flags):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    store = await open_store(flags.store, flags.cluster)
    handler = DefaultRequestHandler(Executor(flags.skill), agent_card=CARD, **store)

    server, grpc_address = grpc_server()
    add_A2AServiceServicer_to_server(GrpcHandler(handler), server)
    await server.start()

    jsonrpc = routes.create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    app = Starlette(routes=[*jsonrpc, *routes.create_rest_routes(handler)])
    config = uvicorn.Config(
        app, http="httptools", access_log=False, log_level="warning", timeout_keep_alive=600
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=config.backlog)
    announce(grpc_address, f"http://127.0.0.1:{listener.getsockname()[1]}")
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    uvloop.run(serve(read_flags()))
