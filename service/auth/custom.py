"""Callers known by the user's own function."""

from collections.abc import Callable, Collection
from typing import Any

from a2ad.core.errors import A2AError, PermissionDenied, SetupError, Unauthenticated

from ..api import loader
from ..api.call import Call, Caller
from ..runtime.threads import Threads
from .sources import Source, bearer_scheme, caller_from, key_scheme

_NOT_YET_KNOWN = ("", "")


class Authenticator(Source):
    prefixes = ("custom:",)

    def __init__(self, function: str | Callable[..., Any], header: str | None) -> None:
        self._function = _load(function) if isinstance(function, str) else function
        # Its own, so that busy skills cannot hold up admission.
        self._threads = Threads(16, "authenticator")
        self.headers = [(header or "authorization").lower()]
        scheme = key_scheme("header", header) if header else bearer_scheme("A bearer token.")
        self.schemes = {"custom": scheme}

    def close(self) -> None:
        self._threads.close()

    def can_grant(self, scopes: Collection[str]) -> bool:
        return True

    async def identify(self, call: Call) -> Caller | None:
        try:
            named = await self._threads.call(_NOT_YET_KNOWN, self._function, call)
        except (Unauthenticated, PermissionDenied) as refusal:
            # Its text goes to the audit log, and may quote the credential.
            raise type(refusal)("The credentials were refused") from None
        except A2AError:
            raise
        except Exception as fault:
            # So may this one's, as a KeyError does. The log gets its type and its place.
            problem = RuntimeError(f"the authenticator raised {type(fault).__name__}")
            raise problem.with_traceback(fault.__traceback__) from None
        match named:
            case None:
                return None
            case str():
                return caller_from("custom", named)
            case Caller(str(name), scopes) if not isinstance(scopes, str):
                return caller_from("custom", name, scopes)
        raise TypeError("an authenticator returns None, a name, or Caller(name, {scopes})")


def _load(target: str) -> Callable[..., Any]:
    source, _, name = target.partition(":")
    function = getattr(loader.load_module(source), name, None)
    if not callable(function):
        raise SetupError(f"--authenticator {target} is no function: write file.py:function")
    return function  # type: ignore[no-any-return]
