"""Who gets into the console, and what other sites can make a browser do there."""

import re
import signal
import sys
from contextlib import suppress

import aiohttp
import psutil
import pytest

from a2ad import Agent, Caller, Server
from a2ad.core.errors import SetupError
from a2ad.core.ids import now_ms
from a2ad.service.auth import sessions
from a2ad.service.auth.guard import Guard
from a2ad.service.auth.operators import Operators
from a2ad.service.settings import Settings
from tests.console.shop import ALICE, OLGA, fail
from tests.support.identity import IdentityProvider, IssuerKey, bearer
from tests.support.processes import ROOT, run_command
from tests.support.sealing import new_key, shown
from tests.support.waiting import eventually

ADMIN = "a2ad:admin"


def named(tenant):
    agent = Agent(tenant, "")
    agent.skill(id="greet", description="Greet.")(lambda run: "hello")
    return agent


@pytest.mark.parametrize(
    ("headers", "status"), [({}, 401), (bearer("no such key"), 401), (bearer(ALICE), 403)]
)
async def test_without_the_scope_nothing_is_seen_or_done(server, orders, visit, headers, status):
    task = await orders.send("private words", skill="quote")
    stranger, own = await visit(server.console_url), f"tasks/{task.id}"
    pages = ["", "agents/orders", "tasks", own, f"{own}/content", f"{own}/download?of=history"]
    for path in [*pages, "dead-letters", "replicas", "playground", "no-such-page"]:
        reply = await stranger.get(path, headers=headers)
        assert reply.status == status
        assert "Log in" in reply.html
        assert not re.search("private words|Orders|quote|key:alice", reply.html)
    headers = headers | {"Origin": server.url}
    for path in (f"{own}/abort", "agents/orders/pause", "playground"):
        assert (await stranger.post(path, headers, json={"text": "hi"})).status == status
    assert (await orders.get(task)).state == "INPUT_REQUIRED"
    assert not await server.store.paused()
    assert sum((await server.store.upkeep.tally()).values()) == 1


async def test_a_login_sets_a_cookie_and_goes_on_to_the_page_wanted(server, visit, audited):
    visitor = await visit(server.console_url)
    form = await visitor.get("tasks?state=failed&caller=key%3Aalice")
    query = re.search(r'action="\./login(.*?)"', form.html)[1]
    for credential, status in [(ALICE, 403), ("wrong", 401), ("", 401), ("caf\xe9\n1", 401)]:
        refused = await visitor.log_in(credential, query)
        assert (refused.status, "Set-Cookie" in refused.headers) == (status, False)
        assert f"./login{query}" in refused.html

    page = await visitor.log_in(OLGA, query)

    assert dict(page.url.query) == {"state": "failed", "caller": "key:alice"}
    cookie = page.history[0].headers["Set-Cookie"]
    assert cookie.endswith("; HttpOnly; SameSite=Lax")
    assert [each["path"] for each in visitor.session.cookie_jar] == ["/console"]
    lines = await audited("Login", 5)
    assert [(line["outcome"], line["caller"]) for line in (lines[0], lines[-1])] == [
        ("PERMISSION_DENIED", "key:alice"),
        ("OK", "key:olga"),
    ]
    assert "secret" not in str(lines)
    assert (await visitor.post("logout")).status == 401


@pytest.mark.parametrize("wanted", ["//a.test", "http://a.test", "%5C%5Ca.test", "%0D%0AX:1"])
async def test_a_login_never_leads_to_another_site(olga, wanted):
    reply = await olga.log_in(OLGA, f"?next={wanted}", allow_redirects=False)
    assert re.fullmatch(r"\./[\w/%.]*", reply.headers["Location"])


def cookie_of(visitor):
    return {"Cookie": "; ".join(f"{each.key}={each.value}" for each in visitor.session.cookie_jar)}


async def status_with(cookie, server):
    async with aiohttp.request("GET", server.console_url, headers=cookie) as reply:
        return reply.status


async def test_a_session_is_good_on_every_replica_until_its_logout(
    serve, keys, visit, postgres_store
):
    servers = [await serve(named("a"), store=postgres_store, api_keys=keys) for _ in range(2)]
    here, elsewhere = [await visit(servers[0].console_url) for _ in range(2)]
    for visitor in (here, elsewhere):
        await visitor.log_in(OLGA)
    copied = cookie_of(here)
    assert [await status_with(copied, each) for each in servers] == [200, 200]
    await here.post("logout")
    assert [await status_with(copied, each) for each in servers] == [401, 401]
    assert await status_with(cookie_of(elsewhere), servers[1]) == 200


async def test_a_session_outlasts_a_restart_but_not_its_logout_its_time_or_its_key(
    serve, keys, visit, store, monkeypatch
):
    server = await serve(named("a"), api_keys=keys)
    visitor, cookies = await visit(server.console_url), []
    for logs_out in (True, False, False):
        await visitor.log_in(OLGA)
        cookies.append(cookie_of(visitor))
        if logs_out:
            await visitor.post("logout")
    live = cookies[-1]
    assert shown(store, [OLGA, live["Cookie"].partition("=")[2]]) == []
    assert re.fullmatch(r"a2ad-console=[\w-]{43}", live["Cookie"])
    await server.stop()

    server = await serve(named("a"), api_keys=keys)
    # A new login ends the session that the browser had.
    assert [await status_with(each, server) for each in cookies] == [401, 401, 200]
    prolonged = live["Cookie"].replace("=", "=9")
    for altered in (prolonged, live["Cookie"][:-1], "a2ad-console=" + OLGA, "a2ad-console=\xe9"):
        assert await status_with({"Cookie": altered}, server) == 401
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "now_ms", lambda: now_ms() + sessions.SECONDS * 1000)
        assert await status_with(live, server) == 401
    keys.write_text(keys.read_text().replace(OLGA, "a new secret for olga"))
    server.reload()
    assert await status_with(live, server) == 401


@pytest.mark.parametrize("length", [3, -1])
async def test_a_damaged_session_has_ended_and_keeps_nobody_out(olga, server, length):
    [name] = await server.store.notes(sessions._INDEX)
    [(key, session)] = (await server.store.notes(name)).items()
    await server.store.set_note(name, key, session[:length])
    assert (await olga.get()).status == 401
    assert (await olga.log_in(OLGA)).status == 200


async def test_a_request_reads_only_its_own_session_and_a_login_deletes_expired_ones(
    olga, server, monkeypatch
):
    async def notes(owner, read=server.store.notes):
        counts.append(len(found := await read(owner)))
        return found

    others, counts = sessions.Sessions(server.store), []
    for _ in range(3):
        await others.begin(OLGA)
    monkeypatch.setattr(server.store, "notes", notes)
    assert ((await olga.get()).status, counts) == (200, [1])

    names = list(await notes(sessions._INDEX))
    monkeypatch.setattr(sessions, "now_ms", lambda: now_ms() + sessions.SECONDS * 1000)
    await others.end(await others.begin(OLGA))
    assert [await notes(each) for each in (*names, sessions._INDEX)] == [{}] * 5


@pytest.mark.interop
async def test_a_session_goes_on_in_a_store_that_is_then_sealed(
    serve, keys, visit, store, postgres_store, tmp_path
):
    for location in (store, postgres_store):
        server = await serve(named("a"), store=location, api_keys=keys)
        await (visitor := await visit(server.console_url)).log_in(OLGA)
        await server.stop()
        sealed = {"encryption_keys": [new_key(tmp_path / "store.key")]}
        server = await serve(named("a"), store=location, api_keys=keys, **sealed)
        assert await status_with(cookie_of(visitor), server) == 200


async def test_a_long_jwt_lasts_as_long_as_it_is_valid(serve, visit, stack, monkeypatch):
    issuer = await stack.enter_async_context(IdentityProvider())
    visitor = await visit((await serve(named("a"), **issuer.settings)).console_url)
    for scope in ("*", "a2ad:*", "a2ad", "admin", "A2AD:ADMIN", None):
        assert (await visitor.log_in(issuer.token(scope=scope))).status == 403
    assert (await visitor.log_in(issuer.token(scope=ADMIN, key=IssuerKey()))).status == 401
    page = await visitor.log_in(issuer.token("ann", scope=ADMIN, groups="g" * 23_000))
    assert "#ann" in page.html

    expired = issuer.claims()["exp"] + 1
    monkeypatch.setattr(
        "a2ad.service.auth.tokens.time", type("Later", (), {"time": lambda: expired})
    )
    assert "The token has expired" in (await visitor.get()).html


@pytest.mark.parametrize("header", [None, "X-Session", "X-API-Key"])
async def test_an_authenticator_is_asked_each_time_in_its_own_header(serve, visit, keys, header):
    sessions = {"s;1": Caller("ann", {ADMIN}), "s2": "bob", "s3": Caller("eve", {"*"})}

    def by_session(call):
        shown = call.headers.get((header or "authorization").lower(), "")
        return sessions.get(shown if header else shown.removeprefix("Bearer "))

    settings = {"authenticator": by_session, "authenticator_header": header, "api_keys": keys}
    visitor = await visit((await serve(named("a"), allow_anonymous=True, **settings)).console_url)
    assert (await visitor.get()).status == 401
    assert [(await visitor.log_in(each)).status for each in ("s2", "s3", "s4")] == [403, 403, 401]
    assert "key:olga" in (await visitor.log_in(OLGA)).html
    assert "custom:ann" in (await visitor.log_in("s;1")).html
    del sessions["s;1"]
    assert (await visitor.get()).status == 401


async def test_an_authenticators_fault_lets_nobody_in(serve, visit):
    server = await serve(named("a"), authenticator=lambda call: {}[call.headers["authorization"]])
    reply = await (await visit(server.console_url)).log_in("hunter2")
    assert (reply.status, "Set-Cookie" in reply.headers) == (500, False)
    assert "hunter2" not in reply.html


async def test_only_its_own_pages_can_act(serve, shop, keys, visit):
    server = await serve(shop.orders, api_keys=keys, cors_origins="https://friend.test")
    olga = await visit(server.console_url)
    await olga.log_in(OLGA)
    for headers in (
        {},
        {"Origin": "null"},
        {"Origin": "https://other.test"},
        {"Origin": "https://friend.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": server.url, "Sec-Fetch-Site": "same-site"},
    ):
        for path in ("agents/orders/pause", "playground", "logout", "login"):
            reply = await olga.post(path, headers, data={"credential": OLGA})
            assert (reply.status, "Set-Cookie" in reply.headers) == (403, False)
    assert (await olga.get("agents/orders/pause")).status == 404
    assert not await server.store.paused()
    read = await olga.get(headers={"Origin": "https://friend.test"})
    assert "Access-Control-Allow-Origin" not in read.headers
    # The cookie opens nothing but the console.
    assert (await olga.get("/tasks", headers=cookie_of(olga))).status == 401


async def test_actions_are_audited_whether_or_not_they_fit(olga, orders, audited):
    task = await fail(orders, "rent")
    refused = await olga.post(f"tasks/{task.id}/abort")
    assert (refused.status, "is already FAILED" in refused.html) == (409, True)
    assert (await olga.post(f"tasks/{task.id}/dismiss")).status == 200
    for method, outcome in [("Abort", "UNSUPPORTED_OPERATION"), ("Dismiss", "OK")]:
        [line] = await audited(method)
        facts = [line[name] for name in ("outcome", "caller", "agent", "task_id", "binding")]
        assert facts == [outcome, "key:olga", "orders", task.id, "CONSOLE"]


async def test_without_authentication_it_needs_the_token_in_its_link(serve, visit, tmp_path):
    first, second = await serve(named("a")), await serve(named("a"), store=tmp_path / "2.db")
    visitor = await visit(first.console_url)
    for query in ("", "?token=", "?token=wrong", f"?token={second.console_token}"):
        assert (await visitor.get(query)).status == 401
    rebound = await visitor.get(first.console_url, headers={"Host": "rebound.test"})
    assert rebound.status == 403

    for server in (first, second):
        page = await visitor.get(server.console_url)
        assert (page.status, str(page.url)) == (200, f"{server.url}/console/")
    assert (await visitor.get(f"{first.url}/console")).status == 200


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"public_url": "https://agents.test"}, "from afar"),
        ({"public_grpc_url": "agents.test:443"}, "from afar"),
        ({"trusted_proxies": "127.0.0.1"}, "no caller can hold the scope a2ad:admin"),
    ],
)
async def test_it_is_not_served_where_nobody_could_be_trusted(serve, visit, settings, why):
    server = await serve(named("a"), **settings)
    visitor = await visit(f"{server.url}/console/")
    reply = await visitor.get(f"?token={server.console_token}")
    assert (server.console_url, reply.status, why in reply.html) == (None, 404, True)
    assert "Agents" not in (await visitor.get("playground")).html


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "agents.test"])
def test_no_token_opens_it_beyond_loopback(host):
    settings = Settings.load(host=host, allow_anonymous=True)
    operators = Operators(Guard(settings, {}, None), settings, "a token")
    assert (operators.token, "from afar" in operators.why_none) == ("", True)


async def test_a_key_in_a_link_is_no_login(server, visit):
    visitor = await visit(server.console_url)
    assert (await visitor.get("?token=" + OLGA.replace(" ", "+"))).status == 401


async def test_under_a_prefix_and_a_public_url(serve, visit, keys):
    public = {"public_url": "https://agents.test/team", "prefix": "/a2a"}
    server = await serve(named("a"), api_keys=keys, **public)
    assert server.console_url == "https://agents.test/team/a2a/console/"
    visitor = await visit(f"{server.url}/a2a/console/")
    origin = {"Origin": "https://agents.test"}
    login = await visitor.log_in(OLGA, headers=origin, allow_redirects=False)
    assert login.headers["Location"] == "./"
    assert login.headers["Set-Cookie"].endswith("; Secure")
    page = await visitor.get("agents/a", headers=bearer(OLGA))
    links = re.findall(r'(?:href|src|action)="([^"#][^"]*)"', page.html)
    assert {link[:3] for link in links} == {"../"}


async def test_the_tenant_is_reserved_only_where_it_would_clash(serve, dial, tmp_path):
    agents = named("console"), named("consoles")
    with pytest.raises(SetupError, match="the tenant 'console' is taken"):
        await Server(*agents, port=0, grpc_port=0, store=tmp_path / "1.db").start()
    for name, served, tenant, settings in [
        ("2.db", agents, "console", {"public_url": "http://agents.test"}),
        ("3.db", agents[:1], "", {}),
        ("4.db", agents[1:], "consoles", {}),
    ]:
        server = await serve(*served, store=tmp_path / name, **settings)
        assert (await (await dial(server, "HTTP+JSON", tenant=tenant)).send()).artifacts


@pytest.mark.parametrize("flag", ["--reload", "--workers=2"])
async def test_the_printed_link_opens_every_worker(spawn, tmp_path, request, flag):
    (source := tmp_path / "mine.py").write_text((ROOT / "examples/shout.py").read_text())
    shared = {"store": request.getfixturevalue("postgres_url")} if "workers" in flag else {}
    server = await spawn("mine.py", flag, **shared)
    link = re.search(r"Console: (\S+)", server.banner)[1]
    supervisor = psutil.Process(server.process.pid)
    assert link.partition("=")[2] not in str([each.cmdline() for each in supervisor.children()])
    if flag == "--reload":
        source.write_text(source.read_text() + "\n")
        await server.read_banner()
    else:
        [first] = [each for each in supervisor.children() if "--worker=0" in each.cmdline()]
        first.kill()

    async def open_link():
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", link, allow_redirects=False) as reply:
                return reply.status

    assert await eventually(open_link) == 303
    await server.kill(signal.SIGTERM)


async def test_a_server_starts_without_the_template_library():
    code = "import sys, a2ad.cli.serve; print('jinja2' in sys.modules)"
    assert await run_command(sys.executable, "-c", code) == (0, "False\n", "")
