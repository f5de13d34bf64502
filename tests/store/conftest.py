import pytest

from a2ad.service.store.postgres import PostgresStore
from a2ad.service.store.sqlite import SqliteStore
from tests.store.kit import SKILLS, Heard


@pytest.fixture
async def join():
    """Opens a store as a node, with its listener as `.heard`, and closes it after the test."""
    nodes = []

    async def join(store, skills=SKILLS):
        await store.open(serving=True)
        nodes.append(store)
        store.heard = Heard()
        await store.join(skills, store.heard)
        return store

    yield join
    for store in nodes:
        await store.close()


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path):
    """Makes unopened stores on the same data."""
    if request.param == "sqlite":
        return lambda: SqliteStore(tmp_path / "a2ad.db")
    url = request.getfixturevalue("postgres_url")
    return lambda: PostgresStore(url)


@pytest.fixture
async def store(join, new_store):
    return await join(new_store())


@pytest.fixture
def restart(join, new_store):
    """Ends a node, with whatever it owns, and starts its successor."""

    async def restart(store, skills=SKILLS):
        await store.close()
        return await join(new_store(), skills)

    return restart
