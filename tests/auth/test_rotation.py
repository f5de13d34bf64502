"""Certificates, keys and access lists change under a running server."""

import asyncio
import json
import shutil
import signal
import socket
import ssl
import uuid
from collections import Counter
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

import aiohttp
import grpc
import jwt
import pytest
import trustme
from grpc.experimental.session_cache import ssl_session_cache_lru

from a2ad import Run
from a2ad.core.errors import A2AError, PermissionDenied, Unauthenticated, Unavailable
from a2ad.core.extensions import WHOLE_LAST_CHUNK
from a2ad.core.lifecycle import COMPLETED
from a2ad.core.methods import GRPC, JSONRPC
from a2ad.service.auth import rotation
from tests.auth.test_policy import key
from tests.support.certificates import Authority
from tests.support.processes import ROOT
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.support.wire import BINDINGS, open_wire, state_of, text_of

CARD = "/.well-known/agent-card.json"


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(rotation, "LOOK_SECONDS", 0.01)


class Volume:
    """Files as Kubernetes mounts a secret: links through `..data`, which is swapped at once."""

    def __init__(self, folder, **files):
        self.folder = folder / "volume"
        self.folder.mkdir()
        self._current = None
        self.update(**files)
        self.paths = {name: self.folder / name for name in files}
        for name, path in self.paths.items():
            path.symlink_to(f"..data/{name}")

    def update(self, **files):
        (new := self.folder / f"..{uuid.uuid4().hex}").mkdir()
        for name, content in files.items():
            (new / name).write_text(content if isinstance(content, str) else content.read_text())
        (link := self.folder / "..data_tmp").symlink_to(new.name)
        link.replace(self.folder / "..data")
        if self._current:
            shutil.rmtree(self._current)
        self._current = new


async def refusal_of(wire):
    """None if a call gets through."""
    try:
        await wire.list()
    except A2AError as error:
        return error
    return None


async def is_let_in(wire):
    return await refusal_of(wire) is None


async def is_trusted(server, binding, authority):
    async with open_wire(server, binding, **authority.dialing(binding)) as wire:
        return await is_let_in(wire)


async def test_certificates_rotate_under_load_with_no_failed_call(serve, dial, agent, tmp_path):
    first, *later = authorities = [Authority(tmp_path) for _ in range(4)]
    either = Authority(tmp_path)
    either.path.write_text("".join(each.path.read_text() for each in authorities))
    volume = Volume(tmp_path, **first.settings)
    server = await serve(agent, **volume.paths)
    calls, done = Counter(), asyncio.Event()

    async def keep_calling(binding):
        dialing = either.dialing(binding)
        lasting = await dial(server, binding, **dialing)
        async with aclosing(lasting.subscribe(task := await lasting.send(skill="ask"))) as stream:
            await anext(stream)
            while not done.is_set():
                async with open_wire(server, binding, **dialing) as fresh:
                    for reply in await asyncio.gather(fresh.send(), lasting.send()):
                        assert text_of(reply) == "anonymous"
                calls[binding] += 1
            await lasting.send("the end", task=task)
            assert [state_of(event) async for event in stream][-1] == COMPLETED

    async def some_more_calls():
        before = calls.copy()
        await eventually(lambda: all(calls[each] >= before[each] + 3 for each in BINDINGS))

    async with asyncio.TaskGroup() as group:
        for binding in BINDINGS * 2:
            group.create_task(keep_calling(binding))
        await some_more_calls()
        for authority in later:
            volume.update(**authority.settings)
            await eventually(lambda new=authority: is_trusted(server, JSONRPC, new))
            assert await is_trusted(server, GRPC, authority)
            await some_more_calls()
        done.set()
    assert not any([await is_trusted(server, binding, first) for binding in BINDINGS])


async def test_bad_certificates_are_logged_and_the_old_one_stays(serve, agent, tmp_path, caplog):
    old, new = Authority(tmp_path), Authority(tmp_path)
    volume = Volume(tmp_path, **old.settings)
    server = await serve(agent, **volume.paths)
    expired = trustme.CA().issue_cert("127.0.0.1", not_after=datetime(2020, 1, 2, tzinfo=UTC))
    both = expired.private_key_and_cert_chain_pem.bytes().decode()
    for problem, files in {
        "is not the key of": old.settings | {"tls_cert": new.settings["tls_cert"]},
        "must be a PEM certificate": new.settings | {"tls_cert": ""},
        "cannot read": {"tls_cert": new.settings["tls_cert"]},
        "expired on 2020-01-02": {"tls_cert": both, "tls_key": both},
    }.items():
        volume.update(**files)
        await eventually(lambda problem=problem: problem in caplog.text)
        assert all([await is_trusted(server, binding, old) for binding in (GRPC, JSONRPC)])
    assert caplog.text.count("Keeping the old TLS files") == 4
    volume.update(**new.settings)
    await eventually(lambda: is_trusted(server, GRPC, new))


@pytest.mark.parametrize("intermediates", [0, 2])
async def test_a_withdrawn_authoritys_callers_are_out(
    serve, dial, binding, agent, authority, tmp_path, intermediates
):
    old, new = Authority(tmp_path), Authority(tmp_path)
    volume = Volume(tmp_path, tls_client_ca=old.path)
    server = await serve(agent, **authority.settings, **volume.paths)

    def caller(issuer):
        for _ in range(intermediates):
            issuer = Authority(tmp_path, issuer)
        return dial(server, binding, **authority.dialing(binding, issuer.issue("spiffe://test/a")))

    early = await caller(old)
    async with aclosing(early.subscribe(await early.send(skill="ask"))) as stream:
        await anext(stream)
        volume.update(tls_client_ca=old.path.read_text() + new.path.read_text())
        server.reload()
        late = await caller(new)
        assert (await is_let_in(early), await is_let_in(late)) == (True, True)
        volume.update(tls_client_ca=new.path)
        with pytest.raises(Unauthenticated, match="authority is no longer trusted"):
            await anext(stream)
    assert type(await refusal_of(early)) is Unauthenticated
    assert type(await refusal_of(await caller(old))) is Unavailable
    assert await is_let_in(late)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_tls_session_does_not_outlast_its_root(serve, agent, authority, tmp_path, version):
    root = Authority(tmp_path)
    volume = Volume(tmp_path, tls_client_ca=root.path)
    server = await serve(agent, **authority.settings, **volume.paths)
    context = authority.client_context(Authority(tmp_path, root).issue("spiffe://test/a"))
    context.maximum_version = version

    def list_tasks(session=None):
        link = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)
        with (
            suppress(OSError),
            context.wrap_socket(link, server_hostname="localhost", session=session) as tls,
        ):
            tls.sendall(b"GET /tasks HTTP/1.1\r\nHost: localhost\r\nA2A-Version: 1.0\r\n\r\n")
            is_in, session = b" 200 " in tls.recv(4096), tls.session
            tls.unwrap()  # Or else the server forgets the session.
            return is_in, session
        return False, None

    _, session = await asyncio.to_thread(list_tasks)
    is_in, session = await asyncio.to_thread(list_tasks, session)
    assert is_in
    volume.update(tls_client_ca=authority.path)
    server.reload()
    is_in, _ = await asyncio.to_thread(list_tasks, session)
    assert not is_in


async def test_a_grpc_session_does_not_outlast_its_root(serve, agent, authority, tmp_path):
    root = Authority(tmp_path)
    volume = Volume(tmp_path, tls_client_ca=root.path)
    server = await serve(agent, **authority.settings, **volume.paths)
    dialing = authority.dialing(GRPC, Authority(tmp_path, root).issue("spiffe://test/a"))
    options = [("grpc.ssl_session_cache", ssl_session_cache_lru(4))]
    options.append(("grpc.ssl_target_name_override", "localhost"))  # Sessions are kept by name.

    def is_in(channel):
        with suppress(grpc.RpcError):
            channel.unary_unary("/lf.a2a.v1.A2AService/ListTasks")(b"", timeout=30)
            return True
        return False

    def connect():
        return grpc.secure_channel(server.grpc_address, dialing["credentials"], options)

    with connect() as first:
        assert await asyncio.to_thread(is_in, first)
    with connect() as resumed:
        assert await asyncio.to_thread(is_in, resumed)
        volume.update(tls_client_ca=authority.path)
        server.reload()
        assert not await asyncio.to_thread(is_in, resumed)
    with connect() as later:
        assert not await asyncio.to_thread(is_in, later)


KEYS = 'alice = "the secret of alice"\nbob = "the secret of bob"\n'
LISTS = """
allow = ["key:alice", "key:bob"]
[agents.doorman]
allow = ["key:alice", "scope:enter"]
[scopes]
"key:bob" = ["enter"]
"""
REVOCATIONS = {
    "key": (KEYS.replace("of bob", "that bob gets next"), LISTS, Unauthenticated),
    "key's name": (KEYS.replace("bob =", "carol ="), LISTS, Unauthenticated),
    "server's list": (KEYS, LISTS.replace(', "key:bob"', ""), PermissionDenied),
    "agent's list": (KEYS, LISTS.replace(', "scope:enter"', ""), PermissionDenied),
    "grant": (KEYS, LISTS.replace('["enter"]', "[]"), PermissionDenied),
}


async def test_a_revoked_callers_streams_end_and_others_go_on(
    serve, dial, dialect, agent, tmp_path
):
    volume = Volume(tmp_path, api_keys=KEYS, config=LISTS)
    server = await serve(agent, **volume.paths)
    alice, bob = [await dial(server, dialect, headers=key(name)) for name in ("alice", "bob")]
    hers, his = await alice.send(skill="ask"), await bob.send(skill="ask")
    async with aclosing(alice.subscribe(hers)) as her_stream:
        await anext(her_stream)
        for keys, lists, refusal in REVOCATIONS.values():
            async with aclosing(bob.subscribe(his)) as his_stream:
                await anext(his_stream)
                volume.update(api_keys=keys, config=lists)
                with pytest.raises(refusal):
                    await anext(his_stream)
            with pytest.raises((Unauthenticated, PermissionDenied)):
                await bob.get(his)
            volume.update(api_keys=KEYS, config=LISTS)
            server.reload()
        await alice.send("done", task=hers)
        assert [state_of(event) async for event in her_stream][-1] == COMPLETED


async def test_a_stream_of_whole_chunks_ends_too(serve, agent, key_file, dial):
    server = await serve(agent, api_keys=key_file())
    task = await (await dial(server, headers=key("bob"))).send(skill="ask")
    async with (
        aiohttp.ClientSession(server.url, headers=key("bob") | {"A2A-Version": "1.0"}) as http,
        http.get(f"/tasks/{task.id}:subscribe?{WHOLE_LAST_CHUNK}=true") as reply,
    ):
        key_file("# nobody\n")
        assert "UNAUTHENTICATED" in (await reply.text()).partition("event: error")[2]


async def test_a_send_that_waits_gives_a_revoked_caller_no_result(serve, dial, agent, key_file):
    started, finish = asyncio.Event(), asyncio.Event()

    @agent.skill
    async def slow(run: Run) -> str:
        started.set()
        await finish.wait()
        return "the salaries"

    server = await serve(agent, api_keys=key_file())
    sending = asyncio.create_task((await dial(server, headers=key("bob"))).send(skill="slow"))
    await started.wait()
    key_file("# nobody\n")
    server.reload()
    finish.set()
    with pytest.raises(Unauthenticated):
        await sending


async def test_a_request_that_began_before_its_key_was_revoked_is_refused(
    serve, agent, key_file, monkeypatch
):
    server, identified = await serve(agent, api_keys=key_file()), asyncio.Event()
    monkeypatch.setattr(server.dispatcher.guard, "count_call", lambda _: identified.set())

    async def slow_body():
        yield b'{"message": {"messageId": "1", '
        await identified.wait()
        key_file("# nobody\n")
        server.reload()
        yield b'"role": "ROLE_USER", "parts": [{"text": "hi"}]}}'

    headers = key("bob") | {"A2A-Version": "1.0", "Content-Type": "application/json"}
    async with (
        aiohttp.ClientSession(server.url, headers=headers) as http,
        http.post("/message:send", data=slow_body()) as reply,
    ):
        assert reply.status == 401


async def test_bad_keys_and_lists_are_logged_and_the_old_ones_stay(
    serve, dial, agent, tmp_path, caplog
):
    lists = '[agents.doorman]\nallow = ["key:alice"]\n'
    volume = Volume(tmp_path, api_keys=KEYS, config=lists)
    server = await serve(agent, **volume.paths)
    alice, bob = [await dial(server, headers=key(name)) for name in ("alice", "bob")]
    for problem, change in {
        "api_keys is not TOML": {"api_keys": KEYS[:12]},
        "to revoke every key, leave a comment": {"api_keys": ""},
        "config is empty": {"config": ""},
        "did you mean allow?": {"config": lists.replace("allow", "alow")},
        "did you mean key:bob?": {"config": 'allow = ["kye:bob"]'},
        "did you mean doorman?": {"config": lists.replace("doorman", "dorman")},
        # Not bad, but the agent is still being served.
        "a restart is needed for agents.doorman, threads": {"config": "threads = 1"},
    }.items():
        volume.update(**{"api_keys": KEYS, "config": lists} | change)
        server.reload()
        assert problem in caplog.text
        assert await is_let_in(alice)
        assert type(await refusal_of(bob)) is PermissionDenied
    assert "the secret" not in caplog.text


async def test_the_allow_flag_still_beats_a_changed_file(serve, dial, agent, tmp_path):
    volume = Volume(tmp_path, api_keys=KEYS, config='allow = ["key:alice"]')
    server = await serve(agent, allow="key:alice", **volume.paths)
    volume.update(api_keys=KEYS, config='allow = ["key:bob"]')
    server.reload()
    assert await is_let_in(await dial(server, headers=key("alice")))
    assert not await is_let_in(await dial(server, headers=key("bob")))


async def test_a_first_operator_opens_the_console(serve, agent, key_file):
    server = await serve(agent, api_keys=(path := key_file()))
    with path.open("a") as file:
        file.write('olga = { key = "the secret of olga", scopes = ["a2ad:admin"] }\n')
    url = await eventually(lambda: server.console_url)
    async with aiohttp.ClientSession(headers=key("olga")) as http, http.get(url) as reply:
        assert reply.status == 200


async def test_a_new_signing_key_signs_cards_and_webhooks(serve, dial, agent, signing_key, stack):
    path, new = signing_key(), signing_key()
    server = await serve(agent, signing_keys=path, push_allow="127.0.0.1")
    hook = await stack.enter_async_context(Receiver())
    http = await stack.enter_async_context(aiohttp.ClientSession(server.url))
    async with http.get(CARD) as before:
        cached = {"If-Modified-Since": before.headers["Last-Modified"]}
    kid = json.loads(new.read_text())["kid"]
    new.replace(path)
    server.reload()

    async with http.get("/.well-known/jwks.json") as reply:
        assert [each["kid"] for each in (await reply.json())["keys"]] == [kid]
    async with http.get(CARD, headers=cached) as reply:
        signatures = (await reply.json())["signatures"]
    assert {jwt.get_unverified_header(f"{s['protected']}..")["kid"] for s in signatures} == {kid}
    webhook = {"url": hook.url, "authentication": {"scheme": "Bearer"}}
    await (await dial(server)).send(configuration={"task_push_notification_config": webhook})
    [call, *_] = await eventually(lambda: hook.calls)
    assert jwt.get_unverified_header(call.headers["Authorization"].split()[1])["kid"] == kid


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.interop)])
async def test_sighup_reads_the_files_again_in_every_worker(
    spawn, dial, key_file, request, workers
):
    store = {"store": request.getfixturevalue("postgres_url")} if workers > 1 else {}
    server = await spawn(
        ROOT / "examples/shout.py", "--api-keys", key_file(), f"--workers={workers}", **store
    )
    wire = await dial(server, headers=key("bob"))

    async def all_have_read():
        # A worker that is still starting is left alone.
        before = server.log.count("Read the API keys again")
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: server.log.count("Read the API keys again") > before)
        await wire.list()
        return server.log.count("Read the API keys again") >= before + workers

    await eventually(all_have_read)
    assert text_of(await wire.send("still here")) == "STILL HERE"
    assert "A worker ended" not in server.log
    assert await server.kill(signal.SIGTERM) == 0
