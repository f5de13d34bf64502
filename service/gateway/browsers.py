"""What keeps web pages out, apart from those of the origins that the operator named."""

import ipaddress
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from a2ad.core.errors import PermissionDenied, quoted

from .exchange import EXTENSION_HEADERS

_EXPOSED = ", ".join((*EXTENSION_HEADERS, "ETag", "Retry-After", "WWW-Authenticate"))


def cors_headers(request: web.BaseRequest, origins: Collection[str]) -> dict[str, str]:
    origin = request.headers.get("Origin")
    if origin is None or origin not in origins:
        return {"Vary": "Origin"}
    return {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": _EXPOSED,
    }


def preflight(request: web.BaseRequest, origins: Collection[str]) -> web.Response:
    if (origin := request.headers["Origin"]) not in origins:
        raise PermissionDenied(f"pages from {quoted(origin)} may not call: see --cors-origins")
    wanted = request.headers.get("Access-Control-Request-Headers", "")
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
        "Access-Control-Max-Age": "3600",
    }
    return web.Response(status=204, headers=allowed)


@lru_cache(maxsize=16)
def check_local_name(host_header: str, own_name: str) -> None:
    """Stops DNS rebinding: a page that points its own name at 127.0.0.1 escapes CORS."""
    try:
        name = urlsplit(f"//{host_header}").hostname or own_name
        if name != own_name.lower() and name.rpartition(".")[2] != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        raise PermissionDenied(
            f"this server listens only on loopback, and is not {quoted(host_header)}: "
            "behind a proxy, start it with --public-url"
        ) from None
