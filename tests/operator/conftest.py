import asyncio

import pytest
import typer

from a2ad.cli.dead_letters import dead_letters
from a2ad.cli.upkeep import backup, purge
from tests.support.push_fixtures import agent, hook, names, receiver, start, store, two_callers

__all__ = ["agent", "hook", "names", "receiver", "start", "store", "two_callers"]


@pytest.fixture
def command(store, capsys):
    """`await command("purge", ...)` returns what it prints.

    It has connections of its own to the store, but saves the half second that a process takes.
    """
    app = typer.Typer()
    for function in (dead_letters, purge, backup):
        app.command()(function)

    async def run(name, *arguments):
        capsys.readouterr()
        line = [name, "--store", store, *map(str, arguments)]
        await asyncio.to_thread(app, line, standalone_mode=False)
        return capsys.readouterr().out

    return run
