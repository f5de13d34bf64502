"""Signed calls, the receiver's checks, and who gets to see a webhook's secrets."""

import json
import os
import time
from pathlib import Path

import pytest
from joserfc.jwk import ECKey

from a2ad import AuthRequired, Run
from a2ad.client.webhooks import WebhookVerifier, parse_notification
from a2ad.core import keys
from a2ad.core.errors import A2AError, SetupError, TaskNotFound, Unauthenticated, Unavailable
from tests.support.push_fixtures import configs, create, delete, inline, settled, sqlite_only
from tests.support.sealing import shown as stored
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import message

SIGNED = {"token": "t", "authentication": {"scheme": "Bearer"}}


@pytest.fixture
def key_file(tmp_path):
    def make(name):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(ECKey.generate_key().as_dict(private=True)))
        return path

    return make


@pytest.fixture
async def signed(start, hook, key_file):
    """A server that has made signed calls to `hook`."""
    server = (wire := await start(signing_keys=[key_file("server")])).server
    await hook.until_state(await wire.send("hi", configuration=inline(hook.url, **SIGNED)))
    return server


def verifier_of(server, url, **checks):
    return WebhookVerifier(jwks=f"{server.url}/.well-known/jwks.json", url=url, **checks)


@sqlite_only
async def test_signed_calls_verify_through_the_jwks_endpoint(signed, hook):
    verifier = verifier_of(signed, hook.url, token="t")
    first, working, chunk, last = [await verifier.verify(c.headers, c.body) for c in hook.calls]
    assert (first.task.id, first.status.state, first.chunk) == (first.task_id, "SUBMITTED", None)
    assert (working.task, working.status.state, working.event_id) == (None, "WORKING", 2)
    assert (chunk.chunk.text, chunk.chunk.last, chunk.status) == ("hi", True, None)
    assert last.status.state == "COMPLETED"


@sqlite_only
async def test_a_jwt_is_good_for_its_own_call_only(signed, hook, key_file, monkeypatch):
    verifier = verifier_of(signed, hook.url, token="t")
    call, other = hook.calls[-1], hook.calls[0]
    headers = dict(call.headers)
    claims = keys.unpack(headers["Authorization"].split()[1]).payload
    forged = keys.sign(claims, keys.load_keys(key_file("forger"))[0], "webhook+jwt")
    mistyped = keys.sign(claims, signed.dispatcher.guard.signing_keys[0], "JWT")
    for changed, body, cause in [
        ({}, call.body.replace(b"COMPLETED", b"FAILED"), "request_body_sha256"),
        ({}, call.body.replace(call.task_id.encode(), b"another"), "taskId"),
        ({"A2ad-Delivery-Id": other.notification.id}, call.body, "jti"),
        ({"A2ad-Event-Id": "99"}, call.body, "eventId"),
        ({"Authorization": f"Bearer {forged}"}, call.body, "none of the server's keys"),
        ({"Authorization": f"Bearer {mistyped}"}, call.body, "no webhook JWT"),
        ({"Authorization": ""}, call.body, "no webhook JWT"),
    ]:
        with pytest.raises(Unauthenticated, match=cause):
            await verifier.verify(headers | changed, body)
    with pytest.raises(Unauthenticated, match="aud"):
        await verifier_of(signed, hook.url + "2", token="t").verify(headers, call.body)
    later = time.time() + 400
    with monkeypatch.context() as patch, pytest.raises(Unauthenticated, match="expired"):
        patch.setattr(time, "time", lambda: later)
        await verifier.verify(headers, call.body)


@sqlite_only
async def test_a_signature_alone_does_not_say_whose_task_it_is(signed, hook):
    verifier, call = WebhookVerifier(jwks=signed.dispatcher.guard.jwks, url=hook.url), hook.calls[0]
    with pytest.raises(ValueError, match="task_ids"):
        await verifier.verify(call.headers, call.body)
    with pytest.raises(Unauthenticated, match="not expected"):
        await verifier.verify(call.headers, call.body, task_ids=set())
    assert await verifier.verify(call.headers, call.body, task_ids={call.task_id})


@sqlite_only
async def test_keys_that_cannot_be_had_ask_for_a_retry(signed, hook, receiver):
    broken, call = await receiver(lambda call: 500), hook.calls[0]
    verifier = WebhookVerifier(jwks=broken.url, url=hook.url, token="t")
    for _ in range(3):
        with pytest.raises(Unavailable, match="cannot get keys"):
            await verifier.verify(call.headers, call.body)
    assert len(broken.calls) == 1


async def test_tokens_and_credentials_in_either_version():
    verifier = WebhookVerifier(token="t", authorization="Basic YTpi")
    new = b'{"statusUpdate": {"taskId": "1", "status": {"state": "TASK_STATE_COMPLETED"}}}'
    old = b'{"kind": "task", "id": "1", "contextId": "c", "status": {"state": "completed"}}'
    for name, body in [("a2a-notification-token", new), ("X-A2A-Notification-Token", old)]:
        call = await verifier.verify({name: "t", "authorization": "basic YTpi"}, body)
        assert (call.task_id, call.status.state, call.id) == ("1", "COMPLETED", None)
        for wrong in ({name: "té"}, {"authorization": "Basic ytpi"}, {"authorization": ""}):
            with pytest.raises(Unauthenticated):
                await verifier.verify({name: "t", "authorization": "Basic YTpi"} | wrong, body)


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"task": 1}', b'{"hello": "world"}'])
def test_a_body_that_is_no_notification(body):
    with pytest.raises(A2AError) as refusal:
        parse_notification({}, body)
    assert refusal.value.http_status == 400


@pytest.mark.parametrize(
    "checks",
    [{}, {"token": ""}, {"jwks": "https://a.test/"}, {"jwks": "http://a.test/", "url": "u"}],
)
def test_a_verifier_that_would_check_nothing_is_refused(checks):
    with pytest.raises(ValueError, match=r"jwks"):
        WebhookVerifier(**checks)


async def test_other_callers_see_and_change_nothing(two_callers, hook, binding):
    alice, bob = await two_callers(binding)
    sent = message(skill="ask")
    task = await alice.send(sent, configuration=inline(hook.url, id="x", token="t"))
    for refused in (
        configs(bob, task),
        bob.call("GetTaskPushNotificationConfig", {"task_id": task.id, "id": "x"}),
        create(bob, task, hook.url + "bob", id="x"),
        delete(bob, task, "x"),
        bob.send(task=task, configuration=inline(hook.url + "bob")),
    ):
        with pytest.raises(TaskNotFound, match="There is no task"):
            await refused
    assert (await bob.send(sent, configuration=inline(hook.url + "bob"))).id != task.id
    assert [(each.url, each.token) for each in await configs(alice, task)] == [(hook.url, "t")]


@sqlite_only
@pytest.mark.parametrize(
    "exposed",
    [{"allow_anonymous": True}, {"public_url": "https://a.test"}, {"public_grpc_url": "a.test:1"}],
)
async def test_where_anyone_may_call_secrets_are_not_read_back(start, hook, exposed):
    wire = await start(**exposed)
    basic = {"scheme": "Basic", "credentials": "YTpi"}
    task = await wire.send(configuration=inline(hook.url, token="t", authentication=basic))
    [shown] = await configs(wire, task)
    assert (shown.url, shown.token, shown.authentication.credentials) == (hook.url, "", "")
    request = {"task_id": task.id, "id": shown.id}
    assert await wire.call("GetTaskPushNotificationConfig", request) == shown


@sqlite_only
async def test_configs_are_encrypted_at_rest_and_keys_rotate(start, hook, store, tmp_path):
    old, new = tmp_path / "old.key", tmp_path / "new.key"
    old.write_text("o" * 32)
    new.write_text("n" * 32)
    wire = await start(push_encryption_keys=[old])
    task = await wire.send(skill="ask")
    await create(wire, task, hook.url + "/hunter2", id="x", token="hunter2")
    await wire.server.stop()
    assert not any(
        b"hunter2" in path.read_bytes() for path in tmp_path.glob(f"{Path(store).name}*")
    )

    wire = await start(push_encryption_keys=[new], push_attempts=1)
    await wire.cancel(task)
    [webhook] = await settled(wire.server, task)
    assert "--push-encryption-keys" in webhook.error
    with pytest.raises(A2AError, match="--push-encryption-keys"):
        await configs(wire, task)
    await wire.server.stop()

    old.write_bytes(b"\xef\xbb\xbf" + b"o" * 32 + b"\r\n")
    wire = await start(push_encryption_keys=[new, old])
    await wire.server.store.outbox.revive(None)
    skip(POLL)
    [call] = await hook.until_state(task)
    assert call.headers["A2A-Notification-Token"] == "hunter2"


@sqlite_only
async def test_a_weak_encryption_key_stops_the_server(start, tmp_path):
    (weak := tmp_path / "weak.key").write_text("password")
    with pytest.raises(SetupError, match="32 random characters"):
        await start(push_encryption_keys=[weak])


async def test_secrets_leave_the_store_once_they_can_never_be_used_again(agent, start, hook, store):
    @agent.skill
    async def unlock(run: Run) -> None:
        """Ask for a credential."""
        if len(run.history) == 1:
            raise AuthRequired("Your password?")

    secrets = path, token, credentials, answer = "a-path", "a-token", "c3ViamVjdA", "a password"
    basic = {"scheme": "Basic", "credentials": credentials}
    config = inline(f"{hook.url}/{path}", token=token, authentication=basic)
    wire = await start(resume_window=0.05)
    task = await wire.send(skill="unlock", configuration=config)
    await settled(wire.server, task)
    await wire.server.sweeper.expire_webhooks()
    assert stored(store, secrets) == [path, token, credentials]
    await wire.send(answer, task=task)
    await hook.until_state(task)
    await eventually(lambda: not stored(store, secrets))
    assert not await configs(wire, task)


@sqlite_only
async def test_only_its_owner_can_read_the_store_or_a_backup(start, command, store, tmp_path):
    umask = os.umask(0)
    try:
        await (await start()).send()
        await command("backup", f"{store}.copy")
    finally:
        os.umask(umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("a2ad.db*")}
    del modes["a2ad.db.lock"]  # It is empty.
    assert modes == {f"a2ad.db{end}": 0o600 for end in ("", "-wal", "-shm", ".copy")}
