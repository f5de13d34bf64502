"""Callers known by a JWT from an OAuth2 or OIDC issuer, or from a SPIFFE trust domain."""

import time
from collections.abc import Collection
from contextlib import ExitStack

from cachetools import FIFOCache
from joserfc.jws import CompactSignature

from a2ad.core import keys
from a2ad.generated import a2a_pb2 as pb

from ..api.call import Call, Caller
from ..settings.auth import SPIFFE, AuthSettings
from .claims import Claims, refusal
from .issuer import IssuerKeys, KeysAtUrl, KeysInFile
from .sources import Source, bearer_scheme, bearer_token, caller_from, digest

_REMEMBERED = 20_000


class Tokens(Source):
    headers = ("authorization",)

    def __init__(self, settings: AuthSettings) -> None:
        self._settings = settings
        self._verified: FIFOCache[bytes, tuple[Caller, float]] = FIFOCache(_REMEMBERED)
        self._issuers: dict[str, IssuerKeys] = {
            issuer: KeysInFile(place, on_change=self._verified.clear)
            if place and "://" not in place
            else KeysAtUrl(issuer, place, settings, on_change=self._verified.clear)
            for issuer, place in settings.keys_by_issuer().items()
        }
        self.prefixes = tuple(
            f"jwt:{issuer}{'/' if issuer.startswith(SPIFFE) else '#'}" for issuer in self._issuers
        )
        self.files = [each.file for each in self._issuers.values() if isinstance(each, KeysInFile)]
        self.schemes = {
            f"jwt{number}" if number > 1 else "jwt": self._scheme(issuer)
            for number, issuer in enumerate(self._issuers, 1)
        }

    async def start(self) -> None:
        with ExitStack() as started:
            for issuer in self._issuers.values():
                if isinstance(issuer, KeysAtUrl):
                    await issuer.start()
                    started.callback(issuer.close)
            self._started = started.pop_all()

    def close(self) -> None:
        self._started.close()

    def can_grant(self, scopes: Collection[str]) -> bool:
        return True

    async def identify(self, call: Call) -> Caller | None:
        if not (token := bearer_token(call)):
            return None
        key = digest(token)
        known = self._verified.get(key)
        if known and time.time() < known[1]:
            return known[0]
        if not (unpacked := keys.unpack(token)):
            return None
        # The claims come first, so that a token meant for others never troubles the issuer.
        claims = Claims(unpacked.payload)
        issuer = claims.issuer_among(self._issuers)
        claims.check_type(unpacked.protected)
        claims.check_audience(self._settings.jwt_audience)
        expiry, caller = claims.expiry(time.time()), self._caller(issuer, claims)
        await self._check_signature(unpacked, self._issuers[issuer])
        self._verified[key] = caller, expiry
        return caller

    def _caller(self, issuer: str, claims: Claims) -> Caller:
        settings = self._settings
        if issuer.startswith(SPIFFE):
            name = claims.subject(["sub"])  # It begins with its trust domain.
        else:
            # A subject is unique only within its issuer, and tasks outlive a change of issuer.
            name = f"{issuer}#{claims.subject(settings.jwt_caller_claim)}"
        return caller_from("jwt", name, claims.scopes(settings.jwt_scope_claims))

    async def _check_signature(self, token: CompactSignature, issuer: IssuerKeys) -> None:
        algorithms, key_id = self._settings.jwt_algorithms, token.protected.get("kid")
        if token.protected["alg"] not in algorithms:
            raise refusal(f"is not signed with {' or '.join(algorithms)}")
        named = [each for each in issuer.keys if each.kid == key_id]
        if not keys.signer_of(token, named or issuer.keys, algorithms):
            if not named:
                await issuer.refresh()
            if named or not keys.signer_of(token, issuer.keys, algorithms):
                raise refusal("is not signed by its issuer")

    def _scheme(self, issuer: str) -> pb.SecurityScheme:
        audiences = " or ".join(self._settings.jwt_audience)
        description = f"A JWT from {issuer} for the audience {audiences}."
        if url := self._issuers[issuer].discovery_url:
            oidc = pb.OpenIdConnectSecurityScheme(description=description, open_id_connect_url=url)
            return pb.SecurityScheme(open_id_connect_security_scheme=oidc)
        return bearer_scheme(description, "JWT")
