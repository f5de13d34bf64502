"""The smallest agent: `a2ad serve examples/shout.py`."""

from a2ad import Agent, Run

agent = Agent("Shouter", "Repeats what it is told, loudly.")


@agent.skill
async def shout(run: Run) -> str:
    """Repeat the message in capitals."""
    return run.text.upper()
