import aiohttp
import pytest
from aiohttp import web

from a2ad.core.errors import SetupError
from a2ad.service.settings import Settings
from tests.gateway.documents import fetch, legacy_send, reason, rpc, send

CARD = "/.well-known/agent-card.json"
APP = "https://app.example.com"


async def test_the_card_is_merged_unless_1_0_is_asked_for(start):
    http = await start(version=None)
    first, merged = await fetch(http, "GET", CARD)
    second, pure = await fetch(http, "GET", CARD, headers={"A2A-Version": "1.0"})
    assert merged == pure | {
        "url": f"{start.server.url}/",
        "preferredTransport": "JSONRPC",
        "protocolVersion": "0.3.0",
    }
    assert "url" not in pure
    assert pure["supportedInterfaces"][0]["protocolBinding"] == "GRPC"
    assert first.headers["Vary"] == "A2A-Version"
    assert first.headers["ETag"] != second.headers["ETag"]
    assert (await fetch(http, "GET", "/.well-known/agent.json"))[1] == merged


async def test_an_unchanged_card_is_not_sent_again(start):
    http = await start(card_max_age="1h")
    given = (await fetch(http, "GET", CARD))[0].headers
    assert given["Cache-Control"] == "public, max-age=3600"
    for conditions, status in [
        ({"If-None-Match": given["ETag"]}, 304),
        ({"If-None-Match": f'"other", W/{given["ETag"]}'}, 304),
        ({"If-Modified-Since": given["Last-Modified"]}, 304),
        ({"If-Modified-Since": given["Last-Modified"], "If-None-Match": '"other"'}, 200),
        ({"If-Modified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"}, 200),
    ]:
        async with http.get(CARD, headers=conditions) as response:
            assert (response.status, response.headers["ETag"]) == (status, given["ETag"])


async def test_the_cards_urls_work_from_behind_a_proxy(start, stack):
    async def forward(request):
        path, body = request.match_info["path"], await request.read()
        async with upstream.request(
            request.method, f"/{path}", data=body, headers=request.headers
        ) as got:
            return web.Response(body=await got.read(), status=got.status, headers=got.headers)

    app = web.Application()
    app.router.add_route("*", "/team/writer/{path:.*}", forward)
    runner = web.AppRunner(app)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    public = f"http://127.0.0.1:{runner.addresses[0][1]}/team/writer"
    upstream = await start(version=None, public_url=public, public_grpc_url="127.0.0.1:4443")

    async with aiohttp.ClientSession() as http:
        _, card = await fetch(http, "GET", public + CARD)
        grpc, jsonrpc, rest, _ = (each["url"] for each in card["supportedInterfaces"])
        assert grpc == "127.0.0.1:4443"
        assert all(url.startswith(public) for url in (jsonrpc, rest, card["url"]))
        assert "result" in await rpc(http, "message/send", legacy_send(), card["url"])
        http.headers["A2A-Version"] = "1.0"
        task = (await rpc(http, "SendMessage", send(), jsonrpc))["result"]["task"]
        assert (await fetch(http, "GET", f"{rest}/tasks/{task['id']}"))[1] == task


async def test_a_loopback_server_answers_only_to_local_names(start):
    http = await start()
    for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "writer.localhost"):
        assert (await fetch(http, "GET", "/tasks", headers={"Host": host}))[0].status == 200
    for host in ("rebound.example.com", "localhost.example.com", "["):
        for path in ("/tasks", CARD):
            _, body = await fetch(http, "GET", path, headers={"Host": host})
            assert reason(body) == "PERMISSION_DENIED"
        async with http.get("/readyz", headers={"Host": host}) as probe:
            assert probe.status == 200


async def test_only_named_origins_may_call(start):
    http = await start(cors_origins="HTTPS://App.Example.com:443/, http://localhost:3000")
    asking = {"Access-Control-Request-Headers": "a2a-version, content-type"}
    for origin, allowed in [(APP, APP), ("https://other.example.com", None)]:
        async with http.options("/message:stream", headers={"Origin": origin, **asking}) as reply:
            assert reply.status == (204 if allowed else 403)
            assert reply.headers.get("Access-Control-Allow-Origin") == allowed
        for verb, path in [("POST", "/message:stream"), ("GET", CARD), ("GET", "/tasks/none")]:
            async with http.request(verb, path, json=send(), headers={"Origin": origin}) as reply:
                assert reply.headers.get("Access-Control-Allow-Origin") == allowed
                assert "Origin" in reply.headers.getall("Vary")


async def test_by_default_no_origin_may_call(start):
    async with (await start()).options("/", headers={"Origin": APP}) as response:
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(
    "setting",
    [
        {"cors_origins": "*"},
        {"cors_origins": "a.test"},
        {"cors_origins": f"{APP}/x"},
        {"prefix": "/a b"},
    ],
)
def test_a_mistaken_setting_is_refused(setting):
    with pytest.raises(SetupError, match=next(iter(setting)).replace("_", "-")):
        Settings.load(**setting)


async def test_a_stopping_server_is_alive_but_not_ready(start):
    http = await start()
    for ready in (200, 503):
        async with http.get("/healthz") as health, http.get("/readyz") as readiness:
            assert (health.status, readiness.status) == (200, ready)
        start.server.dispatcher.serving = False
    assert readiness.headers["Retry-After"] == "1"
    start.server.dispatcher.serving = True


@pytest.mark.parametrize(("metrics_port", "status"), [(None, 200), (0, 404)])
async def test_metrics_are_here_unless_they_have_their_own_port(start, metrics_port, status):
    async with (await start(metrics_port=metrics_port)).get("/metrics") as response:
        assert response.status == status


async def test_a_skill_with_no_tags_is_tagged_with_its_id(start, agent):
    agent.skill(agent.skills["echo"].function, id="untagged", tags=[])
    _, card = await fetch(await start(), "GET", "/.well-known/agent-card.json")
    assert card["skills"][-1]["tags"] == ["untagged"]
