"""Runs the gateway's handler on one request of an ASGI server.

The gateway is written for aiohttp's requests and responses. Here it gets just those, over ASGI's
`receive` and `send` in place of a socket, and so needs to know nothing of ASGI.
"""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import quote, unquote

from aiohttp import HttpVersion11, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from .connections import Handler

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_LEFT_TO_THE_SERVER = {"connection", "date", "server", "transfer-encoding"}
# As nginx logs it. Nobody receives it, but middleware takes a missing response for a fault.
_CALLER_LEFT = 499


class AsgiCall:
    """One request and its response. To the gateway, it is also the connection's transport."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, stall_timeout: float) -> None:
        """A caller that reads nothing for `stall_timeout` seconds is dropped."""
        self._scope = scope
        self._body = _Body(receive, self._caller_left)
        self._writer = _Writer(send, stall_timeout, self.abort, self._caller_left)
        self._has_left = False

    def start(self, handler: Handler) -> "asyncio.Task[None]":
        # Its own task, since a disconnect cancels it, and its end releases its memory.
        # Not `create_task`, which an application's eager task factory would run at once.
        self._task = asyncio.Task(self._respond(handler))
        return self._task

    async def wait(self) -> None:
        """Raises unless the response is whole or its caller gone, so the server cuts it off."""
        watch = asyncio.create_task(self._body.watch_for_disconnect())
        try:
            await asyncio.wait([self._task])
        finally:
            watch.cancel()
            self._task.cancel()
        if not self._task.cancelled():
            self._task.result()
        elif not (self._has_left or self._writer.has_ended):
            raise ConnectionAbortedError(
                "a2ad has dropped this call: its caller reads too slowly, or the server has stopped"
            )
        elif not self._writer.has_started:
            await self._writer.write_headers(f"HTTP/1.1 {_CALLER_LEFT}", CIMultiDict())
            await self._writer.write_eof()

    async def _respond(self, handler: Handler) -> None:
        request = self._request()
        response = await handler(request)
        await response.prepare(request)
        await response.write_eof()

    def _request(self) -> web.BaseRequest:
        scope = self._scope
        raw_headers = tuple((name, value) for name, value in scope["headers"])
        headers = CIMultiDict((_text(name), _text(value)) for name, value in raw_headers)
        path, query = _path_below_mount(scope), _text(scope.get("query_string", b""))
        url = URL.build(path=path, query_string=query, encoded=True)
        message = RawRequestMessage(
            method=scope["method"],
            path=url.raw_path_qs,
            version=HttpVersion11,
            headers=CIMultiDictProxy(headers),
            raw_headers=raw_headers,
            should_close=False,
            compression=None,
            upgrade=False,
            chunked=False,
            url=url,
        )
        protocol = SimpleNamespace(
            transport=self,
            ssl_context=None,
            peername=scope.get("client"),
            sockname=scope.get("server"),
        )
        return web.BaseRequest(
            message,
            cast(Any, self._body),
            cast(Any, protocol),
            self._writer,
            self._task,
            self._task.get_loop(),
            scheme=scope.get("scheme", "http"),
        )

    def _caller_left(self) -> None:
        self._has_left = True
        self.abort()

    # As a transport

    def abort(self) -> None:
        self._task.cancel()

    def write(self, data: bytes) -> None:
        """Only ever 100 Continue, which an ASGI server sends when the body is first asked for."""

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return default


class _Body:
    """Asks for each piece only when the gateway does: after authentication, and with room."""

    def __init__(self, receive: Receive, on_disconnect: Callable[[], None]) -> None:
        self._receive = receive
        self._on_disconnect = on_disconnect
        self._is_read = asyncio.Event()

    async def readany(self) -> bytes:
        while not self.at_eof():
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._on_disconnect()
                raise asyncio.CancelledError
            if not message.get("more_body"):
                self._is_read.set()
            if piece := message.get("body"):
                return bytes(piece)
        return b""

    def at_eof(self) -> bool:
        return self._is_read.is_set()

    is_eof = at_eof

    def read_nowait(self) -> bytes:
        return b""

    def set_read_chunk_size(self, size: int) -> None:
        """The ASGI server chooses it."""

    async def watch_for_disconnect(self) -> None:
        await self._is_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._on_disconnect()


class _Writer(AbstractStreamWriter):
    def __init__(
        self,
        send: Send,
        stall_timeout: float,
        on_stall: Callable[[], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._send = send
        self._stall_timeout = stall_timeout
        self._on_stall = on_stall
        self._on_disconnect = on_disconnect
        self.has_started = self.has_ended = False

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        self.has_started = True
        pairs = ((name.lower(), value) for name, value in headers.items())
        kept = [(_raw(name), _raw(v)) for name, v in pairs if name not in _LEFT_TO_THE_SERVER]
        await self._put(
            type="http.response.start", status=int(status_line.split()[1]), headers=kept
        )

    async def write(self, chunk: bytes | bytearray | memoryview) -> None:
        await self._put(type="http.response.body", body=bytes(chunk), more_body=True)

    async def write_eof(self, chunk: bytes = b"") -> None:
        await self._put(type="http.response.body", body=bytes(chunk), more_body=False)
        self.has_ended = True

    async def _put(self, **message: Any) -> None:
        stall = asyncio.get_running_loop().call_later(self._stall_timeout, self._on_stall)
        try:
            await self._send(message)
        except OSError:  # Some servers say so of a closed connection, and others say nothing.
            self._on_disconnect()
        finally:
            stall.cancel()

    async def drain(self) -> None:
        """`send` has waited already."""

    def enable_chunking(self) -> None:
        """The ASGI server frames the body."""

    def enable_compression(self, encoding: str = "deflate", strategy: int | None = None) -> None:
        raise NotImplementedError("compression is for the host app's middleware")


def _path_below_mount(scope: Scope) -> str:
    """Still percent-encoded, since an id may have a slash in it."""
    path = _text(scope.get("raw_path") or b"").partition("?")[0]
    if unquote(path) != scope["path"]:  # Middleware has rewritten it, or the server gave none.
        path = quote(scope["path"], safe="/:")
    root = scope.get("root_path", "").rstrip("/")
    # Servers differ in whether the path begins with the part of the root that a proxy removes.
    for mount in (root, root.removeprefix(scope.get("app_root_path", "").rstrip("/"))):
        segments, depth = path.split("/"), mount.count("/") + 1
        if unquote("/".join(segments[:depth])) == mount:
            return "/" + "/".join(segments[depth:])
    return path


def _text(raw: bytes) -> str:
    """As aiohttp's own parser reads it."""
    return raw.decode(errors="surrogateescape")


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
