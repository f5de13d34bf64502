"""URLs and variables that psql takes: each works, or is refused by name."""

import asyncio
import socket
from urllib.parse import parse_qs, quote

import pytest
from hypothesis import given

from a2ad.core.errors import SetupError
from a2ad.service.store.postgres import PostgresStore
from a2ad.service.store.postgres.address import Address
from a2ad.service.store.postgres.database import Route
from tests.store.test_postgres_setup import refusal
from tests.support.certificates import Authority
from tests.support.json_strategies import made_of, quick
from tests.support.postgres import USER, Postgres
from tests.support.waiting import TIMEOUT, eventually, skip

IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


async def ask(url, query):
    connection = await (await Route.find(Address(url))).connect()
    try:
        return await connection.fetchval(query)
    finally:
        connection.terminate()


@pytest.mark.parametrize(
    "parameters",
    [
        "connect_timeout=10&gssencmode=disable&channel_binding=prefer",
        "connect_timeout=0&gssencmode=prefer&channel_binding=disable&sslcompression=0&sslsni=1",
        "keepalives=0&target_session_attrs=any&client_encoding=LATIN1&application_name=mine",
        "hostaddr=127.0.0.1&fallback_application_name=mine&sslmode=prefer",
    ],
)
async def test_what_psql_takes_works(postgres, parameters):
    url = f"{postgres.url('postgres')}?{parameters}"
    assert postgres.sql(url, "SELECT 1") == "1"
    assert await ask(url, "SELECT current_setting('application_name') || '☃'") == "a2ad☃"


async def test_a_url_may_be_all_parameters_and_a_plus_is_no_space(postgres, closed_port):
    url = (
        f"postgresql://?host=127.0.0.1,127.0.0.1&port={closed_port},{postgres.port}&user={USER}"
        f"&password={postgres.password}&dbname=postgres&options=-c%20my.sum%3D1+1"
    )
    assert await ask(url, "SHOW my.sum") == postgres.sql(url, "SHOW my.sum") == "1+1"


async def test_keepalives_reach_the_socket(postgres):
    url = f"{postgres.url('postgres')}?keepalives=1&keepalives_interval=7&keepalives_count=4"
    connection = await (await Route.find(Address(f"{url}&keepalives_idle=30"))).connect()
    option = connection._transport.get_extra_info("socket").getsockopt
    assert option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7
    assert option(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 4
    connection.terminate()


async def test_connect_timeout_is_for_each_host(postgres):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts = f"@127.0.0.1:{mute.getsockname()[1]},"
        url = postgres.url("postgres").replace("@", hosts) + f"?connect_timeout={TIMEOUT}"
        asking = asyncio.create_task(ask(url, "SELECT inet_server_port()"))
        with (await asyncio.to_thread(mute.accept))[0]:
            skip()
            assert await asking == postgres.port


@pytest.mark.parametrize(
    "demand",
    [
        "channel_binding=require",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "target_session_attrs=standby",
        "connect_timeout=soon",
        "sslrootcert=system&sslmode=require",
        "sslrootcert=/no/such.crt&sslmode=verify-full",
    ],
)
async def test_a_demand_that_cannot_be_met_is_refused_by_name(postgres, demand):
    assert demand.partition("&")[0] in await refusal(f"{postgres.url('postgres')}?{demand}")


async def test_demands_in_variables_and_services_count_too(postgres, monkeypatch, tmp_path):
    url = postgres.url("postgres")
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    assert "channel_binding=require" in await refusal(url)
    assert await ask(f"{url}?channel_binding=prefer", "SELECT 1") == 1

    (tmp_path / "services").write_text("[strict]\nchannel_binding=disable\ngssencmode=require\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    assert "gssencmode=require" in await refusal(f"{url}?service=strict")
    assert "service 'other'" in await refusal(f"{url}?service=other")


async def test_tls_is_verified_and_its_errors_say_so(tmp_path, monkeypatch):
    authority, stranger = Authority(tmp_path), Authority(tmp_path)
    with Postgres() as postgres:
        url = postgres.url("postgres")
        assert "rejected SSL" in await refusal(f"{url}?sslmode=require")
        cert, key = (postgres.keep(n, path.read_bytes()) for n, path in authority.settings.items())
        postgres.configure(ssl_cert_file=cert, ssl_key_file=key, ssl="on")
        await eventually(lambda: ask(url, IS_ENCRYPTED))

        named = f"{url}?sslmode=verify-full&sslrootcert="
        assert await ask(named + quote(str(authority.path)), IS_ENCRYPTED)
        assert "TLS failed" in await refusal(named + quote(str(stranger.path)))
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
        assert await ask(f"{url}?sslrootcert=system", IS_ENCRYPTED)
        monkeypatch.setenv("SSL_CERT_FILE", str(stranger.path))
        assert "TLS failed" in await refusal(f"{url}?sslrootcert=system")


async def test_a_missing_right_is_named(join, postgres, postgres_url):
    await join(PostgresStore(postgres_url))
    postgres.sql(
        postgres_url,
        """
        CREATE ROLE guest LOGIN PASSWORD 'guest'; GRANT USAGE ON SCHEMA a2ad TO guest;
        GRANT ALL ON ALL TABLES IN SCHEMA a2ad TO guest; REVOKE INSERT ON a2ad.segments FROM guest
        """,
    )
    url = "postgres://guest:guest@" + postgres_url.rpartition("@")[2]
    assert "lacks the right to INSERT on a2ad.segments" in await refusal(url)


NAMES = made_of(*"a:/?#[]@%&=+, é", "%41").filter(bool)
PASSWORDS = made_of(*":/?#[]@%&=,1", "/?a=")
PIECES = made_of(
    *":/?#[]@%&=,\n1²",
    *["host", "::1", "65536", "%ff", "%00", "%2F", "?port=", "?host=", "?hostaddr="],
    *["?connect_timeout=", "?keepalives_idle=", "?service=", "?sslrootcert=", "?sslmode="],
)


@quick(50)
@given(NAMES, NAMES, NAMES)
def test_what_is_percent_encoded_reaches_the_driver_as_it_was(user, password, dbname):
    given = {"user": user, "password": password, "dbname": dbname}
    url = "postgres://{user}:{password}@host/{dbname}"
    [passed] = Address(url.format_map({k: quote(v, safe="") for k, v in given.items()})).urls
    read = parse_qs(passed.partition("?")[2])
    assert {name: read[name][0] for name in given} == given


@quick(150)
@given(PASSWORDS, PASSWORDS, PIECES)
def test_any_url_is_read_or_refused_and_never_shows_its_password(before, after, rest):
    """Even a password that should have been percent-encoded."""
    try:
        address = Address(f"postgresql://user:{before}hunter2{after}@host{rest}")
        shown = f"{address} {address.unreadable_file()}"
    except SetupError as error:
        shown = str(error)
    assert "hunter2" not in shown
