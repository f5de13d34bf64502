"""The console's way in: routes, logging in and out, errors, and the files that need no login."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from urllib.parse import quote, unquote

from aiohttp import web

from a2ad.core.errors import (
    A2AError,
    InternalError,
    InvalidRequest,
    MethodNotFound,
    PermissionDenied,
    SetupError,
    Unauthenticated,
)

from ....auth.operators import ADMIN, Operators
from ....auth.sessions import Sessions
from ....settings import Settings
from ....tasks.service import TaskService
from ....telemetry import faults
from ...dispatch import Dispatcher
from ..exchange import call_of, error_headers
from .actions import Actions
from .playground import Playground
from .rendering import ASSETS, HEADERS, Visit
from .views import Views

log = logging.getLogger("a2ad.console")

Handler = Callable[..., Awaitable[web.StreamResponse]]
"""Takes the Visit, and then what its route's groups matched."""

BINDING = "CONSOLE"
_LOGIN_BYTES = 64 * 1024


class Console:
    def __init__(
        self, dispatcher: Dispatcher, settings: Settings, operators: Operators, tasks: TaskService
    ) -> None:
        self._dispatcher = dispatcher
        self._guard = dispatcher.guard
        self._operators = operators
        self._sessions = Sessions(tasks.store)
        self._stall_timeout = settings.http_stall_timeout
        views, actions = Views(dispatcher, tasks.store), Actions(dispatcher, tasks)
        playground = Playground(dispatcher, settings)
        self._routes: list[tuple[str, str, Handler]] = [
            ("GET", "/", views.agents),
            ("GET", "/agents/([^/]+)", views.agent),
            ("POST", "/agents/([^/]+)/([a-z-]+)", actions.on_agent),
            ("GET", "/tasks", views.tasks),
            ("GET", "/tasks/([^/]+)", views.task),
            ("GET", "/tasks/([^/]+)/content", views.content),
            ("GET", "/tasks/([^/]+)/download", views.download),
            ("POST", "/tasks/([^/]+)/([a-z-]+)", actions.on_task),
            ("GET", "/dead-letters", views.dead_letters),
            ("GET", "/replicas", views.replicas),
            ("GET", "/playground", playground.page),
            ("POST", "/playground", playground.send),
        ]

    async def handle(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is what follows /console, still percent-encoded."""
        visit = Visit(request, call_of(request, BINDING, self._dispatcher.memory), path)
        try:
            return await self._serve(visit)
        except A2AError as error:
            return self._refuse(visit, error)
        except SetupError as unknown:
            return self._refuse(visit, MethodNotFound(str(unknown)))
        except ConnectionError:
            raise
        except Exception as fault:
            return self._refuse(visit, InternalError(faults.report(fault, "The console", log)[0]))

    async def _serve(self, visit: Visit) -> web.StreamResponse:
        request, path = visit.request, visit.path
        verb = "GET" if request.method == "HEAD" else request.method
        match verb, path:
            case "GET", "":
                query = request.rel_url.raw_query_string
                return visit.redirect(f"console/?{query}".removesuffix("?"))
            case "GET", _ if asset := ASSETS.get(path[1:]):
                headers = HEADERS | {"Content-Type": asset.media_type}
                # During a deploy, the page may have come from a replica of another version.
                if request.raw_path.endswith(asset.url):
                    headers["Cache-Control"] = "max-age=31536000"
                return web.Response(body=asset.body, headers=headers)
            case "GET", "/" if self._operators.token and "token" in request.query:
                return await self._log_in(visit, request.query["token"])
            case "GET", "/login":
                return visit.redirect("")
            case "POST", "/login":
                return await self._log_in(visit, await self._read_login(visit))
            case "POST", "/logout":
                self._guard.sites.check_own_page(request.headers)
                return await self._change_session(visit, "", visit.redirect(""))

        cookie = self._operators.cookie_in(request.headers)
        await self._admit(visit, "Console", await self._sessions.credential_of(cookie))
        for its_verb, pattern, handler in self._routes:
            if its_verb == verb and (found := re.fullmatch(pattern, path)):
                return await handler(visit, *map(unquote, found.groups()))
        raise MethodNotFound("The console has no such page")

    async def _admit(self, visit: Visit, method: str, credential: str) -> None:
        visit.has_credential = bool(credential)
        try:
            if visit.request.method not in ("GET", "HEAD"):
                self._guard.sites.check_own_page(visit.request.headers)
            await self._operators.admit(visit.call, credential)
        except A2AError as error:
            self._guard.audit.note(method, visit.call, error.reason, error)
            raise
        visit.operator = visit.call.caller

    async def _read_login(self, visit: Visit) -> str:
        request = visit.request
        is_form = request.content_type == "application/x-www-form-urlencoded"
        if not (is_form and 0 < (request.content_length or 0) <= _LOGIN_BYTES):
            raise InvalidRequest(f"A login is a form of at most {_LOGIN_BYTES} bytes")
        try:
            async with asyncio.timeout(self._stall_timeout):
                return str((await request.post()).get("credential", "")).strip()
        except (TimeoutError, ValueError, LookupError, web.RequestPayloadError):
            raise InvalidRequest("The login form did not arrive whole") from None

    async def _log_in(self, visit: Visit, credential: str) -> web.Response:
        await self._admit(visit, "Login", credential)
        self._guard.audit.note("Login", visit.call, "OK")
        # Always below the console's own folder, or at least on its site.
        wanted = quote(visit.request.query.get("next", ""), safe="/?&=%+", errors="replace")
        return await self._change_session(visit, credential, visit.redirect(wanted))

    async def _change_session(
        self, visit: Visit, credential: str, response: web.Response
    ) -> web.Response:
        """Ends the browser's session. Begins another, if there is a credential."""
        headers, tls = visit.request.headers, visit.request.secure
        await self._sessions.end(self._operators.cookie_in(headers))
        cookie = await self._sessions.begin(credential) if credential else ""
        response.headers["Set-Cookie"] = self._operators.set_cookie(cookie, headers, tls)
        return response

    def _refuse(self, visit: Visit, error: A2AError) -> web.Response:
        lacks_scope = isinstance(error, PermissionDenied) and "scope" in error.metadata
        if visit.request.content_type == "application/json":
            problem = {"message": error.message, "field": error.field}
            response = web.json_response(problem, headers=HEADERS)
        elif not visit.operator and (lacks_scope or isinstance(error, Unauthenticated)):
            response = visit.page(
                "login.html",
                problem=error.message if visit.has_credential or lacks_scope else "",
                by_link=bool(self._operators.token),
                scope=ADMIN,
                next=_page_wanted(visit),
            )
        else:
            response = visit.page("error.html", error=error)
        response.set_status(error.http_status)
        response.headers.update(error_headers(error, self._dispatcher))
        return response


def _page_wanted(visit: Visit) -> str:
    """Where to go on to after logging in."""
    request = visit.request
    if request.method != "GET" or "token" in request.query:
        return request.query.get("next", "")
    return f"{visit.path[1:]}?{request.rel_url.raw_query_string}".removesuffix("?")
