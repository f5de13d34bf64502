"""A webhook is called only while its owner may call the agent, and loses nothing meanwhile."""

import pytest

from a2ad.core.errors import PermissionDenied
from a2ad.service.operations.webhooks.configs import Config, Vault
from tests.auth.test_policy import key
from tests.auth.test_rotation import KEYS, LISTS, REVOCATIONS, Volume
from tests.support.identity import bearer
from tests.support.push_fixtures import create, inline, settled
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

PUSH = {"push_allow": "127.0.0.1", "push_backoff": 0.01}
NO_BOB = 'alice = "the secret of alice"\n'


@pytest.fixture
async def hook():
    async with Receiver() as hook:
        yield hook


async def parked(server, wire, hook):
    """A task whose three events so far have been delivered."""
    task = await wire.send(skill="ask", configuration=inline(hook.url))
    await settled(server, task)
    return task


async def is_held_back(server, hook, task):
    """Ends the task, as an operator would, and waits for its webhook to be tried."""
    before = len(hook.accepted(task))
    await server.tasks.canceller.expire([task.id], 2**62, "the salaries")

    async def was_tried():
        [webhook] = await server.store.outbox.of_task(task.id)
        return webhook.attempts or len(hook.accepted(task)) > before

    await eventually(was_tried)
    return len(hook.accepted(task)) == before


async def test_a_revoked_callers_webhooks_wait_until_it_is_back(serve, dial, agent, hook, tmp_path):
    volume = Volume(tmp_path, api_keys=KEYS, config=LISTS)
    server = await serve(agent, **volume.paths, **PUSH)
    alice, bob = [await dial(server, headers=key(name)) for name in ("alice", "bob")]
    for change, (keys, lists, _) in REVOCATIONS.items():
        hers, his = await parked(server, alice, hook), await parked(server, bob, hook)
        volume.update(api_keys=keys, config=lists)
        server.reload()
        # A new key under the same name revokes nobody.
        assert await is_held_back(server, hook, his) == (change != "key"), change
        assert not await is_held_back(server, hook, hers)
        volume.update(api_keys=KEYS, config=LISTS)
        server.reload()
        assert [call.seq for call in await hook.until_state(his)] == [1, 2, 3, 4]


async def test_a_revocation_stops_a_delivery_between_two_events(serve, dial, agent, hook, key_file):
    server = await serve(agent, api_keys=key_file(), push_attempts=1, **PUSH)

    def revoke(call):
        key_file(NO_BOB)
        server.reload()

    hook.answer = revoke
    bob = await dial(server, headers=key("bob"))
    task = await bob.send(configuration=inline(hook.url) | {"return_immediately": True})
    [webhook] = await settled(server, task)
    assert (len(hook.calls), webhook.error) == (1, "its caller may no longer call this agent")


@pytest.mark.parametrize("knows_its_owner", [True, False])
async def test_it_holds_after_a_restart_and_ends_as_a_dead_letter(
    serve, dial, agent, hook, key_file, command, knows_its_owner
):
    server = await serve(agent, api_keys=key_file(), **PUSH)
    task = await parked(server, await dial(server, headers=key("bob")), hook)
    if not knows_its_owner:
        [webhook] = await server.store.outbox.of_task(task.id)
        as_earlier_releases_wrote = b"p" + "\n".join(Config(hook.url, "", "", "", "1.0")).encode()
        assert Vault(server.settings).open(as_earlier_releases_wrote).owner is None
        await server.store.outbox.put(webhook._replace(config=as_earlier_releases_wrote))
    await server.stop()

    server = await serve(agent, api_keys=key_file(NO_BOB), push_attempts=2, **PUSH)
    assert await is_held_back(server, hook, task)
    await settled(server, task)
    assert "may no longer call" in await command("dead-letters")
    key_file()
    server.reload()
    await server.store.outbox.revive(task.id)
    assert [call.seq for call in await hook.until_state(task)] == [1, 2, 3, 4]


async def test_a_token_counts_with_its_own_scopes_even_once_it_has_expired(
    serve, dial, agent, hook, issuer, tmp_path, monkeypatch
):
    lists = 'allow = ["scope:enter", "scope:new"]\n[scopes]\n"jwt:*#bob" = ["enter"]\n'
    volume = Volume(tmp_path, config=lists)
    settings = {name: value for name, value in issuer.settings.items() if name != "allow"}
    server = await serve(agent, **settings, **volume.paths, **PUSH)

    def caller(name, scope):
        return dial(server, headers=bearer(issuer.token(name, scope=scope)))

    ann, bob = await caller("ann", "enter"), await caller("bob", "read")
    hers, his = await parked(server, ann, hook), await parked(server, bob, hook)
    volume.update(config=lists.partition("[scopes]")[0])
    server.reload()
    with pytest.raises(PermissionDenied):
        await bob.get(his)
    with monkeypatch.context() as patch:
        later = type("Later", (), {"time": lambda: issuer.claims()["exp"] + 1})
        patch.setattr("a2ad.service.auth.tokens.time", later)
        assert not await is_held_back(server, hook, hers)
    assert await is_held_back(server, hook, his)

    await create(await caller("bob", "new"), his, hook.url)
    await hook.until_state(his)


async def test_a_source_of_callers_that_has_been_dropped_revokes_them(
    serve, dial, agent, hook, issuer, key_file
):
    server = await serve(agent, allow_anonymous=True, **issuer.settings, **PUSH)
    headers = [{}, bearer(issuer.token("ann", scope="read"))]
    tasks = [await parked(server, await dial(server, headers=each), hook) for each in headers]
    await server.stop()
    server = await serve(agent, api_keys=key_file(), **PUSH)
    assert [await is_held_back(server, hook, task) for task in tasks] == [True, True]
