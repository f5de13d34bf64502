"""A Strands agent with a scripted model, hosted through Strands' own executor and card."""

import strands
from strands.models import Model
from strands.multiagent.a2a import A2AServer

from a2ad import Agent


class Scripted(Model):
    def update_config(self, **config): ...
    def structured_output(self, *args, **kwargs): ...

    def get_config(self):
        return {}

    async def stream(self, messages, *args, **kwargs):
        last = messages[-1]["content"][0]
        yield {"messageStart": {"role": "assistant"}}
        if result := last.get("toolResult"):
            asked = sum(m["role"] == "user" and "text" in m["content"][0] for m in messages)
            for word in ("Roll ", f"{asked} is ", result["content"][0]["text"]):
                yield {"contentBlockDelta": {"delta": {"text": word}}}
        else:
            use = {"name": "refund" if last["text"] == "Refund" else "roll_die", "toolUseId": "1"}
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if result else "tool_use"}}


@strands.tool
def roll_die() -> int:
    """Roll a die with one side."""
    return 1


@strands.tool(context=True)
def refund(tool_context) -> str:
    """Refund an order, once that is approved."""
    return tool_context.interrupt("approval", reason="Refund it?")


def make_agent(context_id):
    return strands.Agent(
        Scripted(),
        tools=[roll_die, refund],
        name="dice",
        description="Rolls dice.",
        callback_handler=None,
    )


server = A2AServer(agent_factory=make_agent, enable_a2a_compliant_streaming=True)
agent = Agent.from_executor(server.request_handler.agent_executor, server.public_agent_card)
