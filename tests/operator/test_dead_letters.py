"""`a2ad dead-letters`, beside a server that is running."""

import asyncio
import json

import pytest

from a2ad import Run
from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import COMPLETED, FAILED
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.admin import resume
from tests.support.push_fixtures import configs, inline, settled, sqlite_only
from tests.support.waiting import POLL, skip
from tests.support.wire import send_request, text_of


def rows(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def outage(agent):
    """While it is not empty, the skill `flaky` raises."""
    broken = [True]

    @agent.skill
    async def flaky(run: Run) -> str:
        """Depends on a database."""
        if broken:
            raise ConnectionError("no route to db, password hunter2")
        return f"{run.text} {dict(run.metadata)} {run.caller.id}"

    return broken


async def test_failures_are_grouped_with_the_operators_detail(outage, start, command):
    wire = await start()
    assert await command("dead-letters") == "No dead letters.\n"
    await wire.send()
    await wire.send("\x1b[2J [bold]bad", skill="fail")
    tasks = [await wire.send(skill="flaky") for _ in range(3)]
    assert "hunter2" not in str(tasks)

    groups = rows(await command("dead-letters", "--json"))
    assert [(each["skill"], each["cause"], each["tasks"]) for each in groups] == [
        ("flaky", "ConnectionError", 3),
        ("fail", "Failed", 1),
    ]
    overview = await command("dead-letters")
    assert "3 tasks of subject/flaky failed: ConnectionError" in overview
    assert "password hunter2" in overview
    assert "\\x1b[2J [bold]bad" in overview
    in_full = await command("dead-letters", tasks[0].id, "--alike")
    assert in_full.count("Traceback") == 3
    assert all(task.id in in_full for task in tasks)


async def test_a_group_is_run_again_as_new_tasks(outage, start, command):
    wire = await start()
    request = send_request("first", skill="flaky")
    request.metadata["region"] = "eu"
    failed = [(await wire.call("SendMessage", request)).task, await wire.send("2nd", skill="flaky")]
    other = await wire.send(skill="fail")
    outage.clear()

    reruns = rows(await command("dead-letters", failed[0].id, "--alike", "--rerun", "--json"))
    assert [each["task_id"] for each in reruns] == [task.id for task in failed]
    again = [await wire.at_rest(pb.Task(id=each["new_task_id"])) for each in reruns]
    assert list(map(text_of, again)) == ["first {'region': 'eu'} anonymous", "2nd {} anonymous"]
    for old, new in zip(failed, again, strict=True):
        assert (new.context_id, new.history[0].task_id) == (old.context_id, new.id)
        assert (await wire.get(old)).status.state == FAILED
    [left] = rows(await command("dead-letters", "--json"))
    assert left["latest_task_id"] == other.id


async def test_two_operators_make_one_rerun(outage, start):
    wire = await start()
    task, store = await wire.send(skill="flaky"), wire.server.store
    outage.clear()
    first, second = await asyncio.gather(*(resume.rerun(store, task.id) for _ in range(2)))
    assert first == second
    assert (await wire.at_rest(pb.Task(id=first))).status.state == COMPLETED
    assert (await wire.list()).total_size == 2
    with pytest.raises(SetupError, match="has not failed"):
        await resume.rerun(store, first)


async def test_given_up_webhooks_are_redelivered_or_dismissed(start, hook, command):
    hook.answer = lambda call: 200 if call.seq == 1 else 503
    wire = await start(push_attempts=2)
    tasks = [await wire.send(configuration=inline(hook.url + "/hunter2")) for _ in range(3)]
    for task in tasks:
        await settled(wire.server, task)
    overview = await command("dead-letters")
    assert f"3 webhooks at http://{hook.address} given up: HTTP 503" in overview
    in_full = await command("dead-letters", tasks[0].id)
    assert "2 attempts; 3 events not delivered" in in_full
    assert "hunter2" not in overview + in_full

    hook.answer = lambda call: 200
    await command("dead-letters", tasks[0].id, "--dismiss")
    assert not await configs(wire, tasks[0])
    assert "1 webhook of" in await command("dead-letters", tasks[1].id, "--redeliver")
    assert await command("dead-letters", "--redeliver") == "Resumed 1 webhook\n"
    skip(POLL)
    for task in tasks[1:]:
        assert [call.seq for call in await hook.until_state(task)] == [1, 2, 3, 4]
    assert len(hook.accepted(tasks[0])) == 1


@sqlite_only
async def test_a_mistake_is_named_and_changes_nothing(start, command, tmp_path):
    wire = await start()
    failed, done = await wire.send(skill="fail"), await wire.send()
    for arguments, cause in [
        ((failed.id, "nonsense", "--rerun"), "no task 'nonsense'"),
        ((failed.id, done.id, "--dismiss"), "not among the dead letters"),
        ((failed.id, "--redeliver"), "no webhook that was given up"),
        ((failed.id, "--rerun", "--dismiss"), "only one of"),
        (("--rerun",), "name a task"),
        (("--store", tmp_path / "absent.db"), "there is no store"),
    ]:
        with pytest.raises(SetupError, match=cause):
            await command("dead-letters", *arguments)
    assert (await wire.list()).total_size == 2
    assert failed.id in await command("dead-letters")
    assert not (tmp_path / "absent.db").exists()
