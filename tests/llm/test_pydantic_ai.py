"""What only pydantic-ai has. A replay follows each step."""

from dataclasses import dataclass

import pytest

from a2ad import Agent, Run, outside_step, step
from a2ad.service.adapters import llm
from tests.llm.frameworks import PydanticAI
from tests.llm.scripted_model import call, together

pytestmark = [pytest.mark.interop, pytest.mark.timeout(60)]


@pytest.fixture
def framework(model):
    return PydanticAI()


@pytest.fixture
def ai(framework):
    import pydantic_ai

    return pydantic_ai


async def test_its_signals_reach_it_once_whatever_the_tries(framework, ai, model, start):
    calls = []

    @step(tries=5, backoff=0)
    def pay(context: framework.Context, amount: int) -> str:
        calls.append((amount, context.tool_call_approved))
        if amount < 0:
            raise ai.ModelRetry("Give a positive amount.")
        if not context.tool_call_approved:
            raise ai.ApprovalRequired
        return "paid"

    model.says(call("pay", amount=-1), call("pay", amount=1), "Paid.")
    client = await start(Agent.from_pydantic_ai(framework.agent(pay)))
    task = await client.send({"approved": True}, task=await client.send("Pay"))
    assert (task.text, calls) == ("Paid.", [(-1, False), (1, False), (1, True)])
    retry, result = model.heard("tool")
    assert ("Give a positive amount." in retry, result) == (True, "paid")


async def test_its_error_hook_sees_errors_and_never_a_wait(framework, ai, model, start):
    seen = set()

    class Forgiving(ai.capabilities.AbstractCapability):
        async def on_tool_execute_error(self, ctx, *, error, **_):
            seen.add(type(error))
            return "It failed."

    def broken() -> str:
        raise KeyError("oops")

    @outside_step
    async def ask(context: framework.Context) -> str:
        return (await context.deps.ask("Well?")).text

    model.says(call("broken"), call("ask"), "Done.")
    agent = framework.agent(broken, ask, capabilities=[Forgiving()])
    client = await start(Agent.from_pydantic_ai(agent))
    task = await client.send("Go")
    await client.parked(task)
    await client.send("Fine.", task=task)
    assert (model.heard("tool"), seen) == (["It failed.", "Fine."], {KeyError})


async def test_the_artifact_has_what_the_validator_let_through(framework, ai, model, start):
    agent = framework.agent()

    @agent.output_validator
    def shout(text: str) -> str:
        if "rude" in text:
            raise ai.ModelRetry("Be polite.")
        return text.upper()

    model.says("Something rude.", "Good day.")
    client = await start(Agent.from_pydantic_ai(agent))
    assert (await client.get(await client.send("Hi"))).text == "GOOD DAY."


async def test_a_wrapper_toolset_gets_a_steps_very_result(framework, ai, model, start):
    @dataclass
    class Card:
        number: str = "4000 1234"

    class Masked(ai.WrapperToolset):
        async def call_tool(self, *args):
            return (await super().call_tool(*args)).number[-4:]

    model.says(call("get"), "Done.")
    tools = ai.FunctionToolset([ai.Tool(step(lambda: Card()), name="get")])
    await (await start(Agent.from_pydantic_ai(framework.agent(toolsets=[Masked(tools)])))).send(
        "Go"
    )
    assert model.heard("tool") == ["1234"]


@pytest.mark.parametrize("kind", ["prefixed", "dynamic"])
async def test_policies_apply_in_toolsets(framework, ai, model, start, kind):
    calls = []

    @step(tries=2, backoff=0)
    async def flaky() -> int:
        calls.append(1)
        return 1 // (len(calls) - 1)

    tools = ai.FunctionToolset([flaky])
    toolset, name = (tools.prefixed("my"), "my_flaky") if kind == "prefixed" else (None, "flaky")
    model.says(call(name), "Done.")
    agent = framework.agent(toolsets=[toolset or (lambda _: tools)])
    await (await start(Agent.from_pydantic_ai(agent))).send("Go")
    assert (model.heard("tool"), len(calls)) == (["1"], 2)


async def test_an_event_handler_and_dependencies_are_passed_on(framework, ai, model, start):
    events = set()

    async def handle(context, stream):
        events.update([(context.deps, event.event_kind) async for event in stream])

    model.says("Hello there.")
    options = {"deps": lambda run: run.text, "run_options": {"event_stream_handler": handle}}
    client = await start(Agent.from_pydantic_ai(framework.agent(), **options))
    assert (await client.send("Hi")).text == "Hello there."
    assert ("Hi", "part_start") in events


async def test_the_system_prompt_outlasts_the_first_turn(framework, model, start, monkeypatch):
    monkeypatch.setattr(llm, "_MOST_REMEMBERED", 30_000)
    client = await start(Agent.from_pydantic_ai(framework.agent(system_prompt="Be brief.")))
    for text in ["a" * 20_000, "b" * 20_000, "c"]:
        model.says("Noted.")
        await client.send(text, context_id="one")
        assert model.heard("system").count("Be brief.") == 1
    assert [text[0] for text in model.heard("user")] == ["b", "c"]


@dataclass
class Receipt:
    number: int


@pytest.mark.parametrize("is_text", [False, True])
async def test_output_functions_and_validators_run_once(framework, ai, model, start, is_text):
    calls = []

    async def book(text: str) -> Receipt:
        calls.append(text)
        if text == "a":
            raise ai.ModelRetry("Not a.")
        return Receipt(len(calls))

    agent = framework.agent(output_type=ai.TextOutput(book) if is_text else book, retries=2)

    @agent.output_validator
    async def judge(context: framework.Context, receipt: Receipt) -> Receipt:
        if await framework.run_inside(context, framework.agent()) == "Bad.":
            raise ai.ModelRetry("It is bad.")
        return receipt

    async def skill(run: Run) -> list:
        result = await framework.run(run, agent)
        await run.ask("Replay it all?")
        return [repr(result.output), result.usage.requests]

    a, b, c = (text if is_text else call("final_result", text=text) for text in "abc")
    model.says(*[a, b, "Bad.", c, "Good."] * 2)
    await agent.run("Go")
    expected, calls[:], model.requests[:] = model.requests[3]["messages"], [], []
    served = Agent("Own", "Has a skill of its own.")
    served.skill(skill, durable=True)
    client = await start(served)
    task = await client.send("yes", task=await client.send("Go"))
    assert (task.data, calls) == (["Receipt(number=3)", 5], ["a", "b", "c"])
    assert model.requests[3]["messages"] == expected


async def test_a_validator_outside_a_step_may_ask(framework, model, start):
    agent = framework.agent()

    @agent.output_validator
    @outside_step
    async def review(context: framework.Context, text: str) -> str:
        return (await context.deps.ask(text)).text

    model.says("Draft.")
    client = await start(Agent.from_pydantic_ai(agent))
    assert (await client.send("Final.", task=await client.send("Go"))).text == "Final."


async def test_what_tools_enqueue_reaches_the_model_once(framework, model, start):
    def note(context: framework.Context, text: str, priority: str) -> str:
        context.enqueue(text, priority=priority)
        return "noted"

    calls = (
        call("note", text="Now", priority="asap"),
        call("note", text="End", priority="when_idle"),
    )
    model.says(together(*calls), "One.", "Two.")
    task = await (await start(Agent.from_pydantic_ai(framework.agent(note)))).send("Go")
    assert (task.text, model.heard("user")) == ("Two.", ["Go", "Now", "End"])
