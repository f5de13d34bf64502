"""The card, the flags, and what stops a start."""

import secrets

import aiohttp
import pytest
from pydantic import BaseModel
from yarl import URL

from a2ad import Agent, Extension, Run, connect
from a2ad.client import TaskFailed, TokenSource
from a2ad.core import extensions
from a2ad.core.errors import SetupError
from a2ad.service.adapters.upstream import SameHostReader
from a2ad.service.settings import Settings
from tests.client.scripted import CARD_PATH, interface
from tests.support.durable import both_stores
from tests.support.waiting import TIMEOUT, eventually, skip


async def test_the_card_is_the_upstreams_with_this_servers_interfaces(front, serve, tmp_path):
    class Order(BaseModel):
        count: int

    shop = Agent("Shop", "Sells.", version="7", extensions=[Extension("urn:x", params={"a": 1})])

    @shop.skill(examples=["Two, please"], tags=["sales"])
    async def order(run: Run, order: Order) -> Order:
        return order

    upstream = await serve(shop, store=str(tmp_path / "shop.db"))
    client = await front(upstream.url)
    theirs, ours = upstream.card(), client.server.card()
    assert client.server.url in str(ours.supported_interfaces)
    for card in (theirs, ours):
        card.ClearField("supported_interfaces")
    assert ours == theirs
    assert (await client.send({"count": 2}, skill="order")).data == {"count": 2}


@both_stores
async def test_the_last_card_outlasts_a_restart(front, scripted, closed_port, tmp_path, command):
    (key := tmp_path / "store.key").write_text(secrets.token_hex(32))
    upstream, settings = await scripted(), {"encryption_keys": [key]}
    await (await front(upstream.url)).server.stop()
    await command("seal", "--encryption-keys", key)
    page = upstream.pages.pop(CARD_PATH)
    client = await front(upstream.url, settings)
    assert client.card.name == "Scripted"
    await client.server.stop()

    upstream.pages[CARD_PATH], upstream.card["name"] = page, "Second"
    await (await front(upstream.url, settings)).server.stop()
    del upstream.pages[CARD_PATH]
    client = await front(upstream.url, settings)
    assert (client.card.name, client.dedupes("work")) == ("Second", True)
    await client.server.stop()
    assert (await front(f"http://127.0.0.1:{closed_port}", settings)).card.name == "upstream"


async def test_a_stored_card_that_is_damaged_is_replaced(front, scripted):
    upstream = await scripted()
    server = (await front(upstream.url)).server
    [key] = await server.store.notes("upstream")
    await server.store.set_note("upstream", key, b"\xff")
    await server.stop()
    client = await front(upstream.url)
    assert client.card.name == "Scripted"
    assert await client.server.store.notes("upstream") != {key: b"\xff"}


async def test_the_card_follows_the_upstreams_and_survives_a_bad_one(
    front, scripted, monkeypatch, caplog
):
    monkeypatch.setattr("a2ad.service.adapters.upstream._CARD_SECONDS", 0.01)
    upstream = await scripted()
    page = upstream.pages.pop(CARD_PATH)
    url = (await front(upstream.url)).server.url
    assert "answers with status 404" in caplog.text

    async def served(**headers):
        async with aiohttp.request("GET", url + CARD_PATH, headers=headers) as response:
            return response.status == 200 and (await response.json(), response.headers)

    blank, headers = await served()
    assert (blank["name"], blank["skills"]) == ("upstream", [])
    upstream.pages[CARD_PATH] = page
    card, _ = await eventually(lambda: served(**{"If-Modified-Since": headers["Last-Modified"]}))
    assert (card["name"], card["skills"][0]["id"]) == ("Scripted", "work")
    assert extensions.DEDUPE in str(card["capabilities"])

    upstream.card["skills"] = 5
    await eventually(lambda: "is malformed" in caplog.text)
    assert (await served())[0] == card


@pytest.mark.parametrize(
    ("given", "named", "called"),
    [
        ("http://10.0.0.7:9000", "http://localhost:80/rpc?v=1", "http://10.0.0.7:9000/rpc?v=1"),
        ("http://127.0.0.1:9000", "https://agents.example.com/a2a", "http://127.0.0.1:9000/a2a"),
        ("http://127.0.0.1:9000/card", "https://agents.example.com", "http://127.0.0.1:9000"),
        ("http://127.0.0.1:9000", "http://localhost:9001/rpc", "http://localhost:9001/rpc"),
        ("http://10.0.0.7:9000", "/rpc", "/rpc"),
    ],
)
def test_calls_go_to_the_host_that_the_operator_named(given, named, called):
    document = {"name": "A", "supportedInterfaces": [interface(named)]}
    assert SameHostReader(None, URL(given)).read(document).supported_interfaces[0].url == called


def test_a_grpc_port_on_another_host_is_tried_last():
    named = [interface("localhost:50051", "GRPC"), interface("http://localhost/rpc")]
    reader = SameHostReader(None, URL("http://10.0.0.7:9000"))
    card = reader.read({"name": "A", "supportedInterfaces": named})
    assert [each.url for each in card.supported_interfaces] == [
        "http://10.0.0.7:9000/rpc",
        "http://10.0.0.7:50051",
    ]


@pytest.mark.parametrize(
    ("url", "options", "problem"),
    [
        ("ftp://127.0.0.1", {}, "must be like https://host/path"),
        ("http://me:pw@127.0.0.1", {}, "must not hold credentials"),
        ("grpc://127.0.0.1:1", {}, "give its HTTP address"),
        ("http://agent.invalid", {"token": "t"}, "--upstream-cleartext"),
        ("http://agent.invalid", {"headers": ["X-Region"]}, "--upstream-cleartext"),
        ("http://127.0.0.1", {"headers": ["Authorization"]}, "authorization names one"),
    ],
)
def test_what_no_wait_could_mend_is_refused(url, options, problem):
    with pytest.raises(SetupError, match=problem):
        Agent.from_upstream(url, **options)


async def test_the_lifespan_opens_before_the_card_is_read(serve, closed_port, tmp_path):
    async def lifespan(agent):
        inner = Agent("Inner", "Starts with the agent in front of it.")
        inner.skill(lambda run: "Hi", id="greet")
        yield await serve(inner, port=closed_port, store=str(tmp_path / "inner.db"))

    agent = Agent.from_upstream(f"http://127.0.0.1:{closed_port}", lifespan=lifespan)
    assert (await serve(agent)).card().name == agent.resources.card().name == "Inner"


async def test_the_card_is_followed_on_after_a_token_source_raises(front, scripted, caplog):
    async def fetch():
        if "no vault" not in caplog.text:
            raise KeyError("no vault")
        return "token", None

    server = (await front((await scripted()).url, token=TokenSource(fetch))).server
    await eventually(lambda: server.card().name == "Scripted")


def test_credentials_need_an_upstream():
    with pytest.raises(SetupError, match="--upstream-token needs --upstream"):
        Settings.load(upstream_token="t")


def test_a_timeout_is_written_as_any_other_duration():
    agent = Agent.from_upstream("http://127.0.0.1:9000", timeout="5m")
    assert agent.skills["upstream"].timeout == 300


async def test_the_flag(spawn, worker):
    server = await spawn("--upstream", worker.url)
    assert server.banner.startswith("Serving Worker (work) at ")
    async with connect(server.url) as client:
        assert (await client.send("hi")).text == "HI"


async def test_a_timeout_fails_the_task_and_cancels_it_at_the_upstream(serve, worker):
    async with connect((await serve(upstream=worker.url, upstream_timeout=TIMEOUT)).url) as client:
        task = await client.send("slow", wait=False)
        await eventually(lambda: worker.calls)
        skip()
        with pytest.raises(TaskFailed, match=f"time limit of {TIMEOUT} s"):
            await client.wait(task)
    await worker.comes_to("CANCELED")


async def test_the_console_shows_the_upstreams_skills(front, worker):
    server = (await front(worker.url)).server
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        await session.get(server.console_url)
        for page in ("agents/upstream", "playground", "playground?skill=work"):
            async with session.get(f"{server.url}/console/{page}") as response:
                assert response.status == 200
                assert (
                    'skill=work"' in await response.text()
                    or 'value="work"' in await response.text()
                )
