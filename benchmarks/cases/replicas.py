"""PostgreSQL: the rate of one replica, and how soon a second hears of the first one's tasks."""

import asyncio
import re
import time

from a2ad.core.lifecycle import CANCELED
from a2ad.generated import a2a_pb2 as pb
from tests.support.waiting import eventually

from ..load import operations
from ..load.rounds import latencies
from ..load.wires import BLANK, WIRES
from .registry import case

CONTENDERS = ("a2ad-postgres", "sdk-postgres")


async def _two_replicas(bench, contender, skill):
    flags = ["--cluster"] if contender == "sdk-postgres" else []
    first = await bench.serve(contender, skill, *flags)
    second = await bench.serve(contender, skill, *flags, store=first.store)
    return await bench.dial(first, "grpc"), await bench.dial(second, "grpc")


@case("features", "postgres-send", "grpc", "jsonrpc", needs="a2ad-postgres")
async def send(bench, binding):
    servers = await bench.serve_each("shout", *CONTENDERS)
    work = f"SendMessage, {WIRES[binding].title}, 64 in flight"
    rows = await bench.race(work, servers, binding, operations.shout, 64)
    bench.find_lead(rows, *CONTENDERS, at_least=10)


async def _event_delays(first, second, count):
    arrivals = []
    task_id = await operations.start(first, str(count))
    subscribe = second.prepare("SubscribeToTask", pb.SubscribeToTaskRequest(id=BLANK))
    body = await subscribe(task_id, lambda piece: arrivals.append((time.monotonic_ns(), piece)))
    operations.check(second, "SubscribeToTask", body)
    # The first to arrive is the snapshot.
    return [
        (arrived - int(written)) / 1e9
        for arrived, piece in arrivals[1:]
        for written in re.findall(rb"tick (\d+) ", piece)
    ]


@case("features", "replica-events", needs="a2ad-postgres")
async def events(bench):
    work = "An event reaches a subscriber on another replica"
    for name in bench.chosen(*CONTENDERS):
        wires = await _two_replicas(bench, name, "ticks")
        rounds = [
            latencies(await _event_delays(*wires, bench.size(50)))
            for _ in range(bench.options.rounds)
        ]
        row = bench.record(work, name, *rounds)
        if name == "a2ad-postgres":
            bench.find(f"{work}, p50", row["p50_ms"], "ms", at_most=20)


@case("features", "replica-cancel", needs="a2ad-postgres")
async def cancel(bench):
    first, second = await _two_replicas(bench, "a2ad-postgres", "silent")
    call = second.prepare("CancelTask", pb.CancelTaskRequest(id=BLANK))
    delays = []
    for n in range(bench.size(50)):
        note = bench.folder / f"cancel-{n}"
        task_id = await operations.start(first, str(note))
        await eventually(note.exists)
        await asyncio.sleep(0.05)
        asked = time.monotonic_ns()
        operations.check(second, "CancelTask", await call(task_id), task_id, state=CANCELED)
        await eventually(note.read_text)
        delays.append((int(note.read_text()) - asked) / 1e9)
    work = "A silent skill stops after a cancel on another replica"
    row = bench.record(work, "a2ad-postgres", latencies(delays))
    bench.find(f"{work}, the slowest of {len(delays)}", row["worst_ms"], "ms", at_most=100)
