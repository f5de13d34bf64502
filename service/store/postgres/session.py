"""What the parts of an open store share."""

import asyncio
import secrets

import asyncpg

from .database import Pool, Route
from .hints import Hints
from .lease import OUTSIDER, Lease, Node

READERS = 4
# A commit, a claim, a hint and a webhook's progress, so that no flood of reads holds them up.
WRITERS = 4


class Session:
    def __init__(self, route: Route, reads: Pool, writes: Pool) -> None:
        self.route = route
        self.reads = reads
        self.writes = writes
        self.hints = Hints(route, writes)
        self.lease: Lease | None = None
        self.key = secrets.randbits(63)
        """Of the advisory locks that keep this process's retries behind their first attempts."""
        self._claiming = asyncio.Lock()
        self._claims = 0
        self._first_unanswered = 1

    @classmethod
    async def open(cls, route: Route) -> "Session":
        return cls(route, await Pool(route, READERS).open(), await Pool(route, WRITERS).open())

    @property
    def node(self) -> Node:
        return self.lease.node if self.lease else OUTSIDER

    async def claim(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        """Run a claim, whose first four parameters are those of `a2ad.begin_claim`."""
        async with self._claiming:
            self._claims += 1
            rows = await self.writes.fetch(
                statement, self.key, self.node.id, self._claims, self._first_unanswered, *arguments
            )
            self._first_unanswered = self._claims + 1
            return rows

    async def close(self) -> None:
        if self.lease:
            await self.lease.give_up()
        await self.hints.close()
        self.reads.close()
        self.writes.close()
