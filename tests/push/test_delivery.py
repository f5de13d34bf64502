"""What a receiver is sent, and what happens when it fails."""

import asyncio
import logging
import random
import ssl
import threading
import time
from collections import defaultdict

import pytest
import trustme
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from a2ad.core.lifecycle import CANCELED, COMPLETED, TERMINAL, WORKING
from a2ad.service.operations.webhooks import resolver
from a2ad.service.operations.webhooks.delivery import retry_pause
from tests.support.durable import on_postgres
from tests.support.leases import LONG_LEASE, expire_lease
from tests.support.push_fixtures import create, delete, inline, settled, sqlite_only
from tests.support.receiver import hang
from tests.support.waiting import TIMEOUT, eventually, skip
from tests.support.wire import folded, text_of

DURABLE_AGENT = '''
from a2ad import Agent, Run

agent = Agent("Echo", "Repeats.")

@agent.skill(durable=True)
async def echo(run: Run) -> str:
    """Repeat the message."""
    return run.text
'''


def in_turn(*answers):
    """These answers, and then 200."""
    left = iter(answers)
    return lambda call: next(left, 200)


async def test_a_webhook_is_sent_what_a_stream_shows(start, hook):
    wire = await start()
    basic = {"scheme": "Basic", "credentials": "YTpi"}
    url = hook.url + "/a%2Fb?sig=x%2Fy%3d&plus=a+b"
    task = await wire.send(
        "300", skill="count", configuration=inline(url, token="t", authentication=basic)
    )
    calls = await hook.until_state(task)
    streamed = [pair async for pair in wire.resume(task, 0)]
    assert [(call.seq, call.notification.proto) for call in calls] == streamed
    assert len({call.notification.id for call in calls}) == len(calls)
    for call in calls:
        assert url.endswith(call.path)
        assert call.headers["Content-Type"] == "application/a2a+json"
        assert call.headers["Authorization"] == "Basic YTpi"
        assert call.headers["X-A2A-Notification-Token"] == "t"
        assert call.headers["A2A-Notification-Token"] == "t"


@sqlite_only
async def test_a_large_event(start, hook):
    wire = await start()
    task = await wire.send("é" * 2**20, configuration=inline(hook.url))
    calls = await hook.until_state(task)
    assert text_of(folded(call.notification.proto for call in calls)) == "é" * 2**20


async def test_a_later_webhook_gets_later_events(start, hook):
    wire = await start()
    task = await wire.send(skill="wait", wait=False)
    await create(wire, task, hook.url)
    await wire.cancel(task)
    assert [(call.seq, call.state) for call in await hook.until_state(task)] == [(3, CANCELED)]


async def test_failures_are_retried_in_place_under_the_same_id(start, hook):
    """500 twice."""
    hook.answer = in_turn(200, 500, 500, 200, 404)
    wire = await start()
    task = await wire.send(configuration=inline(hook.url))
    await hook.until_state(task)
    assert [call.seq for call in hook.calls] == [1, 2, 2, 2, 3, 3, 4]
    assert len({(call.seq, call.notification.id, call.body) for call in hook.calls}) == 4
    await settled(wire.server, task)
    metrics = (await wire.server.dispatcher.render_metrics()).decode()
    assert 'a2ad_webhook_call_seconds_count{outcome="delivered"} 4.0' in metrics
    assert 'a2ad_webhook_call_seconds_count{outcome="failed"} 3.0' in metrics
    assert "a2ad_webhook_lag_seconds_count 3.0" in metrics


async def test_a_receiver_that_is_down_while_the_server_restarts(start, hook):
    await hook.stop()
    wire = await start()
    task = await wire.send(configuration=inline(hook.url))

    async def has_failed_twice():
        return (await wire.server.store.outbox.of_task(task.id))[0].attempts >= 2

    await eventually(has_failed_twice)
    await wire.server.stop()
    await start()
    await hook.start()
    assert [call.seq for call in await hook.until_state(task)] == [1, 2, 3, 4]


async def test_a_slow_receiver_holds_up_no_task_and_no_cancel(start, hook):
    """Everything is done while the first call is still unanswered."""
    may_answer = asyncio.Event()

    async def slow(call):
        await may_answer.wait()

    hook.answer = slow
    wire = await start(push_timeout=100)
    done = await wire.send("500", skill="count", configuration=inline(hook.url))
    running = await wire.send(skill="wait", wait=False, configuration=inline(hook.url))
    await hook.until(lambda: len(hook.calls) == 2)
    assert done.status.state == COMPLETED
    assert (await wire.cancel(running)).status.state == CANCELED
    await wire.server.stop()

    await start()
    await hook.until(lambda: len(hook.calls) == 4)
    may_answer.set()
    assert [call.state for call in await hook.until_state(running)][-2:] == [WORKING, CANCELED]
    numbers = [call.seq for call in await hook.until_state(done)]
    assert numbers == sorted(numbers) and set(numbers) == set(range(1, numbers[-1] + 1))


@sqlite_only
async def test_a_call_that_takes_too_long_is_made_again(start, hook):
    hook.answer = lambda call: hang(call) if len(hook.calls) == 1 else 200
    wire = await start(push_timeout=TIMEOUT)
    task = await wire.send(configuration=inline(hook.url))
    await hook.until(lambda: hook.calls)
    skip()
    await hook.until_state(task)
    assert [call.seq for call in hook.calls][:2] == [1, 1]


async def test_a_dead_receiver_is_given_four_calls(start, hook, receiver):
    wire, dead = await start(push_timeout=100), await receiver(hang)
    await asyncio.gather(*(wire.send(configuration=inline(dead.url)) for _ in range(20)))
    await dead.until(lambda: len(dead.calls) == 4)
    await hook.until_state(await wire.send(configuration=inline(hook.url)))
    assert len(dead.calls) == 4


async def test_dead_receivers_delay_no_other(start, hook, receiver):
    """Four calls to each would be three times as many as there is room for."""
    wire = await start(push_timeout=100, push_concurrency=32)
    for _ in range(24):
        dead = await receiver(hang)
        await asyncio.gather(*(wire.send(configuration=inline(dead.url)) for _ in range(5)))
        await dead.until(lambda dead=dead: dead.calls)
    assert len(await hook.until_state(await wire.send(configuration=inline(hook.url)))) == 4


async def test_a_receiver_does_not_queue_behind_the_backlog_of_dead_ones(start, hook, receiver):
    """Even one call to each is more than there is room for."""
    wire = await start(push_timeout=TIMEOUT, push_concurrency=8, push_backoff=900, lease="1h")
    dead = [await receiver(hang) for _ in range(10)]
    await asyncio.gather(*(wire.send(configuration=inline(each.url)) for each in dead * 20))
    task = await wire.send(configuration=inline(hook.url))
    delivered, timed_out = asyncio.create_task(hook.until_state(task)), 0

    def dead_calls():
        return sum(len(each.calls) for each in dead)

    while not delivered.done():
        # Time passes only while the dead have all the room, so the live one's calls never time out.
        if dead_calls() >= timed_out + 8:
            timed_out = dead_calls()
            skip()
        await asyncio.wait([delivered], timeout=0.01)
    assert dead_calls() < 100


@sqlite_only
async def test_names_whose_servers_are_dead_delay_no_other(start, hook, stack, monkeypatch):
    ended, asked = threading.Event(), []

    def look_up(host):
        asked.append(host)
        if host != "localhost":
            ended.wait()
        return ["127.0.0.1"] if host == "localhost" else []

    monkeypatch.setattr(resolver, "look_up", look_up)
    wire = await start(push_allow=["127.0.0.1", "*.test"], push_timeout=100)
    stack.callback(ended.set)
    await asyncio.gather(*(wire.send(configuration=inline(f"http://{n}.test")) for n in range(50)))
    await eventually(lambda: len(asked) == 50)
    task = await wire.send(configuration=inline(f"http://localhost:{hook.port}/"))
    assert len(await hook.until_state(task)) == 4


async def test_a_receiver_that_answers_earns_more_calls_up_to_its_share(start, hook):
    queued = asyncio.Event()

    async def answer(call):
        await (hang(call) if len(hook.calls) > 40 else queued.wait())

    hook.answer = answer
    wire = await start(push_timeout=100, push_concurrency=80)
    await asyncio.gather(*(wire.send(configuration=inline(hook.url)) for _ in range(60)))
    queued.set()
    await hook.until(lambda: len(hook.calls) == 50)
    await wire.send(configuration=inline(hook.url))
    metrics = (await wire.server.dispatcher.render_metrics()).decode()
    assert "a2ad_webhooks_in_flight 10.0" in metrics


async def test_a_receiver_is_found_among_hundreds_that_wait_for_a_retry(start, hook):
    wire = await start(push_allow=["127.0.0.1", "*.test"], push_backoff=900)
    urls = [f"http://a{n}.test/" for n in range(150)] + [f"http://localhost:{hook.port}/"]
    *_, task = [await wire.send(configuration=inline(url)) for url in urls]
    assert len(await hook.until_state(task)) == 4


@sqlite_only
async def test_retry_after_is_obeyed(start, hook):
    moments = []

    def answer(call):
        moments.append(time.time())
        return web.Response(status=429, headers={"Retry-After": "1"}) if len(moments) == 1 else 200

    hook.answer = answer
    wire = await start()
    await hook.until_state(await wire.send(configuration=inline(hook.url)))
    assert moments[1] - moments[0] >= 0.99


@given(st.integers(1, 10**6), st.floats(0.001, 900), st.floats(0, allow_nan=False))
def test_backoff_is_bounded_and_never_shorter_than_asked(attempts, first, asked):
    assert max(first / 2, min(asked, 3600)) <= retry_pause(attempts, first, asked) <= 3600 * 1.1


def test_backoff_doubles_with_jitter():
    pauses = {retry_pause(4, 0.5) for _ in range(50)}
    assert len(pauses) > 1 and all(2 <= pause <= 4 for pause in pauses)


async def test_a_webhook_is_given_up_and_registering_it_again_resumes_it(start, hook):
    hook.answer = in_turn(200, 500, 500, 500, 200, 410)
    wire = await start(push_attempts=3)
    task = await wire.send(configuration=inline(hook.url, id="x"))
    for cause, attempts in [("HTTP 500", 3), ("HTTP 410", 1)]:
        [webhook] = await settled(wire.server, task)
        assert (webhook.error, webhook.attempts) == (cause, attempts)
        await create(wire, task, hook.url, id="x")
    assert [call.seq for call in await hook.until_state(task)] == [1, 2, 3, 4]


async def test_nothing_is_sent_after_a_delete(start, hook, receiver):
    hook.answer, witness = hang, await receiver()
    wire = await start(push_timeout=100)
    task = await wire.send(skill="ask", configuration=inline(hook.url, id="x"))
    await hook.until(lambda: hook.calls)
    await delete(wire, task, "x")
    hook.answer = lambda call: 200
    await wire.send("done", task=task, configuration=inline(witness.url, id="x"))
    assert [call.seq for call in await witness.until_state(task)] == [4, 5, 6]
    assert len(hook.calls) == 1


@on_postgres
@pytest.mark.parametrize("status", [200, 500])
async def test_a_delete_on_another_replica_lets_only_the_call_in_flight_end(
    start, hook, receiver, status
):
    deleted, witness = asyncio.Event(), await receiver()

    async def answer(call):
        await deleted.wait()
        return status

    hook.answer = answer
    sender = await start()
    task = await sender.send(skill="ask", configuration=inline(hook.url, id="x"))
    await hook.until(lambda: hook.calls)
    other = await start()
    await delete(other, task, "x")
    deleted.set()
    await other.send("done", task=task, configuration=inline(witness.url, id="x"))
    assert [call.seq for call in await witness.until_state(task)] == [4, 5, 6]
    assert len(hook.calls) == 1


@on_postgres
async def test_replicas_share_the_work_and_a_cancel_on_either_is_told(start, hook):
    wires = [await start(), await start()]
    options = {"skill": "wait", "wait": False, "configuration": inline(hook.url)}
    tasks = await asyncio.gather(*(wires[n % 2].send(**options) for n in range(20)))
    await asyncio.gather(*(wires[1 - n % 2].cancel(task) for n, task in enumerate(tasks)))
    for task in tasks:
        calls = await hook.until_state(task)
        assert [call.seq for call in calls] == [1, 2, 3]
        assert calls[-1].state == CANCELED


@sqlite_only
async def test_nothing_is_sent_without_the_lease(start, hook, monkeypatch):
    wire = await start()
    store, asked = wire.server.store, []

    def lapse(call):
        if len(hook.calls) == 1:
            monkeypatch.setattr(store, "lease_holds", lambda: asked.append(1))

    hook.answer = lapse
    task = await wire.send(configuration=inline(hook.url))
    await eventually(lambda: len(asked) >= 3)
    assert len(hook.calls) == 1
    monkeypatch.delattr(store, "lease_holds")
    assert [call.seq for call in await hook.until_state(task)] == [1, 2, 3, 4]


@sqlite_only
async def test_only_a_trusted_certificate_is_sent_anything(spawn, dial, receiver, tmp_path):
    async def with_certificate_from(authority):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return await receiver(ssl=context)

    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    trusted, impostor = [await with_certificate_from(each) for each in (authority, trustme.CA())]
    (tmp_path / "echo.py").write_text(DURABLE_AGENT)
    server = await spawn("echo.py", "--push-allow=127.0.0.1", env={"SSL_CERT_FILE": "ca.pem"})
    wire = await dial(server)
    await wire.send(configuration=inline(impostor.url))
    await trusted.until_state(await wire.send(configuration=inline(trusted.url)))
    await eventually(lambda: "certificate is not trusted" in server.log)
    assert not impostor.calls


@sqlite_only
async def test_secrets_stay_out_of_logs_and_causes(start, stack, hook, caplog):
    async def babble(reader, writer):
        writer.write(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    caplog.set_level(logging.DEBUG, "a2ad")
    echo = await stack.enter_async_context(await asyncio.start_server(babble, "127.0.0.1"))
    hook.answer = lambda call: web.Response(status=500, text=str(call.headers))
    wire = await start(push_attempts=2)
    secrets = {"token": "hunter2", "authentication": {"scheme": "Basic", "credentials": "hunter2"}}
    for host in (hook.address, f"127.0.0.1:{echo.sockets[0].getsockname()[1]}", "nowhere.test"):
        configuration = inline(f"http://{host}/hunter2?key=hunter2", **secrets)
        [webhook] = await settled(wire.server, await wire.send(configuration=configuration))
        assert webhook.error in caplog.text
        assert "hunter2" not in caplog.text + webhook.target + webhook.error


async def test_hundreds_of_tasks_a_flaky_receiver_and_a_kill(spawn, dial, hook, store, tmp_path):
    dice = random.Random(6)

    def flaky(call):
        return 500 if dice.random() < 0.3 else 200

    # However late the kill, there is something left to deliver.
    hook.answer = lambda call: flaky(call) if len(hook.calls) < 1000 else hang(call)
    (tmp_path / "echo.py").write_text(DURABLE_AGENT)
    flags = ["--push-allow", hook.address, "--push-backoff=2ms", LONG_LEASE, "--log-level=warning"]
    server = await spawn("echo.py", *flags)
    task_ids = set()

    async def send(count):
        wire = await dial(server)
        sends = [wire.send(wait=False, configuration=inline(hook.url)) for _ in range(count)]
        task_ids.update(task.id for task in await asyncio.gather(*sends))

    await send(300)
    await hook.until(lambda: len(hook.calls) >= 500)
    await server.kill()
    await expire_lease(store)
    assert sum(call.state in TERMINAL for call in hook.accepted()) < 300
    hook.answer = flaky
    await server.start()
    await send(100)

    ended, seen = set(), 0
    while ended != task_ids:
        await hook.until(lambda seen=seen: len(hook.calls) > seen)
        ended |= {c.task_id for c in hook.calls[seen:] if c.accepted and c.state == COMPLETED}
        seen = len(hook.calls)
    by_task = defaultdict(list)
    for call in hook.calls:
        by_task[call.task_id].append(call)
    assert len(by_task) == 400
    for calls in by_task.values():
        numbers = [call.seq for call in calls]
        assert numbers == sorted(numbers)
        assert {call.seq for call in calls if call.accepted} == {1, 2, 3, 4}
        assert sum(call.accepted for call in calls) <= 5
