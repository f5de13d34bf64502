"""A link of a chain: it passes its message on to NEXT or, at the end, does the work."""

import asyncio
import os
from pathlib import Path

from a2ad import Agent, Run

agent = Agent("Link", "One of a chain.")


def note(event):
    with Path("events.log").open("a") as log:
        print(event, file=log)


@agent.skill(durable=True)
async def work(run: Run) -> None:
    if following := os.environ.get("NEXT"):
        await run.delegate(following, run.text, stream=True)
        return
    await run.step("begin", note, f"began {run.text}")
    colour = await run.ask("Which colour?")
    async with run.artifact("paint.txt") as out:
        await out.write(f"{colour.text} ")
        try:
            while not Path(run.text).exists():
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            note(f"stopped {run.text}")
            raise
        await out.write(run.text)
