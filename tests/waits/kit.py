"""Marks and small helpers for the tests of waiting, retrying and undoing."""

import json

import aiohttp
import pytest

from a2ad.core.lifecycle import COMPLETED
from tests.support.waiting import eventually
from tests.support.wire import text_of

also_replayed = pytest.mark.parametrize("replay", [False, True], ids=["live", "replayed"])


async def request(method, url, **options):
    async with aiohttp.request(method, url, **options) as response:
        return response.status, await response.text()


async def post(url, body="yes", **options):
    return (await request("POST", url, json=body, **options))[0]


async def result(wire, task):
    """The text of a task that must complete."""
    task = await wire.at_rest(task)
    assert task.status.state == COMPLETED, task.status
    return text_of(task)


async def failure(wire, task):
    """The last line of what the operator is told about a task that must fail."""
    await wire.at_rest(task)
    return (await wire.server.store.upkeep.failure(task.id)).detail.strip().splitlines()[-1]


async def suspended(wire, task):
    """Wait until the task has left the server's memory."""
    await wire.advance(0)
    await eventually(lambda: not wire.server.scheduler.execution_of(task.id))


async def held(wire, task):
    """Wait until the task is held, and return the cause."""
    return (await eventually(lambda: wire.server.store.upkeep.failure(task.id))).cause


async def owes_nothing(store, task):
    async def has_no_operations():
        return not await store.operations(task.id, owed=True)

    await eventually(has_no_operations)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
