"""PostgreSQL leases that run out when a test says so, and not when the machine stalls."""

import asyncio

import asyncpg

from a2ad.service.store.postgres import schema

LEASE = 60
LONG_LEASE = f"--lease={LEASE}"
QUICK_BEATS = 10 * LEASE
"""As `BEATS_PER_LEASE`, it makes a node renew and reap ten times a second."""
MANUAL_LEASE = 3600
"""A node with this lease beats only when the test calls `beat`."""

_EXPIRE = """
    UPDATE a2ad.nodes SET lease_ms = 0 WHERE id = coalesce((SELECT min(owner) FROM a2ad.tasks), id)
"""


async def expire_lease(store):
    """Of the node that owns tasks, or else the only one. The next beat of another reaps it."""
    if store.startswith("postgres"):
        connection = await asyncpg.connect(store)
        assert await connection.execute(_EXPIRE) == "UPDATE 1"
        await connection.close()


async def beat(node):
    """Have it renew its lease, reap the dead and release their work."""
    lease = node._session.lease
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(lease._beat(), lease._alarm._loop))


def shorten_wait_for(node, monkeypatch):
    """Whoever needs the store alone gives up on this node at once, and not after a whole lease."""
    remove_dead_nodes = schema.remove_dead_nodes

    async def look(connection):
        if node.lease_holds():
            await beat(node)  # The wait must not keep it from renewing.
        return await remove_dead_nodes(connection) and 0.001

    monkeypatch.setattr(schema, "remove_dead_nodes", look)
