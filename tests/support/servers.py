"""Servers in the test's own process."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from a2ad import Server
from a2ad.service.store.sqlite.file import claim_or_create
from tests.support.waiting import eventually


@cache
def _empty_store():
    with TemporaryDirectory() as folder:
        claim_or_create(path := Path(folder, "a2ad.db")).close()
        return path.read_bytes()


def copy_empty_store(location):
    """If a new SQLite store is to be made there. Migrating one is a sixth of a short test."""
    with suppress(OSError):
        if str(location).endswith(".db"):
            Path(location).touch(0o600, exist_ok=False)
            Path(location).write_bytes(_empty_store())


@asynccontextmanager
async def local_server(*agents, **settings):
    copy_empty_store(settings.get("store"))
    defaults = {"port": 0, "grpc_port": 0, "grace": 0, "audit_log": os.devnull}
    async with Server(*agents, **defaults | settings) as server:
        yield server


async def crash(server):
    """Stop without draining, which leaves the store as a kill would."""
    server.dispatcher.serving = False
    await server.halt()
    await server.stop()


async def begin_drain(server):
    """Returns, once the server drains, the task that ends when it has stopped."""
    stopping = asyncio.create_task(server.stop(grace=3600))
    await eventually(lambda: server.scheduler.draining)
    return stopping
