"""One delivery: a webhook's next events, sent in order until a call fails or time is up."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from a2ad.core.backoff import backoff
from a2ad.core.errors import quoted
from a2ad.core.methods import LEGACY_VERSION

from ...auth.guard import Guard
from ...settings.webhooks import PushSettings
from ...store.contract import Store, StoreUnavailable, Webhook
from ...tasks.cancelling import caller_of
from ...telemetry.metrics import SECONDS
from .configs import Owner, Unreadable, Vault
from .payloads import Payload, next_payloads
from .poster import Miss, Poster
from .window import Window

log = logging.getLogger("a2ad.push")

_LONGEST_BACKOFF = 15 * 60
_LONGEST_RETRY_AFTER = 3600
# After this long a webhook goes to the back of its receiver's queue.
_DELIVERY_SECONDS = 1
# A 0.3 receiver is sent the whole task each time. Its webhook then pauses for this many times as
# long as the body took to build, so that a large, busy task cannot take all of the CPU.
_REST_AFTER_WHOLE_TASK = 4
LONGEST_REST = 5
"""Seconds. No pause is longer, unless the last call failed."""
_MOST_JITTER = 1.1
# Tried again like any failure: the revocation may be a mistake, or this replica's file out of date.
_REVOKED = Miss("its caller may no longer call this agent")


def retry_pause(attempts: int, first: float, retry_after: float = 0) -> float:
    """Seconds to wait after this many failures in a row. Never less than the receiver asked."""
    pause = backoff(attempts, first, max(first, _LONGEST_BACKOFF))
    asked = min(retry_after, _LONGEST_RETRY_AFTER)
    return max(pause, asked * random.uniform(1, _MOST_JITTER))


def longest_retry_pause(first: float) -> float:
    return max(first, _LONGEST_BACKOFF, _LONGEST_RETRY_AFTER) * _MOST_JITTER


@dataclass(eq=False, slots=True)
class Delivery:
    webhook: Webhook
    """With the progress and failures so far, which the worker saves."""
    window: Window
    pause: float = 0
    """Seconds before its next delivery."""


class PushMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        calls = Histogram(
            "a2ad_webhook_call_seconds",
            "Calls to webhooks, and their time.",
            ["outcome"],
            buckets=SECONDS,
            registry=registry,
        )
        self.delivered, self.failed = calls.labels("delivered"), calls.labels("failed")
        self.lag = Histogram(
            "a2ad_webhook_lag_seconds",
            "From a task's change of status to its delivery.",
            buckets=(*SECONDS, 3600),
            registry=registry,
        )
        self.given_up = Counter(
            "a2ad_webhooks_given_up", "Webhooks that became dead letters.", registry=registry
        )
        self.held = Gauge(
            "a2ad_webhooks_in_flight", "Webhooks being delivered here.", registry=registry
        )


@dataclass(frozen=True, slots=True)
class Deliverer:
    store: Store
    guard: Guard
    vault: Vault
    poster: Poster
    settings: PushSettings
    metrics: PushMetrics

    async def deliver(
        self, delivery: Delivery, may_go_on: Callable[[Delivery], Awaitable[bool]]
    ) -> None:
        """Between calls, `may_go_on` saves progress and says if this node still has the webhook."""
        try:
            miss = await self._send(delivery, may_go_on)
        except StoreUnavailable:
            # No fault of the receiver's, so it costs no attempt.
            miss, delivery.pause = None, self.store.poll_interval
        except Unreadable as error:
            miss = Miss(str(error))
        except Exception as error:
            log.exception("A delivery for task %s hit a fault", delivery.webhook.task_id)
            miss = Miss(f"an internal error ({type(error).__name__})")
        if miss:
            self._record_failure(delivery, miss)

    async def _send(
        self, delivery: Delivery, may_go_on: Callable[[Delivery], Awaitable[bool]]
    ) -> Miss | None:
        webhook = delivery.webhook
        config, owner = self.vault.open(webhook.config)
        if not owner:
            if not (row := await self.store.row(webhook.task_id)):
                return None
            owner = Owner(caller_of(row), row.agent)
        began = time.monotonic()
        payloads = await next_payloads(self.store, webhook, config.version)
        for index, payload in enumerate(payloads):
            if index and (
                time.monotonic() - began > _DELIVERY_SECONDS or not await may_go_on(delivery)
            ):
                break
            if payload.message.WhichOneof("payload"):
                if not self.guard.still_allows(owner.caller, owner.tenant):
                    return _REVOKED
                body = payload.body(config.version)
                if not self.store.lease_holds():
                    break
                started = time.monotonic()
                if config.version == LEGACY_VERSION:
                    delivery.pause = min((started - began) * _REST_AFTER_WHOLE_TASK, LONGEST_REST)
                miss = await self.poster.post(webhook, config, payload.seq, body)
                seconds = time.monotonic() - started
                delivery.window.adjust(miss, seconds)
                self._count(payload, miss, seconds)
                if miss:
                    return miss
            delivery.webhook = webhook._replace(delivered=payload.seq, attempts=0)
        return None

    def _count(self, payload: Payload, miss: Miss | None, seconds: float) -> None:
        (self.metrics.failed if miss else self.metrics.delivered).observe(seconds)
        if not miss and (changed_at := payload.status_time):
            self.metrics.lag.observe(max(0, time.time() - changed_at))

    def _record_failure(self, delivery: Delivery, miss: Miss) -> None:
        webhook = delivery.webhook
        attempts = webhook.attempts + 1
        final = miss.final or attempts >= self.settings.push_attempts
        delivery.webhook = webhook._replace(attempts=attempts, error=miss.cause if final else None)
        delivery.pause = retry_pause(attempts, self.settings.push_backoff, miss.retry_after)
        if final:
            self.metrics.given_up.inc()
        log.log(
            logging.WARNING if final else logging.INFO if attempts == 1 else logging.DEBUG,
            "Webhook %s of task %s, at %s, failed (%s) and %s",
            quoted(webhook.id),
            webhook.task_id,
            webhook.target,
            miss.cause,
            "is given up: see a2ad dead-letters" if final else "will be tried again",
        )
