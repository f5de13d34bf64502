"""The one place that admits or refuses a caller."""

import ssl
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import grpc
from google.protobuf.message import Message

from a2ad.core.errors import A2AError
from a2ad.core.keys import Key
from a2ad.core.methods import Method
from a2ad.generated import a2a_pb2 as pb

from ..agent import Agent
from ..call import ANONYMOUS, Call, Caller
from ..store.contract import Store

if TYPE_CHECKING:
    from ..settings import Settings


class Guard:
    def __init__(self, settings: "Settings", agents: Mapping[str, Agent], store: Store) -> None:
        """Raises SetupError for an unsafe or contradictory set-up."""
        self.ssl_context: ssl.SSLContext | None = None
        self.grpc_credentials: grpc.ServerCredentials | None = None
        self.challenge = ""
        """For WWW-Authenticate."""
        self.signing_keys: list[Key] = []
        self.jwks: dict[str, object] = {"keys": []}

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def identify(self, call: Call) -> Caller:
        return ANONYMOUS

    def admit(self, method: Method, request: Message, call: Call) -> None:
        """Rate limits, and rules about single methods."""

    def open_stream(self, caller: Caller) -> Callable[[], None]:
        """Count a stream against its caller's cap. Returns what to call when it closes."""
        return lambda: None

    async def permit_task(self, agent: Agent, caller: Caller) -> None:
        """The cap on unfinished tasks."""

    def audit(self, method: str, call: Call, error: A2AError | None) -> None:
        """Called for each state-changing call and each call that ends in an error."""

    def finish_card(self, card: pb.AgentCard, agent: Agent) -> None:
        """Add the security schemes, and sign."""
