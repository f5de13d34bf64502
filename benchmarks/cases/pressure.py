"""More work than a server can hold, all at once or over time."""

import asyncio
import signal
import time

from a2ad.core.lifecycle import COMPLETED
from a2ad.generated import a2a_pb2 as pb

from ..load import operations
from ..load.reply import Failed
from ..load.rounds import drive, latencies
from .registry import case

_BUSY = (429, 503)


@case("scale", "memory", needs="a2ad")
async def memory(bench):
    server = await bench.serve("a2ad", "shout")
    shout, tenth = operations.shout(await bench.dial(server, "jsonrpc")), bench.size(50_000)
    parts = [await drive(server, shout, 64, count=tenth) for _ in range(10)]
    work = f"{10 * tenth:,} tasks, JSON-RPC, 64 in flight"
    bench.record(work, "the first tenth", parts[0])
    bench.record(work, "the last tenth", parts[-1])
    growth = max(part["memory_mb"] for part in parts) - parts[0]["memory_mb"]
    bench.find(f"Memory added from task {tenth:,} to {10 * tenth:,}", growth, "MB", at_most=10)


@case("scale", "overload", needs="a2ad")
async def overload(bench):
    """At full scale the flags are the defaults. No task ends until the excess has been offered."""
    room = bench.size(10_000)
    server = await bench.serve("a2ad", "gated", f"--max-running={room}", f"--max-queued={room}")
    wire = await bench.dial(server, "jsonrpc")
    accepted, refusals = [], []

    async def offer():
        before = time.perf_counter()
        try:
            accepted.append(await operations.start(wire, "1"))
        except Failed as refusal:
            if refusal.status not in _BUSY:
                raise
            refusals.append(time.perf_counter() - before)

    capacity = 2 * room
    work = f"{10 * capacity:,} tasks offered, room for {capacity:,}, 64 in flight"
    bench.record(work, "while there is room", await drive(server, offer, 64, count=capacity))
    bench.record(work, "the excess", await drive(server, offer, 64, count=9 * capacity))
    bench.find("Overload: tasks accepted, against the room", len(accepted) / capacity, "x")
    bench.find("Overload: p99 of a refusal", latencies(refusals)["p99_ms"], "ms", at_most=100)

    server.process.send_signal(signal.SIGUSR1)
    released, before = time.perf_counter(), len(accepted)
    while len(accepted) == before:
        await offer()
    bench.find("Overload: from release to a new task accepted", time.perf_counter() - released, "s")
    count = wire.prepare("ListTasks", pb.ListTasksRequest(status=COMPLETED, page_size=1))
    while wire.read("ListTasks", await count(b"")).total_size < len(accepted):
        await asyncio.sleep(0.1)
    bench.find(
        "Overload: from release to every task completed", time.perf_counter() - released, "s"
    )
    usual = operations.send(wire, "1", b"token 0 ")
    bench.record(work, "afterwards", await drive(server, usual, 64, seconds=bench.options.seconds))
