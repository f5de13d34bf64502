"""What all sources of identity share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from a2ad.core.errors import Unauthenticated
from a2ad.generated import a2a_pb2 as pb

from ..api.call import Call, Caller
from .rotation import FromFiles

LONGEST_ID = 1024
LONGEST_TOKEN = 32 * 1024
"""What every binding must let through. A token that lists its holder's groups can come near it."""


class Source(ABC):
    schemes: Mapping[str, pb.SecurityScheme]
    """How the card describes it."""
    headers: Collection[str] = ()
    """Those that carry its credentials."""
    prefixes: tuple[str, ...]
    """Of its callers' ids."""
    files: Collection[FromFiles[Any]] = ()
    """What it reads again when that changes."""

    @abstractmethod
    async def identify(self, call: Call) -> Caller | None:
        """None if the call has no credential of this kind; Unauthenticated if it has a bad one."""

    def identities_of(self, caller: Caller) -> Collection[Caller]:
        """What an earlier caller could call as now. Empty if it is revoked, or not from here."""
        return [caller] if caller.id.startswith(self.prefixes) else []

    def can_grant(self, scopes: Collection[str]) -> bool:
        return not scopes

    async def start(self) -> None:  # noqa: B027
        """Raises SetupError."""

    def close(self) -> None: ...  # noqa: B027


def caller_from(source: str, name: str, scopes: Iterable[str] = ()) -> Caller:
    """Each source has a prefix of its own, so that no two can name the same caller."""
    caller = Caller(f"{source}:{name}", frozenset(scopes))
    if not name or len(caller.id) > LONGEST_ID or not name.isprintable():
        raise Unauthenticated(f"A caller's id must be 1 to {LONGEST_ID} printable characters")
    return caller


def bearer_token(call: Call) -> str:
    scheme, _, token = call.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def cookie(headers: Mapping[str, str], name: str) -> str:
    # http.cookies drops every cookie that follows one that it cannot read.
    pairs = (pair.partition("=") for pair in headers.get("cookie", "").split(";"))
    return next((value.strip(' "') for key, _, value in pairs if key.strip() == name), "")


def digest(secret: str) -> bytes:
    """Secrets are looked up by this, so that neither memory nor timing gives one away."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def bearer_scheme(description: str, token_format: str = "") -> pb.SecurityScheme:
    scheme = pb.HTTPAuthSecurityScheme(
        description=description, scheme="Bearer", bearer_format=token_format
    )
    return pb.SecurityScheme(http_auth_security_scheme=scheme)


def key_scheme(location: str, name: str) -> pb.SecurityScheme:
    scheme = pb.APIKeySecurityScheme(location=location, name=name)
    return pb.SecurityScheme(api_key_security_scheme=scheme)
