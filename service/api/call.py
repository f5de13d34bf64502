"""What a binding knows about one call, apart from its request message."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from a2ad.core.methods import VERSION

from ..memory import Reservation


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a call. `id` owns tasks, and is unique across all sources of identity."""

    id: str
    scopes: frozenset[str] = field(default_factory=frozenset)

    @property
    def anonymous(self) -> bool:
        return self.id == ANONYMOUS.id

    def __str__(self) -> str:
        return self.id


ANONYMOUS = Caller("anonymous")


class Peer(Protocol):
    """The other end of the connection. Methods, because most calls never ask."""

    def address(self) -> str:
        """Its IP address."""

    def certificate(self) -> bytes | None:
        """The client certificate that TLS verified, as DER."""

    def chain(self) -> str:
        """The certificates that were sent with that one, as PEM. They are the peer's own word."""

    def query(self, name: str) -> str | None:
        """A parameter of the request's URL."""


@dataclass(slots=True)
class Call:
    binding: str
    headers: Mapping[str, str]
    """Looked up by lower-case name. Repeated `a2a-extensions` values are joined with commas."""
    peer: Peer
    memory: Reservation
    version: str = VERSION
    """The protocol version that the request was written in."""
    requested_version: str | None = None
    """What the caller's `A2A-Version` says, or implies by its absence; None if nothing."""

    # Filled in on admission.
    authenticated: bool = False
    caller: Caller = ANONYMOUS
    identify_again: Callable[[], Caller] | None = None
    """Whom its credential names by now, without granted scopes. Raises if that is revoked."""
    tenant: str = ""
    extensions: tuple[str, ...] = ()
    """The extensions that the caller asked for and the agent has. Bindings echo them."""
    trace: dict[str, str] | None = None
    """W3C trace context for the work that this call starts."""
    hops: int = 0
    """How many delegations the call has come through."""
    ancestors: Sequence[str] = ()
    """Fingerprints of the tasks that wait for it and own a conversation."""
    task_id: str = ""
    """The task that it is about, once that is known."""
