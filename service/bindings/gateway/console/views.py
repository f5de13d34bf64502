"""The pages that show the store. Each asks `admin`, and hands the answer to a template."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

from aiohttp import web

from a2ad.core import codec
from a2ad.core.errors import MethodNotFound, SetupError, quoted
from a2ad.core.lifecycle import STATES
from a2ad.core.parts import BINARY

from ....admin import dead_letters, tasks, timeline
from ....store.contract import Store
from ...dispatch import Dispatcher
from .content import pieces_of
from .rendering import HEADERS, Visit, see_other
from .waterfall import Waterfall

_PAGE_SIZE = 50
# Past this, a task's messages and artifacts have a page of their own, so its timeline stays quick.
_LARGEST_INLINE = 2**20


class Views:
    def __init__(self, dispatcher: Dispatcher, store: Store) -> None:
        self._dispatcher = dispatcher
        self._agents = dispatcher.agents
        self._store = store

    async def agents(self, visit: Visit) -> web.Response:
        return visit.page("agents.html", **await self._about_agents())

    async def agent(self, visit: Visit, tenant: str) -> web.Response:
        about = await self._about_agents()
        if tenant not in about["counts"]:
            raise MethodNotFound(f"There is no agent {quoted(tenant)}")
        card = None
        if agent := self._agents.get(tenant):
            host = visit.request.headers.get("Host")
            card = codec.to_json(self._dispatcher.card(agent, host, extended=True))
        return visit.page("agent.html", tenant=tenant, agent=agent, card=card, **about)

    async def _about_agents(self) -> dict[str, Any]:
        """The store may also have tasks of agents that this server does not serve."""
        idle: dict[str, dict[str, int]] = {tenant: {} for tenant in self._agents}
        counts = idle | await tasks.counts(self._store)
        return {"agents": self._agents, "counts": counts, "paused": await self._store.paused()}

    async def tasks(self, visit: Visit) -> web.Response:
        query = {name: value.strip() for name, value in visit.request.query.items()}
        if task_id := query.get("id"):
            return see_other(visit.url("tasks", (await tasks.find(self._store, task_id)).id))
        filters = {name: query.get(name, "") for name in ("agent", "state", "caller")}
        state, held = filters["state"], filters["state"] == "held"
        found = await tasks.list_tasks(
            self._store,
            states=[tasks.state_called(state)] if state and not held else STATES,
            agent=filters["agent"] or None,
            caller=filters["caller"] or None,
            held=held,
            after=query.get("after", ""),
            limit=_PAGE_SIZE + 1,
        )
        return visit.page(
            "tasks.html",
            tasks=found[:_PAGE_SIZE],
            has_more=len(found) > _PAGE_SIZE,
            filters=filters,
            **await self._about_agents(),
        )

    async def task(self, visit: Visit, task_id: str) -> web.Response:
        page = max(visit.number("page"), 1)
        found = await timeline.read(self._store, task_id, page)
        if page > (pages := found.pages):
            return see_other(visit.url("tasks", found.task.id, page=pages))
        agent = self._agents.get(found.task.agent)
        contents = None
        if found.task.size <= _LARGEST_INLINE:
            # A task whose log is damaged is one that an operator needs to see.
            with suppress(SetupError):
                contents = await timeline.contents(self._store, found.task.id)
        return visit.page(
            "task.html",
            timeline=found,
            skill=agent and agent.skills.get(found.task.skill),
            waterfall=Waterfall(found, is_first=page == 1, is_last=page == pages),
            page=page,
            pages=pages,
            contents=contents,
        )

    async def content(self, visit: Visit, task_id: str) -> web.Response:
        task_id, contents = await self._read_contents(visit, task_id)
        return visit.page("content.html", task_id=task_id, contents=contents)

    async def download(self, visit: Visit, task_id: str) -> web.Response:
        """Never under its own media type, so that no browser runs it."""
        _, contents = await self._read_contents(visit, task_id)
        holders: dict[str, list[Any]] = {
            "history": [message for _, message in contents.messages],
            "artifacts": contents.artifacts,
            "status": [contents.status.message],
        }
        try:
            holder = holders[visit.request.query["of"]][visit.number("index")]
            piece = pieces_of(holder)[visit.number("piece")]
        except LookupError:
            raise MethodNotFound("The task has no such file") from None
        disposition = f"attachment; filename*=UTF-8''{quote(piece.name[-200:], safe='')}"
        headers = HEADERS | {"Content-Disposition": disposition}
        return web.Response(body=piece.as_bytes, content_type=BINARY, headers=headers)

    async def _read_contents(self, visit: Visit, task_id: str) -> tuple[str, timeline.Contents]:
        row = await tasks.find(self._store, task_id)
        await visit.call.memory.reserve(row.size)
        return row.id, await timeline.contents(self._store, row.id)

    async def dead_letters(self, visit: Visit) -> web.Response:
        letters = await dead_letters.overview(self._store)
        return visit.page("dead_letters.html", letters=letters, agents=self._agents)

    async def replicas(self, visit: Visit) -> web.Response:
        return visit.page("replicas.html", replicas=await tasks.replicas(self._store))
