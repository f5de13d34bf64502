import asyncio
import base64
import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import given
from hypothesis import strategies as st

from a2ad.core import keys
from a2ad.core.errors import SetupError, Unauthenticated, Unavailable
from a2ad.service.auth import issuer as issuer_keys
from a2ad.service.auth import rotation, tokens
from tests.core.fuzzing import drawn
from tests.support.identity import AUDIENCE, IdentityProvider, IssuerKey, bearer
from tests.support.json_strategies import damaged
from tests.support.waiting import eventually
from tests.support.wire import text_of


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(issuer_keys, "_PAUSE_SECONDS", 0.05)


@pytest.fixture
def start(serve, dial, agent, issuer):
    """Returns a function that says who the server takes a token's bearer for."""

    async def start(**settings):
        wire = await dial(await serve(agent, **issuer.settings | settings))

        async def whoami(token):
            wire.headers |= bearer(token)
            return text_of(await wire.send())

        return whoami

    return start


def encoded(part):
    raw = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


@pytest.mark.parametrize("algorithm", ["RS256", "ES256", "EdDSA"])
async def test_a_token_names_its_caller_and_scopes(start, issuer, algorithm):
    issuer.keys = [IssuerKey(algorithm)]
    whoami = await start()
    alice = f"jwt:{issuer.url}#alice"
    assert await whoami(issuer.token(scope="b a")) == f"{alice} a b"
    assert await whoami(issuer.token(scp=["c"], aud=["other", AUDIENCE])) == f"{alice} c"
    assert await whoami(issuer.token(iss=f"{issuer.url}/", nbf=time.time() + 20)) == alice
    assert await whoami(issuer.token(header={"typ": "at+jwt", "nonce": "n" * 900})) == alice


async def test_other_claims_can_be_chosen(start, issuer):
    whoami = await start(jwt_caller_claim="azp", jwt_scope_claims="roles")
    token = issuer.token(azp="billing", roles=["pay"], scope="ignored")
    assert await whoami(token) == f"jwt:{issuer.url}#billing pay"


async def test_each_fault_of_a_token_is_named(start, issuer):
    whoami = await start()
    for claims, problem in [
        ({"life": -1}, "has expired"),
        ({"exp": None}, "no valid expiry"),
        ({"exp": "never"}, "no valid expiry"),
        ({"exp": float("inf")}, "malformed"),
        ({"nbf": time.time() + 600}, "not valid yet"),
        ({"aud": None}, "another audience"),
        ({"aud": f"{AUDIENCE}.evil"}, "another audience"),
        ({"iss": f"{issuer.url}/other"}, "another issuer"),
        ({"sub": None}, "no sub claim"),
        ({"sub": ["alice"]}, "no sub claim"),
        ({"sub": "a\0b"}, "printable"),
        ({"sub": "a" * 1024}, "printable"),
        ({"sub": "\ud800"}, "malformed"),
        ({"key": IssuerKey()}, "not signed by its issuer"),
        ({"header": {"crit": ["new"], "new": 1}}, "not signed by its issuer"),
    ]:
        with pytest.raises(Unauthenticated, match=problem):
            await whoami(issuer.token(**claims))


async def test_algorithms_are_pinned(start, issuer):
    whoami = await start(jwt_algorithms="rs256")
    public = issuer.keys[0].private.public_key()
    pem = public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    unsigned = f"{encoded({'alg': 'none'})}.{encoded(issuer.claims())}."
    body = f"{encoded({'alg': 'HS256', 'kid': issuer.keys[0].id})}.{encoded(issuer.claims())}"
    confused = f"{body}.{encoded(hmac.digest(pem, body.encode(), 'sha256'))}"
    for token in (unsigned, confused, issuer.token()):
        with pytest.raises(Unauthenticated, match="not signed with RS256"):
            await whoami(token)


async def test_a_token_cannot_bring_its_own_key(start, issuer):
    whoami = await start()
    async with IdentityProvider() as other:
        header = {"jwk": other.keys[0].jwk, "jku": f"{other.url}/keys"}
        with pytest.raises(Unauthenticated):
            await whoami(issuer.token(key=other.keys[0], header=header))
        assert other.key_readings == 0


@given(
    st.lists(
        st.binary()
        | st.dictionaries(
            st.sampled_from(["alg", "crit", "b64", "kid"]),
            st.none() | st.text() | st.lists(st.integers() | st.text()),
        )
        | st.lists(st.just("alg")),
        max_size=4,
    )
)
def test_no_malformed_token_is_signed(parts):
    unpacked = keys.unpack(".".join(map(encoded, parts)))
    assert unpacked is None or keys.signer_of(unpacked, [keys.generate("ES256")]) is None


async def test_a_remembered_token_is_checked_once_and_still_expires(start, issuer, monkeypatch):
    monkeypatch.setattr(tokens, "_REMEMBERED", 2)
    whoami = await start()
    checks, signer_of = [], keys.signer_of
    monkeypatch.setattr(keys, "signer_of", lambda *given: checks.append(1) or signer_of(*given))
    first, *others = [issuer.token(name, life=600) for name in "abc"]
    for token in (first, first, *others, first):
        await whoami(token)
    assert len(checks) == 4

    later = time.time() + 601
    monkeypatch.setattr(tokens, "time", type("Clock", (), {"time": lambda: later}))
    with pytest.raises(Unauthenticated, match="expired"):
        await whoami(first)


async def test_rotation_admits_the_new_key_and_retires_the_old(start, issuer):
    whoami = await start()
    old = issuer.token()
    await whoami(old)
    issuer.keys = [IssuerKey()]
    assert "alice" in await whoami(issuer.token())
    with pytest.raises(Unauthenticated):
        await whoami(old)


async def test_a_withdrawn_key_is_noticed_unprompted(start, issuer):
    whoami = await start(jwt_keys_refresh=1)
    old = issuer.token()
    await whoami(old)
    issuer.keys = [IssuerKey()]

    async def refused():
        [result] = await asyncio.gather(whoami(old), return_exceptions=True)
        return isinstance(result, Unauthenticated)

    await eventually(refused)


async def test_unknown_keys_share_readings(start, issuer, monkeypatch):
    monkeypatch.setattr(issuer_keys, "_PAUSE_SECONDS", 0.5)
    whoami = await start()
    forged = [issuer.token(key=IssuerKey()) for _ in range(50)]
    results = await asyncio.gather(*map(whoami, forged), return_exceptions=True)
    assert {type(result) for result in results} == {Unauthenticated}
    assert issuer.key_readings < 10


async def test_an_outage_of_the_issuer_is_no_fault_of_the_callers(start, issuer):
    issuer.status = 503
    whoami = await start()
    with pytest.raises(Unavailable):
        await whoami(issuer.token())
    issuer.status = 200
    await whoami(issuer.token())

    issuer.status = 503
    with pytest.raises(Unavailable):
        await whoami(issuer.token(key=IssuerKey()))
    assert "bob" in await whoami(issuer.token("bob"))


async def test_keys_may_be_named_instead_of_discovered(start, issuer, tmp_path):
    file = tmp_path / "issuer.json"
    file.write_text(json.dumps({"keys": [issuer.keys[0].jwk]}))
    whoami = await start(jwt_issuer="urn:issuer", jwt_keys=str(file))
    assert await whoami(issuer.token(iss="urn:issuer")) == "jwt:urn:issuer#alice"


@pytest.mark.parametrize("noticed", ["by looking", "on SIGHUP", "by a token"])
async def test_a_file_of_keys_is_read_again(
    serve, dial, agent, issuer, tmp_path, monkeypatch, noticed
):
    monkeypatch.setattr(rotation, "LOOK_SECONDS", 0.01 if noticed == "by looking" else 3600)
    (file := tmp_path / "issuer.json").write_text(json.dumps({"keys": [issuer.keys[0].jwk]}))
    server = await serve(agent, **issuer.settings, jwt_keys=str(file))
    key = IssuerKey()
    old, new = [await dial(server, headers=bearer(issuer.token(key=k))) for k in (None, key)]
    await old.send()

    file.write_text("half a file")
    server.reload()
    await old.send()

    file.write_text(json.dumps({"keys": [key.jwk]}))
    if noticed == "by looking":
        before = server.dispatcher.guard.rotation.count
        await eventually(lambda: server.dispatcher.guard.rotation.count > before)
    elif noticed == "on SIGHUP":
        server.reload()
    else:
        await new.send()
    with pytest.raises(Unauthenticated, match="not signed by its issuer"):
        await old.send()
    await new.send()


async def test_an_issuer_behind_a_private_authority(start, authority):
    async with IdentityProvider(ssl=authority.server_context()) as issuer:
        with pytest.raises(SetupError, match=r"not trusted.*--jwt-ca"):
            await start(**issuer.settings)
        whoami = await start(**issuer.settings, jwt_ca=authority.path)
        assert "alice" in await whoami(issuer.token())


async def test_a_wrong_issuer_stops_the_server_from_starting(start, issuer):
    for wrong, problem in [
        (f"{issuer.url}/realm", "status 404"),
        (issuer.url.replace("127.0.0.1", "localhost"), "calls itself"),
        (issuer.url.replace("http", "ftp"), "https URL"),
    ]:
        with pytest.raises(SetupError, match=problem):
            await start(jwt_issuer=wrong)


def test_keys_never_come_in_clear_text_from_beyond_loopback():
    with pytest.raises(SetupError, match="https URL"):
        issuer_keys._private_url("http://issuer.test/keys")


async def test_any_signed_claims_name_a_caller_or_are_refused(start, issuer):
    whoami, key = await start(jwt_scope_claims="scope,realm.roles"), issuer.keys[0]
    kinds = {"typ": "Bearer", "token_use": "access", "client_id": AUDIENCE, "events": None}
    sound = issuer.claims("spiffe://test/a", nbf=0, scope="a b", realm={"roles": ["c"]}) | kinds
    for claims in drawn(damaged(sound), 60):
        payload = json.dumps(claims).encode()
        token = jwt.api_jws.encode(payload, key.signer, key.algorithm, {"kid": key.id})
        try:
            assert await whoami(token)
        except Unauthenticated as refusal:
            assert refusal.message.startswith(("The token ", "A caller's id "))
        else:
            assert claims["iss"] == sound["iss"] and claims["exp"] > time.time()
