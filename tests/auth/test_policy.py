"""Access lists, scopes granted by identity, the directory, and tokens that have no scope."""

import asyncio
import json
import os
import re

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from a2ad import Agent, Caller, InputRequired, Run
from a2ad.core.errors import PermissionDenied, SetupError, Unauthenticated
from a2ad.core.lifecycle import COMPLETED
from a2ad.core.methods import LEGACY_VERSION, METHODS
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.auth.policy import Callers
from a2ad.service.settings.callers import AllowList
from tests.auth.test_matrix import REQUESTS, methods_of, outcome
from tests.support.json_strategies import made_of, quick
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.support.wire import send_request, text_of

KEYS = """
alice = "the secret of alice"
bob = "the secret of bob"
olga = "the secret of olga"
"""
CONFIG = """
api_keys = "keys.toml"

[agents.payroll]
allow = ["key:alice", "mesh:spiffe://test/hr/*", "scope:payroll", "jwt:{issuer}#named"]

[agents.vault]
allow = []

[scopes]
"key:olga" = ["a2ad:admin"]
"mesh:spiffe://test/finance" = ["payroll", "pay"]
"""


def key(name):
    return {"x-api-key": f"the secret of {name}"}


def mesh(path):
    return {"x-forwarded-client-cert": f"URI=spiffe://test/{path}"}


def office(name, routed):
    agent = Agent(name, f"The <b>{name}</b> office.")

    @agent.router
    async def note(run: Run) -> None:
        routed.append((name, run.caller.id))

    @agent.skill(default=True)
    async def ask(run: Run) -> str:
        """Ask once, then name the caller's scopes."""
        if len(run.history) == 1:
            raise InputRequired("Sure?")
        return " ".join(sorted(run.caller.scopes)) or "none"

    agent.skill(id="backstage", description="Members.", extended=True)(lambda run: "welcome")
    return agent


@pytest.fixture
def routed():
    return []


@pytest.fixture
def start(serve, issuer, key_file, tmp_path, routed):
    def start(**settings):
        key_file(KEYS)
        (config := tmp_path / "a2ad.toml").write_text(CONFIG.format(issuer=issuer.url))
        agents = [office(name, routed) for name in ("lobby", "payroll", "vault")]
        ways = issuer.settings | {"trusted_proxies": "127.0.0.1", "allow_anonymous": True}
        return serve(*agents, config=config, **ways | {"allow": None} | settings)

    return start


@pytest.fixture
def callers(issuer):
    """Each one's headers, and the agents that it may call."""
    return {
        "anonymous": ({}, {"lobby"}),
        "a listed key": (key("alice"), {"lobby", "payroll"}),
        "another key": (key("bob"), {"lobby"}),
        "an operator": (key("olga"), {"lobby"}),
        "a workload under the wildcard": (mesh("hr/leave"), {"lobby", "payroll"}),
        "a workload beside it": (mesh("hr-archive/leave"), {"lobby"}),
        "a workload that is granted the scope": (mesh("finance"), {"lobby", "payroll"}),
        "a token with the scope": (issuer.headers("a", scope="payroll"), {"lobby", "payroll"}),
        "a token with another": (issuer.headers("b", scope="read"), {"lobby"}),
        "a token with none, but named": (issuer.headers("named"), {"payroll"}),
        "a token with none": (issuer.headers("alice"), set()),
    }


async def test_callers_by_agents_by_methods(start, callers, dial, dialect, routed, stack):
    hook = await stack.enter_async_context(Receiver())
    server = await start(push_allow="127.0.0.1")
    webhook = {"task_push_notification_config": {"id": "h", "url": hook.url}}
    for tenant in server.agents:
        wire = await dial(server, dialect, tenant=tenant)
        if dialect == LEGACY_VERSION:
            wire.url += f"/{tenant}"
        # Methods that end the task come last, and each gets a task of its own.
        ending = ["CancelTask", "SendMessage", "SendStreamingMessage"]
        names = [name for name in methods_of(dialect) if name not in ending] + ending
        for who, (headers, allowed) in callers.items():
            routed.clear()
            for name in names:
                if name in (names[0], *ending[1:]):
                    first = send_request(configuration=webhook)
                    sent = await outcome(wire, "SendMessage", first, headers)
                    task = sent.task if tenant in allowed else pb.Task(id="t", context_id="c")
                result = await outcome(wire, name, REQUESTS[name](task, hook.url), headers)
                if who == "anonymous" and (tenant not in allowed or "Card" in name):
                    assert type(result) is Unauthenticated, (who, tenant, name)
                elif tenant in allowed:
                    assert isinstance(result, METHODS[name].response), (who, tenant, name)
                else:
                    assert type(result) is PermissionDenied, (who, tenant, name)
            assert bool(routed) == (tenant in allowed), (who, tenant)


async def test_the_directory_lists_what_its_reader_may_call(start, callers):
    server = await start(prefix="/a2a")
    async with aiohttp.ClientSession() as http:
        for who, (headers, allowed) in callers.items():
            async with http.get(f"{server.url}/a2a/", headers=headers) as reply:
                assert reply.status == (200 if allowed else 403), who
                listed = (await reply.json()).get("agents", [])
            assert {each["tenant"] for each in listed} == allowed, who
            for each in listed:
                async with http.get(each["cardUrl"]) as card:
                    assert (await card.json())["name"] == each["name"]
                assert [skill["id"] for skill in each["skills"]] == ["ask"]
        async with http.get(f"{server.url}/a2a", headers={"Accept": "text/html"}) as reply:
            assert (reply.content_type, reply.headers["Cache-Control"]) == ("text/html", "no-store")
            page = await reply.text()
    assert "The &lt;b&gt;lobby&lt;/b&gt; office" in page
    assert "payroll" not in page


async def test_other_pages_and_errors_name_no_agent_that_is_closed_to_the_reader(start, dial):
    server = await start()
    async with aiohttp.ClientSession(server.url) as http:
        for path in ("/openapi.json", "/.well-known/agent-card.json"):
            async with http.get(path) as reply:
                text = await reply.text()
                assert ("lobby" in text, "payroll" in text) == (True, False)
    wire = await dial(server, tenant="nowhere")
    refusal = await outcome(wire, "ListTasks", {}, key("alice"))
    assert "one of lobby, payroll, not" in str(refusal)


async def test_the_servers_list_comes_on_top_of_each_agents(start, dial, issuer):
    server = await start(allow=f"key:bob,jwt:{issuer.url}#*")
    expected = [
        (key("alice"), []),
        (key("bob"), ["lobby"]),
        (issuer.headers("named"), ["lobby", "payroll"]),
        (issuer.headers("unnamed"), ["lobby"]),
        ({}, []),
    ]
    wire = await dial(server)
    async with aiohttp.ClientSession(server.url) as http:
        for headers, allowed in expected:
            for tenant in server.agents:
                result = await outcome(wire, "ListTasks", {"tenant": tenant}, headers)
                assert isinstance(result, pb.ListTasksResponse) == (tenant in allowed)
            async with http.get("/metrics", headers=headers) as reply:
                assert reply.ok == bool(allowed)


async def test_a_token_with_no_scope_is_refused_by_default(
    serve, dial, dialect, agent, issuer, tmp_path
):
    audit = tmp_path / "audit.log"
    server = await serve(agent, **issuer.settings | {"allow": None, "audit_log": audit})
    wire = await dial(server, dialect)
    refusal = await outcome(wire, "SendMessage", send_request(), issuer.headers("app"))
    assert type(refusal) is PermissionDenied
    assert f"jwt:{issuer.url}#app may not call this server: its token has no scope" in str(refusal)
    line = json.loads(await eventually(audit.read_text))
    assert (line["caller"], line["outcome"]) == (f"jwt:{issuer.url}#app", "PERMISSION_DENIED")
    wire.headers |= issuer.headers("app", scope="read")
    assert (await wire.send()).status.state == COMPLETED


async def test_a_config_may_come_through_a_pipe(serve, dial, key_file, stack):
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.write(writing, b'allow = ["key:alice"]')
    os.close(writing)
    server = await serve(office("lobby", []), config=f"/dev/fd/{reading}", api_keys=key_file(KEYS))
    assert (await (await dial(server, headers=key("alice"))).list()).total_size == 0
    with pytest.raises(PermissionDenied):
        await (await dial(server, headers=key("bob"))).list()


async def test_a_certificates_holder_can_be_granted_a_skills_scope(
    serve, dial, binding, guarded_agent, authority, tmp_path
):
    (config := tmp_path / "a2ad.toml").write_text(
        'allow = ["cert:CN=billing,O=Example", "cert:CN=intern"]\n'
        '[scopes]\n"cert:CN=billing,O=Example" = ["pay"]'
    )
    server = await serve(
        guarded_agent, config=config, tls_client_ca=authority.path, **authority.settings
    )
    billing, intern, stranger = [
        await dial(server, binding, **authority.dialing(binding, authority.issue(subject=name)))
        for name in ("CN=billing,O=Example", "CN=intern", "CN=billing")
    ]
    assert text_of(await billing.send("yes", task=await billing.send(skill="pay"))) == "paid"
    with pytest.raises(PermissionDenied, match="needs the scope pay"):
        await intern.send(skill="pay")
    with pytest.raises(PermissionDenied, match="not on the allow list"):
        await stranger.send()
    [needed] = next(s for s in server.card().skills if s.id == "pay").security_requirements
    assert list(needed.schemes["mutualTls"].list) == ["pay"]


async def test_the_playground_obeys_the_lists(start, routed):
    server = await start()
    headers = key("olga") | {"Origin": server.url}
    async with aiohttp.ClientSession(server.url, headers=headers) as http:
        for tenant, status in (("lobby", 200), ("payroll", 403)):
            path = f"/console/playground?agent={tenant}"
            async with http.get(path) as page, http.post(path, json={"text": "hi"}) as sent:
                assert (page.status, sent.status) == (status, status)
                assert 'value="payroll"' not in await page.text()
                await sent.read()
    assert routed == [("lobby", "key:olga")]


@pytest.mark.parametrize("scopes", [[], ["approve"]])
async def test_no_list_applies_to_a_callback(serve, dial, key_file, tmp_path, scopes):
    agent, urls = Agent("Claims", "Waits for approval."), asyncio.Queue()

    @agent.skill(durable=True)
    async def claim(run: Run) -> str:
        approval = await run.callback("approval", scopes=scopes)
        urls.put_nowait(approval.url)
        return str((await approval.wait()).caller)

    (config := tmp_path / "a2ad.toml").write_text(
        'allow = ["key:alice"]\n[agents.claims]\nallow = ["key:alice"]\n'
        '[scopes]\n"key:bob" = ["approve"]'
    )
    wire = await dial(await serve(agent, config=config, api_keys=key_file()), headers=key("alice"))
    task = await wire.send(wait=False)
    async with (
        aiohttp.ClientSession(headers=key("bob") if scopes else {}) as http,
        http.post(await urls.get(), json={}) as reply,
    ):
        assert reply.status == 200
    assert text_of(await wire.at_rest(task)) == ("key:bob" if scopes else "None")


async def test_a_list_without_authentication_stops_the_start(serve, agent):
    with pytest.raises(SetupError, match="need a way to know callers: add --api-keys"):
        await serve(agent, allow="key:alice")


@pytest.mark.parametrize(
    ("pattern", "caller", "named"),
    [
        ("*", "key:a", True),
        ("*", "anonymous", False),
        ("key:*", "custom:key:a", False),
        ("key:a", "key:ab", False),
        ("key:a", "key:A", False),
        ("key:*@example.com", "key:a@example.com", True),
        ("key:*@example.com", "key:a@example.com.test", False),
        ("key:*@example.com", "key:a@exampleXcom", False),
        ("key:a?*", "key:ab", False),
        ("jwt:https://[::1]#*", "jwt:https://[::1]#a", True),
        ("scope:pay", "scope:pay", False),
        ("key:" + "*a" * 30 + "b", "key:" + "a" * 1000, False),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, caller, named):
    assert (Caller(caller) in Callers([pattern, "mesh:other/*"])) == named


NAMES = made_of(*"ab*?[]!^-.|\\\n").map("key:a{}".format)


@quick(150)
@given(st.lists(NAMES, min_size=1, max_size=2), NAMES, made_of(*"ab*]\n"))
def test_any_patterns_name_the_ids_that_their_stars_allow(patterns, other, filling):
    meanings = [".*".join(map(re.escape, each.split("*"))) for each in patterns]
    for id in (other, patterns[0].replace("*", filling), patterns[0] + filling):
        is_named = any(re.fullmatch(each, id, re.DOTALL) for each in meanings)
        assert (Caller(id) in Callers(patterns)) == is_named


@quick(30)
@given(st.lists(st.sampled_from(["*", "anonymous", "key:a=b", r"cert:CN=a\, b,O=c", "scope:a"])))
def test_entries_with_commas_between_are_the_same_list(entries):
    read = TypeAdapter(AllowList).validate_python
    assert read(",".join(entries)) == read(", ".join(entries)) == read(entries) == entries
