"""Opening a PostgreSQL store, and refusing to."""

import asyncio
import traceback

import pytest

from a2ad.core.errors import SetupError
from a2ad.service.store.postgres import PostgresStore, schema
from tests.store.kit import add
from tests.support.leases import MANUAL_LEASE, shorten_wait_for

RELATIONS = "SELECT relname FROM pg_class WHERE relnamespace = 'a2ad'::regnamespace ORDER BY 1"


async def refusal(url):
    """All that a crash report would show of the error."""
    with pytest.raises(SetupError) as caught:
        await PostgresStore(url).open(serving=True)
    assert "\n" not in str(caught.value)
    return "".join(traceback.format_exception(caught.value))


async def test_replicas_that_start_together_migrate_once(join, postgres_url):
    nodes = await asyncio.gather(*(join(PostgresStore(postgres_url)) for _ in range(5)))
    row = await add(nodes[0])
    assert await nodes[-1].row(row.id) == row


async def test_a_migration_runs_once_and_never_beside_an_older_replica(
    join, leave, postgres_url, monkeypatch, tmp_path
):
    old = await join(PostgresStore(postgres_url, lease=MANUAL_LEASE))
    shorten_wait_for(old, monkeypatch)
    row = await add(old, owned=False)
    (tmp_path / "2.sql").write_text("UPDATE a2ad.tasks SET size = size + 1")
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, (tmp_path / "2.sql",)])
    assert "replicas of an older a2ad" in await refusal(postgres_url)
    assert await old.row(row.id) == row

    await leave(old)
    new, _ = await asyncio.gather(*(join(PostgresStore(postgres_url)) for _ in range(2)))
    assert await new.row(row.id) == row._replace(size=1)


async def test_a_newer_schema_is_refused(join, postgres, postgres_url):
    await join(PostgresStore(postgres_url))
    postgres.sql(postgres_url, "UPDATE a2ad.version SET number = 99")
    assert "upgrade a2ad" in await refusal(postgres_url)
    assert postgres.sql(postgres_url, "TABLE a2ad.version") == "99"


async def test_a_foreign_schema_is_refused_untouched(postgres, postgres_url):
    postgres.sql(postgres_url, "CREATE SCHEMA a2ad; CREATE TABLE a2ad.version (number int)")
    assert "did not make" in await refusal(postgres_url)
    assert postgres.sql(postgres_url, RELATIONS) == "version"


async def test_a_role_needs_only_an_empty_schema_of_its_own(join, postgres, postgres_url):
    postgres.sql(postgres_url, "CREATE ROLE modest LOGIN PASSWORD 'p@ss'; CREATE TABLE tasks ()")
    url = "postgres://modest:p@ss@" + postgres_url.rpartition("@")[2]
    assert "permission denied" in await refusal(url)
    postgres.sql(postgres_url, "CREATE SCHEMA a2ad AUTHORIZATION modest")
    await add(await join(PostgresStore(f" {url}\n")))


async def test_a_database_that_cannot_hold_every_text_is_refused(postgres):
    assert "'UTF8'" in await refusal(postgres.new_database("ENCODING LATIN1 TEMPLATE template0"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://a2ad:{secret}@127.0.0.1:{port}/postgres", "authentication failed"),
        ("postgresql://a2ad@127.0.0.1:{port}/postgres?password={secret}", "authentication failed"),
        ("postgresql://a2ad:{secret}@127.0.0.1:{closed}/x", "cannot connect to PostgreSQL at 127"),
        ("postgresql://a2ad:1/{secret}@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgresql://a2ad:{secret}#@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgresql://a2ad:{secret}?@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgresql://a2ad:[{secret}@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgresql://a2ad:{secret}@127.0.0.1:port/x", "malformed"),
    ],
)
async def test_errors_name_the_cause_and_never_the_password(postgres, closed_port, url, cause):
    secret = "hunter2"
    shown = await refusal(url.format(secret=secret, port=postgres.port, closed=closed_port))
    assert cause in shown
    assert secret not in shown
