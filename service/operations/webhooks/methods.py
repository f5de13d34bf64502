"""The four push-config methods, and the config that comes with a send."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from google.protobuf.empty_pb2 import Empty

from a2ad.core.errors import (
    PushNotificationNotSupported,
    TaskNotFound,
    UnsupportedOperation,
    invalid,
    quoted,
)
from a2ad.core.ids import new_id
from a2ad.core.keys import Key
from a2ad.core.lifecycle import TERMINAL
from a2ad.core.methods import LEGACY_VERSION
from a2ad.core.push_targets import Policy
from a2ad.generated import a2a_pb2 as pb

from ...api.agent import Agent
from ...api.call import Call
from ...auth.guard import Guard
from ...settings import Settings
from ...store.contract import TaskRow, Webhook
from ...tasks.queries import not_found
from ...tasks.service import TaskService
from ...telemetry.metrics import Metrics
from .configs import Config, Owner, Unreadable, Vault, read_config
from .delivery import Deliverer, PushMetrics
from .poster import Poster
from .resolver import Refused, Resolver
from .worker import WebhookWorker

MAX_PER_TASK = 16
_INLINE = "configuration.taskPushNotificationConfig."
_LONGEST_GRACE = 2


@dataclass(slots=True)
class Draft:
    """A config that has passed its checks. The engine calls it to make a send's webhook."""

    id: str
    config: Config
    target: str
    sealed: bytes
    on_repeat: Callable[["Draft", str], Awaitable[None]]
    on_answer: Callable[["Draft", str], Awaitable[None]]

    def __call__(self, task_id: str, skipped: int) -> Webhook:
        return Webhook(
            task_id, self.id or self._default_id(task_id), self.target, self.sealed, skipped
        )

    def _default_id(self, task_id: str) -> str:
        # 0.3 clients expect the task's id. Others get a hash, so that two copies of a send that
        # arrive together choose the same id and make one webhook.
        if self.config.version == LEGACY_VERSION:
            return task_id
        return hashlib.sha256(f"{task_id} {self.config.url}".encode()).hexdigest()[:32]

    @property
    def record_key(self) -> str:
        """The task keeps this until it ends, as proof that a send has brought the config."""
        return "webhook:" + hashlib.sha256("\n".join(self.config).encode()).hexdigest()[:32]

    async def fit_into(self, task_id: str) -> None:
        await self.on_answer(self, task_id)

    async def repeated(self, task_id: str) -> None:
        """The send has turned out to repeat the one that made, or answered, this task."""
        await self.on_repeat(self, task_id)


class Webhooks:
    def __init__(
        self, tasks: TaskService, guard: Guard, metrics: Metrics, settings: Settings
    ) -> None:
        self._tasks = tasks
        self._guard = guard
        self._outbox = tasks.store.outbox
        self._settings = settings
        self._metrics = PushMetrics(metrics.registry)
        self._vault = Vault(settings)
        policy = Policy(settings.push_allow, public=settings.push_public)
        self._resolver = Resolver(policy, settings.push_concurrency)
        self._adding: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._parts = AsyncExitStack()

    def _key(self) -> Key | None:
        # A receiver cannot check a signature that has no public half.
        return next((key for key in self._guard.signing_keys if key.key_type != "oct"), None)

    async def start(self, url: str) -> None:
        """`url` is the server's own, as callers know it."""
        settings = self._settings
        if not settings.push:
            return
        poster = Poster(self._resolver, settings.push_timeout, url, self._key)
        self._worker = WebhookWorker(
            Deliverer(self._tasks.store, self._guard, self._vault, poster, settings, self._metrics)
        )
        self._tasks.committer.on_written.append(self._worker.written)
        self._parts.push_async_callback(self._resolver.close)
        self._parts.push_async_callback(poster.close)
        self._parts.push_async_callback(self._worker.close, min(settings.grace, _LONGEST_GRACE))

    async def close(self) -> None:
        await self._parts.aclose()

    # Methods

    async def inline(self, request: pb.SendMessageRequest, call: Call) -> Draft:
        self._check_offered()
        return await self._draft(request.configuration.task_push_notification_config, call, _INLINE)

    async def _fit_into(self, draft: Draft, task_id: str) -> None:
        present = await self._present(task_id)
        draft.id = draft.id or _with_url(present, draft.config)
        _check_room(present, draft(task_id, 0))

    async def _add_to_repeat(self, draft: Draft, task_id: str) -> None:
        """Add the config of a repeated send, whose caller expects this webhook to be called.

        A config that an earlier send brought is not added again: it may have been replaced or
        deleted on purpose since.
        """
        store = self._tasks.store
        async with self._lock(task_id):
            # Read the records before the state, since a task that ends loses its records.
            known = draft.record_key in await store.records(task_id)
            if known or (row := await store.row(task_id)) is None or row.state in TERMINAL:
                return
            present = await self._present(task_id)
            if draft.config not in present.values():
                draft.id = draft.id or _with_url(present, draft.config)
                await self._add(draft, task_id, present)

    async def create(
        self, agent: Agent, request: pb.TaskPushNotificationConfig, call: Call
    ) -> pb.TaskPushNotificationConfig:
        row = await self._task(agent, call, request.task_id)
        call.task_id = row.id
        draft = await self._draft(request, call, "")
        async with self._lock(row.id):
            present = await self._present(row.id)
            twins = (name for name, config in present.items() if config == draft.config)
            draft.id = draft.id or next(twins, None) or new_id()
            await self._add(draft, row.id, present)
        return draft.config.to_proto(row.id, draft.id, request.tenant)

    async def get(
        self, agent: Agent, request: pb.GetTaskPushNotificationConfigRequest, call: Call
    ) -> pb.TaskPushNotificationConfig:
        row = await self._task(agent, call, request.task_id)
        for webhook in await self._outbox.of_task(row.id):
            if webhook.id == request.id:
                return self._shown(webhook, request.tenant, call)
        raise TaskNotFound(
            f"Task {row.id} has no push notification config {quoted(request.id)}",
            metadata={"taskId": row.id},
        )

    async def list_configs(
        self, agent: Agent, request: pb.ListTaskPushNotificationConfigsRequest, call: Call
    ) -> pb.ListTaskPushNotificationConfigsResponse:
        row = await self._task(agent, call, request.task_id)
        try:
            after = bytes.fromhex(request.page_token).decode()
        except ValueError:
            raise invalid("pageToken", "is not one that this method returned") from None
        rest = [webhook for webhook in await self._outbox.of_task(row.id) if webhook.id > after]
        page = rest[: request.page_size or None]
        return pb.ListTaskPushNotificationConfigsResponse(
            configs=[self._shown(webhook, request.tenant, call) for webhook in page],
            next_page_token=page[-1].id.encode().hex() if len(page) < len(rest) else "",
        )

    async def delete(
        self, agent: Agent, request: pb.DeleteTaskPushNotificationConfigRequest, call: Call
    ) -> Empty:
        row = await self._task(agent, call, request.task_id)
        call.task_id = row.id
        await self._outbox.delete(row.id, request.id)
        self._worker.abort(row.id, request.id)
        return Empty()

    # Helpers

    def _check_offered(self) -> None:
        if not self._settings.push:
            raise PushNotificationNotSupported("This agent does not call webhooks")

    async def _task(self, agent: Agent, call: Call, task_id: str) -> TaskRow:
        self._check_offered()
        return await self._tasks.queries.row(agent.tenant, call.caller.id, task_id)

    async def _draft(self, given: pb.TaskPushNotificationConfig, call: Call, prefix: str) -> Draft:
        config, url = read_config(given, call.version, prefix)
        if config.wants_jwt and not self._key():
            raise invalid(
                f"{prefix}authentication.credentials",
                "is required: without them a Bearer webhook gets a JWT that the server signs, "
                "and its operator has given it no --signing-keys",
            )
        try:
            await self._resolver.check(url)
        except Refused as refusal:
            raise invalid(f"{prefix}url", f"is refused: {refusal}") from None
        # Without granted scopes, since a grant can be taken back.
        owner = Owner(call.identify_again() if call.identify_again else call.caller, call.tenant)
        target, sealed = str(url.origin()), self._vault.seal(config, owner)
        return Draft(given.id, config, target, sealed, self._add_to_repeat, self._fit_into)

    def _lock(self, task_id: str) -> asyncio.Lock:
        return self._adding.setdefault(task_id, asyncio.Lock())

    async def _present(self, task_id: str) -> dict[str, Config | None]:
        """By id. One that cannot be read can still be replaced."""
        present: dict[str, Config | None] = {}
        for webhook in await self._outbox.of_task(task_id):
            present[webhook.id] = None
            with suppress(Unreadable):
                present[webhook.id] = self._vault.open(webhook.config).config
        return present

    async def _add(self, draft: Draft, task_id: str, present: dict[str, Config | None]) -> None:
        if (row := await self._tasks.store.row(task_id)) is None:
            raise not_found(task_id)
        webhook = draft(task_id, row.seq)
        _check_room(present, webhook)
        if not await self._outbox.put(webhook):
            raise not_found(task_id)
        self._worker.watch(task_id)

    def _shown(self, webhook: Webhook, tenant: str, call: Call) -> pb.TaskPushNotificationConfig:
        config = self._vault.open(webhook.config).config
        if self._guard.is_anybody(call.caller):
            config = config._replace(token="", credentials="")
        return config.to_proto(webhook.task_id, webhook.id, tenant)


def _with_url(present: dict[str, Config | None], config: Config) -> str:
    """The id of the config that this one renews, if any."""
    same_url = [name for name, each in present.items() if each and each.url == config.url]
    return max(same_url, key=lambda name: present[name] == config, default="")


def _check_room(present: dict[str, Config | None], webhook: Webhook) -> None:
    if webhook.id not in present and len(present) >= MAX_PER_TASK:
        raise UnsupportedOperation(
            f"Task {webhook.task_id} is at the limit of {MAX_PER_TASK} push notification configs: "
            "delete one first"
        )
