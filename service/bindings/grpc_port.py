"""The gRPC port: the servicer, with health and reflection beside it."""

import asyncio
import math

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from a2ad.core.addresses import host_and_port
from a2ad.core.errors import SetupError
from a2ad.core.methods import SERVICE

from ..auth.sources import LONGEST_TOKEN
from ..settings import Settings
from .addresses import listen
from .dispatch import Dispatcher
from .reflection import add_reflection
from .servicer import Servicer

LIVENESS = "liveness"
"""The health service that stays SERVING while the server drains or its store is down."""

_OPTIONS = {
    "grpc.max_send_message_length": -1,
    # For all of a call's metadata. Between the two limits, grpcio would refuse calls at random.
    "grpc.max_metadata_size": 2 * LONGEST_TOKEN,
    "grpc.absolute_max_metadata_size": 2 * LONGEST_TOKEN,
    # Left to gauge the link, grpcio takes in 4 MiB or more of each request that nobody reads yet.
    # A request that is being read is given a further 1 MiB at a time.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 * 1024,
    "grpc.http2.max_frame_size": 2**20,
    # Our pings hold a silent stream open through TCP balancers, and find peers that have vanished.
    "grpc.keepalive_time_ms": 15_000,
    "grpc.keepalive_timeout_ms": 20_000,
    # grpcio waits this long instead for a ping of its own.
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # A mesh may ping as often as it likes.
    "grpc.http2.max_ping_strikes": 0,
    "grpc.server_handshake_timeout_ms": 10_000,
    # A connection with no call. Its client makes another when it needs one.
    "grpc.max_connection_idle_ms": 300_000,
    # By default grpcio cancels calls at random once a burst has a thousand waiting.
    "grpc.server.max_pending_requests": 20_000,
    "grpc.server.max_pending_requests_hard_limit": 40_000,
}


class GrpcPort:
    def __init__(self, settings: Settings, credentials: grpc.ServerCredentials | None) -> None:
        """Takes the port, so that a clash shows before any task is resumed."""
        shared = settings.workers > 1
        options = _OPTIONS | {
            "grpc.so_reuseport": int(shared),
            "grpc.max_receive_message_length": settings.max_request_bytes,
        }
        if age := settings.grpc_connection_age:
            # With no grace period named, grpcio lets the connection's calls run to their end. But
            # it closes the socket once the kernel has the last reply, and a frame that the caller
            # then sends resets the connection, with whatever is undelivered. So this is opt-in.
            options["grpc.max_connection_age_ms"] = min(math.ceil(age * 1000), 2**31 - 1)
        if not shared:
            # grpcio does not say why it cannot bind.
            listen(settings.host, settings.grpc_port, "grpc_port").close()
        self._server = server = grpc.aio.server(options=list(options.items()))
        address = host_and_port(settings.host, settings.grpc_port)
        try:
            self.port = (
                server.add_secure_port(address, credentials)
                if credentials
                else server.add_insecure_port(address)
            )
        except RuntimeError:
            raise SetupError(f"cannot serve gRPC on {address}: check --grpc-port") from None
        self._health = health.aio.HealthServicer()
        self._watches: list[asyncio.Task[None]] = []

    async def start(self, dispatcher: Dispatcher) -> None:
        server = self._server
        self._servicer = servicer = Servicer(dispatcher)
        servicer.add_to(server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        add_reflection(server, (SERVICE, health.SERVICE_NAME))
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        watches = (self._report_readiness(dispatcher), servicer.transfers.keep_watch())
        self._watches = [asyncio.create_task(watch) for watch in watches]
        await server.start()

    async def _report_readiness(self, dispatcher: Dispatcher) -> None:
        reported = None
        while True:
            if (ready := dispatcher.ready) != reported:
                reported = ready
                status = health_pb2.HealthCheckResponse
                for service in ("", SERVICE):
                    await self._health.set(service, status.SERVING if ready else status.NOT_SERVING)
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        if self._watches:
            await self._servicer.empty_queue()
        else:
            # A server that was never started would keep its port.
            await self._server.start()
        await self._server.stop(1)
