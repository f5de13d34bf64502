"""Signed cards against the SDKs that need environments of their own."""

import json
from pathlib import Path

import pytest

from a2ad.core import keys, signing
from tests.support.environments import js_sdk_folder, legacy_sdk_python, node_command
from tests.support.processes import run_command

pytestmark = pytest.mark.interop

VERIFY_AND_SIGN = """
import json, sys, httpx, jwt
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier

url, path = sys.argv[1:]
private = jwt.PyJWK(json.load(open(path))).key
card = AgentCard.model_validate(httpx.get(url, trust_env=False).json())
create_signature_verifier(lambda kid, jku: private.public_key(), ["ES256"])(card)
card.signatures = None
card = create_agent_card_signer(private, {"alg": "ES256", "kid": "theirs", "typ": "JOSE"})(card)
print(card.model_dump_json(exclude_none=True))
"""


async def test_the_python_sdk_for_0_3_and_we_verify_each_other(
    serve, cafe, key_file, issuer, signing_key
):
    python, path = legacy_sdk_python(), signing_key()
    cafe.skill(id="pay", description="Pay.", scopes=["pay"])(lambda run: "paid")
    ways = {"api_keys": key_file(), "trusted_proxies": "127.0.0.6", **issuer.settings}
    server = await serve(cafe, signing_keys=path, **ways)
    url = f"{server.url}/.well-known/agent-card.json"
    code, theirs, error = await run_command(python, "-c", VERIFY_AND_SIGN, url, path)
    assert code == 0, error

    card = signing.verify_card(json.loads(theirs), keys.load_keys(path)).card
    assert (card.name, card.supported_interfaces[0].url) == ("Café", f"{server.url}/")
    assert card.security_schemes == server.card().security_schemes
    with pytest.raises(signing.UntrustedCard):
        signing.verify_card(json.loads(theirs) | {"url": "https://evil.test"}, keys.load_keys(path))


async def test_the_js_sdk_and_we_verify_each_other(serve, cafe, key_file, signing_key):
    command = node_command(js_sdk_folder(), Path(__file__).with_name("verify_card.mjs"))
    path = signing_key()
    server = await serve(cafe, signing_keys=path, api_keys=key_file())
    code, theirs, error = await run_command(*command, server.url, path)
    assert code == 0, error
    # The SDK prints a line for each signature that it passes over.
    document = json.loads(theirs[theirs.rindex('{"name"') :])
    assert signing.verify_card(document, keys.load_keys(path)).card.name == "Café"
