"""Loopback proxies that treat connections as badly as real networks do."""

import asyncio
import contextlib
import re
import socket
import struct
from collections import Counter
from collections.abc import Callable

import aiohttp
from aiohttp import web


class Proxy:
    """Forwards TCP to a loopback port, which may be changed while it runs.

    `allowance` gives each new connection the number of bytes that it may carry back from the
    server before it is cut. `idle` cuts a connection that is silent for that many seconds.
    `largest` cuts one on which the client sends more bytes than that without an answer.
    `delay` holds back each piece of an answer for that many seconds.
    `pace` reads answers as a slow link does, 16 KiB in that many seconds.
    """

    def __init__(
        self,
        target: int,
        *,
        allowance: Callable[[], float] = lambda: float("inf"),
        idle: float | None = None,
        largest: float = float("inf"),
        delay: float = 0,
        pace: float = 0,
    ):
        self.target, self.allowance, self.idle = target, allowance, idle
        self.largest, self.delay, self.pace = largest, delay, pace
        self.connections = self.cuts = 0
        self._open = {}
        self._silent = set()
        self._unanswered = Counter()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._open)

    @property
    def open_connections(self) -> int:
        return len(self._open)

    def cut(self):
        """Reset every open connection."""
        for writers in self._open.values():
            self._reset(writers)

    def silence(self):
        """From now on, drop all that the open connections carry, even word that they are closed."""
        self._silent.update(self._open)

    def _reset(self, writers):
        self.cuts += not writers[0].is_closing()
        for writer in writers:
            if not writer.is_closing():
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, no_linger
                )
                writer.transport.abort()

    async def _serve(self, from_client, to_client):
        self.connections += 1
        link = asyncio.current_task()
        writers = self._open[link] = [to_client]
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
            writers.append(to_server)
            if self.pace:
                small_buffer = (socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
                to_server.get_extra_info("socket").setsockopt(*small_buffer)
            async with asyncio.timeout(None) as silence, asyncio.TaskGroup() as pumps:
                self._heard(silence)
                pumps.create_task(self._pump(link, from_client, to_server, float("inf"), silence))
                pumps.create_task(
                    self._pump(link, from_server, to_client, self.allowance(), silence)
                )
        except* OSError:
            self._reset(writers)
        finally:
            for writer in writers:
                writer.close()
            del self._open[link], self._unanswered[link]
            self._silent.discard(link)

    async def _pump(self, link, reader, writer, allowance, silence):
        is_answer = writer is self._open[link][0]
        is_paced = is_answer and self.pace
        while piece := await reader.read(min(16384 if is_paced else 65536, allowance)):
            if is_paced:
                await asyncio.sleep(self.pace)
            if link in self._silent:
                continue
            self._unanswered[link] = 0 if is_answer else self._unanswered[link] + len(piece)
            if self._unanswered[link] > self.largest:
                raise ConnectionResetError
            self._heard(silence)
            if is_answer and self.delay:
                asyncio.get_running_loop().call_later(self.delay, _write_if_open, writer, piece)
                continue
            writer.write(piece)
            await writer.drain()
            allowance -= len(piece)
            if allowance <= 0:
                raise ConnectionResetError
        # Once the client has given a silent connection up, the server's keepalives would end it.
        if not (is_answer and link in self._silent):
            writer.close()

    def _heard(self, silence):
        if self.idle and not silence.expired():
            silence.reschedule(asyncio.get_running_loop().time() + self.idle)


def _write_if_open(writer, piece):
    if not writer.is_closing():
        writer.write(piece)


class ProxiedAgent:
    """Serves, at `url`, an agent's card with a Proxy in front of each address that it lists."""

    def __init__(self, agent_url: str, **proxy_options):
        self._agent_url, self._options = agent_url, proxy_options
        self.proxies: dict[int, Proxy] = {}
        """By the port that the agent's own card gives."""

    async def __aenter__(self):
        self._stack = stack = contextlib.AsyncExitStack()
        async with aiohttp.request("GET", f"{self._agent_url}/.well-known/agent-card.json") as got:
            card = await got.text()
        address = re.compile(r"(?<=127\.0\.0\.1:)\d+")
        for port in set(map(int, address.findall(card))):
            self.proxies[port] = await stack.enter_async_context(Proxy(port, **self._options))
        card = address.sub(lambda port: str(self.proxies[int(port[0])].port), card)

        async def serve_card(request):
            return web.json_response(text=card)

        runner = web.ServerRunner(web.Server(serve_card))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def cuts(self) -> int:
        return sum(proxy.cuts for proxy in self.proxies.values())

    def cut(self):
        for proxy in self.proxies.values():
            proxy.cut()
