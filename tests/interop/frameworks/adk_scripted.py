"""The ADK example, as it stands, with a scripted model registered under the name `scripted`."""

import runpy
from pathlib import Path

from google.adk.models import BaseLlm, LLMRegistry, LlmResponse
from google.genai.types import Content, FunctionCall, Part


class Scripted(BaseLlm):
    @classmethod
    def supported_models(cls):
        return ["scripted"]

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        if last.function_response:
            asked = sum(bool(c.role == "user" and c.parts[0].text) for c in llm_request.contents)
            part = Part(text=f"Roll {asked} is {last.function_response.response['result']}")
        else:
            part = Part(function_call=FunctionCall(name="roll_die", args={"sides": 1}))
        yield LlmResponse(content=Content(role="model", parts=[part]))


LLMRegistry.register(Scripted)
agent = runpy.run_path(Path(__file__).parents[3] / "examples" / "adk_dice.py")["agent"]
