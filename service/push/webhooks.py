"""The four push-config methods, and the config that comes with a send."""

from typing import NoReturn

from google.protobuf.message import Message

from a2ad.core.errors import PushNotificationNotSupported
from a2ad.generated import a2a_pb2 as pb

from ..agent import Agent
from ..auth.guard import Guard
from ..call import Call
from ..engine.engine import Engine
from ..engine.intake import WebhookFor
from ..settings import Settings
from ..telemetry.metrics import Metrics


class Webhooks:
    def __init__(self, engine: Engine, guard: Guard, metrics: Metrics, settings: Settings) -> None:
        pass

    async def start(self, url: str) -> None:
        """`url` is the server's own, as callers know it."""

    async def close(self) -> None: ...

    async def inline(self, agent: Agent, request: pb.SendMessageRequest, call: Call) -> WebhookFor:
        raise PushNotificationNotSupported("This agent does not call webhooks")

    async def create(self, agent: Agent, request: Message, call: Call) -> NoReturn:
        raise PushNotificationNotSupported("This agent does not call webhooks")

    get = list_configs = delete = create
