"""The console's buttons. Each runs one of `admin`'s actions, and leaves a line in the audit log."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aiohttp import web

from a2ad.core.errors import (
    A2AError,
    InternalError,
    MethodNotFound,
    SetupError,
    UnsupportedOperation,
)

from ....admin import dead_letters, resume, tasks
from ....api.call import Call
from ....store.retry import despite_cancellation
from ....tasks.service import TaskService
from ...dispatch import Dispatcher
from .rendering import Visit, see_other

T = TypeVar("T")

_GROUPS = {
    "failed": dead_letters.failed_alike,
    "owed": dead_letters.owing_alike,
    "webhooks": dead_letters.given_up_alike,
}


class _DoesNotFit(UnsupportedOperation):
    http_status = 409


class Actions:
    def __init__(self, dispatcher: Dispatcher, service: TaskService) -> None:
        self._audit = dispatcher.guard.audit
        self._store = store = service.store
        self._on_agent = {"pause": tasks.pause, "unpause": tasks.unpause}
        self._on_task: dict[str, Callable[[str], Awaitable[str | None]]] = {
            "abort": partial(tasks.abort, store, service.canceller),
            "resume": partial(resume.resume, store),
            "resume-skipping-records": partial(resume.resume, store, skip_records=True),
            "rerun": partial(resume.rerun, store),
            "redeliver": partial(dead_letters.redeliver, store),
            "dismiss": partial(dead_letters.dismiss_letter, store),
        }
        """Each may return the id of the task that goes on."""

    async def on_agent(self, visit: Visit, tenant: str, name: str) -> web.Response:
        act = _named(self._on_agent, name)
        visit.call.tenant = tenant
        await _finish(self._audited(name, visit.call, partial(act, self._store, tenant)))
        return see_other(visit.url("agents", tenant))

    async def on_task(self, visit: Visit, task_id: str, name: str) -> web.Response:
        _named(self._on_task, name)
        if group := visit.request.query.get("alike"):
            letter = await dead_letters.read(self._store, task_id)
            task_ids = await _named(_GROUPS, group)(self._store, letter)
            done, left = await _finish(self._act_on_all(name, visit.call, task_ids))
            return see_other(visit.url("dead-letters", done=name, tasks=done, left=left))
        try:
            going_on = await _finish(self._act(name, visit.call, task_id))
        except _DoesNotFit as error:
            if not isinstance(error.__cause__, resume.RanAfterError):
                raise
            page = visit.page("ran_after_error.html", refusal=error.__cause__)
            page.set_status(error.http_status)
            return page
        return see_other(visit.url("tasks", going_on or task_id, done=name))

    async def _act_on_all(self, name: str, call: Call, task_ids: list[str]) -> tuple[int, int]:
        """How many it was done to, and how many it did not fit."""
        distinct, done = dict.fromkeys(task_ids), 0
        for task_id in distinct:
            with suppress(_DoesNotFit):
                await self._act(name, call, task_id)
                done += 1
        return done, len(distinct) - done

    async def _act(self, name: str, call: Call, task_id: str) -> str | None:
        call = replace(call, task_id=task_id[:64])

        async def act() -> str | None:
            row = await tasks.find(self._store, task_id)
            call.tenant, call.task_id = row.agent, row.id
            return await self._on_task[name](row.id)

        return await self._audited(name, call, act)

    async def _audited(self, name: str, call: Call, act: Callable[[], Awaitable[T]]) -> T:
        method = name.title().replace("-", "")
        self._audit.check_room()
        try:
            result = await act()
        except SetupError as misfit:
            error = _DoesNotFit(str(misfit))
            self._audit.note(method, call, error.reason, error)
            raise error from misfit
        except Exception as fault:
            kind = type(fault) if isinstance(fault, A2AError) else InternalError
            self._audit.note(method, call, kind.reason)
            raise
        self._audit.note(method, call, "OK")
        return result


def _named(choices: dict[str, T], name: str) -> T:
    if name not in choices:
        raise MethodNotFound("The console has no such action")
    return choices[name]


async def _finish(action: Awaitable[T]) -> T:
    """An action is completed and audited even if the browser goes away."""
    return await despite_cancellation(asyncio.ensure_future(action))
