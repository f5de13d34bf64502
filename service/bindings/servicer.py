"""The gRPC binding of every method: parse, call the dispatcher, serialise."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message

from a2ad.core import wire
from a2ad.core.errors import A2AError
from a2ad.core.extensions import FIRST_EVENT_ID
from a2ad.core.methods import GRPC, METHODS, SERVICE, Method

from ..api.call import Call
from ..memory import SMALL, MemoryBudget, Reservation
from ..runtime.scheduler import shutting_down
from ..tasks.log import Reply
from .dispatch import Dispatcher
from .grpc_transfers import Context, Transfer, Transfers, abort

_EXTENSIONS = "a2a-extensions"
# grpcio's queue counts as empty after this many pauses of a millisecond that brought no call.
_QUIET_PAUSES = 10
_MOST_SECONDS_TO_EMPTY = 1


class Servicer:
    """Handlers take and give bytes: events are already serialised, and a request that does not
    parse gets INVALID_ARGUMENT rather than grpcio's own INTERNAL. They read the request as a
    stream of one, or grpcio would wait for it for ever, and before authentication."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.transfers = Transfers(dispatcher.memory, dispatcher.limits.request_bytes)
        self._refusing: asyncio.Event | None = None
        self._quiet_pauses = 0

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.stream_stream_rpc_method_handler(self._streaming(method))
            if method.streaming
            else grpc.stream_unary_rpc_method_handler(self._unary(method))
            for name, method in METHODS.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def empty_queue(self) -> None:
        """For just before the server stops, when grpcio would cancel the calls in its queue.

        Clients retry only UNAVAILABLE, so those calls are taken up, to be refused with that. The
        refusals wait until this has returned, or their callers would fill the queue again.
        """
        self._refusing = asyncio.Event()
        until = time.monotonic() + _MOST_SECONDS_TO_EMPTY
        while self._quiet_pauses < _QUIET_PAUSES and time.monotonic() < until:
            self._quiet_pauses += 1
            await asyncio.sleep(0.001)
        self._refusing.set()

    def _unary(self, method: Method) -> Callable[[object, Context], Awaitable[bytes]]:
        dispatcher = self._dispatcher

        async def handle(_: object, context: Context) -> bytes:
            call = _call_of(context, dispatcher.memory)
            transfer = Transfer(context, call.memory)
            try:
                await dispatcher.authenticate(call)
                reply = await dispatcher.call(method, await self._read(method, transfer), call)
            except A2AError as error:
                await abort(context, error)
            if call.extensions:
                await _send_headers(context, call)
            if not call.memory.holds_room:
                return reply.message.SerializeToString()
            self.transfers.watch_reply(transfer, len(encoded := _encoded(reply)))
            return encoded

        return handle

    def _streaming(self, method: Method) -> Callable[[object, Context], Awaitable[None]]:
        dispatcher = self._dispatcher

        async def handle(_: object, context: Context) -> None:
            call = _call_of(context, dispatcher.memory)
            transfer = Transfer(context, call.memory)
            try:
                await dispatcher.authenticate(call)
                opening = dispatcher.stream(method, await self._read(method, transfer), call)
                with closing(await opening) as stream:
                    await _send_headers(context, call, (FIRST_EVENT_ID, str(stream.first_seq)))
                    while batch := await stream.next_batch():
                        await self.transfers.write(transfer, batch)
                        del batch  # It may be large, and the next long in coming.
            except A2AError as error:
                await abort(context, error)

        return handle

    async def _read(self, method: Method, transfer: Transfer) -> Message:
        if self._refusing:
            self._quiet_pauses = 0
            await self._refusing.wait()
            raise shutting_down()
        request = await self.transfers.read(transfer)
        try:
            if len(request) > SMALL:
                transfer.memory.unwatch()
                values = wire.count_items(method.request, request, self._dispatcher.limits)
                await transfer.memory.reserve_received(len(request), values)
            else:
                transfer.memory.release()
            return wire.parse(method.request, request)
        finally:
            del request  # An error's traceback may keep this frame.


def _encoded(reply: Reply) -> bytes:
    """Made once for all who are sent it."""
    if GRPC not in reply.rendered:
        reply.rendered[GRPC] = reply.message.SerializeToString()
    encoded: bytes = reply.rendered[GRPC]
    return encoded


class _Peer:
    __slots__ = ("_context",)

    def __init__(self, context: Context) -> None:
        self._context = context

    def address(self) -> str:
        # Such as ipv4:127.0.0.1:50000 or ipv6:%5B::1%5D:50000.
        return unquote(self._context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")

    def certificate(self) -> bytes | None:
        for pem in self._context.auth_context().get("x509_pem_cert", ()):
            return ssl.PEM_cert_to_DER_cert(pem.decode())
        return None

    def chain(self) -> str:
        return b"".join(self._context.auth_context().get("x509_pem_cert_chain", ())).decode()

    def query(self, name: str) -> None:
        return None


def _call_of(context: Context, budget: MemoryBudget) -> Call:
    headers: dict[str, str] = {}
    for name, value in context.invocation_metadata() or ():
        if isinstance(value, str):
            headers[name] = f"{headers[name]},{value}" if name in headers else value
    # The service's name already says 1.0, so here a missing version does not mean 0.3.
    version = headers.get("a2a-version") or None
    return Call(GRPC, headers, _Peer(context), Reservation(budget, True), requested_version=version)


async def _send_headers(context: Context, call: Call, *headers: tuple[str, str]) -> None:
    echo = ((_EXTENSIONS, ",".join(call.extensions)),) if call.extensions else ()
    # Some clients look for the echo only in the trailers.
    context.set_trailing_metadata(echo)
    await context.send_initial_metadata(headers + echo)
