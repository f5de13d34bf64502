"""Serves an agent for the length of a test, on free loopback ports and a temporary store."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from a2ad.client import BlockingClient, Client, blocking, connect
from a2ad.core import durations
from a2ad.core.ids import new_id
from a2ad.core.lifecycle import STATES
from a2ad.service.api.agent import Agent
from a2ad.service.runtime.clock import Clock
from a2ad.service.server import Server
from a2ad.service.settings import Settings
from a2ad.service.store.contract import Signal

# A step that is still in flight after this long is taken to be waiting for the test.
_SECONDS_TO_SETTLE = 2
# A look that takes longer was held up by a stall of the machine, in which no step got on either.
_SECONDS_FOR_A_LOOK = 0.05
_servers: dict[Client | BlockingClient, tuple[Server, "MovableClock"]] = {}


class _KeywordsOnly(Settings):
    """Ignores A2AD_* variables, so that a test never runs with a real deployment's settings."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return (sources["init_settings"],)


class MovableClock(Clock):
    def __init__(self) -> None:
        super().__init__()
        self._timers: list[tuple[int, str]] = []

    def note_timer(self, task_id: str, at: int) -> None:
        heapq.heappush(self._timers, (at, task_id))

    async def advance(self, server: Server, seconds: float) -> None:
        """From timer to timer, so that those which earlier ones lead to come due too."""
        await _settle(server)
        ahead_ms = self.ahead_ms + round(seconds * 1000)
        while self._timers and self._timers[0][0] <= self.now() - self.ahead_ms + ahead_ms:
            self.ahead_ms += max(0, self._timers[0][0] - self.now())
            await self._wake(server, self.now())
        self.ahead_ms = ahead_ms
        # The rest are now due sooner than the store, or the event loop, has been told.
        await self._wake(server, None)

    async def _wake(self, server: Server, until: int | None) -> None:
        task_ids = set()
        while self._timers and (until is None or self._timers[0][0] <= until):
            task_ids.add(heapq.heappop(self._timers)[1])
        for task_id in task_ids:
            await server.store.signal(Signal(task_id, f"clock:{new_id()}", b"", STATES))
            if execution := server.scheduler.execution_of(task_id):
                await server.scheduler.read_signals(execution)
        await _settle(server)


async def _settle(server: Server) -> None:
    waited, calm = 0.0, 0
    while calm < 2 and waited < _SECONDS_TO_SETTLE:
        began = time.monotonic()
        await server.scheduler.claim()
        # What it has claimed may be done after the pause, with more tasks still in the queue.
        was_busy = server.scheduler.is_busy
        await asyncio.sleep(0.002)
        is_busy = server.scheduler.is_busy or not server.committer.idle.is_set()
        calm = 0 if was_busy or is_busy else calm + 1
        waited += min(time.monotonic() - began, _SECONDS_FOR_A_LOOK)


@asynccontextmanager
async def serve(
    agent: Agent, *, settings: Mapping[str, Any] | None = None, replay: bool = False, **options: Any
) -> AsyncIterator[Client]:
    """`async with serve(agent) as client:`. The other keywords are those of `connect`.

    With `replay`, a durable skill is replayed after every step and wait.
    """
    with TemporaryDirectory(prefix="a2ad-") as folder:
        own = {"store": Path(folder, "a2ad.db"), "port": 0, "grpc_port": 0, "grace": 0}
        own |= {"audit_log": "off", "hold_for": 0}
        server = Server(agent, settings=_KeywordsOnly.load(**(own | dict(settings or {}))))
        server.clock = clock = MovableClock()
        async with server, connect(server.url, **options) as client:
            server.scheduler.replays_often = replay
            _servers[client] = server, clock
            try:
                yield client
            finally:
                del _servers[client]


@contextmanager
def serve_blocking(
    agent: Agent, *, settings: Mapping[str, Any] | None = None, replay: bool = False, **options: Any
) -> Iterator[BlockingClient]:
    """`with serve_blocking(agent) as client:`, for tests that are not async."""
    serving = _in_one_task(serve(agent, settings=settings, replay=replay, **options))
    client = BlockingClient(inner := blocking.run(serving.__aenter__()))
    _servers[client] = _servers[inner]
    try:
        yield client
    finally:
        del _servers[client]
        blocking.run(serving.__aexit__(None, None, None))


@asynccontextmanager
async def _in_one_task(serving: AbstractAsyncContextManager[Client]) -> AsyncIterator[Client]:
    """An agent's lifespan may hold a task group, which only the task that entered it can leave."""
    started: asyncio.Future[Client] = asyncio.Future()
    done = asyncio.Event()

    async def hold() -> None:
        async with serving as client:
            started.set_result(client)
            await done.wait()

    holder = asyncio.create_task(hold())
    holder.add_done_callback(lambda _: started.cancel())
    try:
        yield await started
    finally:
        done.set()
        await holder


async def advance(client: Client | BlockingClient, duration: durations.Duration) -> None:
    """Move the timers of this client's server on, and wait for the tasks to catch up."""
    if client not in _servers:
        raise ValueError("advance takes the client that testing.serve gave, within its block")
    server, clock = _servers[client]
    await clock.advance(server, durations.seconds(duration, "advance"))


def advance_blocking(client: BlockingClient, duration: durations.Duration) -> None:
    blocking.run(advance(client, duration))
