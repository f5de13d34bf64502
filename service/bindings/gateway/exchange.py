"""One call over HTTP: what JSON-RPC and HTTP+JSON have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import closing
from typing import Any

from aiohttp import web
from google.protobuf.message import Message

from a2ad.core import codec
from a2ad.core.errors import A2AError, invalid, quoted
from a2ad.core.methods import LEGACY_VERSION, Method
from a2ad.core.validation import check_count

from ...api.call import Call
from ...auth.challenges import bearer_challenge
from ...memory import MemoryBudget, Reservation
from ...settings import Settings
from ...tasks.log import Event, Reply
from ...tasks.streams import EventStream
from ..dispatch import Dispatcher
from . import replies, sse
from .body import read_body

JSON = "application/json"
EXTENSION_HEADERS = ("A2A-Extensions", "X-A2A-Extensions")

Pieces = Sequence[bytes]
"""Left unjoined, so that a large one is not copied for each reader."""


class Exchange(ABC):
    """A subclass says how its binding writes requests, results, events and errors."""

    binding: str

    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: Settings,
        request: web.BaseRequest,
        headers: dict[str, str],
    ) -> None:
        """`headers` go on the response, whatever it turns out to be."""
        self.dispatcher = dispatcher
        self.settings = settings
        self.request = request
        self.headers = headers
        self.call = call_of(request, self.binding, dispatcher.memory)

    @abstractmethod
    def decode(self, body: bytes) -> tuple[Method, Message]: ...

    @abstractmethod
    def encode(self, result: Reply) -> Pieces: ...

    def media_type(self) -> str:
        return JSON

    @abstractmethod
    def refuse(self, error: A2AError) -> web.Response:
        """Answer with an error that came before any event."""

    @abstractmethod
    def frame(self, event: Event) -> Pieces: ...

    @abstractmethod
    def encode_error(self, error: A2AError) -> bytes: ...

    async def serve(self) -> web.StreamResponse:
        dispatcher, call, request = self.dispatcher, self.call, self.request
        stall_timeout = self.settings.http_stall_timeout
        try:
            # First, so that a stranger's body is never kept or parsed.
            await dispatcher.authenticate(call)
            result = await self._dispatch(
                await read_body(request, dispatcher.limits, stall_timeout, call.memory)
            )
        except A2AError as error:
            self.headers |= error_headers(error, dispatcher)
            return self.refuse(error)
        self._echo_extensions()
        if not isinstance(result, Reply):
            return await self._relay(result)
        pieces = self.encode(result)
        if not call.memory.holds_room:
            return self.respond(b"".join(pieces), 200, self.media_type())
        response = web.StreamResponse(headers=self.headers | {"Content-Type": self.media_type()})
        response.content_length = sum(map(len, pieces))
        await response.prepare(request)
        await replies.write(request, response, pieces, call.memory)
        return response

    def _dispatch(self, body: bytes) -> Awaitable[Reply | EventStream]:
        """Not a coroutine, which would keep the body for as long as the call lasts."""
        method, message = self.decode(body)
        dispatch = self.dispatcher.stream if method.streaming else self.dispatcher.call
        return dispatch(method, message, self.call)

    async def _relay(self, stream: EventStream) -> web.StreamResponse:
        request, keepalive = self.request, self.settings.sse_keepalive
        with closing(stream):
            response = web.StreamResponse(headers=self.headers | sse.HEADERS)
            await response.prepare(request)
            try:
                await sse.relay(stream, response, request, self.frame, keepalive, self.call.memory)
            except A2AError as error:
                await response.write(sse.error_frame(self.encode_error(error)))
        return response

    def json_of(self, reply: Reply) -> bytes:
        """Made once for all who are sent it."""
        rendered: bytes | None = reply.rendered.get(JSON)
        if rendered is None:
            if self.call.memory.holds_room:
                rendered = codec.encode_large(reply.message)
            else:
                rendered = codec.dumps(codec.to_json(reply.message))
            reply.rendered[JSON] = rendered
        return rendered

    def respond(self, body: bytes, status: int = 200, media_type: str = JSON) -> web.Response:
        self.headers["Content-Type"] = media_type
        return web.Response(body=body, status=status, headers=self.headers)

    def check_part_count(self, params: Any) -> None:
        """Ahead of validation, since decoding millions of parts takes seconds."""
        try:
            parts = params["message"]["parts"]
        except (KeyError, TypeError):
            return
        if isinstance(parts, list):
            check_count(len(parts), "message.parts", self.dispatcher.limits)

    def _echo_extensions(self) -> None:
        if self.call.extensions:
            for name in EXTENSION_HEADERS:
                if name in self.request.headers:
                    self.headers[name] = ",".join(self.call.extensions)


def set_from_path(message: Message, name: str, value: str) -> None:
    if (given := getattr(message, name)) and given != value:
        field = message.DESCRIPTOR.fields_by_name[name].json_name
        raise invalid(field, f"is {quoted(given)}, but the URL's path says {quoted(value)}")
    setattr(message, name, value)


def error_headers(error: A2AError, dispatcher: Dispatcher) -> dict[str, str]:
    if dispatcher.guard.takes_bearer_tokens and (challenge := bearer_challenge(error)):
        return {"WWW-Authenticate": challenge}
    if error.http_status in (429, 503):
        return {"Retry-After": str(math.ceil(error.retry_after or 1))}
    return {}


def requested_version(request: web.BaseRequest) -> str:
    """On HTTP, no version means 0.3."""
    named = request.headers.get("A2A-Version")
    if not named and request.rel_url.raw_query_string:
        named = next((v for k, v in request.query.items() if k.lower() == "a2a-version"), None)
    return named or LEGACY_VERSION


def call_of(request: web.BaseRequest, binding: str, budget: MemoryBudget) -> Call:
    headers: Mapping[str, str] = request.headers
    if named := [name for name in EXTENSION_HEADERS if name in headers]:
        headers = joined = request.headers.copy()
        joined.update({name: ",".join(joined.getall(name)) for name in named})
    version = requested_version(request)
    return Call(binding, headers, _Peer(request), Reservation(budget), requested_version=version)


class _Peer:
    __slots__ = ("_request",)

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request

    def address(self) -> str:
        # A dual-stack socket shows an IPv4 caller in IPv6 form.
        return (self._request.remote or "").removeprefix("::ffff:")

    def certificate(self) -> bytes | None:
        tls = self._request.get_extra_info("ssl_object")
        return tls.getpeercert(binary_form=True) if tls else None

    def chain(self) -> str:
        tls = self._request.get_extra_info("ssl_object")
        # The method is public only from Python 3.13.
        sent = tls._sslobj.get_unverified_chain() if tls else None
        return "".join(certificate.public_bytes() for certificate in sent or ())

    def query(self, name: str) -> str | None:
        return self._request.query.get(name)
