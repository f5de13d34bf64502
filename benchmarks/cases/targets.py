"""The everyday calls, beside the official SDK, each with the lead that a2ad aims for."""

from ..load import operations
from ..load.wires import WIRES
from .registry import case

BINDINGS = ("grpc", "jsonrpc", "rest")
RIVALS = ("sdk-sqlite", "sdk-memory", "sdk-memory-batch")


async def contest(bench, work, skill, binding, operation, in_flight, leads=(), floor=False):
    """`leads` are the targets, in the order of RIVALS."""
    floors = ["floor"] if floor and binding == "grpc" else []
    servers = await bench.serve_each(skill, "a2ad", *RIVALS, *floors)
    work = f"{work}, {WIRES[binding].title}, {in_flight} in flight"
    rows = await bench.race(work, servers, binding, operation, in_flight)
    targets = dict(zip(RIVALS, leads, strict=False))
    for rival in RIVALS:
        bench.find_lead(rows, "a2ad", rival, targets.get(rival))


@case("targets", "send", *BINDINGS)
async def send(bench, binding):
    leads = (20, 3) if binding == "grpc" else (40, 6)
    await contest(bench, "SendMessage", "shout", binding, operations.shout, 64, leads, floor=True)


@case("targets", "single", *BINDINGS)
async def single(bench, binding):
    await contest(bench, "SendMessage", "shout", binding, operations.shout, 1, [5], floor=True)


@case("targets", "get", *BINDINGS)
async def get(bench, binding):
    async def get_stored(wire):
        shout = operations.shout(wire)
        task_ids = [operations.task_id_in(wire, await shout()) for _ in range(bench.size(100))]
        return operations.get(wire, task_ids)

    leads = (5, 1.25) if binding == "grpc" else (10, 2)
    await contest(bench, "GetTask", "shout", binding, get_stored, 64, leads, floor=True)


@case("wide", "unread", "grpc", "jsonrpc")
async def get_unread(bench, binding):
    """More tasks than a2ad keeps replies for, so that each is read from the store and encoded."""

    async def get_in_turn(wire):
        shout = operations.shout(wire)
        task_ids = [operations.task_id_in(wire, await shout()) for _ in range(bench.size(5000))]
        return operations.get(wire, task_ids, in_turn=True)

    servers = await bench.serve_each("shout", "a2ad", "sdk-memory")
    work = f"GetTask, not read lately, {WIRES[binding].title}, 64 in flight"
    bench.find_lead(await bench.race(work, servers, binding, get_in_turn, 64), "a2ad", "sdk-memory")


@case("targets", "stream", *BINDINGS)
async def stream(bench, binding):
    chunks = bench.size(200)

    def operation(wire):
        return operations.stream(wire, chunks)

    work, leads = f"Stream of {chunks} chunks", (45, 4) if binding == "grpc" else (90, 8)
    await contest(bench, work, "tokens", binding, operation, 4, leads, floor=True)


@case("targets", "megabyte", *BINDINGS)
async def megabyte(bench, binding):
    def operation(wire):
        return operations.shout(wire, operations.prose(10**6))

    await contest(bench, "1 MB message", "shout", binding, operation, 4, [3])
