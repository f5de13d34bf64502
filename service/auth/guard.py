"""The one place that admits or refuses a caller."""

import asyncio
import ssl
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import Message

from a2ad.core.addresses import is_loopback, is_wildcard
from a2ad.core.errors import PermissionDenied, SetupError, Unauthenticated
from a2ad.core.keys import Key, load_keys, public_set
from a2ad.core.signing import MOST_KEYS, sign_card
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Agent
from ..api.call import ANONYMOUS, Call, Caller
from ..store.contract import Store
from .api_keys import ApiKeys
from .audit import AuditLog
from .certificates import Certificates
from .challenges import InvalidToken
from .custom import Authenticator
from .policy import Policy
from .policy_file import read_policy
from .quotas import RateLimit, StreamCap, TaskCap
from .rotation import FromFiles, Rotation
from .sites import Sites
from .sources import Source, bearer_token
from .tls import ServerTls
from .tokens import Tokens

if TYPE_CHECKING:
    from ..settings import Settings

_WAYS = "--api-keys, --jwt-issuer, --tls-client-ca, --trusted-proxies or --authenticator"


class Guard:
    def __init__(
        self,
        settings: "Settings",
        agents: Mapping[str, Agent],
        store: Store,
        *,
        is_mounted: bool = False,
    ) -> None:
        """Raises SetupError for an unsafe or contradictory set-up."""
        local = is_loopback(settings.host)
        tls = None
        if settings.tls_cert:
            tls = ServerTls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        self._sources = _sources(settings, tls)
        self._headers = {name for source in self._sources for name in source.headers}
        if not (self._sources or local or settings.allow_anonymous):
            raise SetupError(
                f"--host {settings.host} would let anyone on the network call: "
                f"add {_WAYS}, or else --allow-anonymous"
            )
        read = partial(self._read_policy, settings, list(agents))
        self._policy: FromFiles[Policy] = FromFiles("access lists", [settings.config], read)
        for agent in agents.values():
            self._check_skills(agent)
            if agent.needs_authentication and not (self._sources or settings.allow_anonymous):
                raise SetupError(
                    f"the card of {agent.name} asks for credentials, and nothing here would check "
                    f"them: add {_WAYS}, or else --allow-anonymous"
                )
        self._lets_anyone_in = settings.allow_anonymous or not self._sources
        self._exposed = settings.allow_anonymous or bool(
            settings.public_url or settings.public_grpc_url
        )

        # A mounted app's HTTP port is its host's, and may be plain whatever certificate we have.
        self.ssl_context: ssl.SSLContext | None = tls.context if tls and not is_mounted else None
        self.grpc_credentials: grpc.ServerCredentials | None = tls.grpc_credentials if tls else None
        self.sites = Sites(
            settings.public_url,
            settings.cors_origins,
            # Under TLS, a page that points its own name here meets the wrong certificate.
            checks_host=local and self._lets_anyone_in and not self.ssl_context,
        )
        self.takes_bearer_tokens = "authorization" in self._headers
        self._signing_keys: FromFiles[list[Key]] = FromFiles(
            "signing keys", settings.signing_keys, lambda _: _signing_keys(settings)
        )
        rotated: list[FromFiles[Any]] = [self._policy, self._signing_keys]
        rotated += [each for source in self._sources for each in source.files]
        self.rotation = Rotation([*rotated, tls.files] if tls else rotated)
        self.audit = AuditLog(settings.audit_log)
        self.streams = StreamCap(settings.max_streams)
        self._rate = RateLimit(settings.rate_limit)
        self._tasks = TaskCap(settings.max_unfinished, store)

    def _read_policy(self, settings: "Settings", tenants: list[str], old: Policy | None) -> Policy:
        policy = read_policy(settings, tenants, old)
        if not (policy.is_empty or self._sources):
            raise SetupError(f"allow lists and [scopes] need a way to know callers: add {_WAYS}")
        return policy

    def _check_skills(self, agent: Agent) -> None:
        for skill in agent.skills.values():
            if skill.scopes and not self.can_grant(skill.scopes):
                raise SetupError(
                    f"skill {skill.id!r} needs the scope {' '.join(skill.scopes)}, which no caller "
                    "can hold: give it to a key in --api-keys, grant it under [scopes] "
                    "in --config, or add --jwt-issuer"
                )
            if skill.extended and not self._sources:
                raise SetupError(f"skill {skill.id!r} is for authenticated callers: add {_WAYS}")

    @property
    def knows_callers(self) -> bool:
        return bool(self._sources)

    @property
    def policy(self) -> Policy:
        return self._policy.value

    @property
    def signing_keys(self) -> list[Key]:
        return self._signing_keys.value

    @property
    def jwks(self) -> dict[str, Any]:
        return public_set(self.signing_keys)

    def can_grant(self, scopes: Collection[str]) -> bool:
        return any(self._can_hold(source, scopes) for source in self._sources)

    def _can_hold(self, source: Source, scopes: Collection[str]) -> bool:
        return source.can_grant(set(scopes) - self.policy.grantable(source.prefixes))

    async def start(self) -> None:
        async with AsyncExitStack() as parts:
            for source in self._sources:
                await source.start()
                parts.callback(source.close)
            parts.callback(asyncio.create_task(self.rotation.run()).cancel)
            self.audit.start()
            parts.push_async_callback(self.audit.close)
            self._parts = parts.pop_all()

    async def close(self) -> None:
        await self._parts.aclose()

    async def authenticate(self, call: Call) -> None:
        """Find out who calls, and refuse them unless they may call this server."""
        await self.identify(call)
        self._policy.value.check_server(call.caller)

    async def identify(self, call: Call) -> None:
        """Find out who calls, and count the call against their rate."""
        self.sites.check(call.headers)
        try:
            caller = await self._identify(call)
        except Unauthenticated as error:
            if bearer_token(call):
                raise InvalidToken(error.message, metadata=error.metadata) from None
            raise
        call.identify_again = call.identify_again or (lambda: caller)
        call.caller, call.authenticated = self._policy.value.with_scopes(caller), True
        self.count_call(caller.id)

    def check_access(self, call: Call) -> None:
        """Whether it may call its agent now: a key or a list may have changed since it began."""
        policy = self._policy.value
        if call.identify_again:
            if (caller := call.identify_again()).id != call.caller.id:
                raise Unauthenticated("The credentials now belong to another caller")
            call.caller = policy.with_scopes(caller)
        policy.check(call.caller, call.tenant)

    def still_allows(self, caller: Caller, tenant: str) -> bool:
        """As `check_access`, for what outlasts a call and its credential. So it goes by name.

        `caller` has the scopes of that credential, without those that it was granted.
        """
        if not self._sources:
            return True
        identities = [each for source in self._sources for each in source.identities_of(caller)]
        if caller.anonymous and self._lets_anyone_in:
            identities.append(caller)
        policy = self._policy.value
        return any(policy.allows(policy.with_scopes(each), tenant) for each in identities)

    def count_call(self, who: str) -> None:
        self._rate.take(who, time.monotonic())
        self.audit.check_room()

    async def _identify(self, call: Call) -> Caller:
        for source in self._sources:
            if not source.headers:
                self._refuse_unclaimed(call)
            if caller := await source.identify(call):
                return caller
        self._refuse_unclaimed(call)
        if self._lets_anyone_in:
            return ANONYMOUS
        raise Unauthenticated("This agent needs credentials: its card says which")

    def _refuse_unclaimed(self, call: Call) -> None:
        """A bad credential never falls back on the connection's identity, nor on having none."""
        for name in self._headers:
            if call.headers.get(name):
                raise Unauthenticated(f"The {name} header holds no valid credential")

    def is_anybody(self, caller: Caller) -> bool:
        """Whether strangers share this identity, so that only ids keep their tasks apart."""
        return self._exposed and caller.anonymous

    def admit(self, request: Message, caller: Caller) -> None:
        lists_all = isinstance(request, pb.ListTasksRequest) and not request.context_id
        if lists_all and self.is_anybody(caller):
            raise PermissionDenied(
                "Without credentials, tasks can be listed only by contextId", field="contextId"
            )

    async def permit_task(self, agent: Agent, caller: Caller) -> AbstractContextManager[None]:
        """The cap on unfinished tasks. Hold the result until the task is committed."""
        return await self._tasks.permit(agent.tenant, caller.id)

    def finish_card(self, card: pb.AgentCard, agent: Agent) -> None:
        """Say what is enforced, and sign."""
        for source in self._sources:
            for name, scheme in source.schemes.items():
                card.security_schemes[name].CopyFrom(scheme)
        card.security_requirements.extend(self._requirements(()))
        if self._sources and self._lets_anyone_in:
            card.security_requirements.add()
        for described in card.skills:
            if scopes := agent.listed_skills[described.id].scopes:
                described.security_requirements.extend(self._requirements(scopes))
        sign_card(card, self.signing_keys)

    def _requirements(self, scopes: Collection[str]) -> list[pb.SecurityRequirement]:
        """Any one of them will do."""
        return [
            pb.SecurityRequirement(schemes={name: pb.StringList(list=scopes)})
            for source in self._sources
            if not scopes or self._can_hold(source, scopes)
            for name in source.schemes
        ]


def _is_reached_from_afar(settings: "Settings") -> bool:
    """Directly, or through a proxy."""
    urls = (settings.public_url, settings.public_grpc_url and f"//{settings.public_grpc_url}")
    hosts = [settings.host, *(urlsplit(url).hostname or "" for url in urls if url)]
    return not all(map(is_loopback, hosts))


def _sources(settings: "Settings", tls: ServerTls | None) -> list[Source]:
    """In order of precedence: many callers may share an application's key, or a connection."""
    sources: list[Source] = []
    if settings.authenticator:
        sources.append(Authenticator(settings.authenticator, settings.authenticator_header))
    if settings.jwt_issuer:
        sources.append(Tokens(settings))
    if settings.api_keys:
        exposed = _is_reached_from_afar(settings)
        sources.append(ApiKeys(settings.api_keys, settings, exposed=exposed))
    if settings.tls_client_ca or settings.trusted_proxies:
        sources.append(Certificates(settings.trusted_proxies, tls))
    return sources


def _signing_keys(settings: "Settings") -> list[Key]:
    keys = []
    for path in settings.signing_keys:
        if not (private := [key for key in load_keys(path) if key.is_private]):
            raise SetupError(f"{path} holds only a public key, and signing needs the private one")
        keys += private
    if len({key.kid for key in keys}) < len(keys) or len(keys) > MOST_KEYS:
        raise SetupError(f"--signing-keys takes up to {MOST_KEYS} keys, each with its own kid")
    if keys and is_wildcard(settings.host) and not settings.public_url:
        raise SetupError(
            f"with --host {settings.host} the card's address is whatever a caller says it is, "
            "and that cannot be signed: add --public-url"
        )
    return keys
