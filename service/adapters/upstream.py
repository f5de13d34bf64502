"""Another A2A agent behind this server: its card is followed, and every task is forwarded to it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from yarl import URL

from a2ad.client import addresses, connect
from a2ad.client.card_reader import CardReader, TrustedKeys
from a2ad.client.connecting import Connection
from a2ad.client.credentials import holds_secret
from a2ad.client.retry import Backoff
from a2ad.core import extensions, values
from a2ad.core.errors import A2AError, SetupError
from a2ad.core.methods import GRPC
from a2ad.core.wire import copy_of
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Agent
from ..api.headers import names_a_credential
from ..api.run import Run, operations_of, request_of
from ..api.skill import Skill
from ..operations.forwarding import UPSTREAM
from ..runtime.values import digest
from ..store.contract import Store, StoreUnavailable
from . import cards
from .contexts import private_context_id

log = logging.getLogger("a2ad.adapters")

A = TypeVar("A", bound=Agent)

_CARD_SECONDS = 60
_LONGEST_PAUSE = 5
# How long a start waits for an upstream that neither answers nor refuses.
_SECONDS_TO_START = 3
_NO_CARD_YET = "This agent has not yet said what it does."
# This server declares these itself, on its own terms.
_OWN_EXTENSIONS = (extensions.RESUME, extensions.DEDUPE, extensions.SCHEMAS)


def agent_for(
    kind: type[A],
    url: str,
    agent_options: Mapping[str, Any],
    share_contexts: bool,
    wait_for: float,
    skill_options: Mapping[str, Any],
    connect_options: Mapping[str, Any],
) -> A:
    """Its one skill takes every task, so stored tasks outlast any change to the upstream's card."""

    async def forward(run: Run) -> None:
        request = request_of(run)
        if not share_contexts:
            request.message.context_id = private_context_id(run.caller, run.context_id)
        await operations_of(run).forward(request, wait_for)

    agent = kind(agent_options["tenant"], _NO_CARD_YET, **agent_options)
    skill = Skill(
        function=forward,
        id=UPSTREAM,
        name=UPSTREAM,
        description="Forwards the task.",
        tags=[UPSTREAM],
        durable=True,
        enforces_modes=False,
        keeps_place=True,
        **skill_options,
    )
    agent.add(skill)
    agent.remote_skills = {}
    agent.peers[UPSTREAM] = _connection(url, connect_options, agent.headers)
    return agent


@asynccontextmanager
async def following_cards(agents: Iterable[Agent], store: Store) -> AsyncIterator[None]:
    """Upstreams get a moment, all at once, to send their cards. One that is down stops nothing."""
    followers = [CardFollower(agent, store) for agent in agents if agent.remote_skills is not None]
    tasks = [asyncio.create_task(follower.follow()) for follower in followers]
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_START):
                for follower in followers:
                    await follower.has_tried.wait()
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _connection(url: str, options: Mapping[str, Any], passed_on: Collection[str]) -> Connection:
    """Raises SetupError for what no later try could mend. `passed_on` names callers' headers."""
    if "retry_for" in options:
        raise TypeError("from_upstream takes wait_for, not retry_for")
    for name in filter(names_a_credential, passed_on):
        raise SetupError(
            f"callers' credentials are never passed to an upstream, and {name} names one: "
            "give a2ad its own with token, api_key or own_headers"
        )
    try:
        # The task does the waiting, since it can record that nothing has been sent.
        connection = connect(url, **options, retry_for=0)
        address = addresses.parse(url, tls=connection.tls.is_set)
    except A2AError as error:
        raise SetupError(f"the upstream cannot be used: {error}") from None
    if addresses.is_grpc(address):
        raise SetupError("the upstream's card is needed: give its HTTP address, not its gRPC one")
    are_secret = connection.credentials.are_secret or holds_secret(passed_on)
    if are_secret and not connection.credentials.may_go_to(address):
        raise SetupError(
            f"credentials or headers would go to {addresses.shown(address)} in clear text: use "
            "https:// or, on a network that you trust, --upstream-cleartext (allow_cleartext=True)"
        )
    if not address.path.endswith(".json"):
        connection.reader = SameHostReader(options.get("trusted_keys"), address)
    return connection


class SameHostReader(CardReader):
    """Reads a card as if its interfaces were on the host that the operator has named.

    A card often names `localhost`, or the public address that now leads to this server.
    """

    def __init__(self, trusted: TrustedKeys | None, address: URL) -> None:
        super().__init__(trusted)
        self._address = address

    def read(self, document: Any) -> pb.AgentCard:
        card = super().read(document)
        guessed = []
        for interface in card.supported_interfaces[:]:
            with suppress(A2AError):  # A relative address needs no change.
                if self._move(interface) and interface.protocol_binding == GRPC:
                    guessed.append(copy_of(interface))
                    card.supported_interfaces.remove(interface)
        # Their ports may not be those that the card gives, so they are tried last.
        card.supported_interfaces.extend(guessed)
        return card

    def _move(self, interface: pb.AgentInterface) -> bool:
        own, named = self._address, addresses.parse(interface.url)
        if named.host == own.host or (addresses.is_loopback(named) and addresses.is_loopback(own)):
            return False
        if interface.protocol_binding == GRPC:
            interface.url = str(own.origin().with_port(named.port))
        else:
            interface.url = str(own.origin().join(named.relative()))
        return True


class CardFollower:
    """Keeps an agent's card in step with its upstream's. The last good one stays in force.

    That is stored too, for a server that starts while the upstream is down.
    """

    def __init__(self, agent: Agent, store: Store) -> None:
        self.has_tried = asyncio.Event()
        self._agent = agent
        self._store = store
        # Another address may be another agent.
        self._key = f"card of {digest(agent.peers[UPSTREAM].address)}"
        self._card: pb.AgentCard | None = None
        self._stored: pb.AgentCard | None = None

    async def follow(self) -> None:
        tenant, logged, pauses = self._agent.tenant, "", Backoff(_LONGEST_PAUSE)
        await self._take_stored()
        while True:
            try:
                card, _ = await self._agent.peers[UPSTREAM].card()
                if card != self._card:
                    self._take(card)
                await self._keep(card)
            except Exception as error:  # The user's own TokenSource may raise anything.
                problem = error.message if isinstance(error, A2AError) else repr(error)
                if problem != logged:
                    log.warning("Agent %s cannot read its upstream's card: %s", tenant, problem)
                logged, pause = problem, pauses.next_delay()
            else:
                if logged:
                    log.info("Agent %s has read its upstream's card", tenant)
                logged, pause, pauses = "", _CARD_SECONDS, Backoff(_LONGEST_PAUSE)
            self.has_tried.set()
            await asyncio.sleep(pause)

    async def _take_stored(self) -> None:
        tenant = self._agent.tenant
        try:
            if stored := (await self._store.notes(tenant)).get(self._key):
                self._take(pb.AgentCard.FromString(stored))
                self._stored = self._card
        except Exception as error:  # Whatever is wrong with it, the upstream may have a good one.
            log.warning("Cannot use the stored card of the upstream of %s: %r", tenant, error)

    async def _keep(self, card: pb.AgentCard) -> None:
        if card != self._stored:
            with suppress(StoreUnavailable):  # The next reading tries again.
                await self._store.set_note(self._agent.tenant, self._key, card.SerializeToString())
                self._stored = card

    def _take(self, card: pb.AgentCard) -> None:
        agent = self._agent
        for extension in card.capabilities.extensions:
            values.check(extension.params, f"the params of {extension.uri}")
        attributes = cards.attributes_of(card)
        declared = {each.uri: each for each in attributes["extensions"]}
        attributes["extensions"] = tuple(
            each for uri, each in declared.items() if uri not in _OWN_EXTENSIONS
        )
        schemas = declared[extensions.SCHEMAS].params if extensions.SCHEMAS in declared else {}
        skills = cards.skills_of(card, agent.tenant, function=agent.skills[UPSTREAM].function)
        agent.remote_skills = {id: _with_schemas(each, schemas) for id, each in skills.items()}
        vars(agent).update(attributes)
        agent.card_revision += 1
        self._card = card


def _with_schemas(skill: Skill, params: Mapping[str, Any]) -> Skill:
    match params:
        case {"skills": {skill.id: dict() as schemas}}:
            found = {side: each for side, each in schemas.items() if isinstance(each, dict)}
            return replace(
                skill, input_schema=found.get("input"), output_schema=found.get("output")
            )
    return skill
