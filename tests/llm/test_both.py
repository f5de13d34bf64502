"""What holds in both frameworks. Unless a test says otherwise, a replay follows each step."""

import asyncio
import json
import sys
import time
import types
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic import BaseModel, Field

from a2ad import Agent, File, Limit, Rejected, Run, connect, outside_step, step, step_key, testing
from a2ad.service.adapters import llm
from a2ad.service.runtime import journal
from a2ad.service.runtime.versions import version_of
from tests.llm.scripted_model import INPUT_TOKENS, Reply, call, together
from tests.support.servers import crash
from tests.support.waiting import eventually

pytestmark = [pytest.mark.interop, pytest.mark.timeout(60)]

APPROVED = {"approved": True}


def price(item: str) -> str:
    return f"{item} costs {len(item)}"


def own_skill(function):
    agent = Agent("Own", "Has a skill of its own.")
    agent.skill(function, durable=True)
    return agent


# Output


async def test_tokens_arrive_while_the_model_speaks(framework, model, start):
    model.says(Reply("Un break able, naïve 🙂", hang_after=2))
    client = await start(framework.served(framework.agent(), version="2.0.0"), replay=False)
    async with client.stream("Hi") as stream:
        async for _ in stream:
            if stream.task.text == "Un break":
                model.go.set()
    assert (stream.task.state, stream.task.text) == ("COMPLETED", "Un break able, naïve 🙂")
    assert (client.card.name, client.card.version) == ("Shop", "2.0.0")


@pytest.mark.parametrize("stream", [True, False])
async def test_the_artifact_has_only_the_answer(framework, model, start, stream):
    model.says(together(call("price", item="tea"), text="Let me look."), "It is 3.")
    client = await start(framework.served(framework.agent(framework.tool(price)), stream=stream))
    task = await client.get(await client.send("Tea?"))
    assert [(each.name, each.text) for each in task.artifacts] == [("chat", "It is 3.")]
    assert [bool(each.get("stream")) for each in model.requests] == [stream, stream]


class Order(BaseModel):
    item: str
    due: date


async def test_structured_output_becomes_data(framework, model, start):
    order = {"item": "tea", "due": "2030-01-02"}
    agent = framework.agent(framework.tool(price), output_type=Order)
    is_by_tool = type(framework).__name__ == "PydanticAI"
    model.says(
        together(call("price", item="tea"), text="Let me look."),
        together(call("final_result", **order), text="Here.") if is_by_tool else json.dumps(order),
    )
    client = await start(framework.served(agent))
    task = await client.get(await client.send("Tea"))
    assert (task.state, task.data, task.text) == ("COMPLETED", order, "")


async def test_output_that_data_cannot_hold_arrives_exactly(framework, model, start):
    class Post(BaseModel):
        id: int

    post, is_by_tool = {"id": 2**60 + 1}, type(framework).__name__ == "PydanticAI"
    model.says(call("final_result", **post) if is_by_tool else json.dumps(post))
    client = await start(framework.served(framework.agent(output_type=Post)))
    assert (await client.send("Post it")).data == post


async def test_data_and_files_reach_the_model_and_a_url_is_only_text(framework, model, start):
    model.says("A cat.", "Still a cat.")
    client = await start(framework.served(framework.agent(), skill={"input_modes": ["*/*"]}))
    picture, link = File(b"\x89PNG\xff", "cat.png"), File(url=f"{model.url}/dog.png")
    task = await client.send("What?", {"size": 2}, picture, link)
    await client.send("Sure?", context_id=task.context_id)
    for request in (0, 1):
        assert model.heard("user", request)[0] == f'What?{{"size": 2}}{link.url}'
        assert "data:image/png;base64,iVBOR/8=" in json.dumps(model.requests[request])


@pytest.mark.parametrize("reply", [Reply(status=401), Reply("One two three", cut_after=2)])
async def test_a_model_that_fails_fails_the_task_and_is_forgotten(framework, model, start, reply):
    model.says(reply, "Hello.")
    client = await start(framework.served(framework.agent()))
    task, cause = await client.failure("First")
    assert (task.state, len(model.requests)) == ("FAILED", 1)
    assert "replay" not in cause.splitlines()[-1]
    assert (await client.send("Second", context_id=task.context_id)).text == "Hello."
    assert model.heard("user") == ["Second"]


# Approvals


async def test_approvals_are_typed_questions_that_park_the_task(framework, model, start):
    paid = []

    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    model.says(together(call("pay", amount=1), call("pay", amount=2), call("price", item="tea")))
    model.says("One is paid.")
    agent = framework.agent(framework.tool(pay, approval=True), framework.tool(price))
    client = await start(framework.served(agent), replay=False)
    task = await client.send("Pay")
    assert (task.question, task.schema["required"]) == (
        'May pay be called with {"amount": 1}?',
        ["approved"],
    )
    await client.parked(task)
    task = await client.send("yes", task=task)
    assert (task.state, paid) == ("INPUT_REQUIRED", [])
    task = await client.send(APPROVED, task=task)
    assert task.question == 'May pay be called with {"amount": 2}?'
    task = await client.send({"approved": False, "reason": "Too much."}, task=task)
    assert (task.text, paid) == ("One is paid.", [1])
    denial = "The user did not approve this call. Too much."
    assert sorted(model.heard("tool")) == [denial, "paid", "tea costs 3"]


# Conversations


async def test_a_context_remembers_each_item_once(framework, model, start):
    model.says(call("price", item="tea"), "It is 3.", "You asked about tea.", "Who?")
    client = await start(framework.served(framework.agent(framework.tool(price, approval=True))))
    task = await client.send(APPROVED, task=await client.send("Tea?"))
    await client.send("What did I ask?", context_id=task.context_id)
    assert model.heard("user") == ["Tea?", "What did I ask?"]
    assert (model.heard("tool"), model.heard("assistant")) == (["tea costs 3"], ["It is 3."])
    await client.send("And me?")
    assert model.heard("user") == ["And me?"]


async def test_a_long_conversation_forgets_its_oldest_turns(framework, model, start, monkeypatch):
    monkeypatch.setattr(llm, "_MOST_REMEMBERED", 50_000)
    client = await start(framework.served(framework.agent()), replay=False)
    for text in ["a" * 20_000, "b" * 20_000, "c" * 20_000, "d" * 60_000, "e"]:
        model.says("Noted.")
        assert (await client.send(text, context_id="one")).text == "Noted."
    assert [text[0] for text in model.heard("user")] == ["b", "c", "e"]


async def test_without_a_conversation_nothing_is_remembered(framework, model, start):
    model.says("One.", "Two.")
    client = await start(framework.served(framework.agent(), skill={"conversation": None}))
    for text in ("First", "Second"):
        await client.send(text, context_id="one")
    assert model.heard("user") == ["Second"]


# Replays


async def test_a_replay_may_have_other_tools_and_instructions(framework, model, start):
    calls = []

    async def look(item: str) -> str:
        calls.append(item)
        return f"{item} at {time.time()}"

    def late() -> str:
        return "late"

    model.says(together(call("look", item="a"), call("look", item="b")), call("late"), "Done.")
    agent = framework.agent(
        framework.tool(look, enabled=lambda: not calls),
        framework.tool(late, enabled=lambda: bool(calls)),
        instructions=lambda: f"It is {time.time()}.",
    )
    task = await (await start(framework.served(agent))).send("Go")
    assert (task.text, sorted(calls)) == ("Done.", ["a", "b"])
    assert [model.offered(at) for at in range(3)] == [["look"], ["late"], ["late"]]
    assert model.heard("tool", 2)[:2] == model.heard("tool", 1)


async def test_a_tool_that_is_gone_before_its_call_is_reported(framework, model, start):
    model.says(call("price", item="tea"), "Sorry.")
    agent = framework.agent(framework.tool(price, enabled=lambda: not model.requests))
    assert (await (await start(framework.served(agent))).send("Go")).text == "Sorry."
    assert llm.TOOL_IS_GONE in model.heard("tool")[0]


async def test_only_the_tool_call_that_a_crash_cut_off_runs_again(framework, model, serve):
    keys, go = [], asyncio.Event()

    @step(tries=2)
    async def book(context: framework.Context, seat: str) -> str:
        keys.append((seat, step_key()))
        if seat == "slow":
            await go.wait()
        return seat.upper()

    model.says(together(call("book", seat="slow"), call("book", seat="quick")), "Booked.")
    agent = framework.served(framework.agent(framework.tool(book)))
    server = await serve(agent)
    async with connect(server.url) as client:
        task = await client.send("Go", wait=False)

    async def one_is_done():
        rows = await server.store.operations(task.id)
        return sum(row.name == "book" and row.settled_order > 0 for row in rows) == 1

    await eventually(one_is_done, 10)
    await eventually(lambda: len(keys) == 2, 10)
    await crash(server)
    go.set()
    async with connect((await serve(agent)).url) as client:
        assert (await client.wait(task)).text == "Booked."
    assert sorted(seat for seat, _ in keys) == ["quick", "slow", "slow"]
    assert len(set(keys)) == 2
    assert model.heard("tool") == ["SLOW", "QUICK"]


async def test_usage_is_as_it_was_with_that_of_an_agent_in_a_tool(framework, model, start):
    async def consult(context: framework.Context) -> str:
        return await framework.run_inside(context, framework.agent())

    async def skill(run: Run) -> dict:
        agent = framework.agent(framework.tool(consult))
        result = await framework.run(run, agent, artifact="answer", **framework.request_limit(3))
        await run.ask("Replay it all?")
        usage = framework.usage_of(result)
        return {"requests": usage.requests, "tokens": usage.input_tokens}

    model.says(call("consult"), "Inner.", "Outer.")
    client = await start(own_skill(skill))
    task = await client.send("yes", task=await client.send("Go"))
    assert (task.text, task.data) == ("Outer.", {"requests": 3, "tokens": 3 * INPUT_TOKENS})
    assert model.heard("tool") == ["Inner."]


async def test_a_limit_counts_the_calls_before_a_replay(framework, model, start):
    model.says(*[call("price", item="tea")] * 3)
    agent = framework.agent(framework.tool(price))
    client = await start(framework.served(agent, run_options=framework.request_limit(2)))
    _, cause = await client.failure("Go")
    assert ("Exceeded" in cause, len(model.requests)) == (True, 2)


async def test_two_agents_run_at_once_in_a_skill_of_ones_own(framework, model, start):
    async def skill(run: Run) -> list:
        runs = [framework.run(run, framework.agent(), prompt) for prompt in ("A", "B")]
        outputs = list(map(framework.output_of, await asyncio.gather(*runs)))
        await run.ask("Replay it all?")
        return outputs

    model.says("0", "1")
    client = await start(own_skill(skill))
    task = await client.send("yes", task=await client.send("Go"))
    assert [model.heard("user", int(number)) for number in task.data] == [["A"], ["B"]]
    assert (len(task.artifacts), len(model.requests)) == (1, 2)


# Policies


async def test_a_tool_is_retried_and_limited_by_its_policy(framework, model, start):
    keys, running = [], []

    @step(tries=3, backoff=0.01, limit=Limit("one", 1))
    def flaky(item: str) -> Order:
        running.append(item)
        time.sleep(0.02)
        keys.append((step_key(), len(running)))
        running.pop()
        if keys.count(keys[-1]) < 3:
            raise ConnectionError
        return Order(item=item, due=date(2030, 1, 2))

    model.says(together(call("flaky", item="tea"), call("flaky", item="jam")), "Done.")
    client = await start(framework.served(framework.agent(framework.tool(flaky))))
    assert (await client.send("Go")).text == "Done."
    assert (len(keys), len(set(keys)), {count for _, count in keys}) == (6, 2, {1})
    assert ["tea" in text for text in model.heard("tool")] == [True, False]


undone = []


async def cancel_order(order: Order) -> None:
    undone.append(order)


@step(undo=cancel_order)
async def place_order(item: str) -> Order:
    return Order(item=item, due=date(2030, 1, 2))


async def test_a_tool_is_undone_if_the_task_fails(framework, model, start):
    undone.clear()
    model.says(call("place_order", item="tea"), Reply(status=401))
    client = await start(framework.served(framework.agent(framework.tool(place_order))))
    await client.failure("Go")
    assert await eventually(lambda: undone, 10) == [Order(item="tea", due=date(2030, 1, 2))]


@step(tries=3, undo=cancel_order)
def pay():
    undone.append("paid")
    return b"receipt"


async def test_a_tool_whose_result_cannot_be_stored_for_its_undo_is_not_called_again(
    framework, model, start
):
    undone.clear()
    model.says(call("pay"), call("pay"), "Paid.")
    client = await start(framework.served(framework.agent(framework.tool(pay))))
    _, detail = await client.failure("Pay")
    assert ("needs a return annotation" in detail, len(model.requests)) == (True, 1)


class Customer(BaseModel):
    full_name: str = Field(serialization_alias="fullName")
    pin: str = Field(repr=False, exclude=True)


@dataclass
class Account:
    owner: str
    pin: str = field(repr=False)


def results_for(framework):
    accounts = {"accounts": [Account("Ann", "1234")]}
    common = [Customer(full_name="Ann", pin="1234"), accounts, b"\xff\x00", date(2030, 1, 2)]
    return [*common, (1, 2), Counter("aab"), {1: None}, *framework.rich_results()]


def as_plain_tool(results, calls):
    def get(at: int):
        calls.append(at)
        return results[at]

    return get


def as_step(results, calls):
    return step(tries=2)(as_plain_tool(results, calls))


def as_loosely_annotated_step(results, calls):
    get = as_step(results, calls)
    get.__annotations__["return"] = dict | object
    return get


@pytest.mark.parametrize("declare", [as_plain_tool, as_step, as_loosely_annotated_step])
async def test_a_result_reaches_the_model_as_without_a2ad(framework, model, start, declare):
    framework.api, results, calls = "responses", results_for(framework), []
    agent = framework.agent(framework.tool(declare(results, calls)))
    script = [together(*(call("get", at=at) for at in range(len(results)))), "Done."]
    model.says(*script, *script)
    await framework.run_without_a2ad(agent)
    expected = model.requests[-1]["input"]
    model.requests.clear()
    await (await start(framework.served(agent))).send("Go")
    assert (model.requests[-1]["input"], len(calls)) == (expected, 2 * len(results))


@step(undo=cancel_order)
async def open_account():
    return {"opened": Account("Ann", "1234"), "for": Customer(full_name="Ann", pin="1234")}


async def test_so_it_does_after_a_crash_between_the_functions_step_and_the_calls(
    framework, model, serve, monkeypatch
):
    framework.api, results, calls, returned = "responses", results_for(framework), [], []
    agent = framework.agent(framework.tool(as_step(results, calls)), framework.tool(open_account))
    gets = (call("get", at=at) for at in range(len(results)))
    script = together(*gets, call("open_account"))
    model.says(script, "Done.", script, Reply(status=401))
    await framework.run_without_a2ad(agent)
    expected = model.requests[-1]["input"]
    model.requests.clear()
    undone.clear()
    call_function = llm.LLMRun.call_function

    async def call_and_hang(*args):
        returned.append(await call_function(*args))
        await asyncio.Event().wait()

    async def all_are_stored():
        rows = await server.store.operations(task.id)
        stored = [row for row in rows if row.name in ("get", "open_account") and row.settled_order]
        return len(stored) == len(returned) == len(results) + 1

    served = framework.served(agent)
    with monkeypatch.context() as patch:
        patch.setattr(llm.LLMRun, "call_function", call_and_hang)
        async with connect((server := await serve(served)).url) as client:
            task = await client.send("Go", wait=False)
        await eventually(all_are_stored, 10)
        await crash(server)
    await serve(served)
    opened = {"opened": {"owner": "Ann", "pin": "1234"}, "for": {"fullName": "Ann"}}
    assert await eventually(lambda: undone, 10) == [opened]
    assert (model.requests[-1]["input"], len(calls)) == (expected, 2 * len(results))


# Waiting inside a tool


async def test_a_tool_outside_a_step_asks_and_sleeps_unseen(framework, model, start, caplog):
    sent = []

    @outside_step
    async def remind(context: framework.Context, what: str) -> str:
        run = framework.run_of(context)
        whom = (await run.ask("Whom?")).text
        await run.sleep("3d")
        await run.step("send", sent.append, f"{whom}: {what}")
        return "reminded"

    model.says(together(call("remind", what="tea"), call("price", item="tea")), "Done.")
    agent = framework.agent(framework.tool(remind), framework.tool(price))
    client = await start(framework.served(agent), replay=False)
    task = await client.send("Go")
    await client.parked(task)
    await client.send("Ann", task=task, wait=False)
    await testing.advance(client, "1d")
    await client.parked(task)
    assert (sent, len(model.requests)) == ([], 1)
    await testing.advance(client, "2d")
    assert ((await client.wait(task)).text, sent) == ("Done.", ["Ann: tea"])
    assert model.heard("tool") == ["reminded", "tea costs 3"]
    assert not [each for each in caplog.records if each.levelname in ("WARNING", "ERROR")]


async def test_a_tool_that_waits_for_something_else_stays_in_memory(framework, model, start):
    go, woken = asyncio.Event(), asyncio.Event()

    @outside_step
    async def wait(context: framework.Context) -> str:
        asking = asyncio.create_task(framework.run_of(context).ask("Well?"))
        await go.wait()
        woken.set()
        return (await asking).text

    model.says(call("wait"), "Done.")
    client = await start(framework.served(framework.agent(framework.tool(wait))), replay=False)
    task = await client.send("Go")
    go.set()
    await asyncio.wait_for(woken.wait(), 10)
    assert (await client.send("Yes", task=task)).text == "Done."


async def test_a_task_that_is_held_inside_a_tool_is_no_failed_tool(
    framework, model, start, monkeypatch
):
    monkeypatch.setattr(journal, "_LEAST_STALL_SECONDS", 0.3)
    amount = [1]

    @outside_step
    async def pay(context: framework.Context) -> str:
        run = framework.run_of(context)
        await run.step("charge", str, amount[0])
        return (await run.ask("Receipt?")).text

    model.says(call("pay"), "Done.")
    agent = framework.served(framework.agent(framework.tool(pay)))
    client = await start(agent, replay=False, hold_for="1d")
    task = await client.send("Go")
    await client.parked(task)
    amount[0] = 2
    await client.send("Yes", task=task, wait=False)

    async def is_held():
        return "a2adHeld" in str((await client.get(task)).proto.status)

    await eventually(is_held, 10)
    await client.parked(task)
    assert len(model.requests) == 1


@pytest.mark.parametrize("mark", [lambda function: function, step(tries=5), outside_step])
async def test_a_tool_may_end_the_task(framework, model, start, mark):
    @mark
    async def refuse() -> str:
        raise Rejected("Not for you.")

    model.says(call("refuse"), "Never said.")
    client = await start(framework.served(framework.agent(framework.tool(refuse))))
    task, _ = await client.failure("Go")
    assert (task.state, task.note, len(model.requests)) == ("REJECTED", "Not for you.", 1)
    await client.parked(task)


async def test_a_cancel_stops_a_tool(framework, model, start):
    begun, stopped = asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    model.says(call("slow"), "Never said.")
    client = await start(framework.served(framework.agent(framework.tool(slow))), replay=False)
    task = await client.send("Go", wait=False)
    await begun.wait()
    await client.cancel(task)
    await stopped.wait()
    await client.parked(task)
    assert len(model.requests) == 1


def test_a_change_to_the_declaring_module_is_a_deploy(framework, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", module := types.ModuleType("shop"))
    module.__file__, module.framework = str(file := tmp_path / "shop.py"), framework
    exec("agent = framework.served(framework.agent())", vars(module))
    file.write_text("one")
    before = version_of(module.agent)
    file.write_text("two")
    assert version_of(module.agent) != before


async def test_mistakes_are_named(framework, start):
    with pytest.raises(TypeError, match=r"takes an? \w+\.Agent, not <class 'str'>"):
        framework.served("gpt")

    agent = Agent("Plain", "Is not durable.")

    @agent.skill
    async def plain(run: Run) -> None:
        await framework.run(run, framework.agent())

    client = await start(agent)
    assert "durable=True" in (await client.failure("Go"))[1]
