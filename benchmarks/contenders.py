"""The servers that are compared, each a process pinned to one core."""

import os
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.support.processes import ROOT, ServerProcess

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, LOAD_CORE = CORES[0], CORES[-1]

_A2AD = (sys.executable, "-m", "a2ad")
_SDK = (sys.executable, "-m", "benchmarks.servers.sdk")
_FLOOR = (sys.executable, "-m", "benchmarks.servers.floor")
# The scheduling policy that `a2ad serve` gives itself under load.
_BATCH = ("chrt", "--batch", "0")


class Contender(NamedTuple):
    title: str
    command: tuple[str, ...]
    store: str

    @property
    def is_a2ad(self):
        return self.command == _A2AD


CONTENDERS = {
    "a2ad": Contender("a2ad, SQLite", _A2AD, "sqlite"),
    "a2ad-postgres": Contender("a2ad, PostgreSQL", _A2AD, "postgres"),
    "sdk-sqlite": Contender("SDK, SQLite", _SDK, "sqlite"),
    "sdk-memory": Contender("SDK, in memory", _SDK, "memory"),
    "sdk-memory-batch": Contender("SDK, in memory, SCHED_BATCH", (*_BATCH, *_SDK), "memory"),
    "sdk-postgres": Contender("SDK, PostgreSQL", _SDK, "postgres"),
    "floor": Contender("bare grpc.aio", (*_BATCH, *_FLOOR), "memory"),
}


class Server(ServerProcess):
    def __init__(self, contender, skill, *flags, store, folder, env=None):
        """`skill` is a name in servers/agents.py or, for a2ad, any `module:agent`."""
        if contender.is_a2ad and ":" not in skill:
            skill = f"benchmarks.servers.agents:{skill}"
        super().__init__(
            skill,
            *flags,
            store=store,
            folder=folder,
            # It starts on every core, which is quicker, and is pinned once it is up.
            command=("taskset", "-c", ",".join(map(str, CORES)), *contender.command),
            env={
                "PYTHONPATH": str(ROOT),
                "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false",
                **(env or {}),
            },
        )
        self.contender, self.store = contender, store

    async def start(self):
        before = time.perf_counter()
        await super().start()
        self.seconds_to_start = time.perf_counter() - before
        self._usage = psutil.Process(self.process.pid)
        for thread in self._usage.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {SERVER_CORE})

    def cpu_seconds(self):
        """By Linux's clock for the whole process, which is finer than the ticks in /proc."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def memory_mb(self):
        return self._usage.memory_info().rss / 1e6
