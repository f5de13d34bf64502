"""`run.callback`: its address, who may post to it, and what a post is told."""

import asyncio
import json
import logging
import re
from contextlib import suppress

import pytest
from pydantic import BaseModel

from a2ad import Agent, Failed
from a2ad.core.lifecycle import WORKING
from a2ad.service.operations.callbacks import Post
from tests.core.fuzzing import drawn, spliced
from tests.support.durable import both_stores, on_postgres
from tests.support.json_strategies import damaged
from tests.waits.kit import also_replayed, failure, json_lines, post, request, result, suspended

YES, NO = {"approved": True}, {"approved": False}


class Decision(BaseModel):
    approved: bool
    note: str = ""


@pytest.fixture
def urls():
    return asyncio.Queue()


@pytest.fixture
def approval(agent, urls):
    """Waits two days for a decision, then sleeps for one. The message names the scopes."""

    async def notify(url):
        urls.put_nowait(url)

    @agent.skill(durable=True)
    async def approval(run):
        callback = await run.callback("approval", schema=Decision, scopes=run.text.split()[1:])
        await run.step("notify", notify, callback.url)
        try:
            async with run.timeout("2d"):
                reply = await callback.wait()
            outcome = f"{reply.data} {reply.value!r} {reply.caller and reply.caller.id}"
        except TimeoutError:
            outcome = "timed out"
        await run.sleep("1d")
        return outcome


APPROVED = "{'approved': True} Decision(approved=True, note='') None"


@pytest.fixture
def begin(urls):
    """`task, url = await begin(wire)`, once the task waits."""

    async def begin(wire, text="go"):
        task = await wire.send(text, wait=False)
        url = await urls.get()
        await suspended(wire, task)
        return task, url

    return begin


@pytest.fixture
def api_keys(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(f'ada = "{"a" * 20}"\nboss = {{ key = "{"b" * 20}", scopes = ["approve"] }}')
    return path


ADA, BOSS = {"x-api-key": "a" * 20}, {"x-api-key": "b" * 20}


async def finish(wire, task):
    await wire.advance("4d")
    return await result(wire, task)


@also_replayed
async def test_a_post_gives_the_wait_its_data_and_its_model(approval, boot, begin):
    wire = await boot()
    task, url = await begin(wire)
    assert re.fullmatch(rf"{wire.server.url}/callbacks/[\w-]{{43}}", url)
    assert (await wire.get(task)).status.state == WORKING
    assert await request("POST", url, json=YES) == (200, '{"accepted":true}')
    assert await finish(wire, task) == APPROVED


@also_replayed
async def test_a_post_may_come_before_the_wait_and_every_wait_gets_it(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("early")
        status = await run.step("post", post, callback.url, [1, None])
        first, second = await callback.wait(), await callback.wait()
        return f"{status} {first.data} {first.value} {second.data}"

    wire = await boot()
    assert await result(wire, await wire.send()) == "200 [1, None] [1, None] [1, None]"


@both_stores
async def test_the_same_body_is_accepted_again_even_after_the_task_has_ended(approval, boot, begin):
    wire = await boot()
    task, url = await begin(wire)
    body, reordered = {"approved": True, "note": "ok"}, {"note": "ok", "approved": True}
    assert [await post(url, each) for each in (body, reordered, NO)] == [200, 200, 409]
    await finish(wire, task)
    assert [await post(url, each) for each in (reordered, NO)] == [200, 410]


@both_stores
async def test_of_posts_at_once_exactly_one_is_taken(approval, boot, begin):
    wire = await boot()
    task, url = await begin(wire)
    statuses = await asyncio.gather(*(post(url, YES | {"note": str(n)}) for n in range(8)))
    assert sorted(statuses) == [200] + [409] * 7
    assert f"note='{statuses.index(200)}'" in await finish(wire, task)


async def test_a_post_to_a_cancelled_task_is_gone(approval, boot, begin):
    wire = await boot()
    task, url = await begin(wire)
    await wire.cancel(task)
    assert await post(url, YES) == 410


async def test_a_get_or_a_body_that_is_refused_settles_nothing(approval, boot, begin):
    wire = await boot(max_request_bytes=2000, max_depth=5, max_values=50)
    task, url = await begin(wire)
    status, said = await request("POST", url, json={"approved": "perhaps"})
    assert (status, "body.approved is not valid" in said) == (400, True)
    assert (await request("GET", url))[0] == 405
    odd = [f'{{"approved": true, "x": {each}}}' for each in ("NaN", "1e999", r'"\ud800"')]
    for text in ("{", "", b"\xff", *odd):
        headers = {"content-type": "application/json"}
        assert (await request("POST", url, data=text, headers=headers))[0] == 400
    assert await post(url, YES | {"note": "x" * 2000}) == 413
    assert await post(url, YES | {"deep": [[[[[[[1]]]]]]]}) == 400
    assert await post(url, YES | {"many": [0] * 100}) == 413
    assert await post(url, YES) == 200
    assert await finish(wire, task) == APPROVED


async def test_posts_obey_the_rate_limit(approval, boot):
    url = f"{(await boot(rate_limit=2)).server.url}/callbacks/unknown"
    assert {await post(url) for _ in range(10)} == {404, 429}


async def test_every_unknown_token_gets_the_same_reply(approval, agent, boot, begin, command):
    other = Agent("Other", "Has no callbacks.")
    other.skill(id="echo", description="Echo.")(lambda run: run.text)
    wire = await boot(agent, other)
    wire.tenant = "subject"
    _, url = await begin(wire)
    base, _, token = url.rpartition("/")
    wrong = [f"{base}/{each}" for each in ("x", token[:-1], token.swapcase(), "%FF", "é" * 500)]
    wrong.append(url.replace("/subject/", "/other/"))
    replies = {await request("POST", each, json=YES) for each in wrong}
    await command("purge", "anonymous", "--yes")
    replies.add(await request("POST", url, json=YES))
    [(status, said)] = replies
    assert (status, "There is no such callback" in said) == (404, True)


async def test_scopes_decide_who_may_post_and_name_the_poster(approval, boot, begin, api_keys):
    wire = await boot(api_keys=api_keys)
    wire.headers |= ADA
    task, url = await begin(wire, "needs approve")
    assert [await post(url, YES, headers=each) for each in ({}, ADA, BOSS)] == [401, 403, 200]
    assert await finish(wire, task) == APPROVED.replace("None", "key:boss")


async def test_without_scopes_the_url_is_the_only_credential(approval, boot, begin, api_keys):
    wire = await boot(api_keys=api_keys)
    wire.headers |= ADA
    task, url = await begin(wire)
    assert [await post(url, YES, headers=each) for each in (BOSS, {})] == [200, 200]
    assert await finish(wire, task) == APPROVED


async def test_a_scope_that_nobody_can_hold_is_an_error(approval, boot):
    wire = await boot()
    said = await failure(wire, await wire.send("needs approve"))
    assert "callback 'approval' needs the scope approve, which no caller can hold" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scopes": "approve"}, "scopes takes a list, such as ['approve']"),
        ({"schema": dict}, "the schema of run.callback must be a pydantic model's class"),
        ({}, "A callback's wait cannot be used inside a step"),
    ],
)
async def test_a_mistake_is_an_error_that_names_the_cause(agent, boot, options, cause):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("approval", **options)
        await run.step("wait", lambda: callback.wait())

    wire = await boot()
    assert cause in await failure(wire, await wire.send())


async def test_the_address_has_the_public_url_the_prefix_and_the_tenant(
    approval, agent, boot, begin
):
    other = Agent("Other", "Has no callbacks.")
    other.skill(id="echo", description="Echo.")(lambda run: run.text)
    wire = await boot(agent, other, public_url="https://agents.example/edge/", prefix="/a2a")
    wire.tenant = "subject"
    task, url = await begin(wire)
    assert url.rpartition("/")[0] == "https://agents.example/edge/a2a/subject/callbacks"
    assert await post(url.replace("https://agents.example/edge", wire.server.url), YES) == 200
    assert await finish(wire, task) == APPROVED


async def test_the_address_never_comes_from_the_host_header(approval, boot, dial, urls):
    server = (await boot()).server
    host = server.url.replace("http://127.0.0.1", "localhost")
    await (await dial(server, "JSONRPC", headers={"host": host})).send(wait=False)
    assert (await urls.get()).startswith(f"{server.url}/callbacks/")


async def test_a_replay_at_another_address_gets_the_same_url(agent, boot, begin, urls):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("approval")
        await run.step("notify", urls.put, callback.url)
        await callback.wait()
        return callback.url

    task, url = await begin(await boot(public_url="https://old.example"))
    wire = await boot(public_url="https://new.example")
    assert await post(url.replace("https://old.example", wire.server.url)) == 200
    assert (await result(wire, task), urls.qsize()) == (url, 0)


@on_postgres
async def test_a_post_to_one_replica_wakes_a_run_that_is_in_memory_on_another(agent, replica, urls):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("approval")
        busy = asyncio.create_task(run.step("busy", asyncio.Event().wait))
        await run.step("notify", urls.put, callback.url)
        reply = await callback.wait()
        busy.cancel()
        return reply.data

    here, there = await replica(), await replica()
    task = await here.send(wait=False)
    assert await post((await urls.get()).replace(here.server.url, there.server.url)) == 200
    assert await result(there, task) == "yes"


@also_replayed
async def test_the_deadline_decides_a_race_while_the_scheduler_is_stalled(approval, boot, begin):
    wire = await boot()
    (early, early_url), (late, late_url) = await begin(wire), await begin(wire)
    server = wire.server
    server.scheduler.draining = True
    server.clock.ahead_ms += 2 * 86_400_000 - 60_000
    assert await post(early_url, YES) == 200
    server.clock.ahead_ms += 120_000
    assert [await post(early_url, YES), await post(late_url, YES)] == [200, 410]

    wire = await boot()
    assert [await finish(wire, early), await finish(wire, late)] == [APPROVED, "timed out"]


@both_stores
async def test_a_post_that_races_a_timeout_is_told_who_won(agent, boot):
    statuses = {}

    async def post_after(seconds, url):
        await asyncio.sleep(seconds)
        return await post(url)

    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("race")
        if run.text not in statuses:
            statuses[run.text] = asyncio.create_task(post_after(float(run.text), callback.url))
        try:
            async with run.timeout(0.1):
                await callback.wait()
        except TimeoutError:
            return "410"
        return "200"

    wire = await boot()
    delays = [str(n / 200) for n in range(30)]
    for delay, task in zip(delays, await asyncio.gather(*map(wire.send, delays)), strict=True):
        assert await result(wire, task) == str(await statuses[delay])


@also_replayed
async def test_a_callback_can_be_waited_for_again_after_a_timeout(agent, boot, begin, urls):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("approval")
        await run.step("notify", urls.put, callback.url)
        for day in range(9):
            with suppress(TimeoutError):
                async with run.timeout("23h"):
                    return f"{(await callback.wait()).data} on day {day}"
            await run.sleep("1h")
        return "never"

    wire = await boot()
    task, url = await begin(wire)
    await wire.advance("23h 30m")
    assert await post(url) == 410
    await wire.advance("1d 1h")
    assert await post(url) == 200
    assert await result(wire, task) == "yes on day 2"


@also_replayed
async def test_the_first_of_two_callbacks_wins_and_the_other_stays_open(agent, boot, begin, urls):
    @agent.skill(durable=True)
    async def skill(run):
        callbacks = [await run.callback(name) for name in "ab"]
        await run.step("notify", urls.put, [each.url for each in callbacks])
        waits = [asyncio.create_task(each.wait()) for each in callbacks]
        [won], [lost] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        lost.cancel()
        await run.sleep("1h")
        return f"{won.result().data} {(await callbacks[0].wait()).data}"

    wire = await boot()
    task, (a, b) = await begin(wire)
    assert await post(b, "b") == 200
    await suspended(wire, task)
    assert await post(a, "a") == 200
    assert await finish(wire, task) == "b a"


async def test_a_post_is_not_refused_by_a_timeout_that_the_wait_outlasts(
    agent, boot, urls, monkeypatch
):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("approval")
        await run.step("notify", urls.put, callback.url)
        waiting = asyncio.create_task(callback.wait())
        await asyncio.wait([waiting], timeout=0.05)
        return (await waiting).data

    wire = await boot()
    signal, is_closed, is_posting = wire.server.store.signal, asyncio.Event(), asyncio.Event()
    settle = Post.settle

    async def stay_closed(sent):
        outcome = await signal(sent)
        is_closed.set()
        await is_posting.wait()
        return outcome

    monkeypatch.setattr(wire.server.store, "signal", stay_closed)
    monkeypatch.setattr(Post, "settle", lambda *args: is_posting.set() or settle(*args))
    task = await wire.send(wait=False)
    await is_closed.wait()
    assert await post(await urls.get()) == 200
    assert await result(wire, task) == "yes"


async def test_posts_are_audited(approval, boot, begin, api_keys, tmp_path):
    wire = await boot(api_keys=api_keys, audit_log=(path := tmp_path / "audit.log"))
    wire.headers |= ADA
    task, url = await begin(wire, "needs approve")
    await post(url + "x", YES)
    await post(url, YES, headers=ADA)
    await post(url, YES, headers=BOSS)
    await wire.server.stop()
    lines = [each for each in json_lines(path.read_text()) if each["method"] == "Callback"]
    assert [(e["outcome"], e["caller"], e["agent"], e["task_id"]) for e in lines] == [
        ("METHOD_NOT_FOUND", None, "", ""),
        ("PERMISSION_DENIED", "key:ada", "subject", task.id),
        ("OK", "key:boss", "subject", task.id),
    ]
    assert url[-43:] not in path.read_text()


@also_replayed
@pytest.mark.parametrize("error", [OSError, Failed])
@pytest.mark.parametrize("made_in", ["skill", "step"])
async def test_a_token_is_in_no_log_dead_letter_or_reply(
    agent, boot, command, caplog, error, made_in
):
    caplog.set_level(logging.DEBUG)
    made = []

    async def make(run):
        made.append(await run.callback("approval"))
        return made[-1].url

    def notify(url):
        raise error(f"cannot send {url} for {made[-1]}")

    @agent.skill(durable=True)
    async def skill(run):
        url = await (make(run) if made_in == "skill" else run.step("make", make, run))
        await run.step("notify", notify, url)

    wire = await boot()
    task = await wire.send()
    token = made[0].url[-43:]
    letter = await command("dead-letters", task.id)
    assert "cannot send" in letter
    replies = [await request(verb, made[0].url) for verb in ("GET", "POST", "PUT")]
    events = [event async for event in wire.resume(task, 0)]
    metrics = await request("GET", f"{wire.server.url}/metrics")
    assert token not in f"{letter} {caplog.text} {task} {events} {replies} {metrics}"


@pytest.mark.parametrize("schema", [None, Decision])
async def test_any_body_is_refused_or_reaches_the_skill_as_it_was(agent, boot, urls, schema):
    @agent.skill(durable=True)
    async def skill(run):
        callback = await run.callback("any", schema=schema)
        await run.step("notify", urls.put, callback.url)
        return json.dumps((await callback.wait()).data)

    sound = YES | {"note": "é", "more": [1.5]}
    bodies = damaged(sound).map(json.dumps).map(str.encode) | spliced(json.dumps(sound).encode())
    bodies, task = drawn(bodies, 25), None
    wire, headers = await boot(), {"content-type": "application/json"}
    for body in bodies:
        if not task:
            task, url = await wire.send(wait=False), await urls.get()
        status, said = await request("POST", url, data=body, headers=headers)
        assert status in (200, 400), (body, said)
        if status == 200:
            assert json.loads(await result(wire, task)) == json.loads(body)
            task = None
