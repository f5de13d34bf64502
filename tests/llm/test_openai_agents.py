"""What only the OpenAI Agents SDK has. A replay follows each step."""

import asyncio
import sys
from dataclasses import dataclass, field

import pytest

import a2ad
from a2ad import Agent, Run, outside_step, step
from tests.llm.frameworks import OpenAIAgents
from tests.llm.scripted_model import INPUT_TOKENS, Reply, call, together
from tests.support.waiting import eventually

pytestmark = [pytest.mark.interop, pytest.mark.timeout(60)]

APPROVED = {"approved": True}


@pytest.fixture
def framework(model):
    return OpenAIAgents()


@pytest.fixture
def sdk(framework):
    import agents

    return agents


def pay(amount: int) -> str:
    return f"paid {amount}"


async def test_a_session_gets_each_item_once(framework, sdk, model, start):
    session = sdk.SQLiteSession("one")
    agent = Agent("Own", "Keeps its history in a session.")

    @agent.skill(durable=True)
    async def chat(run: Run) -> int:
        shop = framework.agent(framework.tool(pay, approval=True))
        result = await a2ad.run_openai_agents(run, shop, session=session, max_turns=2)
        return result.context_wrapper.usage.input_tokens

    model.says(call("pay", amount=1), "Paid.", "You paid 1.")
    client = await start(agent)
    assert (await client.send(APPROVED, task=await client.send("Pay"))).data == 2 * INPUT_TOKENS
    assert (await client.send("What did I pay?")).data == INPUT_TOKENS
    kinds = [item.get("role") or item["type"] for item in await session.get_items()]
    assert kinds == [
        "user",
        "function_call",
        "function_call_output",
        "assistant",
        "user",
        "assistant",
    ]
    assert model.heard("user") == ["Pay", "What did I pay?"]
    session.close()


async def test_its_error_function_gets_last_errors_and_signals_once(framework, sdk, model, start):
    calls, seen = [], []

    def explain(context, error):
        seen.append(type(error).__name__)
        return f"Sorry: {error}"

    @sdk.function_tool(failure_error_function=explain)
    @step(tries=5, backoff=0)
    async def book(seat: str) -> str:
        calls.append(seat)
        raise sdk.ModelBehaviorError("no such seat") if seat == "Z" else ConnectionError("down")

    model.says(call("book", seat="Z"), call("book", seat="A"), "Sorry.")
    await (await start(Agent.from_openai_agents(framework.agent(book)))).send("Go")
    assert (calls, seen) == (["Z", *"AAAAA"], ["ModelBehaviorError", "ConnectionError"])
    assert model.heard("tool") == ["Sorry: no such seat", "Sorry: down"]


async def test_a_def_tool_that_raises_stop_iteration_does_not_hang(framework, sdk, model, start):
    @sdk.function_tool(failure_error_function=lambda _, error: f"Sorry: {type(error).__name__}")
    def find(seat: str) -> str:
        return next(each for each in "AB" if each == seat)

    model.says(call("find", seat="Z"), "No such seat.")
    task = await (await start(Agent.from_openai_agents(framework.agent(find)))).send("Go")
    assert (task.text, model.heard("tool")) == ("No such seat.", ["Sorry: RuntimeError"])


@pytest.mark.parametrize("is_declared", [False, True])
async def test_agents_that_are_handed_to_are_durable_too(framework, sdk, model, start, is_declared):
    billing = framework.agent(framework.tool(pay, approval=True), name="billing")
    while_unasked = {"is_enabled": lambda *_: not model.requests}
    desk = framework.agent(
        handoffs=[sdk.handoff(billing, **while_unasked) if is_declared else billing]
    )
    billing.handoffs.append(desk)
    model.says(call("transfer_to_billing"), call("pay", amount=1), "Paid.")
    client = await start(Agent.from_openai_agents(desk))
    task = await client.send(APPROVED, task=await client.send("Pay"))
    assert (task.text, len(model.requests), model.heard("tool")[-1]) == ("Paid.", 3, "paid 1")
    assert billing.handoffs[0] is desk


async def test_guardrails_run_once_and_what_they_stop_is_never_shown(framework, sdk, model, start):
    checked = []

    def check(context, agent, content):
        checked.append(content)
        return sdk.GuardrailFunctionOutput(object(), tripwire_triggered="secret" in str(content))

    agent = framework.agent(
        input_guardrails=[sdk.input_guardrail(check)],
        output_guardrails=[sdk.output_guardrail(check)],
    )
    model.says("Hello.", "The secret is 7.")
    client = await start(Agent.from_openai_agents(agent))
    assert ((await client.send("Hi")).text, len(checked)) == ("Hello.", 2)
    task, cause = await client.failure("Tell me")
    assert ((await client.get(task)).text, "Tripwire" in cause) == ("", True)


@pytest.mark.parametrize(("amount", "is_asked"), [(5, False), (500, True), ("500", True)])
async def test_whether_a_call_needs_approval_is_decided_once(
    framework, model, start, amount, is_asked
):
    checks = []

    async def is_large(context, arguments, call_id):
        checks.append(call_id)
        return arguments["amount"] == 500

    model.says(call("pay", amount=amount), "Paid.")
    agent = framework.agent(framework.tool(pay, approval=is_large))
    client = await start(Agent.from_openai_agents(agent))
    task = await client.send("Pay")
    assert bool(task.question) == is_asked
    task = await client.send(APPROVED, task=task) if is_asked else task
    assert (task.text, len(checks)) == ("Paid.", 0 if amount == "500" else 1)


@dataclass
class Account:
    owner: str
    pin: str = field(repr=False)


async def test_a_result_that_may_be_the_output_keeps_its_data_from_the_model(
    framework, sdk, model, start
):
    def look():
        return Account("Ann", "1234")

    tools = framework.tool(look), sdk.function_tool(look, name_override="give")
    stop = sdk.StopAtTools(stop_at_tool_names=["give"])
    for output_type, output in [(Account, {"owner": "Ann", "pin": "1234"}), (None, str(look()))]:
        model.says(call("look"), call("give"))
        agent = framework.agent(*tools, tool_use_behavior=stop, output_type=output_type)
        task = await (await start(Agent.from_openai_agents(agent))).send("Go")
        assert (model.heard("tool"), task.data or task.text) == ([str(look())], output)


async def test_its_own_retries_and_timeouts_replay(framework, sdk, model, start):
    @sdk.function_tool(timeout=0.2)
    async def slow() -> str:
        await asyncio.Event().wait()

    retry = sdk.ModelRetrySettings(
        max_retries=1, backoff={"initial_delay": 0}, policy=sdk.retry_policies.http_status([503])
    )
    model.says(Reply(status=503), call("slow"), "Too slow.")
    agent = framework.agent(slow, model_settings=sdk.ModelSettings(retry=retry))
    task = await (await start(Agent.from_openai_agents(agent))).send("Go")
    assert (task.text, len(model.requests)) == ("Too slow.", 3)
    assert "timed out" in model.heard("tool")[0]


async def test_the_tools_of_an_mcp_server_are_steps(framework, sdk, model, start, tmp_path):
    (script := tmp_path / "counter.py").write_text(
        "import itertools\nfrom mcp.server.mcpserver import MCPServer\n"
        "server, numbers = MCPServer('counter'), itertools.count()\n"
        "@server.tool()\ndef count() -> str:\n    return f'number {next(numbers)}'\n"
        "server.run()\n"
    )
    command = {"command": sys.executable, "args": [str(script)]}
    model.says(call("count"), call("count"), "Done.")
    async with sdk.mcp.MCPServerStdio(command, client_session_timeout_seconds=50) as server:
        agent = Agent.from_openai_agents(framework.agent(mcp_servers=[server]))
        await (await start(agent)).send("Go")
    assert model.heard("tool") == ["number 0", "number 1"]


undone = []


async def release(seat: str) -> None:
    undone.append(seat)


@step(undo=release)
async def reserve(seat: str) -> str:
    return seat


async def test_a_tool_object_in_its_functions_place_is_undone(framework, model, start, monkeypatch):
    monkeypatch.setitem(globals(), "reserve", framework.tool(reserve))
    model.says(call("reserve", seat="A"), Reply(status=401))
    await (await start(Agent.from_openai_agents(framework.agent(reserve)))).failure("Go")
    assert await eventually(lambda: undone, 10) == ["A"]


async def test_an_approval_inside_another_agent_needs_a_tool_outside_a_step(
    framework, model, start
):
    inner = framework.agent(framework.tool(pay, approval=True), name="inner")
    model.says(call("consult", input="Pay"), call("pay", amount=1))
    client = await start(
        Agent.from_openai_agents(framework.agent(inner.as_tool("consult", ""))), replay=False
    )
    assert "@outside_step" in (await client.failure("Go"))[1]

    @outside_step
    async def consult(context: framework.Context) -> str:
        return (await a2ad.run_openai_agents(context.context, inner, "Pay")).final_output

    model.says(call("consult"), call("pay", amount=1), "Inner.", "Outer.")
    client = await start(Agent.from_openai_agents(framework.agent(framework.tool(consult))))
    task = await client.send("Go")
    await client.parked(task)
    assert (await client.send(APPROVED, task=task)).text == "Outer."
    assert (model.heard("tool"), len(model.requests)) == (["Inner."], 6)


def test_what_cannot_be_a_step_is_refused(framework, sdk):
    with pytest.raises(TypeError, match="a LocalShellTool cannot be a step"):
        Agent.from_openai_agents(framework.agent(sdk.LocalShellTool(executor=str)))
    for mark in (step(tries=2), outside_step):
        with pytest.raises(TypeError, match="below the tool's decorator"):
            mark(sdk.function_tool(pay))


async def test_tool_guardrails_decide_once(framework, sdk, model, start):
    verdicts = ["refuse", "allow", "refuse"]

    def check(data):
        output = sdk.ToolGuardrailFunctionOutput
        return output.allow() if verdicts.pop(0) == "allow" else output.reject_content("Refused.")

    guardrails = {
        "tool_input_guardrails": [sdk.tool_input_guardrail(check)],
        "tool_output_guardrails": [sdk.tool_output_guardrail(check)],
    }
    model.says(call("pay", amount=1), call("pay", amount=2), "Sorry.")
    agent = framework.agent(sdk.function_tool(pay, **guardrails))
    assert (await (await start(Agent.from_openai_agents(agent))).send("Go")).text == "Sorry."
    assert (model.heard("tool"), verdicts) == (["Refused."] * 2, [])


async def test_on_handoff_runs_once_and_instructions_see_its_changes(framework, sdk, model, start):
    flights = [1, 2]

    def choose(context):
        context.context["flight"] = flights.pop(0)

    seats = framework.agent(framework.tool(pay), name="seats")
    seats.instructions = lambda context, _: f"Flight {context.context['flight']}"
    desk = framework.agent(handoffs=[sdk.handoff(seats, on_handoff=choose)])
    model.says(call("transfer_to_seats"), call("pay", amount=1), "Paid.")
    await (await start(Agent.from_openai_agents(desk, context=lambda run: {}))).send("Go")
    assert (model.heard("system"), flights) == (["Flight 1"], [2])


async def test_what_a_hook_changes_beside_the_tools_is_there_once(framework, sdk, model, start):
    class Hooks(sdk.AgentHooks):
        async def on_tool_end(self, context, *_):
            context.context.append("hook")

    async def note(context: framework.Context) -> None:
        context.context.append("tool")

    agent = framework.agent(framework.tool(note), hooks=Hooks())
    agent.instructions = lambda context, _: " ".join(["Seen:", *sorted(context.context)])
    model.says(together(call("note"), call("note")), call("note"), "Done.")
    await (await start(Agent.from_openai_agents(agent, context=lambda run: []))).send("Go")
    assert model.heard("system") == ["Seen: hook hook hook tool tool tool"]


async def test_a_run_that_began_without_steps_for_tool_guardrails_goes_on(
    framework, sdk, model, start, monkeypatch
):
    allow = sdk.tool_input_guardrail(lambda data: sdk.ToolGuardrailFunctionOutput.allow())
    tool = sdk.function_tool(pay, tool_input_guardrails=[allow])
    agent = framework.agent(tool, sdk.function_tool(pay, name_override="ask", needs_approval=True))
    model.says(call("pay", amount=1), call("ask", amount=2), "Paid.")
    client, run_step = await start(Agent.from_openai_agents(agent), replay=False), Run.step

    def bare_id() -> str:
        return "id"

    def as_before(run, name, function):
        return run_step(run, name, bare_id if name == "agent run" else function)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "step", as_before)
        await client.parked(task := await client.send("Go"))
    assert (await client.send(APPROVED, task=task)).text == "Paid."
