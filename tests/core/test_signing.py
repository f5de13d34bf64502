import base64
import copy
import hmac
import json
from functools import cache

import jwt
import pytest
import rfc8785
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jwk

from a2ad.core import codec, keys, legacy, signing
from a2ad.core.errors import InvalidParams, SetupError
from a2ad.core.signing import UntrustedCard, sign_card, verify_card
from a2ad.generated import a2a_pb2 as pb

ALGORITHMS = ["ES256", "RS256", "EdDSA", "HS256"]
URL = "https://cafe.test/"
PARAMS = {"😀": 0.000001, "\ufb33": [1e21, 3, 2.0**53, 1e-7], "none": None, "off": False}
CARD = {
    "name": "Café",
    "description": "",
    "version": "1",
    "supportedInterfaces": [
        {"url": URL, "protocolBinding": "JSONRPC", "protocolVersion": version}
        for version in ("1.0", "0.3")
    ],
    "capabilities": {"streaming": False, "extensions": [{"uri": "urn:menu", "params": PARAMS}]},
    "securitySchemes": {"key": {"apiKeySecurityScheme": {"location": "header", "name": "Key"}}},
    "securityRequirements": [{"schemes": {"key": {}}}],
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "order", "name": "Order", "description": "\u2028\x7f", "tags": ["a"]}],
}

key_for = cache(keys.generate)


def public(key):
    return keys.load_keys(key.as_dict(private=key.key_type == "oct"))


def for_pyjwt(key, *, private=False):
    return jwt.Key.load(key.private_key if private else key.public_key, key.alg)


def signed(*signers, card=CARD):
    card = codec.from_json(card, pb.AgentCard)
    sign_card(card, signers)
    return card


def encoded(raw):
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def with_signature(document, payload, header, sign):
    protected = encoded(json.dumps(header).encode())
    signature = encoded(sign(f"{protected}.{encoded(payload)}".encode()))
    return document | {"signatures": [{"protected": protected, "signature": signature}]}


def test_the_specs_example_canonicalises_byte_for_byte():
    example = {
        "name": "Example Agent",
        "description": "",
        "capabilities": {"streaming": False, "pushNotifications": False, "extensions": []},
        "skills": [],
    }
    assert signing.canonical(example) == (
        b'{"capabilities":{"pushNotifications":false,"streaming":false},'
        b'"description":"","name":"Example Agent","skills":[]}'
    )


def test_the_first_signature_is_over_the_specs_form():
    key, payload = key_for("ES256"), signing.canonical(CARD)
    assert '"😀":0.000001,"\ufb33":[1e+21,3,9007199254740992,1e-7]'.encode() in payload
    first = signed(key).signatures[0]
    token = f"{first.protected}.{encoded(payload)}.{first.signature}"
    header = jwt.api_jws.decode_complete(token, for_pyjwt(key), ["ES256"])["header"]
    assert header == {"alg": "ES256", "typ": "JOSE", "kid": key.kid}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_official_sdk_and_we_verify_each_other(algorithm):
    key = key_for(algorithm)
    verifier = create_signature_verifier(lambda *_: for_pyjwt(key), [algorithm])
    verifier(AgentCard.FromString(signed(key).SerializeToString()))

    header = {"alg": algorithm, "kid": "theirs", "typ": "JOSE", "jku": "https://cafe.test/keys"}
    sign = create_agent_card_signer(for_pyjwt(key, private=True), header)
    theirs = sign(ParseDict(CARD, AgentCard()))
    assert verify_card(MessageToDict(theirs), public(key)).card.name == "Café"


def places(value, path=()):
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, step)
            yield from places(inner, (*path, step))


def test_changing_any_signed_field_fails():
    key = key_for("ES256")
    document = codec.to_json(signed(key))
    assert verify_card(document, public(key)).key_id == key.kid
    for *steps, last in places(CARD):
        changed = holder = copy.deepcopy(document)
        for step in steps:
            holder = holder[step]
        old = holder[last]
        match old:
            case bool():
                holder[last] = not old
            case list():
                holder[last] = old * 2
            case dict():
                holder[last] = {"list": ["x"], "schemes": {"other": {"list": ["x"]}}}
            case _:
                holder[last] = f"{old}x"
        with pytest.raises((UntrustedCard, InvalidParams)):
            verify_card(changed, public(key))


def test_what_no_signature_covers_is_left_out():
    key = key_for("ES256")
    card = signed(key)
    merged = legacy.card_to_json(card) | {"url": "https://evil.test", "later": "member"}
    verified = verify_card(merged, public(key)).card
    del card.signatures[1:]
    assert verified == card

    # The official SDKs' form does not cover empty values, such as a way in with no credentials.
    sign = create_agent_card_signer(for_pyjwt(key, private=True), {"alg": "ES256", "kid": "theirs"})
    added = {"securityRequirements": [{}], "iconUrl": ""}
    theirs = MessageToDict(sign(ParseDict(CARD, AgentCard())))
    verified = verify_card(theirs | added, public(key)).card
    assert not verified.security_requirements
    assert not verified.HasField("icon_url")
    with pytest.raises(UntrustedCard):
        verify_card(codec.to_json(signed(key)) | added, public(key))


@pytest.mark.parametrize(
    "card", [CARD | {"later": [1.5]}, {"name": "Old", "url": URL, "skills": []}]
)
def test_a_card_signed_as_it_is_served_verifies(card):
    key = key_for("EdDSA")
    card = json.loads(json.dumps(card), parse_int=float)
    header = {"alg": "EdDSA", "kid": "theirs"}
    document = with_signature(card, rfc8785.dumps(card), header, key.private_key.sign)
    assert verify_card(document, public(key)).card.supported_interfaces[0].url == URL


@pytest.mark.parametrize("kid", [{}, {"kid": ""}])
def test_a_signature_with_no_kid_is_refused(kid):
    key, payload = key_for("EdDSA"), signing.canonical(CARD)
    document = with_signature(CARD, payload, {"alg": "EdDSA", **kid}, key.private_key.sign)
    with pytest.raises(UntrustedCard, match="no kid"):
        verify_card(document, public(key))
    document["signatures"] += codec.to_json(signed(key))["signatures"]
    assert verify_card(document, public(key)).key_id == key.kid


def test_only_a_trusted_key_used_as_it_is_meant_counts():
    key, other, payload = key_for("RS256"), key_for("EdDSA"), signing.canonical(CARD)
    secrets = (key.as_pem(), key.as_der(), json.dumps(key.as_dict()).encode())
    own_key = {"alg": "EdDSA", "kid": key.kid, "jwk": other.as_dict(), "jku": f"{URL}keys"}
    for header, sign in [
        ({"alg": "none", "kid": key.kid}, lambda _: b""),
        *(({"alg": "HS256"}, lambda m, s=s: hmac.digest(s, m, "sha256")) for s in secrets),
        (own_key, other.private_key.sign),
        ({"alg": ["RS256"]}, lambda _: b"x"),
        (["alg"], lambda _: b"x"),
    ]:
        with pytest.raises(UntrustedCard, match="no trusted key"):
            verify_card(with_signature(CARD, payload, header, sign), public(key))
    with pytest.raises(UntrustedCard, match="not signed"):
        verify_card(CARD, public(key))
    with pytest.raises(UntrustedCard, match="more than"):
        verify_card(codec.to_json(signed(*[other] * 9)), public(other))


values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.text(min_size=1), st.dictionaries(st.text(), values, max_size=3))
def test_any_card_survives_the_wire_and_both_verifiers(name, params):
    key = key_for("HS256")
    capabilities = {"extensions": [{"uri": "urn:any", "params": params}]}
    card = signed(key, card=CARD | {"name": name, "capabilities": capabilities})
    served = codec.dumps(legacy.card_to_json(card))
    verified = verify_card(codec.loads(served), [key]).card
    assert codec.to_json(verified)["capabilities"] == codec.to_json(card)["capabilities"]
    verifier = create_signature_verifier(lambda *_: for_pyjwt(key), ["HS256"])
    verifier(AgentCard.FromString(card.SerializeToString()))


@pytest.mark.parametrize("algorithm", ["ES256", "RS256", "EdDSA"])
def test_a_key_is_read_as_people_save_it(tmp_path, algorithm):
    key, path = key_for(algorithm), tmp_path / "key"
    pem, one = key.as_pem().decode(), json.dumps(key.as_dict(), indent=2)
    for saved in [
        one.encode("utf-16"),
        f'\ufeff\n{{"keys": [{one}]}}'.encode(),
        key.as_pem(private=True),
        f"The agent's key:\n{pem}".replace("\n", "\r\n    ").encode("utf-8-sig"),
    ]:
        path.write_bytes(saved)
        [read] = keys.load_keys(path)
        assert (read.kid, keys.algorithm_of(read)) == (key.kid, algorithm)


@pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")
def test_an_unusable_key_is_named(tmp_path):
    path, pem = tmp_path / "key", key_for("ES256").as_pem()
    for saved, problem in [
        (b"", "neither a JWK"),
        (b"a shared secret that is long enough to pass", "neither a JWK"),
        (b'{"keys": []}', "lists none"),
        (b'{"keys": 1}', "no usable key"),
        (b'{"kty": "EC"', "line 1"),
        (pem[:40] + pem[50:], "no usable key"),
        (key_for("ES256").as_pem(private=True, password="x"), "passphrase"),
        (jwk.RSAKey.generate_key(1024).as_pem(), "2048 bits"),
        (jwk.OKPKey.generate_key("X25519").as_pem(), "not for signatures"),
        (json.dumps({"kty": "oct", "k": encoded(b"short" * 4)}).encode(), "32 bytes"),
        (json.dumps({"kty": "oct", "k": encoded(pem)}).encode(), "must not be used"),
    ]:
        path.write_bytes(saved)
        with pytest.raises(SetupError, match=problem):
            keys.load_keys(path)
    for not_a_path in (pem.decode(), "https://cafe.test/jwks.json"):
        with pytest.raises(SetupError, match="path of a file"):
            keys.load_keys(not_a_path)
