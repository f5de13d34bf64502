"""`a2ad inspect`: what it shows, for how long, and what it never shows."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from a2ad import Failed, step
from a2ad.core.errors import SetupError
from a2ad.core.ids import now_ms
from a2ad.service.store.payloads import LASTING
from tests.support.durable import both_stores
from tests.support.push_fixtures import inline
from tests.support.waiting import eventually
from tests.waits.kit import post, result, suspended

SECRET = "hunter2-hunter2"


async def expire(wire):
    await wire.server.store.upkeep.expire_results(now_ms() + 1, LASTING, 99)


def by_name(shown):
    return {each["name"] or each["kind"]: each for each in shown["operations"]}


class Quote(BaseModel):
    price: int


@both_stores
async def test_it_tells_the_story_and_outlasts_the_results(
    agent, replica, operator, command, closed_port
):
    failures = [ConnectionError("refused \x1b[2J")]

    @step(tries=2, backoff="1h")
    async def quote() -> Quote:
        if failures:
            raise failures.pop()
        return Quote(price=3)

    @agent.skill(durable=True, default=True)
    async def order(run):
        await run.ask("Which size?")
        await run.step("quote", quote)
        await run.delegate(wire.server.url, "ship it", skill="ship")
        await run.sleep("3d")
        return "ordered"

    agent.skill(lambda run: "shipped", id="ship")
    address = f"127.0.0.1:{closed_port}"
    wire = await replica(push_allow=[address])
    task = await wire.send("tea", configuration=inline(f"http://{address}/{SECRET}"))

    async def waits():
        await suspended(wire, task)
        [shown] = await operator("inspect", task.id)
        return [(each["what"], bool(each["until"])) for each in shown["waiting_for"]]

    assert await waits() == [("an answer", False)]
    await wire.send("large", task=task, wait=False)
    assert await waits() == [("the next try of step 'quote'", True)]
    await wire.advance("1h")
    assert await waits() == [("a sleep", True)]
    await wire.advance("3d")
    await result(wire, task)

    [shown] = await operator("inspect", task.id)
    states = ["SUBMITTED", "WORKING", "INPUT_REQUIRED", "WORKING", "COMPLETED"]
    assert [each["state"] for each in shown["transitions"]] == states
    times = [each["at"] for each in shown["transitions"]]
    assert [each["at"] for each in shown["messages"]] == [times[0], times[2], times[3]]
    question, quoted, child, sleep = shown["operations"]
    assert (question["name"], sleep["kind"], sleep["status"]) == ("Which size?", "sleep", "done")
    assert [each["error"] for each in quoted["tries"]] == ["ConnectionError: refused \x1b[2J", None]
    assert (json.loads(quoted["result"]), child["result"]) == ({"price": 3}, '"shipped"')
    assert (await operator("inspect", child["child_id"]))[0]["task"]["skill"] == "ship"
    assert shown["webhooks"][0]["target"] == f"http://{address}"
    text = await command("inspect", task.id)
    for line in ("caller: tea", "agent: Which size?", "step 'quote' done", 'result: {"price": 3}'):
        assert line in text
    assert "\x1b" not in text
    assert SECRET not in text

    await expire(wire)
    [later] = await operator("inspect", task.id)
    expired = {"result": None, "result_note": "expired"}
    assert later["operations"] == [question, quoted | expired, child | expired, sleep]
    assert later["transitions"] == shown["transitions"]
    await command("purge", "anonymous", "--yes")
    assert await wire.server.store.operations(task.id) == []
    with pytest.raises(SetupError, match="the store has no task"):
        await command("inspect", task.id)


@both_stores
async def test_a_dead_letter_keeps_its_results_until_it_is_dismissed(agent, replica, operator):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("first", str.upper, "kept")
        await run.step("second", int, "x")

    wire = await replica()
    task = await wire.send()
    await expire(wire)
    [shown] = await operator("inspect", task.id)
    assert [each["result"] for each in shown["operations"]] == ['"KEPT"', None]
    assert shown["failure"]["cause"] == "ValueError"

    await operator("dead-letters", task.id, "--dismiss")
    await expire(wire)
    first, second = (await operator("inspect", task.id))[0]["operations"]
    assert (first["result_note"], second["status"]) == ("expired", "failed")
    assert second["error"].startswith("ValueError: invalid literal")
    assert await wire.server.store.records(task.id) == {}


async def test_the_server_expires_results_after_the_resume_window(agent, replica):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("only", str.upper, "soon gone")

    wire = await replica(resume_window=0.05)
    task = await wire.send()

    async def has_expired():
        return [each.payload for each in await wire.server.store.operations(task.id)] == [b""]

    await eventually(has_expired)


class Login(BaseModel):
    password: str


@pytest.mark.parametrize("fails", [False, True])
async def test_no_secret_shows_or_outlasts_the_task(agent, replica, command, store, fails):
    urls = []

    def refuse(password):
        raise PermissionError(f"{password[:9]}... is wrong")

    @agent.skill(durable=True)
    async def work(run):
        callback = await run.callback("go")
        urls.append(await run.step("publish", lambda url: url, callback.url))
        login = await run.ask("Password?", schema=Login, auth=True)
        await run.step(f"use {login.password}", lambda password: password, login.password)
        await run.step("shout", str.upper, login.password)
        await asyncio.gather(run.step("refuse", refuse, login.password), return_exceptions=True)
        await callback.wait()
        if fails:
            raise Failed("As planned")

    wire = await replica()
    task = await wire.send({"password": SECRET}, task=await wire.send(), wait=False)
    await suspended(wire, task)
    shown = await command("inspect", task.id, "--full") + await command(
        "inspect", task.id, "--json"
    )
    await post(urls[0])
    await wire.at_rest(task)
    shown += await command("inspect", task.id, "--full")
    assert "step 'use [secret]' done" in shown
    for secret in ("hunter2", "HUNTER2", urls[0].rpartition("/")[2]):
        assert secret not in shown

    stored = repr(await wire.server.store.operations(task.id))
    stored += repr(await wire.server.store.records(task.id))
    assert SECRET not in stored
    assert ("HUNTER2" in stored) == fails


async def test_many_operations_come_in_pages_and_a_large_task_without_its_output(
    agent, replica, operator, command
):
    @agent.skill(durable=True)
    async def work(run):
        await asyncio.gather(*(run.step("small", asyncio.sleep, 0, n) for n in range(200)))
        await run.step("large", lambda: "x" * 100_000)
        return "y" * 9 * 2**20

    wire = await replica()
    task = await wire.send()
    [first], [second] = [await operator("inspect", task.id, "--page", page) for page in (1, 2)]
    assert sorted(int(each["result"]) for each in first["operations"]) == list(range(200))
    assert second["operations"][0]["result_note"].startswith("too large to show")
    assert (first["operation_count"], "artifacts" in first) == (201, False)
    assert "Page 1 of 2" in (text := await command("inspect", task.id))
    assert "add --full" in text
    with pytest.raises(SetupError, match="has only 2 pages"):
        await command("inspect", task.id, "--page", 10**30)


@pytest.mark.parametrize("holder", ["step", "child"])
async def test_a_secret_is_erased_however_its_record_encodes_it(agent, replica, holder):
    @agent.skill(durable=True, default=True)
    async def work(run):
        if holder == "step":
            await run.step("echo", str, (await run.ask("Password?", auth=True)).text)
        else:
            await run.delegate(wire.server.url, "go", skill="echo")
        raise Failed("As planned")

    @agent.skill(durable=True)
    async def echo(run):
        return (await run.ask("Password?", auth=True)).text

    wire = await replica()
    task = await wire.send('pä"ss\\word', task=await wire.send())
    stored = await wire.server.store.operations(task.id)
    assert [each.payload for each in stored if each.kind != "ask"] == [b""]


async def test_a_callbacks_address_does_not_show_wherever_the_skill_put_it(agent, replica, command):
    urls = []

    @agent.skill(durable=True)
    async def work(run):
        urls.append(url := (await run.callback("go")).url)
        await run.step(f"mail {url}", str)
        async with run.artifact(f"links to {url}") as out:
            await out.write({"links": [url]})
        await run.ask(f"Approve at {url}")

    task = await (await replica()).send()
    for option in ("--full", "--json"):
        shown = await command("inspect", task.id, option)
        assert "/callbacks/[secret]" in shown
        assert urls[0].rpartition("/")[2] not in shown
