"""Callers known by a secret from a file."""

import json
import logging
import re
import tomllib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from a2ad.core.errors import SetupError, Unauthenticated, quoted
from a2ad.core.keys import read_text

from ..api.call import Call, Caller
from ..settings.auth import AuthSettings
from .rotation import FromFiles
from .sources import Source, bearer_scheme, bearer_token, caller_from, cookie, digest, key_scheme

log = logging.getLogger("a2ad.auth")

_SHORTEST = 16
_SHA256 = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
# Taken for a plain secret, another kind of hash would itself open the door.
_ANY_HASH = re.compile(r"(sha-?\d+|md5|bcrypt|scrypt|pbkdf2\w*)[:$]|\$[\w-]+\$", re.IGNORECASE)
_FORMS = 'write "name" = "secret", or "name" = { key = "secret", scopes = ["read"] }'


class _Holders:
    def __init__(self, by_digest: dict[bytes, Caller]) -> None:
        self.by_digest = by_digest
        self.by_id: dict[str, set[Caller]] = {}
        """A caller's keys may differ in their scopes."""
        for caller in by_digest.values():
            self.by_id.setdefault(caller.id, set()).add(caller)


class ApiKeys(Source):
    headers = ("authorization", "x-api-key")
    prefixes = ("key:",)

    def __init__(self, path: Path, settings: AuthSettings, *, exposed: bool) -> None:
        self._holders: FromFiles[_Holders] = FromFiles(
            "API keys",
            [path],
            lambda old: _Holders(read_api_keys(path, exposed=exposed, needs_one=old is None)),
        )
        self.files = [self._holders]
        self._query, self._cookie = settings.api_key_query, settings.api_key_cookie
        # Unless a source of ours reads bearer tokens, one beside a key is meant for a proxy.
        self._bearer_decides = bool(settings.jwt_issuer) or bool(
            settings.authenticator and not settings.authenticator_header
        )
        self.schemes = schemes = {
            "apiKey": key_scheme("header", "X-API-Key"),
            "apiKeyBearer": bearer_scheme("An API key as a bearer token."),
        }
        if self._query:
            schemes["apiKeyQuery"] = key_scheme("query", self._query)
        if self._cookie:
            schemes["apiKeyCookie"] = key_scheme("cookie", self._cookie)

    async def identify(self, call: Call) -> Caller | None:
        secret = (
            (self._bearer_decides and bearer_token(call))
            or call.headers.get("x-api-key")
            or bearer_token(call)
            or (self._query and call.peer.query(self._query))
            or (self._cookie and cookie(call.headers, self._cookie))
        )
        if not secret:
            return None
        call.identify_again = partial(self._holder_of, digest(secret.strip()))
        return call.identify_again()

    def _holder_of(self, key: bytes) -> Caller:
        if caller := self._holders.value.by_digest.get(key):
            return caller
        raise Unauthenticated("The API key is not valid")

    def identities_of(self, caller: Caller) -> Collection[Caller]:
        return self._holders.value.by_id.get(caller.id, ())

    def can_grant(self, scopes: Collection[str]) -> bool:
        callers = self._holders.value.by_digest.values()
        return any(caller.scopes.issuperset(scopes) for caller in callers)


def line_for(name: str, secret: str, scopes: list[str]) -> str:
    """A line of the file, with the secret hashed. JSON's strings and arrays are TOML's too."""
    caller_from("key", name)
    value = f'"sha256:{digest(secret).hex()}"'
    if scopes:
        value = f"{{ key = {value}, scopes = {json.dumps(_scopes(scopes), ensure_ascii=False)} }}"
    return f"{json.dumps(name, ensure_ascii=False)} = {value}"


def read_api_keys(path: Path, *, exposed: bool, needs_one: bool = True) -> dict[bytes, Caller]:
    """By the digest of each secret. No error quotes a secret."""
    text = read_text(path)
    try:
        entries = tomllib.loads("".join(f"{line}\n" for line in text.splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not TOML: {error}; once for each caller, {_FORMS}") from None
    if needs_one and not entries:
        raise SetupError(f"{path} names no caller: add one with `a2ad keygen api NAME`")
    if not text.strip():
        # More likely the work of a command that failed than a wish to revoke every key.
        raise SetupError(f"{path} is empty: to revoke every key, leave a comment in it")
    callers: dict[bytes, Caller] = {}
    for name, entry in entries.items():
        where = f"{path}, {quoted(name)}"
        try:
            for secret, scopes in _keys_in(entry):
                caller = caller_from("key", name, scopes)
                if (holder := callers.setdefault(_digest_of(secret), caller)) != caller:
                    raise ValueError(f"{holder} has the same secret")
                if len(secret) < _SHORTEST:
                    problem = f"a secret of under {_SHORTEST} characters can be guessed"
                    if exposed:
                        raise ValueError(f"{problem}; make one with `a2ad keygen api NAME`")
                    log.warning("%s: %s, and is accepted on loopback only", where, problem)
        except (ValueError, Unauthenticated) as error:
            raise SetupError(f"{where}: {error}") from None
    return callers


def _keys_in(entry: Any) -> Iterator[tuple[str, list[str]]]:
    """A list gives one caller several keys."""
    for each in entry if isinstance(entry, list) and entry else [entry]:
        match each:
            case str():
                yield each.strip(), []
            case {"key": str(secret), **rest} if rest.keys() <= {"scopes"}:
                yield secret.strip(), _scopes(rest.get("scopes", []))
            case _:
                raise ValueError(_FORMS)


def _scopes(given: Any) -> list[str]:
    items = given if isinstance(given, list) else [given]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(_FORMS)
    return " ".join(items).replace(",", " ").split()


def _digest_of(secret: str) -> bytes:
    if found := _SHA256.fullmatch(secret):
        return bytes.fromhex(found[1])
    if _ANY_HASH.match(secret):
        raise ValueError("write a hashed secret as sha256: and 64 hex digits")
    if not secret:
        raise ValueError("the secret is empty")
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("a secret must be printable ASCII, which is all that a header can carry")
    return digest(secret)
