"""Waiting for a place in a lane, and giving it back. The store keeps the lines, for all nodes."""

import asyncio
import graphlib
import time
from collections.abc import Awaitable, Callable, Set
from functools import partial

from a2ad.core.ids import new_revision

from ..store.contract import Place, Store
from ..store.retry import repeat, retry
from ..tasks.writer import TaskWriter

STAY_SECONDS = 1.0
"""How long a task stays in memory for a place, since leaving costs it a replay."""
_POLL_SECONDS = 0.25
_AUDIT_SECONDS = 1.0
_RETRY_SECONDS = 0.002

Wait = Callable[["asyncio.Future[None]"], Awaitable[object]]
"""Awaits a grant that has not come at once."""


class StillInLine(Exception):
    """The waiter has stopped waiting, and its task keeps the turn. The grant will wake the task."""


async def wait_briefly(grant: "asyncio.Future[None]") -> None:
    """Raises StillInLine unless the grant comes soon."""
    await asyncio.wait([grant], timeout=STAY_SECONDS)
    if not grant.done():
        raise StillInLine


class Lanes:
    """Has the store grant places whenever a lane has changed."""

    def __init__(self, store: Store, signalled: Callable[[str], None]) -> None:
        self.store = store
        self.wake = asyncio.Event()
        self._signalled = signalled
        self._widths: dict[bytes, int] = {}
        self._outer_limits: dict[str, Set[str]] = {}
        """For each limit, those inside which it has been taken here."""
        self._in_use: set[int] = set()
        self._given_back: list[int] = []
        self._next_round = asyncio.Event()
        self._is_granting = False
        self._is_unfinished = False

    @property
    def is_busy(self) -> bool:
        return self._is_granting or self.wake.is_set()

    def set_width(self, lane: bytes, width: int) -> None:
        """The latest to say so prevails, so a deploy also applies to those who wait already."""
        self._widths[lane] = width
        self.wake.set()

    def check_nesting(self, limit: str, outer: Set[str]) -> None:
        """Raises RuntimeError if steps have nested these limits the other way round."""
        known = self._outer_limits.get(limit, set())
        if outer <= known:
            return
        nesting = self._outer_limits | {limit: known | outer}
        try:
            graphlib.TopologicalSorter(nesting).prepare()
        except graphlib.CycleError as cycle:
            names = " around ".join(map(repr, cycle.args[1]))
            raise RuntimeError(
                f"Steps nest limits in a circle ({names}), so they could wait for each other for "
                "ever. Nest them in one order everywhere"
            ) from None
        self._outer_limits = nesting

    def new_token(self) -> int:
        self._in_use.add(token := new_revision())
        return token

    def give_back(self, token: int) -> None:
        self._in_use.discard(token)
        self._given_back.append(token)
        self.wake.set()

    async def next_round(self) -> None:
        self.wake.set()
        await self._next_round.wait()

    async def run(self) -> None:
        def pause() -> float:
            return _RETRY_SECONDS if self._is_unfinished else _POLL_SECONDS

        await asyncio.gather(
            repeat(self._grant, pause, self.wake), repeat(self._audit, lambda: _AUDIT_SECONDS)
        )

    async def _audit(self) -> None:
        """Free the places that nobody uses. A failover can undo the return of one."""
        await self.store.drop_stranded()
        for token in await self.store.taken() - self._in_use:
            self.give_back(token)

    async def _grant(self) -> None:
        this_round, self._next_round = self._next_round, asyncio.Event()
        given_back, widths = self._given_back[:], dict(self._widths)
        self._is_granting = True
        try:
            task_ids, self._is_unfinished = await self.store.grant(given_back, widths)
        finally:
            self._is_granting = False
            this_round.set()
        del self._given_back[: len(given_back)]
        self._widths = dict(self._widths.items() - widths.items())
        for task_id in task_ids:
            self._signalled(task_id)


class TakenPlace:
    """A granted place that this node takes over in the task's next write."""

    def __init__(self, lanes: Lanes, writer: TaskWriter, key: str) -> None:
        self._lanes = lanes
        self._token = lanes.new_token()
        self._users = 1
        writer.take_place(key, self._token)
        self._written = asyncio.ensure_future(writer.flushed())

    def share(self) -> bool:
        """Add a user, who must give it back too. False if it is too late for that."""
        if is_in_use := self._users > 0:
            self._users += 1
        return is_in_use

    def give_back(self) -> None:
        self._users -= 1
        if not self._users:
            lanes, token = self._lanes, self._token
            self._written.add_done_callback(lambda _: lanes.give_back(token))


class Places:
    """Those that one execution waits for."""

    def __init__(self, lanes: Lanes, writer: TaskWriter) -> None:
        self._lanes = lanes
        self._writer = writer
        self._grants: dict[str, asyncio.Future[None]] = {}
        self._looking = asyncio.Lock()
        self._looks = 0
        self._stay_until = 0.0

    @property
    def seconds_to_stay(self) -> float:
        """How much longer the task should stay in memory, as a grant may be near."""
        return max(0, self._stay_until - time.monotonic()) if self._grants else 0

    async def take(self, place: Place, wait: Wait) -> TakenPlace:
        """It may be used once the task's next write has committed."""
        writer = self._writer
        writer.join_line(place)
        self._lanes.set_width(place.lane, place.width)
        try:
            await writer.flushed()
            grant = self._grants[place.key] = asyncio.get_running_loop().create_future()
            await self.look()
            if not grant.done():
                await self._lanes.next_round()
                await self.look()
            if not grant.done():
                self._stay_until = time.monotonic() + STAY_SECONDS
                await wait(grant)
        except StillInLine:
            raise
        except BaseException:
            writer.leave_line(place.key)
            raise
        finally:
            self._grants.pop(place.key, None)
        return TakenPlace(self._lanes, writer, place.key)

    async def look(self) -> None:
        """Ask the store which are granted. One read answers all who asked before it began."""
        begun = self._looks
        async with self._looking:
            if self._looks > begun or not self._grants:
                return
            self._looks += 1
            grants = dict(self._grants)
            try:
                keys = await retry(partial(self._lanes.store.granted, self._writer.row.id))
            except BaseException:
                self._looks -= 1
                raise
        for key in keys & grants.keys():
            if not grants[key].done():
                self._stay_until = time.monotonic() + STAY_SECONDS
                grants[key].set_result(None)
