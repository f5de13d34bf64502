"""Agents that stand on other agents: a hosted executor, and delegation."""

from functools import partial

from ..load import operations
from .registry import case


async def _hosted(bench, work, skill, operation, in_flight):
    """The same executor on a2ad and on the SDK's own server."""
    servers = {"a2ad": await bench.serve("a2ad", f"benchmarks.servers.hosted:{skill}")}
    servers |= await bench.serve_each(skill, "sdk-sqlite", "sdk-memory")
    work = f"Hosted executor: {work}, JSON-RPC, {in_flight} in flight"
    rows = await bench.race(work, servers, "jsonrpc", operation, in_flight)
    for rival in list(servers)[1:]:
        bench.find_lead(rows, "a2ad", rival)


@case("wide", "hosted-send", needs="a2ad")
async def hosted_send(bench):
    await _hosted(bench, "SendMessage", "shout", operations.shout, 64)


@case("wide", "hosted-stream", needs="a2ad")
async def hosted_stream(bench):
    chunks = bench.size(200)
    operation = partial(operations.stream, chunks=chunks)
    await _hosted(bench, f"stream of {chunks} chunks", "tokens", operation, 1)


@case("wide", "delegation", needs="a2ad")
async def delegation(bench):
    """The two servers share one core. CPU and memory are those of the one that is called."""
    child = await bench.serve("a2ad", "shout")
    parent = await bench.serve("a2ad", "delegate", env={"BENCH_DELEGATE_URL": child.url})
    servers = {"direct": child, "through a delegating agent": parent}
    for in_flight in (1, 64):
        work = f"Delegation: SendMessage, JSON-RPC, {in_flight} in flight"
        await bench.race(work, servers, "jsonrpc", operations.shout, in_flight, length=0.5)
