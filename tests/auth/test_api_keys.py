import hashlib
import json

import aiohttp
import pytest

from a2ad.core.errors import SetupError, Unauthenticated
from a2ad.service.auth.api_keys import read_api_keys
from tests.support.identity import bearer
from tests.support.processes import a2ad
from tests.support.wire import text_of

SECRET = "the secret of alice"
HASHED = f"sha256:{hashlib.sha256(SECRET.encode()).hexdigest()}"


async def test_a_key_comes_in_either_header(serve, dial, dialect, agent, key_file):
    server = await serve(agent, api_keys=key_file(f'alice = "{HASHED}"'))
    for headers in ({"x-api-key": SECRET}, bearer(SECRET), {"authorization": f"bearer  {SECRET}"}):
        wire = await dial(server, dialect, headers=headers)
        assert text_of(await wire.send()) == "key:alice"
    with pytest.raises(Unauthenticated):
        await (await dial(server, dialect, headers={"x-api-key": HASHED})).send()


@pytest.mark.parametrize("enabled", [True, False])
async def test_a_query_or_a_cookie_only_when_named(serve, agent, key_file, enabled):
    places = {"api_key_query": "key", "api_key_cookie": "session"} if enabled else {}
    server = await serve(agent, api_keys=key_file(), **places)
    cookie = {"Cookie": f'odd={{"a": 1}}; session="{SECRET}"; z=1'}
    async with aiohttp.ClientSession(server.url, headers={"A2A-Version": "1.0"}) as http:
        for way in ({"params": {"key": SECRET}}, {"headers": cookie}):
            async with http.get("/tasks", **way) as reply:
                assert reply.status == (200 if enabled else 401)
        async with http.get("/tasks", headers={"Origin": "https://evil.test", **cookie}) as reply:
            assert reply.status == 403
    schemes = [each.api_key_security_scheme for each in server.card().security_schemes.values()]
    assert {"query", "cookie"} <= {each.location for each in schemes} or not enabled


async def test_a_token_outranks_a_shared_key_even_when_bad(serve, dial, agent, key_file, issuer):
    server = await serve(agent, api_keys=key_file(), **issuer.settings)
    wire = await dial(server, headers={"x-api-key": SECRET, **issuer.headers("bob")})
    assert text_of(await wire.send()).endswith("#bob")
    for bad in (issuer.headers("bob", life=-1), bearer(issuer.token("bob")[3:])):
        wire.headers |= bad
        with pytest.raises(Unauthenticated):
            await wire.send()


@pytest.mark.parametrize(
    "saved",
    [
        f'\ufeff# Callers\r\n\r\nalice = "{SECRET}"\r\n',
        f'alice = "{SECRET}"\n'.encode("utf-16"),
        f"'alice'='  {SECRET} ' # padded",
        f'alice = "{HASHED.upper()}"',
        f'alice = ["the secret before it", "{SECRET}"]',
        f'[alice]\nkey = "{SECRET}"',
    ],
)
def test_a_file_is_read_as_people_save_it(key_file, saved):
    callers = read_api_keys(key_file(saved), exposed=True)
    assert callers[hashlib.sha256(SECRET.encode()).digest()].id == "key:alice"


@pytest.mark.parametrize("scopes", ['["a", "b"]', '"a b"', '"a, b"'])
def test_scopes_are_a_list_or_words(key_file, scopes):
    path = key_file(f'alice = {{ key = "{SECRET}", scopes = {scopes} }}')
    assert [caller.scopes for caller in read_api_keys(path, exposed=True).values()] == [{"a", "b"}]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ("", "names no caller"),
        (f"alice = {SECRET}", "line 1"),
        (f'alice = "{SECRET}"\nalice = "{SECRET}2"', "line 2"),
        (f'alice = "{SECRET}"\nbob = "{HASHED}"', "key:alice has the same secret"),
        (f'billing.prod = "{SECRET}"', 'write "name" = '),
        (f'[keys]\nalice = "{SECRET}"', 'write "name" = '),
        (f'alice = {{ key = "{SECRET}", scope = "a" }}', "scopes = "),
        ("alice = 12345678901234567", 'write "name" = '),
        ("alice = []", 'write "name" = '),
        ('alice = ""', "is empty"),
        (f'alice = "{SECRET}é"', "printable ASCII"),
        ('alice = "guessable"', "can be guessed"),
        (f'alice = "{HASHED[:-1]}"', "64 hex digits"),
        ('alice = "$2b$12$abcdefghijklmnopqrstuv"', "64 hex digits"),
        (f'"a\\u0000" = "{SECRET}"', "printable"),
        (b'caf\xe9 = "x"', "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_without_the_secret(key_file, saved, problem):
    with pytest.raises(SetupError, match=problem) as caught:
        read_api_keys(key_file(saved), exposed=True)
    assert SECRET not in str(caught.value)


def test_a_short_secret_on_loopback_gets_a_warning(key_file, caplog):
    assert read_api_keys(key_file('alice = "short"'), exposed=False)
    assert "can be guessed" in caplog.text


async def test_keygen_adds_a_hashed_key_that_works(serve, dial, agent, key_file):
    path = key_file(f'alice = "{SECRET}"')
    command = ("keygen", "api", 'Zoë "Z" 😀', "--scope", "pay", "--file", path)
    _, secret, _ = await a2ad(*command)
    assert secret.strip() not in path.read_text()
    wire = await dial(await serve(agent, api_keys=path), headers=bearer(secret.strip()))
    assert text_of(await wire.send()) == 'key:Zoë "Z" 😀 pay'

    before = path.read_text()
    code, out, error = await a2ad(*command)
    assert (code, out, path.read_text()) == (1, "", before)
    assert "already has" in error


async def test_keygen_keeps_a_signing_key_private_and_never_replaces_one(serve, agent, tmp_path):
    path = tmp_path / "card.jwk"
    _, public, _ = await a2ad("keygen", "signing", path, "--algorithm", "eddsa")
    assert path.stat().st_mode & 0o777 == 0o600
    assert json.loads(path.read_text())["d"] not in public
    assert (await serve(agent, signing_keys=path)).dispatcher.guard.jwks == json.loads(public)

    before = path.read_text()
    code, _, error = await a2ad("keygen", "signing", path)
    assert (code, path.read_text()) == (1, before)
    assert "File exists" in error
