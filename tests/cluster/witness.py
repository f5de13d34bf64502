"""An agent whose skills note what they do in a ledger, a file that outlives their process.

A message's text is its key in the ledger. Its metadata may set `chunks`, `pause` and `gate`.
"""

import asyncio
import json
import os
import secrets
import signal
from pathlib import Path

from a2ad import Agent, InputRequired, Run

agent = Agent("Witness", "Notes what it does.")


def note(key, what, value=None):
    with Path("ledger").open("a") as ledger:
        ledger.write(json.dumps([key, what, value, os.getpid()]) + "\n")


def option(run, name, default=0):
    return run.message.metadata[name] if name in run.message.metadata else default  # noqa: SIM401


async def pass_gate(run):
    """Wait, in silence, until the test makes the file that the message names."""
    while (gate := option(run, "gate")) and not Path(gate).exists():
        await asyncio.sleep(0.01)


async def write_chunks(run, name):
    async with run.artifact(name) as out:
        for number in range(int(option(run, "chunks", 1))):
            await out.write(f"{name}{number} ")
            await asyncio.sleep(option(run, "pause"))


@agent.skill(default=True)
async def plain(run: Run) -> None:
    """Stream some chunks."""
    note(run.text, "called")
    try:
        await pass_gate(run)
    except asyncio.CancelledError:
        note(run.text, "stopped")
        raise
    await write_chunks(run, "a")
    note(run.text, "finished")


@agent.skill
async def talk(run: Run) -> None:
    """Write an artifact for each message, and ask for another until one ends in a full stop."""
    note(run.text, "called")
    await pass_gate(run)
    await write_chunks(run, run.text)
    if not run.text.endswith("."):
        raise InputRequired("And then?")


async def draw(run, name):
    """A recorded step whose result is different each time that it runs."""

    async def roll():
        note(run.text, f"ran {name}")
        await asyncio.sleep(option(run, "pause"))
        return secrets.token_hex(4)

    note(run.text, f"recorded {name}", await run.step(name, roll))


@agent.skill(durable=True)
async def durable(run: Run) -> None:
    """Take steps, with chunks between them."""
    await draw(run, "first")
    await pass_gate(run)
    await write_chunks(run, "a")
    await draw(run, "second")


@agent.skill(durable=True)
async def interview(run: Run) -> str:
    """Take steps, with a question between them."""
    await draw(run, "first")
    await write_chunks(run, "a")
    answer = await run.ask("And then?")
    await draw(run, "second")
    return answer.text


@agent.skill(durable=True)
async def poison(run: Run) -> None:
    """Kill the process."""
    note(run.text, "called")
    os.kill(os.getpid(), signal.SIGKILL)
