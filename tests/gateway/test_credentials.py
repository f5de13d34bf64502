"""How the HTTP port carries what the guard decides."""

import pytest

from a2ad import Run
from tests.gateway.documents import envelope, fetch, legacy_send, reason, rpc, send

KEY = {"X-API-Key": "a-secret-for-the-tests"}
CALLS = [
    ("/message:stream", send(), "1.0"),
    ("/", envelope("SendStreamingMessage", send()), "1.0"),
    ("/", envelope("message/stream", legacy_send()), "0.3"),
]


@pytest.fixture
def api_keys(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(f'alice = "{KEY["X-API-Key"]}"')
    path.chmod(0o600)
    return path


@pytest.mark.parametrize(("path", "body", "version"), CALLS)
async def test_refusals_keep_their_status_and_header(start, api_keys, path, body, version):
    http = await start(version=version, api_keys=api_keys, rate_limit=0.001)
    response, refusal = await fetch(http, "POST", path, json=body)
    assert (response.status, reason(refusal)) == (401, "UNAUTHENTICATED")
    assert response.headers["WWW-Authenticate"]

    for status in (200, 429):
        async with http.post(path, json=body, headers=KEY) as response:
            assert response.status == status
    assert int(response.headers["Retry-After"]) > 1


async def test_of_the_pages_only_metrics_needs_credentials(start, api_keys):
    http = await start(api_keys=api_keys)
    for path in ("/.well-known/agent.json", "/.well-known/jwks.json", "/healthz", "/readyz"):
        async with http.get(path) as response:
            assert response.status == 200
    async with http.get("/metrics") as bare, http.get("/metrics", headers=KEY) as known:
        assert (bare.status, known.status) == (401, 200)

    _, document = await fetch(http, "GET", "/openapi.json")
    schemes = document["components"]["securitySchemes"]
    assert document["security"] == [{name: []} for name in schemes]
    assert ("apiKey", "header") in [(each["type"], each.get("in")) for each in schemes.values()]


@pytest.mark.parametrize(
    "method", ["agent/getAuthenticatedExtendedCard", "agent/authenticatedExtendedCard"]
)
async def test_a_0_3_caller_gets_the_extended_card_in_its_own_shape(start, agent, api_keys, method):
    @agent.skill(extended=True)
    async def hidden(run: Run):
        """Show only in the extended card."""

    http = await start(version=None, api_keys=api_keys)
    card = (await rpc(http, method, None, headers=KEY))["result"]
    assert card["supportsAuthenticatedExtendedCard"] and card["url"] and card["security"]
    assert card["skills"][-1]["id"] == "hidden"
