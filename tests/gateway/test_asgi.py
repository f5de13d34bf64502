"""The gateway inside another app. The scenarios run through it too, under `interop`."""

import asyncio
import io
import logging
import secrets
import socket
from contextlib import aclosing

import aiohttp
import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount
from uvicorn.logging import AccessFormatter

from a2ad import AuthRequired, connect
from a2ad.core.errors import A2AError, SetupError, TaskNotFound
from a2ad.core.lifecycle import COMPLETED, FAILED
from a2ad.core.methods import GRPC, HTTP_JSON, JSONRPC
from a2ad.service import memory
from tests.support.certificates import Authority
from tests.support.mounted import asgi_app, free_listener, hosting, mounted_server, url_of
from tests.support.waiting import TIMEOUT, eventually, fast_forward
from tests.support.wire import BINDINGS, text_of

CARD = "/.well-known/agent-card.json"
COMMON_MIDDLEWARE = [
    Middleware(GZipMiddleware, minimum_size=1),
    Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)),
]


@pytest.fixture
def mount(agent, stack, store):
    return lambda **options: stack.enter_async_context(
        mounted_server(agent, store=store, **options)
    )


@pytest.fixture
async def http():
    cookies = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(headers={"A2A-Version": "1.0"}, cookie_jar=cookies) as session:
        yield session


@pytest.fixture
def raw(stack):
    """`reader, writer = await raw(server, "GET /tasks")` has sent a request's head."""

    async def raw(server, line, *headers):
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", httpx.URL(server.url).port))
        reader, writer = await asyncio.open_connection(sock=link)
        stack.callback(lambda: writer.transport.abort())  # A writer that is collected closes.
        own = ("Host: localhost", "A2A-Version: 1.0", "Content-Type: application/json")
        line = f"{line.replace(' ', ' /a2a')} HTTP/1.1"
        writer.write("\r\n".join([line, *own, *headers, "\r\n"]).encode())
        return reader, writer

    return raw


def without_a_socket(app, url="http://localhost", **options):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, **options), base_url=url)


def urls_in(card):
    return {each["protocolBinding"]: each["url"] for each in card["supportedInterfaces"]}


async def test_the_card_leads_to_every_binding(mount, http):
    server = await mount(middleware=COMMON_MIDDLEWARE)
    card = await http.get(server.url + CARD)
    expected = {GRPC: server.grpc_address, JSONRPC: f"{server.url}/", HTTP_JSON: server.url}
    assert urls_in(await card.json()) == expected
    for binding in BINDINGS:
        async with connect(server.url, binding=binding) as client:
            assert (await client.send("hello")).text == "hello"
    again = await http.get(server.url + CARD, headers={"If-None-Match": card.headers["ETag"]})
    assert again.status == 304
    assert (await http.head(f"{server.url}/readyz")).status == 200
    described = await (await http.get(f"{server.url}/openapi.json")).json()
    assert described["servers"][0]["url"] == server.url


async def test_each_mount_has_its_own_card(agent, store):
    async with asgi_app(agent, store=store, grpc=False) as a2a:
        app = Starlette(routes=[Mount("/é", a2a), Mount("/v1", routes=[Mount("/b", a2a)])])
        cases = [
            ("http://localhost", "", "/é", "http://localhost/%C3%A9"),
            ("https://localhost", "", "/v1/b", "https://localhost/v1/b"),
            ("http://localhost", "/proxy", "/proxy/v1/b", "http://localhost/proxy/v1/b"),
            ("http://localhost", "/proxy", "/é", "http://localhost/proxy/%C3%A9"),
        ]
        for base, root_path, path, expected in cases:
            async with without_a_socket(app, base, root_path=root_path) as client:
                card = (await client.get(path + CARD, headers={"A2A-Version": "1.0"})).json()
                assert urls_in(card) == {JSONRPC: f"{expected}/", HTTP_JSON: expected}


async def test_an_escaped_slash_stays_in_its_id(mount, dial):
    with pytest.raises(TaskNotFound, match="a/b"):
        await (await dial(await mount(), HTTP_JSON)).call("GetTask", {"id": "a/b"})


async def test_the_console_opens_below_the_mount(mount, http):
    server = await mount()
    page = await http.get(server.url + server.console_url)
    assert (page.status, page.url.path) == (200, "/a2a/console/")
    login = {"data": {"credential": server.console_token}, "allow_redirects": False}
    origin = {"Origin": str(page.url.origin())}
    assert (await http.post(f"{server.url}/console/login", headers=origin, **login)).status == 303


@pytest.fixture
def with_callback(agent):
    urls = asyncio.Queue()

    @agent.skill(durable=True)
    async def approve(run):
        callback = await run.callback("approval")
        await run.step("tell", urls.put, callback.url)
        return (await callback.wait()).data["word"]

    return urls


async def test_the_access_log_shows_no_token_and_no_key(agent, store, http, tmp_path, monkeypatch):
    (keys := tmp_path / "keys.toml").write_text('alice = "the-secret-of-alice"')
    a2a = asgi_app(agent, store=store, api_keys=keys, api_key_query="key")
    handler = logging.StreamHandler(written := io.StringIO())
    handler.setFormatter(AccessFormatter("%(request_line)s", use_colors=False))
    monkeypatch.setattr(access_log := logging.getLogger("uvicorn.access"), "handlers", [handler])
    access_log.setLevel("INFO")
    app = Starlette(routes=[Mount("/a2a", a2a)], lifespan=a2a.lifespan)
    paths = {
        "/callbacks/{}": secrets.token_urlsafe(32),
        "/console/?token={}": a2a.console_token,
        "/tasks?key={}&pageSize=1": "the-secret-of-alice",
        "/tasks?monkey=1&key={}": "a+wrong%20one",
    }
    async with hosting(app, access_log=True) as url:
        for path, secret in paths.items():
            await http.get(f"{url}/a2a{path.format(secret)}")
    expected = [f"GET /a2a{path.format('[secret]')} HTTP/1.1" for path in paths]
    assert written.getvalue().splitlines() == expected


async def test_a_secret_that_a_skill_logs_stays_out_of_the_hosts_log(agent, mount, dial, caplog):
    @agent.skill
    async def unlock(run):
        if len(run.history) == 1:
            raise AuthRequired("Your password?")
        logging.getLogger("mine").warning("Got %s", run.text, exc_info=KeyError(run.text[:5]))

    wire = await dial(await mount())
    await wire.send("hunter2", task=await wire.send(skill="unlock"))
    assert [each in caplog.text for each in ("Got [secret]", "KeyError", "hunte")] == [1, 1, 0]


async def test_a_callback_is_under_the_public_url(agent, with_callback, store, dial, http):
    url = url_of(listener := free_listener()) + "/a2a"
    a2a = asgi_app(agent, store=store, public_url=url)
    async with hosting(Starlette(routes=[Mount("/a2a", a2a)], lifespan=a2a.lifespan), listener):
        sending = asyncio.create_task((await dial(a2a, JSONRPC)).send(skill="approve"))
        assert (callback := await with_callback.get()).startswith(f"{url}/callbacks/")
        assert (await http.post(callback, json={"word": "yes"})).status == 200
        assert text_of(await sending) == "yes"


async def test_a_callback_never_takes_its_address_from_a_call(mount, with_callback, dial, caplog):
    task = await (await dial(await mount(), JSONRPC)).send(skill="approve")
    assert task.status.state == FAILED
    assert "a callback has no address: give the ASGIApp its whole URL" in caplog.text


async def test_a_public_url_without_the_mounts_path_is_pointed_out(mount, http, caplog):
    server = await mount(public_url="http://localhost")
    for _ in range(2):
        await http.get(server.url + CARD)
    assert caplog.text.count("mounted at '/a2a', but its public_url") == 1


@pytest.mark.parametrize("middleware", [[], COMMON_MIDDLEWARE], ids=["bare", "middleware"])
async def test_calls_end_when_their_callers_leave(mount, dial, raw, release, middleware, caplog):
    server = await mount(middleware=middleware)
    wire, feeds = await dial(server, JSONRPC), server.tasks.feeds
    async with aclosing(wire.stream(skill="wait")) as stream:
        task = (await anext(stream)).task
        assert feeds.count_streams() == 1
    await eventually(lambda: not feeds.count_streams())

    sending = asyncio.create_task(wire.send(skill="wait"))
    await eventually(lambda: server.tasks.accepted.calls)
    sending.cancel()
    await eventually(lambda: not server.tasks.accepted.calls)

    _, upload = await raw(server, "POST /message:send", "Content-Length: 2000000")
    await eventually(server.dispatcher.memory.used)
    upload.close()
    await eventually(lambda: not server.dispatcher.memory.used())

    release.set()
    assert (await wire.at_rest(task)).status.state == COMPLETED
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_limits_on_a_body(mount, dial, raw):
    server = await mount(max_request_bytes="100kB", http_stall_timeout=TIMEOUT)
    with pytest.raises(A2AError, match="larger than the limit"):
        await (await dial(server, HTTP_JSON)).send("x" * 110_000)
    reader, _ = await raw(server, "POST /", "Content-Length: 999999", "Expect: 100-continue")
    assert b" 413 " in await reader.readline()
    reader, writer = await raw(server, "POST /", "Transfer-Encoding: chunked")
    writer.write(b"ffff\r\n%b\r\n" % (b" " * 0xFFFF) * 2)
    assert b" 413 " in await reader.readline()
    reader, _ = await raw(server, "POST /", "Content-Length: 9", "Expect: 100-continue")
    assert b" 100 " in await reader.readline()
    await fast_forward(reader.readuntil(b"the body stalled after 0 bytes"))


@pytest.mark.parametrize("cause", ["it stalls", "others need its room"])
async def test_a_reader_that_stops_is_dropped(agent, mount, dial, raw, monkeypatch, cause):
    agent.skill(lambda run: "x" * 8_000_000, id="large")
    server = await mount(
        memory_budget="2MiB", http_stall_timeout=TIMEOUT if cause == "it stalls" else 99
    )
    wire, budget = await dial(server, HTTP_JSON), server.dispatcher.memory
    first, second = [await wire.send(skill="large") for _ in range(2)]
    await eventually(lambda: not budget.used())
    monkeypatch.setattr(memory, "GRACE_SECONDS", 0.3)
    reader, _ = await raw(server, f"GET /tasks/{first.id}")
    assert b" 200 " in await reader.readline()
    if cause == "others need its room":
        assert len(text_of(await wire.get(second))) == 8_000_000
    await fast_forward(eventually(lambda: not budget.used()))
    assert len(await reader.read()) < 8_000_000


async def test_forgetting_to_start_it_is_explained(agent, store):
    a2a = asgi_app(agent, store=store)
    async with without_a_socket(Starlette(routes=[Mount("/a2a", a2a)])) as client:
        with pytest.raises(SetupError, match=r"lifespan=a2a\.lifespan"):
            await client.get(f"/a2a{CARD}")
    async with without_a_socket(a2a, raise_app_exceptions=False) as client:
        reply = await client.get(CARD)
        assert (reply.status_code, "has not been started" in reply.text) == (500, True)
        for _ in range(2):
            async with a2a:
                assert (await client.get(CARD)).status_code == 200
                with pytest.raises(SetupError, match="running already"):
                    await a2a.start()
            assert (await client.get(CARD)).status_code == 503


async def test_as_the_whole_app_it_starts_and_stops_itself(agent, store):
    a2a = asgi_app(agent, store=store)
    async with hosting(a2a) as url, connect(url, binding=JSONRPC) as client:
        assert (await client.send("hello")).text == "hello"
    assert not a2a.dispatcher.serving


async def test_a_start_that_fails_is_reported_to_the_asgi_server(agent, store):
    agent.skill(lambda run: "", id="more", extended=True)
    events, said = asyncio.Queue(), asyncio.Queue()
    events.put_nowait({"type": "lifespan.startup"})
    a2a = asgi_app(agent, store=store, authenticator=lambda call: None)
    await a2a({"type": "lifespan"}, events.get, said.put)
    assert (failure := said.get_nowait())["type"] == "lifespan.startup.failed"
    assert "public_url" in failure["message"]


@pytest.mark.parametrize(
    ("settings", "status"), [({}, 403), ({"allow_anonymous": True, "host": "0.0.0.0"}, 200)]
)
async def test_the_network_is_served_only_if_host_says_so(agent, store, settings, status):
    """No socket is opened: the address is only what the app is told."""
    async with (
        asgi_app(agent, store=store, grpc=False, **settings) as a2a,
        without_a_socket(a2a, "http://192.0.2.1") as client,
    ):
        reply = await client.get(CARD, headers={"Host": "localhost"})
        assert reply.status_code == status
        assert ("only on loopback" in reply.text) == (status == 403)


async def test_a_certificate_for_grpc_leaves_the_host_checked(agent, store, tmp_path):
    async with asgi_app(agent, store=store, **Authority(tmp_path).settings) as a2a:
        for host, status in (("localhost", 200), ("pages.test", 403)):
            async with without_a_socket(a2a) as client:
                assert (await client.get(CARD, headers={"Host": host})).status_code == status


async def test_a_config_files_extended_card_needs_an_address_too(store, tmp_path):
    (tmp_path / "members.py").write_text(
        "from a2ad import Agent\n"
        "agent = Agent('Club', 'Has a back room.')\n"
        "agent.skill(lambda run: '', id='back', extended=True)\n"
    )
    (config := tmp_path / "a2ad.toml").write_text('[agents.club]\ntarget = "members.py"')
    with pytest.raises(SetupError, match="the extended card has no address"):
        async with asgi_app(config=config, store=store, authenticator=lambda call: None):
            pass
