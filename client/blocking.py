"""The client for code with no `await`: the same calls, run on an event loop in the background."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from a2ad.generated import a2a_pb2 as pb

from .client import Client
from .connecting import connect
from .events import Event
from .stream import TaskStream
from .task import Task

P = ParamSpec("P")
T = TypeVar("T")


@cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    """Keyed by process, since a forked child inherits the loop but not its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="a2ad-client", daemon=True).start()
    return loop


def run(work: Awaitable[T]) -> T:
    """Wait for `work`. Ctrl-C cancels it."""

    ended = threading.Event()

    async def wait() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(wait(), _loop_of(os.getpid()))
    try:
        return future.result()
    finally:
        # A stream cannot be closed until the read that was cut off has unwound.
        if future.cancel():
            ended.wait(1)


def _iterate(source: AsyncGenerator[T, None]) -> Iterator[T]:
    async def step() -> T | None:
        # A generator belongs to the loop of the thread that first calls `anext` on it.
        return await anext(source, None)

    while (item := run(step())) is not None:
        yield item


class BlockingStream:
    """A TaskStream for `for` and `with`."""

    def __init__(self, stream: TaskStream) -> None:
        self._stream = stream

    @property
    def task(self) -> Task:
        return self._stream.task

    def __iter__(self) -> Iterator[Event]:
        return _iterate(self._stream.__aiter__())

    def result(self, timeout: float | None = None) -> Task:
        return run(self._stream.result(timeout))

    def close(self) -> None:
        run(self._stream.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _through(
    adapt: Callable[[Any], T], method: Callable[Concatenate[Client, P], Any]
) -> Callable[Concatenate["BlockingClient", P], T]:
    @wraps(method)
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(method(self._client, *args, **kwargs))

    return blocking


def _waiting(
    method: Callable[Concatenate[Client, P], Awaitable[T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    return _through(run, method)


def _iterate_tasks(source: AsyncGenerator[Task, None]) -> Iterator[Task]:
    return _iterate(source)


class BlockingClient:
    """A Client whose calls return when they are done. Threads may share it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def card(self) -> pb.AgentCard:
        return self._client.card

    @property
    def interface(self) -> pb.AgentInterface:
        return self._client.interface

    dedupes = _through(bool, Client.dedupes)
    send = _waiting(Client.send)
    stream = _through(BlockingStream, Client.stream)
    watch = _through(BlockingStream, Client.watch)
    wait = _waiting(Client.wait)
    get = _waiting(Client.get)
    cancel = _waiting(Client.cancel)
    tasks = _through(_iterate_tasks, Client.tasks)
    add_webhook = _waiting(Client.add_webhook)
    get_webhook = _waiting(Client.get_webhook)
    webhooks = _waiting(Client.webhooks)
    delete_webhook = _waiting(Client.delete_webhook)
    extended_card = _waiting(Client.extended_card)
    call = _waiting(Client.call)

    def close(self) -> None:
        atexit.unregister(self.close)
        run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connecting(opener: Callable[P, Awaitable[Client]]) -> Callable[P, BlockingClient]:
    @wraps(opener, assigned=())
    def connect_blocking(*args: P.args, **kwargs: P.kwargs) -> BlockingClient:
        """`connect` for scripts and notebooks. A client left open is closed at exit."""
        client = BlockingClient(run(opener(*args, **kwargs)))
        atexit.register(client.close)
        return client

    return connect_blocking


connect_blocking = _connecting(connect)
