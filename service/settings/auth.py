"""The settings that say who may call, and how much."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, IPvAnyNetwork, field_validator, model_validator

from a2ad.core.keys import PUBLIC_KEY_ALGORITHMS

from .callers import AllowList
from .types import CommaList, Duration

SPIFFE = "spiffe://"

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]

# A setting that would do nothing without another is a mistake that may leave a server open.
_NEEDS = [
    ("api_key_query", "api_keys"),
    ("api_key_cookie", "api_keys"),
    ("jwt_issuer", "jwt_audience"),
    ("jwt_audience", "jwt_issuer"),
    ("jwt_keys", "jwt_issuer"),
    ("jwt_ca", "jwt_issuer"),
    ("tls_key", "tls_cert"),
    ("tls_client_ca", "tls_cert"),
    ("authenticator_header", "authenticator"),
]


class AuthSettings(BaseModel):
    api_keys: Path | None = Field(None, description='A TOML file of lines like alice = "secret".')
    api_key_query: _Name | None = Field(
        None, description="Also take an API key from this query parameter."
    )
    api_key_cookie: _Name | None = Field(None, description="Also take an API key from this cookie.")
    jwt_issuer: CommaList[str] = Field(
        [], description="Accept JWTs from these OAuth2 or OIDC issuers, or SPIFFE trust domains."
    )
    jwt_audience: CommaList[str] = Field([], description="A JWT must be meant for one of these.")
    jwt_keys: CommaList[str] = Field(
        [],
        description="The issuer's keys, as a JWKS URL or a file; with several issuers, "
        "ISSUER=KEYS. Default: by discovery.",
    )
    jwt_ca: Path | None = Field(None, description="Authorities of the issuer's certificate (PEM).")
    jwt_algorithms: CommaList[str] = Field(
        ["RS256", "ES256", "EdDSA"], min_length=1, description="How a JWT may be signed."
    )
    jwt_caller_claim: CommaList[str] = Field(
        ["sub"], min_length=1, description="The first of these claims in a JWT names the caller."
    )
    jwt_scope_claims: CommaList[str] = Field(
        ["scope", "scp", "roles"],
        description="The claims that list the caller's scopes. Dots lead into nested claims.",
    )
    jwt_keys_refresh: Duration = Field(
        300, ge=1, description="How often to fetch the issuer's keys again."
    )
    tls_cert: Path | None = Field(
        None, description="Serve TLS on both ports with this chain (PEM)."
    )
    tls_key: Path | None = Field(None, description="Its private key, if that is in another file.")
    tls_client_ca: Path | None = Field(
        None, description="Know callers by client certificates from these authorities (PEM)."
    )
    trusted_proxies: CommaList[IPvAnyNetwork] = Field(
        [], description="Believe x-forwarded-client-cert from these addresses or networks."
    )
    authenticator: str | Callable[..., Any] | None = Field(
        None, description="Your own function that names a call's caller: file.py:function."
    )
    authenticator_header: _Name | None = Field(
        None, description="The header that it reads, for the card. Default: a bearer token."
    )
    allow_anonymous: bool = Field(
        False, description="Let in callers without credentials, from any address."
    )
    allow: AllowList = Field(
        None,
        description="Only these may call, such as key:alice, mesh:spiffe://example.com/hr/* or "
        "scope:payroll. Default: any caller but one whose JWT has no scope or role.",
    )
    signing_keys: CommaList[Path] = Field(
        [], description="Sign the card with each private key in these files (JWK or PEM)."
    )
    rate_limit: float = Field(
        50_000, ge=0.001, le=1e9, description="Calls a second for one caller, in one process."
    )
    max_streams: int = Field(
        20_000, ge=1, description="Streams that one caller may have open, in one process."
    )
    max_unfinished: int = Field(
        100_000, ge=1, description="Unfinished tasks of one caller with one agent."
    )
    audit_log: Path | None = Field(
        None,
        description="A file for audit lines, - for standard error, or off. "
        "Default: standard error or, if that is a terminal, a2ad-audit.log.",
    )

    @field_validator("signing_keys", mode="before")
    @classmethod
    def _one_path_or_several(cls, paths: object) -> object:
        return [paths] if isinstance(paths, Path) else paths

    @field_validator("jwt_issuer", "jwt_keys", mode="before")
    @classmethod
    def _none_is_empty(cls, names: object) -> object:
        return [] if names is None else names

    @field_validator("jwt_algorithms")
    @classmethod
    def _have_public_keys(cls, names: list[str]) -> list[str]:
        spelling = {name.lower(): name for name in PUBLIC_KEY_ALGORITHMS}
        if not all(name.lower() in spelling for name in names):
            raise ValueError(f"choose among {', '.join(PUBLIC_KEY_ALGORITHMS)}")
        return [spelling[name.lower()] for name in names]

    @field_validator("trusted_proxies")
    @classmethod
    def _are_not_everyone(cls, networks: list[IPvAnyNetwork]) -> list[IPvAnyNetwork]:
        if any(network.prefixlen == 0 for network in networks):
            raise ValueError("that would let anyone claim any identity: name the proxies")
        return networks

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        for given, needed in _NEEDS:
            if getattr(self, given) and not getattr(self, needed):
                raise ValueError(f"--{given} needs --{needed}".replace("_", "-"))
        self.keys_by_issuer()
        return self

    def keys_by_issuer(self) -> dict[str, str | None]:
        """Where each issuer's keys are; None if discovery is to find them."""
        places: dict[str, str | None] = dict.fromkeys(each.rstrip("/") for each in self.jwt_issuer)
        for given in self.jwt_keys:
            issuer, _, place = given.partition("=")
            if (issuer := issuer.rstrip("/")) not in places or not place:
                if len(places) > 1:
                    # Or one issuer could sign for another's callers.
                    raise ValueError(
                        f"--jwt-keys {given}: write ISSUER=KEYS, with one of {', '.join(places)}"
                    )
                [issuer], place = places, given
            if places[issuer]:
                raise ValueError(f"--jwt-keys names two places for {issuer}")
            places[issuer] = place
        for domain in (issuer for issuer in places if issuer.startswith(SPIFFE)):
            if "/" in domain.removeprefix(SPIFFE):
                raise ValueError(f"--jwt-issuer {domain}: name the trust domain, with no path")
            if not places[domain]:
                raise ValueError(f"--jwt-issuer {domain} needs its bundle in --jwt-keys")
        return places
