"""Who may use the console, and the cookie that keeps them logged in.

A session's credential is checked anew for each request, so it lasts no longer than that does.
"""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from a2ad.core.addresses import is_loopback
from a2ad.core.errors import Unauthenticated

from ..api.call import Call
from ..api.routing import check_scopes
from . import sessions
from .guard import Guard
from .sources import caller_from, cookie, digest

if TYPE_CHECKING:
    from ..settings import Settings

ADMIN = "a2ad:admin"

_LOCAL_OPERATOR = caller_from("console", "operator", [ADMIN])


class Operators:
    def __init__(self, guard: Guard, settings: "Settings", token: str) -> None:
        self._guard = guard
        self._custom_header = (settings.authenticator_header or "").lower()
        self.token = ""
        """The only credential, on a server that has no others."""
        is_public = settings.public_url or settings.public_grpc_url
        if is_loopback(settings.host) and not (is_public or guard.knows_callers):
            self.token = token

    @property
    def why_none(self) -> str:
        """Why nobody can be an operator at present; empty if somebody can."""
        if self.token or self._guard.can_grant([ADMIN]):
            return ""
        if self._guard.knows_callers:
            return f"no caller can hold the scope {ADMIN}"
        return "this server can be reached from afar and has no authentication"

    async def admit(self, call: Call, credential: str) -> None:
        """Without a credential, the call's own count, such as those that a proxy adds."""
        if self.token:
            self._guard.sites.check(call.headers)
            if not hmac.compare_digest(digest(credential), digest(self.token)):
                raise Unauthenticated("That is not this server's token, which is new at each start")
            call.caller, call.authenticated = _LOCAL_OPERATOR, True
            self._guard.count_call(call.caller.id)
        elif credential:
            await self._authenticate_with(call, credential)
        else:
            await self._guard.authenticate(call)
        check_scopes("The console", [ADMIN], call.caller)

    async def _authenticate_with(self, call: Call, credential: str) -> None:
        """As if it had come in the header that its source reads, and nothing else had come."""
        if not (credential.isascii() and credential.isprintable()):
            raise Unauthenticated("A key or a token has only printable ASCII characters")
        dropped = ("authorization", "x-api-key", "cookie", self._custom_header)
        headers = {k.lower(): v for k, v in call.headers.items() if k.lower() not in dropped}
        if self._custom_header:
            shown = replace(call, headers=headers | {self._custom_header: credential})
            with suppress(Unauthenticated):
                await self._guard.authenticate(shown)
                call.headers, call.caller, call.authenticated = shown.headers, shown.caller, True
                call.identify_again = shown.identify_again
                return
        call.headers = headers | {"authorization": f"Bearer {credential}"}
        await self._guard.authenticate(call)

    def cookie_in(self, headers: Mapping[str, str]) -> str:
        return cookie(headers, self._cookie_name(headers))

    def set_cookie(self, value: str, headers: Mapping[str, str], tls: bool) -> str:
        """The Set-Cookie header, in reply to these headers. With no value, it deletes the cookie.

        It has no Path, so a browser takes the console's folder, wherever a proxy has put that.
        """
        life = sessions.SECONDS if value else 0
        # Lax, so that a link from a chat opens. Only a POST changes anything.
        header = f"{self._cookie_name(headers)}={value}; Max-Age={life}; HttpOnly; SameSite=Lax"
        secure = tls or headers.get("origin", "").startswith("https:")
        return header + "; Secure" * secure

    def _cookie_name(self, headers: Mapping[str, str]) -> str:
        # A browser shares cookies among a host's ports, where each server has a token of its own.
        port = "-" + digest(headers.get("host", "")).hex()[:8] if self.token else ""
        return f"a2ad-console{port}"
