"""A server whose HTTP bindings are an ASGI app, to be mounted in another."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web

from a2ad.core.addresses import host_and_port, is_loopback, literal
from a2ad.core.errors import A2AError, InternalError, PermissionDenied, SetupError

from . import forks
from .api.agent import Agent
from .auth.guard import Guard
from .bindings.addresses import Addresses, MountedAddresses, mount_of_call
from .bindings.card import has_extended_card
from .bindings.gateway.app import Gateway, error_response
from .bindings.gateway.asgi import AsgiCall, Receive, Scope, Send
from .runtime.scheduler import shutting_down
from .server import Server
from .settings import Settings
from .telemetry import host_logs

log = logging.getLogger("a2ad.gateway")

_NOT_STARTED = (
    "This a2ad.ASGIApp has not been started, as a mounted app gets no lifespan events: give the "
    "host app lifespan=a2a.lifespan, or put `async with a2a:` in its own lifespan"
)
_GIVE_URL = 'give the ASGIApp its whole URL, as in public_url="http://127.0.0.1:8000/a2a"'
_SECONDS_FOR_CALLS_TO_END = 1


class ASGIApp(Server):
    """Serves agents inside a FastAPI or Starlette app, with gRPC on a port of its own.

        a2a = ASGIApp(agent)
        app = FastAPI(lifespan=a2a.lifespan)
        app.mount("/a2a", a2a)

    The keywords are those of Settings. With `grpc=False` it opens no port.
    """

    _is_mounted = True

    def __init__(self, *agents: Agent, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(*agents, settings=settings, **values)
        host_logs.filter_access_logs(self.settings.api_key_query)
        self._was_started = False
        self._gateway: Gateway | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._host_ports: set[int] = set()
        """The host app's ports at which calls have arrived."""

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For a host app that has no lifespan of its own."""
        async with self:
            yield

    # Starting and stopping

    async def start(self) -> None:
        if self._gateway:
            raise SetupError("this ASGIApp is running already: start it in one lifespan only")
        await super().start()

    def _take_ports(self, guard: Guard, parts: AsyncExitStack, ports: AsyncExitStack) -> Addresses:
        # Only now are the agents of a config file known.
        if not self.settings.public_url:
            if self.settings.signing_keys:
                raise SetupError(f"a card's address must be known to be signed: {_GIVE_URL}")
            if self.settings.grpc and any(map(has_extended_card, self.agents.values())):
                raise SetupError(f"over gRPC, the extended card has no address: {_GIVE_URL}")
        parts.enter_context(forks.withhold_port(None))
        return MountedAddresses(self.settings, "http", 0, self._take_grpc_port(guard, parts, ports))

    async def _serve_http(self, gateway: Gateway, guard: Guard, ports: AsyncExitStack) -> None:
        self._gateway, self._was_started = gateway, True
        self._host_ports.clear()
        ports.push_async_callback(self._end_calls)

    async def _end_calls(self) -> None:
        self._gateway = None
        if self._calls:
            _, late = await asyncio.wait(self._calls, timeout=_SECONDS_FOR_CALLS_TO_END)
            for call in late:
                call.cancel()

    def _callback_url(self, tenant: str, token: str) -> str:
        if not self.settings.public_url:
            raise RuntimeError(f"a callback has no address: {_GIVE_URL}")
        return super()._callback_url(tenant, token)

    # ASGI

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._follow_lifespan(receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        was_started = self._was_started
        call = AsgiCall(scope, receive, send, self.settings.http_stall_timeout)
        self._calls.add(task := call.start(lambda request: self._handle(request, scope)))
        task.add_done_callback(self._calls.discard)
        await call.wait()
        if not was_started:
            raise SetupError(_NOT_STARTED)  # For the host's log, and for its tests.
        return None

    async def _handle(self, request: web.BaseRequest, scope: Scope) -> web.StreamResponse:
        address, port = scope.get("server") or ("", 0)
        try:
            if not self._gateway:
                raise shutting_down() if self._was_started else InternalError(_NOT_STARTED)
            self._check_arrival(address)
        except A2AError as error:
            return error_response(error, {})
        path = scope.get("root_path", "").rstrip("/")
        # Without a socket's address, some servers give what the caller wrote in Host.
        if literal(address) and port not in self._host_ports:
            self._note_first_call(port, path)
        mount_of_call.set((request.scheme, host_and_port(address, port), quote(path)))
        return await self._gateway.handle(request)

    def _check_arrival(self, address: str) -> None:
        """What is safe without credentials was judged by `host`, which the host app never saw."""
        if is_loopback(self.settings.host) and literal(address) and not is_loopback(address):
            raise PermissionDenied(
                "This agent is served only on loopback: to serve the network, "
                'give its ASGIApp host="0.0.0.0" and a way to authenticate callers'
            )

    def _note_first_call(self, port: int, path: str) -> None:
        self._host_ports.add(port)
        self._parts.enter_context(forks.withhold_port(port))
        url = self.settings.public_url
        if url and not unquote(urlsplit(url).path).endswith(path):
            log.warning("a2ad is mounted at %r, but its public_url, %s, ends otherwise", path, url)

    async def _follow_lifespan(self, receive: Receive, send: Send) -> None:
        """For when it is the whole app."""
        await receive()
        stage = "startup"
        try:
            async with self:
                await send({"type": "lifespan.startup.complete"})
                await receive()
                stage = "shutdown"
        except Exception as error:
            # A server takes an exception to mean that the app has no lifespan, and serves on.
            said = str(error) if isinstance(error, SetupError) else traceback.format_exc()
            await send({"type": f"lifespan.{stage}.failed", "message": said})
        else:
            await send({"type": "lifespan.shutdown.complete"})
