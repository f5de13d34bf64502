"""A Microsoft Agent Framework agent with a scripted model. Its reply comes as a progress note."""

import agent_framework
from agent_framework import BaseChatClient, ChatResponse, Message
from agent_framework_a2a import A2AExecutor

from a2ad import Agent


class Scripted(BaseChatClient):
    async def _inner_get_response(self, *, messages, **options):
        return ChatResponse(messages=[Message("assistant", [messages[-1].text.upper()])])


executor = A2AExecutor(agent_framework.Agent(Scripted()))
agent = Agent.from_executor(executor, {"name": "Shouter", "description": "Shouts."})
