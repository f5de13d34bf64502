"""A node's membership: it renews its own lease, and reaps the nodes that stopped renewing.

This runs in a thread with a loop of its own, so that a skill that blocks the server's loop is not
mistaken for a dead node. The database's clock decides who is dead. The local clock only decides
when this node stops trusting its lease, which is always earlier.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import orjson

from ..clock import StoreClock
from ..contract import Listener, StoreUnavailable, resume_delay_ms
from .database import Route
from .hints import Hints
from .pool import Pool

log = logging.getLogger("a2ad.store")

BEATS_PER_LEASE = 10
# Leaves room for clocks that run at different rates, and for stopping the runs.
TRUSTED_SHARE = 0.9
STUCK_SECONDS = 180.0
LEAST_STATEMENT_SECONDS = 2.0
_RESUME_DELAYS = [resume_delay_ms(crashes) for crashes in range(1, 33)]
# A standby that never heard of this node may have given its id to another: hence the tags.
_RENEW = """
    WITH renewed AS (
        UPDATE a2ad.nodes SET renewed_at = a2ad.now_ms() WHERE id = $1 AND tags = $2 RETURNING id
    )
    SELECT count(*) > 0, a2ad.now_ms() FROM renewed
"""
# Only on the heels of its own renewal, or a step of the clock in between would go unnoticed.
_REAP = """
    SELECT a2ad.reap(lease_ms) FROM a2ad.nodes
    WHERE id = $1 AND a2ad.now_ms() < renewed_at + lease_ms / 2
"""
_RELEASE_ORPHANS = """
    SELECT *, ARRAY(SELECT (agent, skill) FROM a2ad.tasks WHERE id = ANY (task_ids))
    FROM a2ad.release_orphans($1)
"""


class Node(NamedTuple):
    id: int | None
    slot: int


# An operator's command writes without joining.
OUTSIDER = Node(None, 1)


class Lease:
    def __init__(
        self,
        route: Route,
        seconds: float,
        skills: Mapping[str, Collection[str]],
        tags: Collection[str],
        listener: Listener,
        hints: Hints,
    ) -> None:
        self._route = route
        self._seconds = seconds
        self._skills = orjson.dumps({agent: list(ids) for agent, ids in skills.items()}).decode()
        self._tags = list(tags)
        self._listener = listener
        self._hints = hints
        self._server_loop = asyncio.get_running_loop()
        self.node = OUTSIDER
        self.clock = StoreClock()
        self._trusted_until = 0.0
        self._reap_from = 0.0
        self._unanswered_since: float | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._joined: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="a2ad-lease", daemon=True
        )

    async def acquire(self) -> None:
        self._joined.set_running_or_notify_cancel()
        self._thread.start()
        await asyncio.wrap_future(self._joined)

    def holds(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def give_up(self) -> None:
        self._stop.set_result(None)
        await asyncio.to_thread(self._thread.join)

    async def _run(self) -> None:
        self._pool = Pool(self._route, 1, timeout=max(self._seconds / 3, LEAST_STATEMENT_SECONDS))
        try:
            await self._beat()
        except Exception as error:
            self._joined.set_exception(error)
        else:
            self._joined.set_result(None)
            await self._keep_beating()
            await self._leave()
        finally:
            self._pool.close()

    async def _keep_beating(self) -> None:
        stop = asyncio.wrap_future(self._stop)
        while not (await asyncio.wait([stop], timeout=self._seconds / BEATS_PER_LEASE))[0]:
            if self._server_is_stuck():
                continue
            try:
                await self._beat()
            except StoreUnavailable:
                self._spare_others()
            except Exception:
                log.exception("Could not renew the lease")

    async def _beat(self) -> None:
        await self._renew()
        if time.monotonic() >= self._reap_from:
            await self._pool.fetch(_REAP, self.node.id)
        await self._release_orphans()
        await self._pool.fetch("SELECT a2ad.analyse_grown_tables()")

    async def _renew(self) -> None:
        asked_at = time.monotonic()
        [(renewed, now)] = await self._pool.fetch(_RENEW, self.node.id, self._tags)
        # A step forward makes every lease look as if it had run out.
        if self.clock.note(now, asked_at):
            self._spare_others()
        if self.node is not OUTSIDER and time.monotonic() > self._trusted_until - self._seconds / 3:
            self._spare_others()
        if not renewed:
            if self.node is not OUTSIDER:
                self._lapse()
                log.warning("Other replicas took this one for dead; it joins again")
            [joined] = await self._pool.fetch(
                "SELECT * FROM a2ad.join($1, $2, $3)",
                self._skills,
                self._tags,
                round(self._seconds * 1000),
            )
            self.node = Node(*joined)
        elif not self.holds():
            self._lapse()
        self._trust_until(asked_at + self._seconds * TRUSTED_SHARE)

    def _spare_others(self) -> None:
        """What kept this node from renewing may have kept the others too: give them a lease."""
        self._reap_from = time.monotonic() + self._seconds

    def _trust_until(self, deadline: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._trusted_until = deadline
        self._alarm = asyncio.get_running_loop().call_later(
            deadline - time.monotonic(), self._lapse
        )

    def _lapse(self) -> None:
        self._trusted_until = 0.0
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
            self._tell_server(self._listener.lease_lapsed)

    async def _release_orphans(self) -> None:
        [(task_ids, webhooks, skills)] = await self._pool.fetch(_RELEASE_ORPHANS, _RESUME_DELAYS)
        if task_ids:
            log.warning("Released %d tasks of replicas that are gone", len(task_ids))
        if task_ids or webhooks:
            self._tell_server(lambda: self._announce(task_ids, skills))

    def _announce(self, task_ids: list[str], skills: list[tuple[str, str]]) -> None:
        self._hints.send(task_ids, work=True)
        if not self._stop.done():
            self._listener.tasks_changed(task_ids)
            self._listener.tasks_orphaned(skills)
            self._listener.work_waiting()

    async def _leave(self) -> None:
        self._trusted_until = 0.0
        if self._alarm:
            self._alarm.cancel()
        with suppress(StoreUnavailable):
            await self._pool.fetch("DELETE FROM a2ad.nodes WHERE id = $1", self.node.id)
            await self._release_orphans()

    def _server_is_stuck(self) -> bool:
        if (since := self._unanswered_since) is None:
            self._unanswered_since = time.monotonic()
            self._tell_server(self._answer)
            return False
        stuck = time.monotonic() - since > STUCK_SECONDS
        if stuck and self.holds():
            log.error("The event loop has been stuck for minutes; its tasks go to other replicas")
            self._lapse()
        return stuck

    def _answer(self) -> None:
        self._unanswered_since = None

    def _tell_server(self, callback: Callable[[], None]) -> None:
        self._server_loop.call_soon_threadsafe(callback)
