"""The connection to an MCP server, made again whenever it is lost."""

import asyncio
import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from mcp.types import (
    PARSE_ERROR,
    CallToolResult,
    ErrorData,
    JSONRPCError,
    JSONRPCResponse,
    jsonrpc_message_adapter,
)
from pydantic import ValidationError

from a2ad.client import addresses
from a2ad.client.credentials import bearer
from a2ad.client.retry import Backoff
from a2ad.core.errors import A2AError, SetupError

from ..api.outcomes import Failed
from ..api.skill import json_path
from ..settings.mcp import MCPSettings

log = logging.getLogger("a2ad.adapters")

# A command such as `npx` or `uvx` may have to download the server first.
_SECONDS_TO_START = 120
_SECONDS_TO_COME_BACK = 30
_SECONDS_TO_CLOSE = 10
_LONGEST_PAUSE = 5
_SECONDS_BETWEEN_PINGS = 30
# Long, since a server that runs a tool on its only thread answers no ping meanwhile.
_LONGEST_SILENCE = 600
# Only what is surely a reply's own id counts: servers also print logs and data among their replies.
_VERSION, _ID = r'"jsonrpc": ?"2\.0"', r'"id": ?(\d{1,18})'
_REPLY_START = re.compile(rf"\{{(?=.*{_VERSION})(?:{_VERSION}, ?)?{_ID},")
_REPLY_END = re.compile(rf"{_VERSION}, ?{_ID}\}}\s*$")


class _Liveness:
    """Tells a server that hangs from a tool that is slow, whose server still answers pings."""

    def __init__(self, longest_silence: float) -> None:
        self._longest_silence = longest_silence
        self._calls = 0
        self._silent_since: float | None = None
        """None while nothing is expected. A call that is given up on leaves it as it is."""

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._calls += 1
        self._silent_since = self._silent_since or time.monotonic()
        with self._expecting_reply():
            try:
                yield
            finally:
                self._calls -= 1

    @contextmanager
    def _expecting_reply(self) -> Iterator[None]:
        """An error is a reply too, such as that the latest versions of MCP have no ping."""
        try:
            yield
        except (ConnectionClosedError, SessionNotFoundError):
            raise
        except Exception:
            self.note_life()
            raise
        self.note_life()

    def note_life(self) -> None:
        self._silent_since = time.monotonic() if self._calls else None

    async def watch(self, client: Client, lost: asyncio.Event) -> str:
        """Returns, with the cause, once the connection is lost or the server has hung."""
        self._silent_since, ping = None, None
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(lost.wait(), _SECONDS_BETWEEN_PINGS)
                    return "it closed the connection"
                if self._silent_since is None:
                    continue
                if time.monotonic() - self._silent_since > self._longest_silence:
                    return f"it has answered nothing for {self._longest_silence:g} s"
                if ping is None or ping.done():
                    ping = asyncio.create_task(self._ping(client))
        finally:
            if ping:
                ping.cancel()

    async def _ping(self, client: Client) -> None:
        with suppress(MCPError, ValueError), self._expecting_reply():
            await client.session.send_ping()


class MCPLink:
    def __init__(self, settings: MCPSettings, folder: Path | None) -> None:
        self._target = _read_target(settings, folder)
        self._token = settings.mcp_token and settings.mcp_token.get_secret_value()
        self._client: Client | None = None
        self._up = asyncio.Event()
        self._lost = asyncio.Event()
        self._liveness = _Liveness(max(_LONGEST_SILENCE, settings.mcp_timeout or 0))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Client]:
        """Yields the first connection. Raises SetupError if there is none."""
        first: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        keeper = asyncio.create_task(self._keep_connected(first))
        try:
            yield await first
        finally:
            keeper.cancel()
            await asyncio.gather(keeper, return_exceptions=True)

    async def call(
        self, tool: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            self._liveness.note_life()
            await on_progress(progress, total, message)

        for _ in range(2):
            client = await self._connected()
            try:
                with self._liveness.calling():
                    return await client.call_tool(tool, arguments, progress_callback=report)
            except SessionNotFoundError:
                # The server has restarted and refused the call, so it is safe to repeat.
                self._drop(client)
            except ConnectionClosedError:
                break
        raise Failed("The tool's server stopped during the call; some of its work may be done")

    async def _connected(self) -> Client:
        try:
            async with asyncio.timeout(_SECONDS_TO_COME_BACK):
                while self._client is None:
                    await self._up.wait()
        except TimeoutError:
            raise Failed("The tool's server is down, so the tool was not called") from None
        return self._client

    def _drop(self, client: Client | None) -> None:
        if client is self._client:
            self._client = None
            self._up.clear()
            self._lost.set()

    async def _keep_connected(self, first: "asyncio.Future[Client]") -> None:
        # One task makes and ends each connection, as the SDK's cancel scopes demand.
        pauses, loop = Backoff(_LONGEST_PAUSE), asyncio.get_running_loop()
        while True:
            began, cause = loop.time(), ""
            self._lost.clear()
            try:
                async with (
                    asyncio.timeout(_SECONDS_TO_START) as limit,
                    Client(self._transport()) as client,
                ):
                    limit.reschedule(None)
                    self._client = client
                    self._up.set()
                    if not first.done():
                        first.set_result(client)
                    cause = await self._liveness.watch(client, self._lost)
                    self._drop(client)
                    # A server that hangs does not answer the end of its session either.
                    limit.reschedule(loop.time() + _SECONDS_TO_CLOSE)
            except Exception as error:
                cause = cause or describe(error)
            self._drop(self._client)
            if not first.done():
                first.set_exception(SetupError(f"--mcp: the server did not start: {cause}"))
                return
            log.warning("Connecting to the MCP server again: %s", cause)
            if loop.time() - began > _LONGEST_PAUSE:
                pauses = Backoff(_LONGEST_PAUSE)
            await asyncio.sleep(pauses.next_delay())

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """The SDK's own, but telling of its end: a server that dies when idle fails no call."""
        async with AsyncExitStack() as stack:
            if isinstance(self._target, str):
                # It would log each request's URL, whose query may hold a key.
                logging.getLogger("httpx2").setLevel(logging.WARNING)
                http = httpx2.AsyncClient(
                    headers=bearer(self._token) if self._token else None,
                    timeout=httpx2.Timeout(30, read=None, pool=None),
                    limits=httpx2.Limits(max_connections=None),
                )
                transport = streamable_http_client(
                    self._target,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=None,
                    keep_open_on_network_error=True,
                )
            else:
                transport = stdio_client(self._target, sys.__stderr__ or sys.stderr)
            incoming, outgoing = await stack.enter_async_context(transport)
            relay, relayed = anyio.create_memory_object_stream[Any]()

            async def pass_on() -> None:
                with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await relay.send(_recovered(message))
                    self._drop(self._client)

            passing = asyncio.create_task(pass_on())
            stack.callback(passing.cancel)
            yield relayed, outgoing


def _read_target(settings: MCPSettings, folder: Path | None) -> str | StdioServerParameters:
    target = (settings.mcp or "").strip()
    if target.lower().startswith(("http://", "https://")):
        if settings.mcp_env:
            raise SetupError("--mcp-env is for a command, and --mcp is a URL")
        try:
            url = addresses.parse(target)
        except A2AError as error:
            raise SetupError(f"--mcp: {error}") from None
        if settings.mcp_token and not addresses.is_private(url):
            raise SetupError("--mcp-token would go in clear text: give --mcp an https:// URL")
        return target
    if settings.mcp_token:
        raise SetupError("--mcp-token is for a URL; give a command its secrets with --mcp-env")
    try:
        command, *arguments = shlex.split(target)
    except ValueError as error:
        raise SetupError(f"--mcp is not a command: {error}") from None
    for name in settings.mcp_env:
        if name not in os.environ:
            raise SetupError(f"--mcp-env takes names, and {name.partition('=')[0]} is not set")
    return StdioServerParameters(
        command=os.path.expanduser(command),  # noqa: PTH111
        args=arguments,
        cwd=folder,
        env={name: os.environ[name] for name in settings.mcp_env},
    )


def _recovered(message: SessionMessage | Exception) -> SessionMessage | Exception:
    """The SDK drops a line that it cannot read. If it is a reply, its call would wait for ever."""
    for fault in message.errors() if isinstance(message, ValidationError) else ():
        match fault:
            case {"type": "json_invalid", "input": str() as line}:
                return _reply_in(line) or message
            case {"loc": (_, "method"), "input": {"jsonrpc": _, "id": int() as call_id}}:
                return _malformed_reply(call_id)
    return message


def _reply_in(line: str) -> SessionMessage | None:
    """It may follow something printed without a newline, or be nested past the SDK's 200 levels."""
    with suppress(ValueError, RecursionError):
        read = jsonrpc_message_adapter.validate_python(json.loads(line[line.index('{"') :]))
        return SessionMessage(read) if isinstance(read, JSONRPCResponse | JSONRPCError) else None
    found = _REPLY_START.match(line) or _REPLY_END.search(line)
    return _malformed_reply(int(found[1])) if found else None


def _malformed_reply(call_id: int) -> SessionMessage:
    error = ErrorData(code=PARSE_ERROR, message="the reply is not JSON-RPC")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=call_id, error=error))


def describe(error: BaseException) -> str:
    """In one line."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"no answer in {_SECONDS_TO_START} s"
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{error.title}{json_path(fault['loc'])}: {fault['msg']}"
    return " ".join(str(error).split()) or type(error).__name__
