"""What tools change in their dependencies, in both frameworks. A replay follows each step."""

import asyncio
import sys
import threading
import tracemalloc
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest
from pydantic import SecretStr

from a2ad import Agent, Run, connect, outside_step, step, testing
from a2ad.service.adapters import llm
from tests.llm import scripted_model
from tests.llm.frameworks import OpenAIAgents
from tests.llm.scripted_model import call, together
from tests.support.sealing import new_key, shown
from tests.support.servers import crash
from tests.support.waiting import eventually

pytestmark = [pytest.mark.interop, pytest.mark.timeout(60)]

APPROVED = {"approved": True}
STOCK = {"tea": 5}


@dataclass
class Cart:
    items: list = field(default_factory=list)
    key: str = "plain-secret"
    token: Any = field(default_factory=lambda: SecretStr("wrapped-secret"))
    lock: Any = field(default_factory=threading.Lock)
    stock: dict = field(default_factory=lambda: STOCK)
    run: Any = None


def shop(framework, *functions, make=lambda run: Cart(), own_skill=False):
    """With a tool `show`, which needs approval, so that the task leaves memory before it."""

    def show(context: framework.Context) -> str:
        return " ".join(framework.run_of(context).items)

    agent = framework.agent(*map(framework.tool, functions), framework.tool(show, approval=True))
    if not own_skill:
        return framework.served(agent, **framework.given(make))

    async def skill(run: Run) -> None:
        await framework.run(run, agent, **framework.given(make(run)))

    served = Agent("Own", "Has a skill of its own.")
    served.skill(skill, durable=True)
    return served


async def approve(client, task):
    await client.parked(task)
    return await client.send(APPROVED, task=task)


@pytest.mark.parametrize("own_skill", [False, True])
@pytest.mark.parametrize("mark", [lambda function: function, step(tries=2)])
async def test_later_tools_see_changes_and_only_those_are_stored(
    framework, model, start, mark, own_skill
):
    added = []

    @mark
    async def add(context: framework.Context, item: str) -> str:
        framework.run_of(context).items.append(item)
        added.append(item)
        await asyncio.sleep(0)
        return "added"

    model.says(call("add", item="a"), together(*(call("add", item=item) for item in "bcd")))
    model.says(call("show"), "Done.")
    client = await start(shop(framework, add, own_skill=own_skill))
    task = await client.send("Go")
    rows = await testing._servers[client][0].store.operations(task.id)
    assert b"-secret" not in b"".join(row.payload for row in rows)
    await approve(client, task)
    assert (model.heard("tool")[-1], len(added)) == (" ".join(added), 4)


async def test_a_tool_that_raises_keeps_its_changes(framework, model, start):
    def add(context: framework.Context) -> str:
        framework.run_of(context).items.append("tried")
        raise framework.retry("Not now.")

    model.says(call("add"), call("show"), "Done.")
    client = await start(shop(framework, add))
    await approve(client, await client.send("Go"))
    assert model.heard("tool")[-1] == "tried"


async def test_a_tool_that_undoes_the_change_of_one_beside_it(framework, model, start):
    begun, added = asyncio.Event(), asyncio.Event()

    async def add(context: framework.Context) -> None:
        await begun.wait()
        framework.run_of(context).items += ["a", "b"]
        added.set()

    async def clear(context: framework.Context) -> None:
        begun.set()
        await added.wait()
        framework.run_of(context).items[:] = ["c"]

    model.says(together(call("clear"), call("add")), call("show"), "Done.")
    client = await start(shop(framework, add, clear))
    await approve(client, await client.send("Go"))
    assert model.heard("tool")[-1] == "c"


async def test_a_tool_that_ends_in_the_middle_of_a_hook(model, start):
    import agents

    framework, in_hook = OpenAIAgents(), asyncio.Event()

    async def add(context: framework.Context, item: str) -> str:
        if item == "b":
            await in_hook.wait()
        context.context.append(item)
        return item

    def show(context: framework.Context) -> str:
        return " ".join(context.context)

    class Hooks(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            if result == "a":
                in_hook.set()
                for _ in range(50):
                    await asyncio.sleep(0)
                context.context.append("hook")

    model.says(together(call("add", item="a"), call("add", item="b")), call("show"), "Done.")
    agent = framework.agent(framework.tool(add), framework.tool(show, approval=True), hooks=Hooks())
    client = await start(framework.served(agent, context=lambda run: []), replay=False)
    await approve(client, await client.send("Go"))
    assert model.heard("tool")[-1] == "a b hook"


@pytest.mark.parametrize("own_skill", [False, True])
async def test_what_tasks_share_is_not_set_back(framework, model, start, monkeypatch, own_skill):
    monkeypatch.setitem(STOCK, "tea", 5)

    def take(context: framework.Context) -> None:
        framework.run_of(context).stock["tea"] -= 1

    model.says(call("take"), call("show"), "Done.")
    client = await start(shop(framework, take, own_skill=own_skill))
    task = await client.send("Go")
    STOCK["tea"] -= 1
    assert ((await approve(client, task)).state, STOCK) == ("COMPLETED", {"tea": 3})


@pytest.mark.parametrize("kept_in", ["resources", "another module"])
async def test_nor_is_what_a_skill_gets_from_elsewhere(
    framework, model, start, monkeypatch, kept_in
):
    def take(context: framework.Context) -> None:
        framework.run_of(context).stock["tea"] -= 1

    def confirm() -> None:
        pass

    @asynccontextmanager
    async def lifespan(_):
        yield {"stock": {"tea": 5}}

    def stock():
        return served.resources["stock"] if kept_in == "resources" else scripted_model.STOCK

    monkeypatch.setattr(scripted_model, "STOCK", {"tea": 5}, raising=False)
    agent = framework.agent(framework.tool(take), framework.tool(confirm, approval=True))
    served = Agent("Own", "Has a skill of its own.", lifespan=lifespan)

    @served.skill(durable=True)
    async def skill(run: Run) -> str:
        await framework.run(run, agent, **framework.given(Cart(stock=stock())))
        return served.name

    model.says(call("take"), call("confirm"), "Done.")
    client = await start(served)
    task = await client.send("Go")
    stock()["tea"] -= 1
    assert ((await approve(client, task)).state, stock()) == ("COMPLETED", {"tea": 3})


async def test_nor_is_what_a_module_has_that_the_skill_does_not_name(
    framework, model, start, monkeypatch
):
    def take(context: framework.Context) -> None:
        framework.run_of(context).stock["tea"] -= 1

    def make(run):
        return Cart(stock=sys.modules["tests.llm.frameworks"].STOCK)

    monkeypatch.setattr("tests.llm.frameworks.STOCK", {"tea": 5}, raising=False)
    model.says(call("take"), call("show"), "Done.")
    client = await start(shop(framework, take, make=make, own_skill=True))
    task = await client.send("Go")
    make(None).stock["tea"] -= 1
    assert ((await approve(client, task)).state, make(None).stock) == ("COMPLETED", {"tea": 3})


async def test_nor_is_what_a_tool_outside_a_step_puts_there(framework, model, start, monkeypatch):
    monkeypatch.setitem(STOCK, "north", {"tea": 5})

    @outside_step
    async def choose(context: framework.Context) -> None:
        framework.run_of(context).stock = STOCK["north"]

    def take(context: framework.Context) -> None:
        framework.run_of(context).stock["tea"] -= 1

    model.says(call("choose"), call("take"), call("show"), "Done.")
    client = await start(shop(framework, choose, take))
    task = await client.send("Go")
    STOCK["north"]["tea"] -= 1
    assert ((await approve(client, task)).state, STOCK["north"]) == ("COMPLETED", {"tea": 3})


async def test_nor_by_an_agent_that_a_tool_hands_its_dependencies(framework, model, start):
    stock = {"tea": 5}

    def take(context: framework.Context) -> None:
        framework.run_of(context).stock["tea"] -= 1
        framework.run_of(context).items.append("tea")

    @outside_step
    async def delegate(context: framework.Context) -> None:
        cart = framework.run_of(context)
        inner = framework.agent(framework.tool(take))
        await framework.run(cart.run, inner, **framework.given(cart))

    model.says(call("delegate"), call("take"), "Taken.", call("show"), "Done.")
    client = await start(shop(framework, delegate, make=lambda run: Cart(stock=stock, run=run)))
    task = await client.send("Go")
    stock["tea"] -= 1
    await approve(client, task)
    assert (model.heard("tool")[-1], stock) == ("tea", {"tea": 3})


async def test_a_run_keeps_no_list_of_what_tasks_share(framework, model, start, monkeypatch):
    def measure() -> int:
        own = tracemalloc.Filter(True, "*/adapters/*")
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([own]).traces)

    monkeypatch.setattr(scripted_model, "ROWS", [[] for _ in range(50_000)], raising=False)
    model.says("Warm.", call("measure"), "Done.")
    client = await start(shop(framework, measure, own_skill=True), replay=False)
    await client.send("Go")
    tracemalloc.start()
    try:
        await client.send("Go")
    finally:
        tracemalloc.stop()
    assert int(model.heard("tool")[-1]) < 500_000


async def test_a_value_that_could_not_be_stored_fails_the_task_that_uses_it(
    framework, model, start, caplog
):
    def log_in(context: framework.Context) -> None:
        framework.run_of(context).token = SecretStr("new-secret")

    def use(context: framework.Context) -> str:
        return framework.run_of(context).token.get_secret_value()

    model.says(call("log_in"), call("use"), "Never said.")
    task, _ = await (await start(shop(framework, log_in, use))).failure("Go")
    assert (task.state, "Cart.token" in caplog.text, len(model.requests)) == ("FAILED", True, 2)


async def test_a_task_is_held_if_a_change_does_not_fit(framework, model, start):
    first = ["a", "b"]

    def add(context: framework.Context) -> None:
        framework.run_of(context).items.append("c")

    model.says(call("add"), call("show"), "Never said.")
    agent = shop(framework, add, make=lambda run: Cart(first[:]))
    client = await start(agent, replay=False, hold_for="1d")
    await client.parked(task := await client.send("Go"))
    first.clear()
    await client.send(APPROVED, task=task, wait=False)

    async def is_held():
        return "a2adHeld" in str((await client.get(task)).proto.status)

    await eventually(is_held, 10)
    assert len(model.requests) == 2


async def test_changes_outlast_a_crash_between_the_functions_step_and_the_calls(
    framework, model, serve, monkeypatch
):
    added, returned = [], []

    @step(tries=2)
    async def add(context: framework.Context, item: str) -> None:
        while item == "a" and not returned:
            await asyncio.sleep(0.01)
        framework.run_of(context).items.append(item)
        added.append(item)

    call_function = llm.LLMRun.call_function

    async def call_and_hang(*args):
        returned.append(await call_function(*args))
        await asyncio.Event().wait()

    model.says(together(call("add", item="a"), call("add", item="b")), call("show"), "Done.")
    agent = shop(framework, add)
    with monkeypatch.context() as patch:
        patch.setattr(llm.LLMRun, "call_function", call_and_hang)
        async with connect((server := await serve(agent)).url) as client:
            task = await client.send("Go", wait=False)
        await eventually(lambda: len(returned) == 2, 10)
        await crash(server)
    async with connect((await serve(agent)).url) as client:
        await client.send(APPROVED, task=await client.wait(task))
    assert (model.heard("tool")[-1], added) == ("b a", ["b", "a"])


@pytest.mark.parametrize("is_sealed", [False, True])
async def test_two_tasks_keep_their_own_changes_over_a_crash_on_postgres(
    framework, model, serve, postgres_store, tmp_path, is_sealed
):
    @step(tries=2)
    async def add(context: framework.Context, item: str) -> None:
        (items := framework.run_of(context).items).append(f"\0in-cart-{item}")
        if len(items) == 1:
            raise ConnectionError

    settings = {"store": postgres_store}
    settings |= {"encryption_keys": [new_key(tmp_path / "key")]} if is_sealed else {}
    agent, tasks = shop(framework, add), {}
    async with connect((server := await serve(agent, **settings)).url) as client:
        for item in "ab":
            model.says(call("add", item=item), call("show"))
            tasks[item] = await client.send("Go")
    await crash(server)
    assert shown(postgres_store, ["in-cart", "-secret"]) == ([] if is_sealed else ["in-cart"])
    async with connect((await serve(agent, **settings)).url) as client:
        for item, task in tasks.items():
            model.says("Done.")
            await client.send(APPROVED, task=task)
            assert model.heard("tool")[-1].split() == [f"\0in-cart-{item}"] * 2
