"""What a user declares: an agent and its skills."""

import atexit
import inspect
import re
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast, overload

from .headers import header_names
from .run import Run
from .skill import Skill, SkillOptions

if TYPE_CHECKING:
    from a2ad.client.connecting import Connection
    from a2ad.client.discovery import Card

F = TypeVar("F", bound=Callable[..., Any])
Router = Callable[[Run], str | Awaitable[str | None] | None]
Lifespan = Callable[[Any], AbstractAsyncContextManager[Any] | AsyncIterator[Any]]

_TENANT = re.compile(r"\w[\w.-]{0,63}")


@dataclass(frozen=True)
class Extension:
    """A protocol extension to declare in the card. `run.extensions` has those a caller asks for."""

    uri: str
    description: str = ""
    required: bool = False
    params: Mapping[str, Any] | None = None


class Agent:
    """Holds skills. Its card is derived from them and from the server's settings.

    `tenant` names the agent in URLs and in the store, and defaults to `name` in lower case with
    hyphens. An agent that is renamed keeps its stored tasks by keeping its tenant.
    `provider` is an organisation and its URL. A task that has come through `max_hops`
    delegations may not delegate again.

    `headers` names those of the caller's that skills get in `run.headers`. So does
    `secret_headers`, for credentials whose names do not show it. `lifespan` takes the agent and
    gives an async context manager, which is open for as long as a server runs the agent's skills.
    """

    def __init__(
        self,
        name: str,
        description: str,
        *,
        version: str = "1.0.0",
        tenant: str | None = None,
        provider: tuple[str, str] | None = None,
        documentation_url: str | None = None,
        icon_url: str | None = None,
        extensions: Sequence[Extension] = (),
        max_hops: int = 8,
        headers: Sequence[str] = (),
        secret_headers: Sequence[str] = (),
        lifespan: Lifespan | None = None,
    ) -> None:
        if not name.strip():
            raise ValueError("an agent needs a name")
        self.name = name
        self.description = description
        self.version = version
        from_name = "-".join(re.findall(r"\w+", name.lower()))[:64]
        self.tenant = check_tenant(tenant or from_name or "agent")
        self.has_given_tenant = bool(tenant)
        self.provider = provider
        self.documentation_url = documentation_url
        self.icon_url = icon_url
        self.extensions = tuple(extensions)
        self.skills: dict[str, Skill] = {}
        self.has_conversations = False
        self.route: Router | None = None
        self.max_hops = max_hops
        self.peers: dict[str, Connection] = {}
        self.remote_skills: dict[str, Skill] | None = None
        """Those of an upstream, which picks among them itself."""
        self.needs_authentication = False
        """Whether it is hosted, and its own card says that callers must have credentials."""
        self.card_revision = 0
        """Raised by whoever changes what the card says while the agent is served."""
        self.secret_headers = header_names(secret_headers, "secret_headers")
        self.headers = frozenset(header_names(headers, "headers") + self.secret_headers)
        if lifespan is not None and not _opens_a_context(lifespan):
            raise TypeError(
                "lifespan takes a function such as `async def lifespan(agent): ... yield ...`, "
                f"not {lifespan!r}"
            )
        is_bare = inspect.isasyncgenfunction(lifespan)
        self._lifespan: Any = asynccontextmanager(cast(Any, lifespan)) if is_bare else lifespan
        self._resources: dict[object, Any] = {}
        """One for each server in this process that has the agent."""

    @property
    def resources(self) -> Any:
        """What the agent's `lifespan` has yielded."""
        for resources in reversed(self._resources.values()):
            return resources
        raise RuntimeError(f"{self.name} has resources only while a server runs it")

    @asynccontextmanager
    async def open_resources(self) -> AsyncIterator[None]:
        """A server does this. So may a test that calls a skill's function directly."""
        async with self._lifespan(self) if self._lifespan else nullcontext() as resources:
            self._resources[key := object()] = resources
            try:
                yield
            finally:
                del self._resources[key]

    @property
    def listed_skills(self) -> dict[str, Skill]:
        """The skills that callers see."""
        return self.skills if self.remote_skills is None else self.remote_skills

    def peer(self, url: "str | Card", **options: Any) -> str:
        """Say how `run.delegate` reaches `url`, with the options of `connect`. Returns `url`.

        Given a card in place of `url`, it returns the address to delegate to.

        Credentials belong here, where any replica finds them to cancel a child, and not in a task.
        """
        from a2ad.client import connect

        connection = connect(url, **options)
        self.peers[peer_key(connection.address)] = connection
        return connection.address

    @overload
    def skill(self, function: F, /, **options: Unpack[SkillOptions]) -> F: ...
    @overload
    def skill(self, /, **options: Unpack[SkillOptions]) -> Callable[[F], F]: ...
    def skill(
        self, function: F | None = None, /, **options: Unpack[SkillOptions]
    ) -> F | Callable[[F], F]:
        """Declare a function as a skill: `@agent.skill`, or with options `@agent.skill(...)`."""

        def declare(function: F) -> F:
            self.add(Skill.from_function(function, **options))
            return function

        return declare if function is None else declare(function)

    def add(self, skill: Skill) -> None:
        if skill.id in self.skills:
            raise ValueError(f"{self.name} already has a skill called {skill.id!r}")
        if skill.default and any(other.default for other in self.skills.values()):
            raise ValueError(f"{self.name} already has a default skill")
        self.skills[skill.id] = skill
        self.has_conversations |= bool(skill.conversation)

    def router(self, function: F) -> F:
        """Declare the function that picks a skill id for a message, or None to leave it open."""
        if self.route:
            raise ValueError(f"{self.name} already has a router")
        self.route = function
        return function


@atexit.register
def say_how_to_serve() -> None:
    """`python agent.py` would otherwise do nothing, and say nothing. A Server calls this off."""
    script = sys.argv[0]
    names = vars(sys.modules["__main__"])
    if script.endswith(".py") and any(isinstance(value, Agent) for value in names.values()):
        print(f"To serve this agent: a2ad serve {shlex.quote(script)}", file=sys.stderr)


def _opens_a_context(lifespan: object) -> bool:
    """Not so one that has been called already, one that is not async, or one with no `yield`."""
    return callable(lifespan) and not (
        isinstance(lifespan, AbstractAsyncContextManager)
        or inspect.iscoroutinefunction(lifespan)
        or inspect.isgeneratorfunction(inspect.unwrap(lifespan))
    )


def check_tenant(tenant: str) -> str:
    if not _TENANT.fullmatch(tenant):
        raise ValueError(f"tenant {tenant!r} must be up to 64 letters, digits, '.', '_' or '-'")
    return tenant


def peer_key(url: str) -> str:
    return url.strip().rstrip("/")
