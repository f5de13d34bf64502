"""Removing, in small batches, what has outlived its use."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from a2ad.core.ids import now_ms

from ..settings import Settings
from ..store.contract import Upkeep
from ..store.payloads import LASTING
from ..store.retry import repeat
from .cancelling import Canceller

_BATCH = 200
_LONGEST_INTERVAL = 30


class Sweeper:
    def __init__(
        self, upkeep: Upkeep, canceller: Canceller, agents: Collection[str], settings: Settings
    ) -> None:
        self._upkeep = upkeep
        self._canceller = canceller
        self._agents = agents
        self._settings = settings

    async def run(self) -> None:
        settings = self._settings
        ages = (settings.resume_window, settings.retention, settings.parked_expiry)
        interval = min([_LONGEST_INTERVAL, *(max(age / 4, 0.05) for age in ages if age)])
        async with asyncio.TaskGroup() as loops:
            loops.create_task(repeat(self.sweep, lambda: interval))
            # Less often, since no index leads to them and each pass looks at every webhook.
            seldom = max(interval, settings.resume_window / 4)
            loops.create_task(repeat(self.expire_webhooks, lambda: seldom))

    async def sweep(self) -> None:
        upkeep, settings = self._upkeep, self._settings
        duties: list[Callable[[], Awaitable[int]]] = [
            lambda: upkeep.expire_receipts(_BATCH),
            lambda: upkeep.drop_folded_logs(_ago(settings.resume_window), _BATCH),
            lambda: upkeep.expire_results(_ago(settings.resume_window), LASTING, _BATCH),
        ]
        if retention := settings.retention:
            duties.append(lambda: upkeep.delete_finished(self._agents, _ago(retention), _BATCH))
        if expiry := settings.parked_expiry:
            duties.append(lambda: self._expire_parked(expiry))
        # In turns, so that no duty starves another however much it has to do.
        while duties:
            duties = [duty for duty in duties if await duty() >= _BATCH]

    async def expire_webhooks(self) -> None:
        """Their URLs, tokens and credentials are secrets, and will never be used again."""
        before, after = _ago(self._settings.resume_window), ""
        while after := await self._upkeep.expire_webhooks(before, after, _BATCH):
            pass

    async def _expire_parked(self, expiry: float) -> int:
        before = _ago(expiry)
        task_ids = await self._upkeep.parked_since(self._agents, before, _BATCH)
        await self._canceller.expire(task_ids, before, f"No answer came within {expiry:.10g} s")
        return len(task_ids)


def _ago(seconds: float) -> int:
    return now_ms() - round(seconds * 1000)
