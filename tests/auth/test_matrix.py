"""Every method, on every binding and version, with every kind of credential, over TLS."""

import asyncio

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from a2ad.core import legacy
from a2ad.core.errors import A2AError, PermissionDenied, TaskNotFound, Unauthenticated
from a2ad.core.lifecycle import COMPLETED, INPUT_REQUIRED
from a2ad.core.methods import GRPC, LEGACY_VERSION, METHODS
from a2ad.generated import a2a_pb2 as pb
from tests.support.identity import IssuerKey, bearer
from tests.support.receiver import Receiver
from tests.support.wire import message, send_request, text_of

# Each method's request about a task that waits in a skill with a scope, and has the webhook "h".
REQUESTS = {
    "SendMessage": lambda task, url: send_request("yes", task=task),
    "SendStreamingMessage": lambda task, url: send_request("yes", task=task),
    "GetTask": lambda task, url: {"id": task.id},
    "ListTasks": lambda task, url: {"context_id": task.context_id},
    "CancelTask": lambda task, url: {"id": task.id},
    "SubscribeToTask": lambda task, url: {"id": task.id},
    "CreateTaskPushNotificationConfig": lambda task, url: {"task_id": task.id, "url": f"{url}2"},
    "GetTaskPushNotificationConfig": lambda task, url: {"task_id": task.id, "id": "h"},
    "ListTaskPushNotificationConfigs": lambda task, url: {"task_id": task.id},
    "DeleteTaskPushNotificationConfig": lambda task, url: {"task_id": task.id, "id": "h"},
    "GetExtendedAgentCard": lambda task, url: {},
}
RUN_THE_SKILL = {"SendMessage", "SendStreamingMessage"}
NAME_NO_TASK = {"ListTasks", "GetExtendedAgentCard"}


def methods_of(dialect):
    """From the proto, so that a method added to it fails here until it has a request above."""
    return legacy.NAMES if dialect == LEGACY_VERSION else METHODS


async def outcome(wire, name, request, headers):
    try:
        return await wire.any(name, request, headers)
    except A2AError as error:
        return error


@pytest.fixture
async def hook():
    async with Receiver() as hook:
        yield hook


@pytest.fixture
async def server(serve, guarded_agent, issuer, authority, key_file):
    keys = key_file('alice = { key = "the secret of alice", scopes = ["pay"] }')
    return await serve(
        guarded_agent,
        api_keys=keys,
        push_allow="127.0.0.1",
        **issuer.settings,
        **authority.settings,
    )


@pytest.fixture
async def wire(server, dial, dialect, authority):
    return await dial(server, dialect, **authority.dialing(dialect))


@pytest.fixture
async def alice(server, dial, issuer, authority):
    headers = issuer.headers("alice", scope="pay")
    return await dial(server, GRPC, headers=headers, **authority.dialing(GRPC))


async def parked(alice, hook):
    webhook = {"task_push_notification_config": {"id": "h", "url": hook.url}}
    return await alice.send("alice's plans", skill="pay", configuration=webhook)


async def all_about(alice, task):
    webhooks = await alice.call("ListTaskPushNotificationConfigs", {"task_id": task.id})
    return await alice.get(task), webhooks


async def test_bad_credentials_get_nowhere(wire, dialect, alice, issuer, hook):
    forger = IssuerKey()
    forger.id = issuer.keys[0].id
    bad = {
        "none": {},
        "empty": {"authorization": "Bearer"},
        "wrong key": {"x-api-key": "the secret of nobody"},
        "wrong opaque token": bearer("the secret of nobody"),
        "another scheme": {"authorization": "Basic YWxpY2U6c2VjcmV0"},
        "forged": issuer.headers("alice", scope="pay", key=forger),
        "expired": issuer.headers("alice", scope="pay", life=-1),
        "another audience": issuer.headers("alice", scope="pay", aud="https://other.test"),
        "unvouched": {"x-forwarded-client-cert": "URI=spiffe://test/alice"},
    }
    task = await parked(alice, hook)
    before = await all_about(alice, task)
    for name in methods_of(dialect):
        for kind, headers in bad.items():
            refusal = await outcome(wire, name, REQUESTS[name](task, hook.url), headers)
            assert type(refusal) is Unauthenticated, (name, kind)
            assert dialect == GRPC or wire.reply_headers["WWW-Authenticate"].startswith("Bearer")
    assert await all_about(alice, task) == before


async def test_another_caller_finds_no_such_task(wire, dialect, alice, issuer, hook):
    """A key of the same name is another caller too."""
    task = await parked(alice, hook)
    before = await all_about(alice, task)
    absent = pb.Task(id=task.id[:-4] + "none", context_id="none")
    for headers in (issuer.headers("bob", scope="pay"), {"x-api-key": "the secret of alice"}):
        for name in methods_of(dialect):
            real, unreal = [
                await outcome(wire, name, REQUESTS[name](about, hook.url), headers)
                for about in (task, absent)
            ]
            assert (type(real) is TaskNotFound) == (name not in NAME_NO_TASK), name
            assert str(real).replace(task.id, absent.id) == str(unreal), name
    assert await all_about(alice, task) == before


async def test_the_owner_needs_the_scope_only_to_run_the_skill(wire, dialect, alice, issuer, hook):
    for name in methods_of(dialect):
        for scope in ("pay", "read payroll"):
            request = REQUESTS[name](await parked(alice, hook), hook.url)
            result = await outcome(wire, name, request, issuer.headers("alice", scope=scope))
            if name in RUN_THE_SKILL and scope != "pay":
                assert (type(result), result.metadata["scope"]) == (PermissionDenied, "pay")
            else:
                assert isinstance(result, METHODS[name].response), (name, scope)
    for name in RUN_THE_SKILL:
        refusal = await outcome(wire, name, send_request(skill="pay"), issuer.headers("carol"))
        assert type(refusal) is PermissionDenied
    assert not (await alice.call("ListTasks", {}, issuer.headers("carol"))).tasks


async def test_anothers_ids_lead_to_nothing_of_theirs(wire, dialect, alice, issuer):
    wire.headers |= issuer.headers("bob")
    sent = message("alice's plans", skill="ask", context_id="shared")
    hers = await alice.send(sent)
    await alice.send("more of alice's plans", skill="ask", context_id="shared")

    his = await wire.send(sent)
    assert his.id != hers.id
    await wire.send("done", task=his)
    assert (await alice.get(hers)).status.state == INPUT_REQUIRED

    peek = await wire.send(skill="backstage", context_id="shared", reference_task_ids=[hers.id])
    assert peek.status.state == COMPLETED
    assert his.id in text_of(peek)
    assert hers.id not in text_of(peek)
    assert "more of" not in text_of(peek)

    if dialect != LEGACY_VERSION:
        token = (await alice.list(page_size=1)).next_page_token
        assert not (await wire.list(page_token=token)).tasks
        listed = await wire.list(context_id="shared")
        assert {task.id for task in listed.tasks} == {his.id, peek.id}
        assert listed.total_size == 2
    with pytest.raises(TaskNotFound):
        await anext(wire.resume(hers, 0))


async def test_only_the_public_pages_need_no_credentials(server, authority, issuer):
    public = ["/.well-known/agent-card.json", "/.well-known/jwks.json", "/openapi.json"]
    connector = aiohttp.TCPConnector(ssl=authority.client_context())
    async with aiohttp.ClientSession(server.url, connector=connector) as http:
        for path in [*public, "/healthz", "/readyz"]:
            async with http.get(path) as reply:
                assert reply.status == 200
                assert "backstage" not in await reply.text()
        for headers, status in [({}, 401), (issuer.headers(), 200)]:
            async with http.get("/metrics", headers=headers) as reply:
                assert reply.status == status
    credentials = authority.dialing(GRPC)["credentials"]
    async with grpc.aio.secure_channel(server.grpc_address, credentials) as channel:
        probe = health_pb2.HealthCheckRequest(service="liveness")
        assert (await health_pb2_grpc.HealthStub(channel).Check(probe)).status == 1


async def test_neither_port_speaks_clear_text(server, dial, issuer):
    server.addresses = type(server.addresses)(**vars(server.addresses) | {"scheme": "http"})
    for binding in (GRPC, "JSONRPC"):
        plain = await dial(server, binding, headers=issuer.headers())
        with pytest.raises(A2AError) as caught:
            await asyncio.wait_for(plain.send(), 30)
        assert caught.value.reason == "UNAVAILABLE"
