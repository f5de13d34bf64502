import time
from contextlib import suppress

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2ad.core.errors import SetupError, Unauthenticated, Unavailable
from a2ad.core.methods import GRPC
from a2ad.service.auth import certificates
from a2ad.service.auth.certificates import FORWARDED, forwarded_caller
from tests.support.certificates import Authority
from tests.support.wire import text_of

ALICE = "spiffe://test/ns/default/sa/alice"
FROM_ISTIO = f'By=spiffe://test/ns/default/sa/agent;Hash=ab12;Subject="";URI={ALICE}'


@pytest.fixture
def start(serve, dial, agent, authority, dialect):
    """Returns a function that says who the server takes a certificate's holder for."""

    async def start(**settings):
        server = await serve(agent, **authority.settings, tls_client_ca=authority.path, **settings)

        async def whoami(certificate, headers=None):
            dialing = authority.dialing(dialect, certificate)
            return text_of(await (await dial(server, dialect, headers=headers, **dialing)).send())

        return whoami

    return start


async def test_a_certificate_names_its_caller(start, authority):
    whoami = await start()
    assert await whoami(authority.issue(ALICE, "urn:x", subject="CN=x")) == f"cert:{ALICE}"
    assert await whoami(authority.issue(ALICE)) == f"cert:{ALICE}"
    assert await whoami(authority.issue(subject="CN=Zoë,O=A\\, B")) == "cert:CN=Zoë,O=A\\, B"
    assert await whoami(authority.issue(host="billing.test")) == "cert:dns:billing.test"
    with pytest.raises(Unauthenticated, match="one SPIFFE id"):
        await whoami(authority.issue(ALICE, f"{ALICE}2"))


async def test_no_foreign_or_expired_certificate_gets_in(start, authority, dialect, tmp_path):
    whoami = await start()
    with pytest.raises(Unavailable if dialect == GRPC else Unauthenticated):
        await whoami(None)
    for refused in (Authority(tmp_path).issue(ALICE), authority.issue(ALICE, life=-60)):
        with pytest.raises(Unavailable):
            await whoami(refused)


async def test_a_certificate_can_expire_after_its_handshake(start, authority, monkeypatch):
    whoami, later = await start(), time.time() + 7200
    monkeypatch.setattr(certificates, "time", type("Clock", (), {"time": lambda: later}))
    with pytest.raises(Unauthenticated, match="expired"):
        await whoami(authority.issue(ALICE))


async def test_a_bad_token_does_not_fall_back_on_the_certificate(start, authority, issuer):
    whoami, certificate = await start(**issuer.settings), authority.issue(ALICE)
    assert (await whoami(certificate, issuer.headers("bob"))).endswith("#bob")
    for headers in (issuer.headers(life=-1), {"authorization": "Bearer nonsense"}):
        with pytest.raises(Unauthenticated):
            await whoami(certificate, headers)


async def test_a_named_proxy_speaks_for_others_and_never_for_itself(start, authority):
    whoami, own = await start(trusted_proxies="127.0.0.0/8"), authority.issue(subject="CN=proxy")
    assert await whoami(own, {FORWARDED: FROM_ISTIO}) == f"mesh:{ALICE}"
    with pytest.raises(Unauthenticated):
        await whoami(own)


async def test_nobody_else_may_forward_an_identity(serve, dial, dialect, agent):
    server = await serve(agent, trusted_proxies="127.0.0.6, ::1")
    with pytest.raises(Unauthenticated):
        await (await dial(server, dialect, headers={FORWARDED: FROM_ISTIO})).send()


async def test_of_two_header_lines_the_last_is_the_proxys(serve, agent):
    server = await serve(agent, trusted_proxies="127.0.0.1")
    lines = [("A2A-Version", "1.0"), (FORWARDED, "URI=spiffe://test/root"), (FORWARDED, FROM_ISTIO)]
    body = {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}}
    async with aiohttp.request("POST", f"{server.url}/message:send", headers=lines, json=body) as r:
        assert f"mesh:{ALICE}" in await r.text()


@pytest.mark.parametrize(
    ("header", "name"),
    [
        (FROM_ISTIO, ALICE),
        (f"URI=spiffe://test/first, {FROM_ISTIO}", ALICE),
        (f'uri="{ALICE}";URI=https://other.test;DNS=a;DNS=b', ALICE),
        (
            'Hash=1;Subject="CN=a\\,b;URI=spiffe://x,O=\\"c\\"";URI=',
            'CN=a\\,b;URI=spiffe://x,O="c"',
        ),
        (f"{FROM_ISTIO},Hash=1", None),
        (f"{FROM_ISTIO},", None),
        (f"{FROM_ISTIO};URI={ALICE}2", None),
        ('Subject="CN=a";Subject="CN=b"', None),
        ('Subject="CN=open', None),
        ("URI=spiffe://test/\0", None),
        ("", None),
    ],
)
def test_forwarded_headers(header, name):
    if name:
        assert forwarded_caller(header).id == f"mesh:{name}"
    else:
        with pytest.raises(Unauthenticated):
            forwarded_caller(header)


PIECES = ["URI=", "Subject=", "By=", "DNS=", "spiffe://test/root", *'",;\\= \0\n', '\\"', "\udc80"]
hostile = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)


@given(hostile)
def test_any_header_gives_a_storable_id_or_a_refusal(header):
    with suppress(Unauthenticated):
        caller = forwarded_caller(header)
        assert caller.id.startswith("mesh:")
        assert b"\0" not in caller.id.encode()


@given(hostile, hostile)
def test_nothing_a_caller_sends_or_is_named_displaces_the_proxys_word(sent, common_name):
    # RFC 2253 escapes these in a subject, and the proxy puts that in quotes.
    escaped = "".join(f"\\{c}" if c in ',+"\\<>;' else c for c in common_name)
    own = f'By=spiffe://test/agent;Hash=ab12;Subject="CN={escaped}";URI={ALICE}'
    assert forwarded_caller(own).id == f"mesh:{ALICE}"
    with suppress(Unauthenticated):
        assert forwarded_caller(f"{sent},{own}").id == f"mesh:{ALICE}"


async def test_one_file_may_hold_the_key_and_the_chain(serve, dial, binding, agent, authority):
    both = authority.path.with_name("both.pem")
    text = "".join(path.read_text() for path in authority.settings.values())
    both.write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode())
    server = await serve(agent, tls_cert=both)
    wire = await dial(server, binding, **authority.dialing(binding))
    assert text_of(await wire.send()) == "anonymous"
    assert server.card().supported_interfaces[1].url.startswith("https://")


async def test_wrong_tls_files_are_named(serve, agent, authority, tmp_path):
    for wrong, problem in [
        ({"tls_key": authority.issue(ALICE)}, "is not the key of"),
        ({"tls_key": None}, "its unencrypted key"),
        ({"tls_cert": tmp_path / "absent.pem"}, "cannot read .*absent.pem"),
        ({"tls_client_ca": authority.settings["tls_key"]}, "holds no PEM certificate"),
    ]:
        with pytest.raises(SetupError, match=problem):
            await serve(agent, **authority.settings | wrong)
