"""Any replica serves any call on any task."""

import asyncio
from contextlib import aclosing

import pytest

from a2ad.core.errors import ResourceExhausted, UnsupportedOperation
from a2ad.core.lifecycle import CANCELED, COMPLETED, INPUT_REQUIRED, SUBMITTED, WORKING
from tests.cluster.ledger import chunk_text
from tests.support.pgbouncer import pgbouncer
from tests.support.push_fixtures import inline
from tests.support.waiting import eventually
from tests.support.wire import BINDINGS, folded, message, state_of, text_of


@pytest.fixture(params=["direct", pytest.param("pooled", marks=pytest.mark.interop)])
def store(request, postgres, postgres_url):
    if request.param == "direct":
        yield postgres_url
    else:
        with pgbouncer(postgres, postgres_url) as url:
            yield url


async def test_a_conversation_moves_between_replicas(replicas, dial):
    servers = await replicas(2)
    for binding in BINDINGS:
        a, b = [await dial(server, binding) for server in servers]
        task = await a.send("one", skill="talk")
        async with aclosing(a.subscribe(task)) as subscription:
            seen = [await anext(subscription)]
            await b.send("two", task=task)
            task = await a.send("three.", task=task)
            seen += [event async for event in subscription]

        assert task == await b.get(task)
        assert text_of(task) == text_of(folded(seen)) == "one0 two0 three.0 "
        assert [text_of(said) for said in task.history] == [
            *("one", "And then?", "two", "And then?", "three.")
        ]
        assert [state for state in map(state_of, seen) if state] == [
            *(INPUT_REQUIRED, WORKING, INPUT_REQUIRED, WORKING, COMPLETED)
        ]


async def test_racing_answers_run_the_skill_once(replicas, dial, ledger):
    a, b = [await dial(server) for server in await replicas(2)]
    for race in range(10):
        task = await a.send(f"start{race}", skill="talk")
        same = message(f"same{race}.", task=task)
        first, second = await asyncio.gather(a.send(same), b.send(same))
        assert (first.status.state, first) == (COMPLETED, second)
        assert len(ledger.pids(f"same{race}.")) == 1

        task = await a.send(f"again{race}", skill="talk")
        rivals = {f"left{race}.": a, f"right{race}.": b}
        sends = [wire.send(text, task=task) for text, wire in rivals.items()]
        replies = await asyncio.gather(*sends, return_exceptions=True)
        refused = [isinstance(reply, UnsupportedOperation) for reply in replies]
        assert sorted(refused) == [False, True]
        assert [len(ledger.pids(text)) for text in rivals] == [not lost for lost in refused]


async def test_a_cancel_stops_a_silent_skill_on_another_replica(
    replicas, dial, ledger, hook, tmp_path
):
    a, b = [await dial(server) for server in await replicas(2, "--push-allow", hook.address)]
    task = await a.send(
        "sleeper", wait=False, metadata={"gate": "open"}, configuration=inline(hook.url)
    )
    await eventually(lambda: ledger.pids("sleeper"))

    assert (await b.cancel(task)).status.state == CANCELED
    await eventually(lambda: ledger.pids("sleeper", "stopped"))
    (tmp_path / "open").touch()
    await a.send("later", metadata={"gate": "open"})
    assert ledger.pids("sleeper", "finished") == []
    assert [(await wire.get(task)).status.state for wire in (a, b)] == [CANCELED] * 2
    assert (await hook.until_state(task))[-1].state == CANCELED


async def test_a_cancel_wins_against_a_busy_writer_on_another_replica(replicas, dial):
    a, b = [await dial(server) for server in await replicas(2)]
    async with aclosing(a.stream("busy", metadata={"chunks": 10**6})) as stream:
        seen = [await anext(stream) for _ in range(50)]
        canceled = await b.cancel(seen[0].task)
        seen += [event async for event in stream]
    assert state_of(seen[-1]) == CANCELED
    assert text_of(folded(seen)) == text_of(canceled)


async def test_one_message_makes_one_task_wherever_it_is_sent(replicas, dial, ledger, tmp_path):
    (tmp_path / "keys.toml").write_text(f'alice = "{"a" * 16}"\nbob = "{"b" * 16}"')
    servers = await replicas(2, "--api-keys=keys.toml")
    alice, bob = ({"x-api-key": letter * 16} for letter in "ab")
    once = message("once")

    async def send_everywhere():
        wires = [
            await dial(server, binding, headers=alice) for server in servers for binding in BINDINGS
        ]
        tasks = await asyncio.gather(*(wire.send(once) for wire in wires * 2))
        return {task.id for task in tasks} | {(await wire.send(once)).id for wire in wires}

    before = await send_everywhere()
    await asyncio.gather(*(server.restart() for server in servers))
    assert len(before | await send_everywhere()) == len(ledger.pids("once")) == 1
    assert (await (await dial(servers[0], headers=bob)).send(once)).id not in before


async def test_waiting_tasks_go_to_whichever_replica_has_room(replicas, dial, ledger, tmp_path):
    flags = ("--max-running=1", "--max-queued=2")
    [full] = await replicas(1, *flags)
    wire = await dial(full)
    blocker = await wire.send("blocker", wait=False, metadata={"gate": "open"})
    queued = [await wire.send(key, wait=False) for key in ("x", "y")]
    assert [task.status.state for task in queued] == [SUBMITTED] * 2
    with pytest.raises(ResourceExhausted) as refusal:
        await wire.send("too many", wait=False)
    assert refusal.value.retry_after

    [free] = await replicas(1, *flags)
    assert [text_of(await wire.at_rest(task)) for task in queued] == [chunk_text("a")] * 2
    assert ledger.pids("x") == ledger.pids("y") == [free.process.pid]
    (tmp_path / "open").touch()
    assert (await wire.at_rest(blocker)).status.state == COMPLETED
