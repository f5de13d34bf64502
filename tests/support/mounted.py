"""Agents mounted in a Starlette app, which uvicorn serves in the test's own process."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from a2ad import ASGIApp
from tests.support.waiting import eventually


def asgi_app(*agents, **settings):
    return ASGIApp(*agents, **{"grpc_port": 0, "grace": 0, "audit_log": os.devnull} | settings)


def free_listener():
    listener = socket.create_server(("127.0.0.1", 0))
    # asyncio sets this only on sockets that name their protocol, which this one does not.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def hosting(app, listener=None, **options):
    """Gives the app's URL."""
    config = uvicorn.Config(app, log_config=None, ws="none", **{"access_log": False} | options)
    host = uvicorn.Server(config)
    host.capture_signals = nullcontext
    with listener or free_listener() as listener:
        serving = asyncio.create_task(host.serve([listener]))
        await eventually(lambda: host.started or serving.done())
        try:
            yield url_of(listener)
        finally:
            host.should_exit = True
            for connection in list(host.server_state.connections):
                connection.transport.abort()
            await serving


@asynccontextmanager
async def mounted_server(*agents, middleware=(), **settings):
    """In place of `local_server`. Its `url` ends in /a2a."""
    a2a = asgi_app(*agents, **settings)
    app = Starlette(routes=[Mount("/a2a", a2a)], middleware=middleware, lifespan=a2a.lifespan)
    async with hosting(app) as url:
        yield _At(a2a, f"{url}/a2a")


class _At:
    """An ASGIApp with no `public_url` does not know its own."""

    def __init__(self, a2a, url):
        self._a2a, self.url = a2a, url

    def __getattr__(self, name):
        return getattr(self._a2a, name)
