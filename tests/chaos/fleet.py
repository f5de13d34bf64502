"""Replicas on one database, and the faults that they are put through."""

import asyncio
import math
import os
import random
import signal
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from tests.chaos.oversized import LARGEST_WRITE
from tests.cluster.ledger import Ledger
from tests.support.postgres import Postgres
from tests.support.processes import ROOT, ServerProcess
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.support.wire import BINDINGS, GRPC, open_wire

REPLICAS = 3
LEASE = 1.5
_SKILLS = Path(__file__).with_name("skills.py")
_ENV = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
_FLAGS = [
    f"--lease={LEASE}",
    "--grace=1",
    "--max-running=40",
    "--push-allow=127.0.0.1",
    "--audit-log=off",
]
_DRAIN_SECONDS = 30
_IS_SYNCHRONOUS = "SELECT pid FROM pg_stat_replication WHERE sync_state = 'sync'"
_QUICK_RECONNECT = [("grpc.max_reconnect_backoff_ms", 500)]


class Fleet:
    """It has its own PostgreSQL, since a failover stops that for good. Logs go to `folder`."""

    def __init__(self, folder):
        self._folder = folder
        self.ledger = Ledger(folder)
        self.receiver = Receiver()
        self.replicas = []
        self.wires = []
        self.bad_exits = []
        # Faults overlap, but one at a time has each victim.
        self._turns = defaultdict(asyncio.Lock)

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self._databases = stack.enter_context(ExitStack())
            self.postgres = await self._start_database()
            self.url = self.postgres.new_database()
            self._network = Proxy(self.postgres.port, largest=LARGEST_WRITE)
            await stack.enter_async_context(self.receiver)
            await stack.enter_async_context(self._network)
            store = self.url.replace(f":{self.postgres.port}/", f":{self._network.port}/")
            for _ in range(REPLICAS):
                replica = ServerProcess(
                    _SKILLS, *_FLAGS, store=store, folder=self._folder, env=_ENV
                )
                self.replicas.append(await stack.enter_async_context(replica))
                for binding in BINDINGS:
                    options = {"options": _QUICK_RECONNECT} if binding == GRPC else {}
                    wire = open_wire(replica, binding, **options)
                    self.wires.append(await stack.enter_async_context(wire))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def rows(self, query):
        return (await asyncio.to_thread(self.postgres.sql, self.url, query)).splitlines()

    def faults(self, dice):
        """One of each kind, in a random order: (name, coroutine function, arguments)."""
        faults = [
            ("SIGKILL", self._restart, dice.choice(self.replicas), signal.SIGKILL),
            ("short SIGSTOP", self._freeze, dice.choice(self.replicas), dice.uniform(0.1, LEASE)),
            ("long SIGSTOP", self._freeze, dice.choice(self.replicas), dice.uniform(2, 3) * LEASE),
            ("rolling restart", self._roll),
            ("loss of database answers", self._lose_answers, random.Random(dice.random())),
            ("database restart", self._restart_database, "fast", dice.uniform(0, 0.3)),
            ("database crash", self._restart_database, "immediate", dice.uniform(0, 1.5) * LEASE),
            ("database failover", self._fail_over),
            ("silence of database connections", self._silence),
        ]
        dice.shuffle(faults)
        return faults

    async def _start_database(self, **options):
        server = await asyncio.to_thread(self._databases.enter_context, Postgres(**options))
        log = self._folder / f"postgres-{server.port}.log"
        self._databases.callback(lambda: log.write_text(server.log()))
        return server

    async def _restart(self, replica, number):
        async with self._turns[replica]:
            try:
                async with asyncio.timeout(_DRAIN_SECONDS):
                    code = await replica.kill(number)
            except TimeoutError:
                code = await replica.kill()
            if code != (0 if number == signal.SIGTERM else -number):
                self.bad_exits.append(code)
            # As a supervisor would: a replica refuses to start while the database is down.
            for _ in range(30):
                with suppress(AssertionError):
                    return await replica.start()
                await replica.process.wait()
            return await replica.start()

    async def _freeze(self, replica, seconds):
        async with self._turns[replica]:
            replica.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            replica.process.send_signal(signal.SIGCONT)

    async def _roll(self):
        for replica in self.replicas:
            await self._restart(replica, signal.SIGTERM)

    async def _lose_answers(self, dice):
        """For a while, cut each connection as the database answers: after it has done the work."""
        self._network.allowance = lambda: dice.randrange(500, 4000)
        self._network.cut()
        await asyncio.sleep(LEASE)
        self._network.allowance = lambda: math.inf

    async def _silence(self):
        self._network.silence()

    async def _fail_over(self):
        """To a synchronous standby, so that nothing may be lost."""
        async with self._turns["database"]:
            old, new = self.postgres, await self._start_database(standby_of=self.url)
            await asyncio.to_thread(old.configure, synchronous_standby_names="*")
            await eventually(lambda: self.rows(_IS_SYNCHRONOUS))
            # Time for every session to hear of that. This commit follows all that did not wait.
            await asyncio.sleep(0.5)
            await self.rows("COMMENT ON SCHEMA public IS 'copied'")
            await asyncio.to_thread(old.stop, "immediate")
            await asyncio.to_thread(new.promote)
            self.postgres, self._network.target = new, new.port
            self.url = self.url.replace(f":{old.port}/", f":{new.port}/")

    async def _restart_database(self, mode, seconds):
        async with self._turns["database"]:
            await asyncio.to_thread(self.postgres.stop, mode)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self.postgres.start)
