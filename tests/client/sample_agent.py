"""The agent that the client's tests call. tests/interop/servers has it on the official SDKs."""

import asyncio
from pathlib import Path

from a2ad import Agent, Failed, Run

agent = Agent("Sample", "Does small things.")


@agent.skill(default=True, input_modes=["*/*"], output_modes=["*/*"])
async def echo(run: Run) -> None:
    """Return the message's parts."""
    async with run.artifact("echo") as out:
        await out.write(list(run.message.parts))


@agent.skill(durable=True)
async def count(run: Run) -> None:
    """Count up to a number, a chunk at a time."""
    async with run.artifact("numbers") as out:
        for n in range(int(run.text)):
            await out.write(f"{n} ")
            await asyncio.sleep(run.data["pause"] if run.data else 0.002)


@agent.skill(durable=True)
async def stall(run: Run) -> None:
    """Count to 5,000, but get stuck halfway unless the file named exists."""
    second_life = Path(run.text).exists()
    async with run.artifact("numbers") as out:
        for n in range(5000):
            await out.write(f"{n} ")
            await asyncio.sleep(0 if second_life or n < 2500 else 1000)


@agent.skill(durable=True)
async def greet(run: Run) -> str:
    """Ask for a name."""
    async with run.artifact("preamble") as out:
        await out.write("One moment")
    return f"Hello, {(await run.ask('Your name?')).text}"


@agent.skill
async def fail(run: Run) -> None:
    """Fail for the reason given."""
    raise Failed(run.text)


@agent.skill
async def crash(run: Run) -> None:
    """Raise an exception."""
    raise RuntimeError(run.text)


@agent.skill
async def hang(run: Run) -> None:
    """Work until canceled."""
    await asyncio.Event().wait()


@agent.skill(task=False)
async def direct(run: Run) -> str:
    """Reply at once, in capitals."""
    return run.text.upper()
