"""A Google ADK agent, served through ADK's own executor and card:

    pip install 'google-adk[a2a]'
    GOOGLE_API_KEY=... a2ad serve examples/adk_dice.py

Only the last statement is a2ad's.
"""

import os
import random

from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_card_builder import AgentCardBuilder
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner

from a2ad import Agent


def roll_die(sides: int) -> int:
    """Roll one die with this many sides."""
    return random.randint(1, sides)


root_agent = LlmAgent(
    name="dice",
    description="Rolls dice.",
    model=os.environ.get("ADK_MODEL", "gemini-2.5-flash"),
    instruction="Roll dice with the tool, and say what came up.",
    tools=[roll_die],
)

agent = Agent.from_executor(
    A2aAgentExecutor(runner=InMemoryRunner(root_agent)), AgentCardBuilder(agent=root_agent).build()
)
