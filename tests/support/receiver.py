"""A webhook receiver on loopback that records every call and answers as it is told."""

import asyncio
import inspect
import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web

from a2ad.client.webhooks import parse_notification
from a2ad.core.lifecycle import TERMINAL
from tests.support.ports import held_port
from tests.support.wire import state_of


@dataclass
class Received:
    path: str
    """With its query, as it was sent."""
    headers: dict
    body: bytes
    status: int | None = None
    """None until it has been answered."""

    @cached_property
    def notification(self):
        return parse_notification(self.headers, self.body)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def task_id(self):
        return self.notification.task_id

    @property
    def seq(self):
        return self.notification.event_id

    @property
    def state(self):
        return state_of(self.notification.proto)

    @property
    def accepted(self):
        return self.status is not None and self.status < 300


class Receiver:
    """`async with Receiver() as hook`; give the server `push_allow=[hook.address]`.

    `answer(call)` may be async, and returns a status, a `web.Response`, or None for 200.
    """

    def __init__(self, answer=None, *, ssl=None):
        self.answer = answer or (lambda call: None)
        self.calls = []
        self.port = 0
        self._ssl = ssl
        self._changed = asyncio.Event()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"{'https' if self._ssl else 'http'}://{self.address}/hook"

    def accepted(self, task=None):
        return [c for c in self.calls if c.accepted and (task is None or c.task_id == task.id)]

    async def until(self, condition):
        """Wait until `condition()` is true, and return its value."""
        while not (value := condition()):
            self._changed.clear()
            await self._changed.wait()
        return value

    async def until_state(self, task, states=TERMINAL):
        """The task's accepted calls, once one of them has one of these states."""
        await self.until(lambda: any(call.state in states for call in self.accepted(task)))
        return self.accepted(task)

    async def _handle(self, request):
        call = Received(request.raw_path, request.headers, await request.read())
        self.calls.append(call)
        self._changed.set()
        answer = self.answer(call)
        answer = await answer if inspect.isawaitable(answer) else answer
        response = (
            answer if isinstance(answer, web.Response) else web.Response(status=answer or 200)
        )
        call.status = response.status
        self._changed.set()
        return response

    async def start(self):
        """After a `stop`, on the same port."""
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._ssl).start()

    async def stop(self):
        await self._runner.cleanup()

    async def __aenter__(self):
        self._held = ExitStack()
        self.port = self._held.enter_context(held_port())
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
        self._held.close()


async def hang(call):
    """An answer that never comes."""
    await asyncio.Event().wait()
