import asyncio

import pytest

from tests.cluster.ledger import WITNESS, Ledger
from tests.support.push_fixtures import hook, receiver  # noqa: F401


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def replicas(spawn):
    """`a, b = await replicas(2, *flags)`: real processes, started together on one database."""
    return lambda count, *flags, agent=WITNESS, **options: asyncio.gather(
        *(spawn(agent, *flags, **options) for _ in range(count))
    )
