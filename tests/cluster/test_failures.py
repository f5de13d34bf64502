"""Replicas that die, freeze, block or are replaced."""

import asyncio
import re
import signal
from contextlib import aclosing, suppress
from pathlib import Path

import pytest

from a2ad.core.errors import Unavailable
from a2ad.core.lifecycle import COMPLETED, FAILED, WORKING
from a2ad.core.methods import JSONRPC
from tests.cluster.ledger import chunk_text
from tests.support.leases import LONG_LEASE, expire_lease
from tests.support.metrics import scrape
from tests.support.push_fixtures import inline
from tests.support.receiver import hang
from tests.support.waiting import eventually
from tests.support.wire import folded, message, text_of

LONG_LEASE_WITNESS = Path(__file__).with_name("long_lease_witness.py")
GATED = {"wait": False, "metadata": {"gate": "open"}}


@pytest.fixture
async def pair(replicas):
    return await replicas(2, LONG_LEASE, agent=LONG_LEASE_WITNESS)


async def start_one_of_each(wire, ledger):
    """A plain task and a durable one, both waiting at the gate."""
    plain = await wire.send("plain", **GATED)
    durable = await wire.send("durable", skill="durable", **GATED)
    await eventually(lambda: ledger.pids("plain") and ledger.pids("durable", "recorded first"))
    return plain, durable


async def test_a_silent_or_blocking_skill_outlasts_the_lease(pair, dial, ledger, tmp_path):
    a, b = [await dial(server) for server in pair]
    silent = await a.send("silent", **GATED)
    blocking = await a.send("blocking", skill="block")
    assert (await b.get(silent)).status.state == WORKING
    (tmp_path / "open").touch()
    assert [(await b.at_rest(task)).status.state for task in (silent, blocking)] == [COMPLETED] * 2
    assert len(ledger.pids("silent")) == len(ledger.pids("blocking")) == 1


@pytest.mark.parametrize("lease", ["expired", pytest.param("default", marks=pytest.mark.interop)])
async def test_a_killed_replicas_tasks_are_taken_over(
    replicas, dial, ledger, store, tmp_path, lease
):
    is_default = lease == "default"
    doomed, survivor = await (
        replicas(2) if is_default else replicas(2, LONG_LEASE, agent=LONG_LEASE_WITNESS)
    )
    plain, durable = await start_one_of_each(await dial(doomed), ledger)
    await doomed.kill()
    if not is_default:
        await expire_lease(store)
    (tmp_path / "open").touch()

    wire = await dial(survivor)
    assert text_of(await wire.at_rest(durable)) == chunk_text("a")
    assert ledger.pids("durable", "ran first") == [doomed.process.pid]
    assert ledger.pids("durable", "ran second") == [survivor.process.pid]
    failed = (await wire.at_rest(plain)).status
    assert (failed.state, "not durable" in text_of(failed.message)) == (FAILED, True)
    assert len(ledger.pids("plain")) == 1
    assert list((await scrape(survivor)).by("skill", "a2ad_takeovers_total").values()) == [1, 1]


async def test_a_killed_replicas_deliveries_are_taken_over(replicas, dial, receiver, store):
    hook = await receiver(lambda call: hang(call) if len(hook.calls) == 3 else None)
    flags = (LONG_LEASE, "--push-allow", hook.address)
    [doomed] = await replicas(1, *flags)
    task = await (await dial(doomed)).send(metadata={"chunks": 3}, configuration=inline(hook.url))
    await hook.until(lambda: len(hook.calls) == 3)
    await doomed.kill()
    await expire_lease(store)

    await replicas(1, *flags)
    delivered = [call.seq for call in await hook.until_state(task)]
    assert delivered == list(range(1, len(delivered) + 1))


async def test_a_replica_that_thaws_changes_nothing_and_serves_again(
    pair, dial, ledger, store, tmp_path
):
    frozen, other = pair
    a, b = await dial(frozen), await dial(other)
    tasks = await start_one_of_each(a, ledger)
    async with aclosing(a.subscribe(tasks[1])) as subscription:
        seen = [await anext(subscription)]
        frozen.process.send_signal(signal.SIGSTOP)
        await expire_lease(store)
        (tmp_path / "open").touch()
        ended = [await b.at_rest(task) for task in tasks]
        frozen.process.send_signal(signal.SIGUSR1)
        frozen.process.send_signal(signal.SIGCONT)
        seen += [event async for event in subscription]

    assert folded(seen).artifacts == ended[1].artifacts
    await eventually(lambda: "joins again" in frozen.log)

    async def send_fresh():
        with suppress(Unavailable):  # It says so before it has joined.
            return await a.send("fresh", skill="durable")

    assert text_of(await eventually(send_fresh)) == chunk_text("a")
    assert [await wire.get(task) for wire in (a, b) for task in tasks] == ended * 2
    assert ledger.pids("durable", "ran second") == [other.process.pid]


@pytest.mark.interop
async def test_a_task_that_kills_its_process_fails_and_spares_its_neighbour(
    replicas, dial, ledger, tmp_path
):
    # Which replica dies is up to the poison, so these leases run out by the clock.
    servers = await replicas(2, "--lease=3")

    wires = [await dial(server, JSONRPC) for server in servers]
    neighbour = await wires[0].send("neighbour", skill="durable", **GATED)
    poison = message("poison", skill="poison")

    async def restart_the_dead_and_look():
        for server in servers:
            if server.process.returncode is not None:
                with suppress(AssertionError):  # It may be poisoned before it is up.
                    await server.start()
        with suppress(Unavailable):
            # Any reply may be cut off by a death. A repeat finds the same task.
            statuses = [(await wire.send(poison, wait=False)).status for wire in wires]
            return statuses[0].state == FAILED and statuses[0]

    reason = text_of((await eventually(restart_the_dead_and_look)).message)
    # A death beside the neighbour, itself a suspect, proves nothing, and so may add to the five.
    deaths = int(re.search(r"died (\d+) times", reason)[1])
    assert deaths >= 5
    assert len(ledger.pids("poison")) <= deaths
    (tmp_path / "open").touch()
    assert (await wires[0].at_rest(neighbour)).status.state == COMPLETED


async def test_a_rolling_deploy_loses_nothing(replicas, dial, ledger, tmp_path):
    old = await replicas(2, "--grace=10m")
    wire = await dial(old[0])
    plain, durable = await start_one_of_each(wire, ledger)
    parked = await wire.send("parked", skill="interview")
    async with aclosing(wire.subscribe(parked)) as subscription:
        await anext(subscription)
        old[0].process.send_signal(signal.SIGTERM)
        await eventually(lambda: old[1].process.pid in ledger.pids("durable", "recorded first"))

        [new] = await replicas(1)
        assert await old[1].kill(signal.SIGTERM) == 0
        await eventually(lambda: new.process.pid in ledger.pids("durable", "recorded first"))
        # The plain task is still in its grace period, on the first replica.
        assert old[0].process.returncode is None
        (tmp_path / "open").touch()
        with pytest.raises(Unavailable, match="shutting down"):
            await anext(subscription)
        assert await old[0].process.wait() == 0

    wire = await dial(new)
    assert text_of(await wire.send("yes", task=parked)) == chunk_text("a") + "yes"
    assert [text_of(await wire.at_rest(task)) for task in (plain, durable)] == [chunk_text("a")] * 2
    assert [len(ledger.pids("durable", f"ran {step}")) for step in ("first", "second")] == [1, 1]
    assert "Released" not in new.log


async def test_work_outlasts_a_database_restart(replicas, dial, ledger, tmp_path, private_postgres):
    [server] = await replicas(1, store=private_postgres.new_database())
    wire = await dial(server)
    tasks = await start_one_of_each(wire, ledger)

    await asyncio.to_thread(private_postgres.stop, "immediate")
    with pytest.raises(Unavailable):
        await wire.send("refused")
    (tmp_path / "open").touch()
    await eventually(lambda: ledger.pids("plain", "finished"))
    await asyncio.to_thread(private_postgres.start)

    assert [text_of(await wire.at_rest(task)) for task in tasks] == [chunk_text("a")] * 2
    assert (await wire.list()).total_size == 2
    assert private_postgres.password not in server.log + server.banner
