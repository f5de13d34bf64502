"""One real SIGKILL, with a task in each kind of wait."""

from pathlib import Path

from tests.support.durable import both_stores
from tests.support.leases import LONG_LEASE, expire_lease
from tests.support.waiting import eventually
from tests.waits.kit import post, result

AGENT = Path(__file__).with_name("waiting_agent.py")


@both_stores
async def test_timers_callbacks_tries_and_undos_survive_a_kill(spawn, dial, store, tmp_path):
    def marks(name):
        path = tmp_path / f"{name}.marks"
        return path.read_text().splitlines() if path.exists() else []

    async def marked(name, count=1):
        await eventually(lambda: len(marks(name)) >= count)
        return marks(name)

    server = await spawn(AGENT, LONG_LEASE, "--log-level=debug", "--audit-log=-")
    wire = await dial(server)
    tasks = {
        name: await wire.send(skill=name, wait=False) for name in ("sleep", "timeout", "retry")
    }
    for name in ("before", "after"):
        tasks[name] = await wire.send(name, skill="callback", wait=False)
        await marked(f"{name} hang")
    for name in ("paying", "refunding", "paid"):
        tasks[name] = await wire.send(name, skill="undo", wait=False)
        await marked(f"pay {name}")
    [before], [after] = marks("before"), marks("after")
    assert await post(before, "early") == 200
    await wire.cancel(tasks["paying"])
    await wire.cancel(tasks["refunding"])
    await marked("refund refunding")
    await marked("flaky", 2)

    await server.kill()
    await expire_lease(store)
    await server.start()
    wire = await dial(server)
    assert [await post(before, "other") in (409, 410), await post(after, "late")] == [True, 200]
    await wire.cancel(tasks["paid"])
    names = ["sleep", "timeout", "retry", "before", "after"]
    results = [await result(wire, tasks[name]) for name in names]
    assert results == ["True", "True", "call 4", "early", "late"]
    calls = {"flaky": 4, "before": 1, "after": 1, "pay paying": 2, "refund paying": 1}
    calls |= {"pay refunding": 1, "refund refunding": 2, "pay paid": 1, "refund paid": 1}
    for name, count in calls.items():
        assert await marked(name, count) == marks(name)[:1] * count, name
    assert before[-43:] not in server.log
    assert after[-43:] not in server.log
