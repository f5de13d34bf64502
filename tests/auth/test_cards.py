"""What the served card says, who can verify it, and our client against our guard."""

import json

import aiohttp
import jwt
import pytest
from a2a.client import A2ACardResolver
from a2a.utils.signing import create_signature_verifier
from httpx import AsyncClient

from a2ad import connect
from a2ad.client import ClientCredentials
from a2ad.client.errors import InvalidCard
from a2ad.core import codec, keys, signing
from a2ad.core.errors import PermissionDenied, SetupError, UnsupportedOperation
from tests.support.identity import CLIENT_SECRET
from tests.support.processes import a2ad

CARD = "/.well-known/agent-card.json"


async def fetch(url, **headers):
    async with aiohttp.request("GET", url, headers=headers) as reply:
        return await reply.json()


def ways(holder):
    return [{n: s.list[:] for n, s in way.schemes.items()} for way in holder.security_requirements]


async def test_the_card_says_what_is_enforced(serve, guarded_agent, issuer, key_file):
    settings = {"api_keys": key_file(), "trusted_proxies": "127.0.0.6", **issuer.settings}
    server = await serve(guarded_agent, **settings)
    card = server.card()
    names = ["jwt", "apiKey", "apiKeyBearer", "mutualTls"]
    assert ways(card) == [{name: []} for name in names]
    assert card.security_schemes.keys() == set(names)
    oidc = card.security_schemes["jwt"].open_id_connect_security_scheme
    assert (await fetch(oidc.open_id_connect_url))["issuer"] == issuer.url
    by_skill = {skill.id: ways(skill) for skill in card.skills}
    assert by_skill == {"whoami": [], "ask": [], "unlock": [], "pay": [{"jwt": ["pay"]}]}
    assert card.capabilities.extended_agent_card
    assert (await fetch(server.url + CARD))["security"] == ways(card)


async def test_an_open_agent_claims_no_security(serve, dial, dialect, agent):
    server = await serve(agent)
    assert not codec.to_json(server.card()).keys() & {"securitySchemes", "signatures"}
    with pytest.raises(UnsupportedOperation):
        await (await dial(server, dialect)).call("GetExtendedAgentCard", {})


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_the_official_sdk_verifies_the_served_card(
    serve, cafe, key_file, signing_key, version
):
    """With each key of a rotation alone."""
    paths = [signing_key(algorithm) for algorithm in ("ES256", "EdDSA", "HS256")]
    server = await serve(cafe, api_keys=key_file(), signing_keys=paths)
    public = (await fetch(f"{server.url}/.well-known/jwks.json"))["keys"]
    assert [key["alg"] for key in public] == ["ES256", "EdDSA"]
    assert not any(key.keys() & {"d", "k"} for key in public)
    document = await fetch(server.url + CARD, **{"A2A-Version": version})
    for trusted in (*public, json.loads(paths[2].read_text())):
        key = jwt.PyJWK(trusted)
        verifier = create_signature_verifier(lambda *_, key=key: key, [trusted["alg"]])
        async with AsyncClient(headers={"A2A-Version": version}, trust_env=False) as http:
            resolver = A2ACardResolver(http, server.url)
            assert (await resolver.get_agent_card(signature_verifier=verifier)).name == "Café"
        assert signing.verify_card(document, keys.load_keys(trusted)).key_id == trusted["kid"]


async def test_the_extended_card_is_signed_too(serve, dial, dialect, cafe, key_file, signing_key):
    path = signing_key()
    server = await serve(cafe, api_keys=key_file(), signing_keys=path)
    wire = await dial(server, dialect, headers={"x-api-key": "the secret of bob"})
    extended = codec.to_json(await wire.call("GetExtendedAgentCard", {}))
    card = signing.verify_card(extended, keys.load_keys(path)).card
    assert [skill.id for skill in card.skills] == ["order", "tab"]


async def test_keys_that_cannot_sign_are_refused(serve, agent, signing_key, tmp_path):
    path, public = signing_key(), tmp_path / "public.json"
    public.write_text(json.dumps(keys.public_set(keys.load_keys(path))))
    for paths, problem in [([public], "only a public key"), ([path, path], "its own kid")]:
        with pytest.raises(SetupError, match=problem):
            await serve(agent, signing_keys=paths)


@pytest.mark.parametrize("binding", ["grpc", "jsonrpc", "rest"])
async def test_our_client_with_everything_on(
    serve, guarded_agent, binding, issuer, authority, key_file, signing_key
):
    server = await serve(
        guarded_agent,
        api_keys=key_file(),
        tls_client_ca=authority.path,
        signing_keys=signing_key(),
        **issuer.settings,
        **authority.settings,
    )
    common = {
        "binding": binding,
        "ca": authority.path,
        "cert": authority.issue("spiffe://test/billing"),
        "trusted_keys": server.dispatcher.guard.jwks,
    }
    async with connect(server.url, **common) as client:
        assert (await client.send("who?")).text == "cert:spiffe://test/billing"
        assert "backstage" in [skill.id for skill in (await client.extended_card()).skills]
    async with connect(server.url, api_key="the secret of bob", **common) as client:
        assert (await client.send("who?")).text == "key:bob"
        with pytest.raises(PermissionDenied):
            await client.send("all of it", skill="pay")

    source = ClientCredentials(f"{issuer.url}/token", "billing", CLIENT_SECRET, scopes=["pay"])
    async with connect(server.url, token=source, **common) as client:
        task = await client.send("all of it", skill="pay")
        assert (await client.send("yes", task=task)).text == "paid"
    with pytest.raises(InvalidCard, match="no trusted key"):
        await connect(server.url, **common | {"trusted_keys": signing_key()})


async def test_the_commands_from_keygen_to_send(spawn, authority, tmp_path):
    (tmp_path / "desk.py").write_text(
        "from a2ad import Agent\n"
        'agent = Agent("Desk", "Names you.")\n'
        'agent.skill(id="who", description="Name you.")(lambda run: run.caller.id)\n'
        'def check(call): return call.headers.get("x-badge")\n'
    )
    _, secret, _ = await a2ad("keygen", "api", "alice", "--file", "keys.toml", cwd=tmp_path)
    _, public, _ = await a2ad("keygen", "signing", "card.jwk", cwd=tmp_path)
    (tmp_path / "public.json").write_text(public)
    server = await spawn(
        "desk.py",
        *("--api-keys=keys.toml", "--signing-keys=card.jwk", "--authenticator=desk.py:check"),
        *(f"--{name.replace('_', '-')}={path}" for name, path in authority.settings.items()),
    )
    reach = (server.url, "--ca", authority.path, "--trust", tmp_path / "public.json")
    assert "verified" in (await a2ad("card", *reach))[1]
    assert "key:alice" in (await a2ad("send", *reach, "hi", "--api-key", secret.strip()))[1]
    assert "custom:bob" in (await a2ad("send", *reach, "hi", "--header", "X-Badge: bob"))[1]
    await server.kill(15)
    assert '"caller":"key:alice"' in server.log
    assert secret.strip() not in server.log
