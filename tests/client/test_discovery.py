import socket

import pytest
from aiohttp import web
from joserfc.jwk import ECKey
from yarl import URL

from a2ad import A2AError, Agent, connect
from a2ad.client import InvalidCard, Unreachable, interfaces
from a2ad.client.card_cache import CardCache
from a2ad.core import errors, keys, signing
from a2ad.core.codec import from_json, to_json
from a2ad.generated import a2a_pb2 as pb
from tests.client.sample_agent import agent as sample_agent
from tests.client.scripted import CARD_PATH, interface, result, task


async def test_the_first_interface_is_taken_unless_one_is_pinned(url, reach):
    assert (await reach(url)).interface.protocol_binding == "GRPC"
    pinned = (await reach(url, binding="HTTP+JSON")).interface
    assert (pinned.protocol_binding, pinned.protocol_version) == ("HTTP+JSON", "1.0")
    with pytest.raises(errors.InvalidParams, match="grpc, jsonrpc or rest"):
        connect(url, binding="soap")


async def test_an_address_works_as_people_type_it(url, reach):
    grpc_address = (await reach(url)).interface.url
    forms = [f" {url}/\n", url.removeprefix("http://"), url + CARD_PATH, url.upper()]
    for form in (*forms, grpc_address, f"grpc://{grpc_address}"):
        assert (await (await reach(form)).send("Hi")).text == "Hi"


@pytest.mark.parametrize(
    "address", ["", "ftp://x", "http://", "http://a:b", "two words", "http://u:pw@x"]
)
def test_what_is_no_address_is_refused(address):
    with pytest.raises(errors.InvalidParams, match="url must") as raised:
        connect(address)
    assert "pw" not in str(raised.value)


async def test_unreachable_interfaces_are_passed_over(scripted, reach, closed_port):
    agent = await scripted(result(task()))
    agent.card["supportedInterfaces"][:0] = [
        interface(f"127.0.0.1:{closed_port}", "GRPC"),
        interface(agent.url, "CARRIER-PIGEON"),
        interface(agent.url, version="2.0"),
        interface(agent.url, version="0.3"),
        interface(f"http://127.0.0.1:{closed_port}", "HTTP+JSON"),
    ]
    client = await reach(agent.url)
    assert (await client.get("t")).done
    assert agent.methods == ["GetTask"]
    assert agent.requests[-1].headers["A2A-Version"] == "1.0"


@pytest.mark.parametrize("scheme", ["http://", "grpc://", ""])
async def test_an_unreachable_agent_is_one_clear_error(scheme, closed_port):
    with pytest.raises(Unreachable, match=f"(?i)cannot reach .*{closed_port}.*connection refused"):
        await connect(f"{scheme}127.0.0.1:{closed_port}")


async def test_connecting_has_a_deadline(stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    for scheme in ("http", "grpc"):
        with pytest.raises(Unreachable, match="no answer"):
            await connect(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.1)


async def test_the_tenant_is_carried(serve, reach, binding):
    other = Agent("Other", "Is not the sample.")
    other.add(sample_agent.skills["direct"])
    server = await serve(sample_agent, other)
    assert (await (await reach(f"{server.url}/other", binding=binding)).send("a")).text == "A"
    bare = await reach(f"grpc://{server.grpc_address}", tenant="sample")
    assert (await bare.send("a")).text == "a"


async def test_the_older_path_is_the_fallback(scripted, reach):
    agent = await scripted()
    agent.pages["/.well-known/agent.json"] = agent.pages[CARD_PATH]
    agent.pages[CARD_PATH] = lambda request: web.Response(text="<html>")
    assert (await reach(agent.url)).card.name == "Scripted"


@pytest.mark.parametrize(
    ("page", "problem"),
    [
        ({"text": "<html>"}, "is not JSON"),
        ({"text": "[]"}, "not a card"),
        ({"status": 500}, "status 500"),
        ({"status": 302, "headers": {"Location": CARD_PATH}}, "circles"),
        ({"status": 302, "headers": {"Location": "file:///x"}}, "no usable address"),
        ({"text": '{"name": "x", "skills": 3}'}, "skills must be an array"),
        ({"text": '{"name": "x"}'}, "it lists: none"),
        ({"text": '{"name": "x", "url": "unix:/run/x"}'}, "as an address"),
        ({"body": b" " * (5 << 20)}, "larger than the limit"),
    ],
)
async def test_a_page_that_is_no_card_is_one_clear_error(scripted, page, problem):
    agent = await scripted()
    agent.pages[CARD_PATH] = lambda request: web.Response(**page)
    with pytest.raises(errors.InvalidAgentResponse, match=problem):
        await connect(agent.url)


@pytest.mark.parametrize(
    "security",
    [
        {"securityRequirements": [{"schemes": {"o": {"list": ["x"]}}}]},
        {"securityRequirements": [{"schemes": {"o": ["x"]}}]},
        {"security": [{"o": ["x"]}]},
    ],
)
async def test_every_shape_of_security_requirement_is_read(scripted, reach, security):
    agent = await scripted()
    agent.card |= security
    assert (await reach(agent.url)).card.security_requirements[0].schemes["o"].list == ["x"]


async def test_a_known_card_is_asked_for_only_if_it_changed(scripted, reach):
    agent = await scripted()
    agent.pages[CARD_PATH] = lambda request: web.json_response(agent.card, headers={"ETag": '"1"'})
    await reach(agent.url)
    agent.pages[CARD_PATH] = lambda request: web.Response(status=304)
    for _ in range(2):
        assert (await reach(agent.url)).card.name == "Scripted"
        assert agent.requests[-1].headers["If-None-Match"] == '"1"'


@pytest.mark.parametrize(
    ("headers", "fresh"),
    [
        ({"Cache-Control": "public, max-age=300"}, True),
        ({"Cache-Control": "max-age=300", "Age": "300"}, False),
        ({"Cache-Control": "max-age=300, no-cache"}, False),
        ({"Cache-Control": "max-age=300, no-store"}, None),
        ({}, False),
    ],
)
def test_a_card_stays_fresh_for_as_long_as_its_server_says(headers, fresh):
    cache = CardCache()
    cache.put("key", b"{}", headers)
    assert (cache.get("key") and cache.get("key").is_fresh) is fresh


@pytest.mark.parametrize(
    ("listed", "binding", "expected"),
    [
        ("agent.example:50051", "GRPC", "https://agent.example:50051"),
        ("http://agent.example:50051", "GRPC", "http://agent.example:50051"),
        ("/rpc", "JSONRPC", "https://agent.example/rpc"),
        ("http://0.0.0.0:9", "JSONRPC", "http://agent.example:9"),
        ("http://localhost:8000", "JSONRPC", None),
        ("[::1]:50051", "GRPC", None),
        ("127.1:50051", "GRPC", None),
        ("http://[::ffff:127.0.0.1]", "JSONRPC", None),
    ],
)
def test_a_remote_cards_addresses_are_placed_and_never_on_this_machine(listed, binding, expected):
    place = (
        pb.AgentInterface(url=listed, protocol_binding=binding),
        URL("https://agent.example/c"),
    )
    if expected:
        assert interfaces.locate(*place, None) == URL(expected)
    else:
        with pytest.raises(InvalidCard, match="this machine"):
            interfaces.locate(*place, None)


async def test_trusted_keys_admit_only_what_they_signed(scripted, reach, url):
    key, other = (ECKey.generate_key("P-256").as_dict(private=True) for _ in range(2))
    agent = await scripted()
    agent.card["capabilities"]["extendedAgentCard"] = True
    with pytest.raises(InvalidCard, match="not signed"):
        await connect(agent.url, trusted_keys=key)
    card = from_json(agent.card, pb.AgentCard)
    signing.sign_card(card, keys.load_keys(key))
    agent.card = to_json(card) | {"supportsAuthenticatedExtendedCard": True, "url": url}
    client = await reach(agent.url, trusted_keys=[other, key])
    assert client.interface.url == f"{agent.url}/rpc"
    agent.replies = [result(agent.card), result(agent.card | {"name": "Changed"})]
    assert (await client.extended_card()).name == "Scripted"
    with pytest.raises(InvalidCard):
        await client.extended_card()
    for keys_given in (other, []):
        with pytest.raises(InvalidCard, match="no trusted key"):
            await connect(agent.url, trusted_keys=keys_given)
    grpc_address = (await reach(url)).interface.url
    for address in (grpc_address, f"grpc://{grpc_address}"):
        with pytest.raises(A2AError):
            await connect(address, trusted_keys=key)
