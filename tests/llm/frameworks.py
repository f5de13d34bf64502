"""One way to declare an agent in either framework. Each is imported only when a test uses it."""

import os

import a2ad


def _client():
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=os.environ["OPENAI_BASE_URL"], max_retries=0)


class PydanticAI:
    served = staticmethod(a2ad.Agent.from_pydantic_ai)

    def __init__(self, api="chat"):
        import pydantic_ai

        self.api = api
        self.run = a2ad.run_pydantic_ai
        self.Context = pydantic_ai.RunContext[object]
        self.retry = pydantic_ai.ModelRetry

    def model(self):
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        kind = OpenAIChatModel if self.api == "chat" else OpenAIResponsesModel
        return kind("scripted", provider=OpenAIProvider(openai_client=_client()))

    def tool(self, function, *, approval=False, enabled=lambda: True):
        from pydantic_ai import Tool

        async def prepare(_, definition):
            return definition if enabled() else None

        return Tool(function, requires_approval=approval, prepare=prepare)

    def agent(self, *tools, instructions=lambda: "Help.", **options):
        from pydantic_ai import Agent

        return Agent(self.model(), name="Shop", tools=tools, instructions=instructions, **options)

    async def run_without_a2ad(self, agent):
        await agent.run("Go")

    def rich_results(self):
        from pydantic_ai import BinaryContent, ToolReturn

        picture = BinaryContent(b"\x89PNG\xff", media_type="image/png")
        own = ToolReturn({"rows": (1, 2)}, content=["Look:", picture], metadata={"hidden": 1})
        return [picture, ("A", picture), own, {"kind": "tool-return", "big": 2**70}, None]

    def run_of(self, context):
        return context.deps

    def given(self, dependencies):
        return {"deps": dependencies}

    def output_of(self, result):
        return result.output

    def usage_of(self, result):
        return result.usage

    async def run_inside(self, context, agent):
        return (await agent.run("Go", usage=context.usage)).output

    def request_limit(self, count):
        from pydantic_ai import UsageLimits

        return {"usage_limits": UsageLimits(request_limit=count)}


class OpenAIAgents:
    served = staticmethod(a2ad.Agent.from_openai_agents)

    def __init__(self, api="chat"):
        import agents

        agents.set_tracing_disabled(True)
        self.api = api
        self.run = a2ad.run_openai_agents
        self.Context = agents.RunContextWrapper[object]
        self.retry = ValueError

    def model(self):
        from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel

        kind = OpenAIChatCompletionsModel if self.api == "chat" else OpenAIResponsesModel
        return kind("scripted", _client())

    def tool(self, function, *, approval=False, enabled=lambda: True):
        from agents import function_tool

        return function_tool(function, needs_approval=approval, is_enabled=lambda *_: enabled())

    def agent(self, *tools, instructions=lambda: "Help.", name="Shop", **options):
        from agents import Agent

        def instruct(context, agent):
            return instructions()

        return Agent(name, model=self.model(), tools=[*tools], instructions=instruct, **options)

    async def run_without_a2ad(self, agent):
        from agents import Runner

        await Runner.run(agent, "Go")

    def rich_results(self):
        from agents import ToolOutputImage, ToolOutputText

        picture = ToolOutputImage(image_url="data:image/png;base64,AAAA")
        text = {"type": "text", "text": "B"}
        return [[picture, ToolOutputText(text="A")], text, (text,), range(3), 7, [], None]

    def run_of(self, context):
        return context.context

    def given(self, dependencies):
        return {"context": dependencies}

    def output_of(self, result):
        return result.final_output

    def usage_of(self, result):
        return result.context_wrapper.usage

    async def run_inside(self, context, agent):
        return await agent.as_tool("inner", "").on_invoke_tool(context, '{"input": "Go"}')

    def request_limit(self, count):
        return {"max_turns": count}


FRAMEWORKS = {"pydantic-ai": PydanticAI, "openai-agents": OpenAIAgents}
