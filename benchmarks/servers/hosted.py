"""The official SDK's executors, unchanged, for `a2ad serve`."""

from a2ad import Agent
from benchmarks.servers.executor import CARD, Executor

shout = Agent.from_executor(Executor("shout"), CARD)
tokens = Agent.from_executor(Executor("tokens"), CARD)
