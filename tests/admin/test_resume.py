"""`a2ad resume` of a failed task."""

import asyncio
import os
from collections import Counter
from contextlib import suppress

import pytest
from pydantic import BaseModel

from a2ad import Agent, AuthRequired, Failed, Server, connect, step, step_key
from a2ad.core.errors import SetupError
from a2ad.core.ids import now_ms
from a2ad.core.lifecycle import AUTH_REQUIRED, FAILED, INPUT_REQUIRED
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.admin import resume as resuming
from a2ad.service.store.contract import StoreUnavailable
from a2ad.service.store.payloads import LASTING
from tests.support.durable import both_stores
from tests.support.servers import local_server
from tests.support.waiting import TIMEOUT, eventually
from tests.support.wire import open_wire, text_of
from tests.waits.kit import also_replayed, held, owes_nothing, post, result

SKIP = "--skip-records"


class World:
    """Calls fail while their name is in `broken`."""

    def __init__(self):
        self.broken, self.calls, self.keys = set(), Counter(), {}

    async def call(self, name, *_):
        self.calls[name] += 1
        assert self.keys.setdefault(name, step_key()) == step_key()
        if name in self.broken:
            raise ConnectionError(name)
        return name


@pytest.fixture
def world():
    return World()


@pytest.fixture
def resume(operator):
    async def resume(task, *flags):
        [record] = await operator("resume", task.id, *flags)
        return pb.Task(id=record["new_task_id"])

    return resume


async def failed(wire, task):
    assert (await wire.at_rest(task)).status.state == FAILED
    return task


class Order(BaseModel):
    item: str
    made_at: int = 0


@both_stores
@also_replayed
async def test_only_what_ended_the_task_is_done_again(agent, world, replica, resume, operator):
    @agent.skill(durable=True)
    async def work(run, order: Order):
        size = (await run.ask("Size?")).text
        with suppress(ConnectionError):
            await run.step("discount", world.call, "discount")
        async with run.artifact("log") as out:
            await out.write(await run.step("charge", world.call, "charge", order))
        for name in ("pack", "ship"):
            await run.step(name, world.call, name)
        return f" {size} {order.item} {len(run.history)}"

    world.broken = {"discount", "pack", "ship"}
    wire = await replica()
    first = await failed(wire, await wire.send("large", task=await wire.send({"item": "tea"})))
    world.broken = {"ship"}
    second = await failed(wire, await resume(first))
    world.broken = set()
    third = await resume(second)

    assert await result(wire, third) == "charge large tea 3"
    assert world.calls == {"discount": 1, "charge": 1, "pack": 2, "ship": 2}
    assert (await wire.get(third)).context_id == first.context_id
    assert (await wire.get(first)).status.state == FAILED
    [shown] = await operator("inspect", second.id)
    assert (shown["predecessor"], shown["successor"]) == (first.id, third.id)
    assert await operator("dead-letters") == []
    with pytest.raises(SetupError, match=f"has been resumed or run again, as {second.id}"):
        await resume(first)


async def test_a_fault_in_the_skill_itself_repeats_no_step(agent, world, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        with suppress(ConnectionError):
            await run.step("caught", world.call, "caught")
        if world.broken:
            raise KeyError
        return "mended"

    world.broken = {"caught"}
    wire = await replica()
    task = await wire.send()
    world.broken = set()
    assert await result(wire, await resume(task)) == "mended"
    assert world.calls == {"caught": 1}


async def test_a_loop_that_runs_in_an_except_block_does_not_make_every_step_clean_up(
    agent, world, store, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("charge", world.call, "charge")
        return ["mended"][len(world.broken)]

    async def send():
        async with local_server(agent, store=store) as server, open_wire(server, "JSONRPC") as wire:
            return await wire.send()

    def main():
        try:
            raise ImportError("uvloop")
        except ImportError:
            return asyncio.run(send())

    world.broken = {"the skill"}
    task = await asyncio.to_thread(main)
    world.broken = set()
    assert await result(await replica(), await resume(task)) == "mended"
    assert world.calls == {"charge": 1}


async def test_an_error_that_was_handled_on_its_way_out_is_tried_again(
    agent, world, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        try:
            await run.step("pay", world.call, "pay")
        except ConnectionError:
            await run.step("mail", world.call, "apology")
            raise Failed("No payment") from None
        return await run.step("mail", world.call, "receipt")

    world.broken = {"pay"}
    wire = await replica()
    task = await wire.send()
    world.broken = set()
    assert await result(wire, await resume(task, SKIP)) == "receipt"
    assert world.calls == {"pay": 2, "apology": 1, "receipt": 1}


@pytest.mark.parametrize("where", ["in except", "after except", "inside a step"])
async def test_it_refuses_if_the_skill_went_on_to_reverse_its_work(
    agent, world, replica, resume, where
):
    async def order(run):
        await run.step("charge", world.call, "charge")
        try:
            return await run.step("ship", world.call, "ship")
        except ConnectionError as error:
            failure = error
            if where != "after except":
                await run.step("refund", world.call, "refund")
                raise
        await run.step("refund", world.call, "refund")
        raise failure

    @agent.skill(durable=True)
    async def work(run):
        await (run.step("order", order, run) if where == "inside a step" else order(run))

    world.broken = {"ship"}
    wire = await replica()
    with pytest.raises(SetupError, match=f"ran step 'refund' after its error.* {SKIP}"):
        await resume(await wire.send())
    assert (await wire.list()).total_size == 1


@pytest.mark.parametrize("fault", ["in a step", "in the skill"])
@pytest.mark.parametrize("where", ["around it", "in a branch", "in an idle branch"])
async def test_a_finally_block_runs_again(agent, world, gates, replica, resume, fault, where):
    keys = []

    @agent.skill(durable=True)
    async def work(run):
        async def closing(work):
            try:
                await work
            finally:
                await asyncio.shield(run.step("close", lambda: keys.append(step_key())))

        async def breaking():
            await run.step("wait", gates.has, *["slow"] * (where != "around it"))
            if fault == "in the skill" and world.broken:
                raise KeyError
            await run.step("ship", world.call, "ship")

        if where == "around it":
            await closing(breaking())
        else:
            async with asyncio.TaskGroup() as group:
                is_idle = where == "in an idle branch"
                slow = gates.through("slow") if is_idle else run.step("slow", gates.through, "slow")
                group.create_task(closing(slow))
                await breaking()

    world.broken = {"ship"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    with pytest.raises(SetupError, match="ran step 'close' after its error"):
        await resume(task)
    await result(wire, await resume(task, SKIP))
    assert len(keys) == len(set(keys)) == 2


async def test_a_step_in_an_except_block_that_the_skill_went_on_from_is_not_run_again(
    agent, world, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        try:
            account = {}["ann"]
        except KeyError:
            account = await run.step("open account", world.call, "open account")
        return [account][len(world.broken)]

    world.broken = {"the skill"}
    wire = await replica()
    task = await wire.send()
    world.broken = set()
    assert await result(wire, await resume(task, SKIP)) == "open account"
    assert world.calls == {"open account": 1}


async def test_a_later_call_is_not_taken_for_one_that_reported_the_failure(
    agent, world, replica, resume
):
    @agent.skill(durable=True, conversation="queue")
    async def work(run):
        try:
            await run.step("ship", world.call, "ship")
        except ConnectionError:
            await run.memory.set("order", "failed")
            raise
        await run.memory.set("order", "shipped")
        return await run.memory.get("order")

    world.broken = {"ship"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task, SKIP)) == "shipped"


@pytest.mark.parametrize("fault", ["in a step", "in the skill"])
async def test_an_error_that_led_to_a_fallback_is_not_tried_again(
    agent, world, replica, resume, fault
):
    @agent.skill(durable=True)
    async def work(run):
        try:
            return await run.step("card", world.call, "card")
        except ConnectionError:
            await run.step("invoice", world.call, "invoice")
            if fault == "in the skill" and world.broken:
                return {}["bug"]
            return await run.step("mail", world.call, "mail")

    world.broken = {"card", "mail"}
    wire = await replica()
    task = await wire.send()
    world.broken = set()
    assert await result(wire, await resume(task)) == "mail"
    assert (world.calls["card"], world.calls["invoice"]) == (1, 1)


@pytest.mark.parametrize("style", ["gather", "group"])
async def test_branches_that_were_cut_short_go_on(agent, world, gates, replica, resume, style):
    @agent.skill(durable=True)
    async def work(run):
        async def breaking():
            await run.step("quick", world.call, "quick")
            await run.step("break", world.call, "break")

        async def slow():
            await run.step("slow", gates.through, "slow")

        if style == "gather":
            await asyncio.gather(breaking(), slow())
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(breaking())
                group.create_task(slow())
        return "whole"

    world.broken = {"break"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task)) == "whole"
    assert (world.calls, gates.entered) == ({"quick": 1, "break": 2}, ["slow", "slow"])


async def test_steps_that_finished_inside_the_failed_one_are_kept(agent, world, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        async def outer():
            return [await run.step(name, world.call, name) for name in ("one", "two")]

        return " ".join(await run.step("outer", outer))

    world.broken = {"two"}
    wire = await replica()
    task = await wire.send()
    world.broken = set()
    assert await result(wire, await resume(task)) == "one two"
    assert world.calls == {"one": 1, "two": 2}


@pytest.mark.parametrize("durable_timeout", [False, True])
async def test_a_timeout_that_ended_the_task_starts_over(
    agent, world, gates, replica, resume, durable_timeout
):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("before", world.call, "before")
        async with (run.timeout if durable_timeout else asyncio.timeout)(TIMEOUT):
            return await run.step("slow", gates.through, "slow")

    wire = await replica()
    task = await wire.send(wait=False)
    await gates.has("slow")
    wire.skip()
    task = await failed(wire, task)
    gates.open_all()
    assert await result(wire, await resume(task)) == "slow"
    assert world.calls == {"before": 1}


async def test_an_open_question_is_put_again_and_a_callback_keeps_its_address(
    agent, world, replica, resume
):
    urls = []

    @agent.skill(durable=True)
    async def work(run):
        callback = await run.callback("approval")
        await run.step("mail", urls.append, callback.url)
        answer, reply, _ = await asyncio.gather(
            run.ask("Why?"), callback.wait(), run.step("break", world.call, "break")
        )
        return f"{answer.text} {reply.data}"

    world.broken = {"break"}
    wire = await replica()
    task = await wire.send(wait=False)
    await eventually(lambda: wire.server.store.upkeep.failure(task.id))
    world.broken = set()
    task = await wire.at_rest(await resume(task))
    assert (task.status.state, len(task.history)) == (INPUT_REQUIRED, 2)
    assert await post(urls[0], "approved") in (200, 202, 204)
    await wire.send("because", task=task)
    assert (await result(wire, task), len(urls)) == ("because approved", 1)


async def test_what_a_failed_child_streamed_is_left_behind(agent, world, replica, resume):
    @agent.skill(durable=True, default=True)
    async def parent(run):
        for text in ("one", "two"):
            await run.delegate(wire.server.url, text, skill="child", stream=True)

    @agent.skill
    async def child(run):
        async with run.artifact(run.text) as out:
            await out.write(run.text)
        if run.text in world.broken:
            raise Failed("As planned")

    world.broken = {"two"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    task = await wire.at_rest(await resume(task))
    assert [each.name for each in task.artifacts] == ["one", "two"]


async def test_a_finished_child_is_kept_and_others_start_anew(agent, world, gates, replica, resume):
    @agent.skill(durable=True, default=True)
    async def parent(run):
        def delegate(text):
            return run.delegate(wire.server.url, text, skill="child")

        tasks = [await delegate("done"), *await asyncio.gather(delegate("slow"), delegate("fail"))]
        return " ".join(task.text for task in tasks)

    @agent.skill
    async def child(run):
        world.calls[run.text] += 1
        if run.text == "fail" and world.broken:
            await gates.has("slow")
            raise Failed("As planned")
        return await gates.through("slow") if run.text == "slow" else run.text

    world.broken = {"fail"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    await gates.has()
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task)) == "done slow fail"
    assert world.calls == {"done": 1, "slow": 2, "fail": 2}


class Login(BaseModel):
    password: str


@both_stores
async def test_secrets_are_asked_for_again_and_may_differ(agent, world, replica, resume):
    used = []

    async def ship(header):
        used.append(header)
        if world.broken:
            raise PermissionError(header)

    @agent.skill(durable=True)
    async def work(run):
        token = await run.ask("Token?", auth=True)
        login = await run.ask("Login?", schema=Login, auth=True)
        await run.step("charge", world.call, "charge", token, f"Bearer {token.text}", login)
        note = await run.ask("Note?")
        await run.step("ship", ship, f"{token.text} {login.password}")
        return f"{note.text} {len(run.history)}"

    world.broken = {"ship"}
    wire = await replica()
    task = await wire.send()
    for answer in ("old-token", {"password": "old-password"}, "hurry"):
        await wire.send(answer, task=task)
    await failed(wire, task)
    world.broken = set()
    task = await wire.at_rest(await resume(task))

    asked = []
    for answer in ("new-token", {"unfit": 1}, {"password": "new-password"}):
        assert task.status.state == AUTH_REQUIRED
        asked.append(text_of(task.status.message))
        task = await wire.send(answer, task=task)
    assert asked == ["Token?", "Login?", "Login?"]
    assert await result(wire, task) == "hurry 7"
    assert (world.calls, used) == (
        {"charge": 1},
        ["old-token old-password", "new-token new-password"],
    )


async def test_a_secret_that_was_asked_for_by_raising_is_asked_again(agent, world, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        if len(run.history) == 1:
            raise AuthRequired("Token?")
        for name in ("charge", "ship"):
            await run.step(name, world.call, name, text_of(run.history[-1]))
        return text_of(run.history[-1])

    world.broken = {"ship"}
    wire = await replica()
    task = await failed(wire, await wire.send("old-token", task=await wire.send()))
    world.broken = set()
    task = await wire.at_rest(await resume(task))
    assert text_of(await wire.send("new-token", task=task)) == "new-token"
    assert world.calls == {"charge": 1, "ship": 2}


@pytest.mark.parametrize("action", [resuming.resume, resuming.rerun])
async def test_the_successor_waits_for_its_conversation(agent, world, gates, replica, action):
    @agent.skill(durable=True, conversation="queue")
    async def work(run):
        await run.step("call", world.call, run.text)
        await run.step("stay", gates.through, run.text)

    world.broken = {"first"}
    wire = await replica()
    task = await wire.send("first", context_id="talk")
    world.broken, world.keys = set(), {}
    await wire.send("second", context_id="talk", wait=False)
    await gates.has("second")
    successor = await action(wire.server.store, task.id)
    await wire.server.scheduler.claim()
    assert not wire.server.scheduler.execution_of(successor)
    gates.open("second")
    await gates.has("first")
    assert gates.most_inside == 1


@both_stores
async def test_two_operators_make_one_successor(agent, world, replica):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("call", world.call, "call")

    world.broken = {"call"}
    wire = await replica()
    task = await wire.send()
    prepared = [await resuming.prepare(wire.server.store, task.id) for _ in range(2)]
    outcomes = await asyncio.gather(*(each() for each in prepared), return_exceptions=True)
    assert len({each for each in outcomes if not isinstance(each, SetupError)}) == 1
    assert (await wire.list()).total_size == 2


async def refund(receipt):
    pass


@step(undo=refund)
async def pay():
    return "receipt"


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("completed", "is COMPLETED: neither held nor failed"),
        ("plain", "has recorded nothing"),
        ("undo", "its failure undoes step 'pay'"),
        ("expired", "its results have expired"),
        ("secret", "the record of step 'keep' held a secret answer"),
        ("memory", "its conversation has gone on"),
    ],
)
async def test_it_refuses_what_it_could_get_wrong(agent, replica, operator, case, refusal):
    @agent.skill(durable=case != "plain", conversation="queue")
    async def work(run):
        if case == "completed":
            return
        if case == "undo":
            await run.step("pay", pay)
        elif case == "memory":
            await run.memory.get("cart")
        elif case != "plain":
            await run.step("keep", str, (await run.ask("Token?", auth=case == "secret")).text)
        raise Failed("As planned")

    wire = await replica()
    task = await wire.send(context_id="talk")
    if case in ("expired", "secret", "memory"):
        await wire.send("a-long-token", context_id="talk")
    if case == "expired":
        await operator("dead-letters", task.id, "--dismiss")
        await wire.server.store.upkeep.expire_results(now_ms() + 1, LASTING, 9)
    before = (await wire.list()).total_size
    with pytest.raises(SetupError, match=refusal):
        await operator("resume", task.id)
    assert (await wire.list()).total_size == before


@pytest.mark.parametrize("nested", [False, True])
async def test_a_step_that_finished_just_as_it_was_cancelled_is_kept(
    agent, world, replica, resume, nested
):
    @agent.skill(durable=True)
    async def work(run):
        async def both():
            async with asyncio.TaskGroup() as group:
                group.create_task(run.step("break", world.call, "break"))
                charge = group.create_task(run.step("charge", world.call, "charge"))
            return charge.result()

        return await (run.step("both", both) if nested else both())

    world.broken = {"break"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task)) == "charge"
    assert world.calls == {"break": 2, "charge": 1}


@also_replayed
@pytest.mark.parametrize(("durable_timeout", "quotes"), [(False, 0), (False, 1), (True, 1)])
async def test_a_timeout_that_another_branch_went_on_from_is_replayed(
    agent, world, gates, replica, resume, durable_timeout, quotes
):
    @agent.skill(durable=True)
    async def work(run):
        async def pay():
            if quotes:  # The card is then tried only after the shipping has failed.
                await run.step("quote", world.call, "quote")
            try:
                async with (run.timeout if durable_timeout else asyncio.timeout)(TIMEOUT):
                    return await run.step("card", gates.through, "card")
            except TimeoutError:
                return await run.step("invoice", world.call, "invoice")

        shipped, paid = await asyncio.gather(
            run.step("ship", world.call, "ship"), pay(), return_exceptions=True
        )
        if isinstance(shipped, Exception):
            raise shipped
        return paid

    world.broken = {"ship"}
    wire = await replica()
    task = await wire.send(wait=False)
    await gates.has("card")
    wire.skip()
    task = await failed(wire, task)
    world.broken, entered = set(), gates.entered[:]
    gates.open_all()
    assert await result(wire, await resume(task, SKIP)) == "invoice"
    assert (world.calls["invoice"], gates.entered) == (1, entered)


async def test_a_withdrawn_question_stays_in_the_history(agent, world, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        with suppress(TimeoutError):
            async with run.timeout("1h"):
                await run.ask("Gift wrap?")
        await run.step("charge", world.call, "charge", len(run.history))
        await run.step("ship", world.call, "ship")
        return str(len(run.history))

    world.broken = {"ship"}
    wire = await replica()
    task = await wire.send()
    await wire.advance("1h")
    await eventually(lambda: wire.server.store.upkeep.failure(task.id))
    world.broken = set()
    assert await result(wire, await resume(task)) == "2"


async def test_an_artifact_that_reported_the_failure_is_written_anew(agent, world, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        outcome = "not shipped"
        try:
            outcome = await run.step("ship", world.call, "ship")
        finally:
            async with run.artifact("report") as out:
                await out.write(outcome)

    world.broken = {"ship"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task)) == "ship"


@pytest.mark.parametrize("cleaned_up", [False, True])
async def test_a_child_that_completed_unseen_is_kept(
    agent, gates, boot, stack, tmp_path, resume, operator, cleaned_up
):
    booker, order = Agent("Booker", "Books."), "old"
    booker.skill(lambda run: gates.block(run.text), id="book")
    options = {"store": str(tmp_path / "booker.db"), "port": 0, "grpc_port": 0}
    url = (await stack.enter_async_context(Server(booker, audit_log=os.devnull, **options))).url

    @agent.skill(durable=True)
    async def parent(run):
        await run.step("order", str, order)
        return (await run.delegate(url, "book")).text

    task = await (await boot()).send(wait=False)
    await gates.has("book")
    order = "new"
    await held(wire := await boot(), task)
    gates.open_all()
    async with await connect(url) as client:
        [child] = [each async for each in client.tasks()]
        await client.watch(child).result()
    scheduler = wire.server.scheduler
    scheduler.settings = scheduler.settings.model_copy(update={"hold_for": 0.001})
    if not cleaned_up:
        scheduler.cleaners = {"delegate": lambda *_: asyncio.sleep(0)}
    await operator("resume", task.id)
    await failed(wire, task)
    if cleaned_up:
        await owes_nothing(wire.server.store, task)
        [shown] = await operator("inspect", task.id)
        assert shown["operations"][1]["child_state"] == "COMPLETED"
    order = "old"
    assert await result(wire, await resume(task)) == "book"
    assert gates.entered == ["book"]


async def test_a_step_that_was_under_way_keeps_the_errors_that_it_caught(
    agent, world, gates, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        async def pay():
            try:
                return await run.step("card", world.call, "card")
            except ConnectionError:
                return await run.step("invoice", gates.through, "invoice")

        async def ship():
            if world.broken:
                await gates.has("invoice")
                raise ConnectionError

        return (await asyncio.gather(run.step("pay", pay), run.step("ship", ship)))[0]

    world.broken = {"card"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task)) == "invoice"
    assert world.calls == {"card": 1}


@step(undo=refund)
async def pay_slowly():
    return await pay_slowly.gates.through("pay")


async def test_it_refuses_while_a_step_that_will_be_undone_still_runs(
    agent, gates, replica, resume
):
    async def breaking():
        await gates.has("pay")
        raise ConnectionError

    @agent.skill(durable=True)
    async def work(run):
        await asyncio.gather(run.step("pay", pay_slowly), run.step("break", breaking))

    pay_slowly.gates = gates
    task = await (await replica()).send()
    with pytest.raises(SetupError, match="its failure undoes step 'pay'"):
        await resume(task)


async def test_it_refuses_if_a_waiting_task_would_change_the_memory_first(
    agent, gates, replica, resume, operator
):
    @agent.skill(durable=True, conversation="queue")
    async def work(run):
        await run.memory.get("cart")
        await run.step("stay", gates.through, run.text)
        raise Failed("As planned")

    wire = await replica()
    task = await wire.send("first", context_id="talk", wait=False)
    await gates.has("first")
    await wire.send("second", context_id="talk", wait=False)
    await operator("pause", "subject")
    gates.open_all()
    await failed(wire, task)
    with pytest.raises(SetupError, match="its conversation has gone on"):
        await resume(task)


async def test_a_successor_that_fails_before_it_has_caught_up_is_resumed_too(
    agent, world, replica, resume
):
    item = "tea"

    @agent.skill(durable=True)
    async def work(run):
        await run.step("charge", world.call, "charge", item)
        await run.step("ship", world.call, "ship")
        return "whole"

    world.broken = {"ship"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken, item = set(), "coffee"
    task = await failed(wire, await resume(task))
    item = "tea"
    assert await result(wire, await resume(task)) == "whole"
    assert world.calls == {"charge": 1, "ship": 2}


async def test_it_refuses_a_task_whose_request_has_expired_though_it_made_no_call(
    agent, replica, resume, operator
):
    @agent.skill(durable=True)
    async def work(run):
        raise Failed("As planned")

    wire = await replica()
    task = await wire.send()
    await operator("dead-letters", task.id, "--dismiss")
    await wire.server.store.upkeep.expire_results(now_ms() + 1, LASTING, 9)
    with pytest.raises(SetupError, match=r"as its results have expired$"):
        await resume(task)


async def test_the_loser_of_a_race_does_not_start_again(agent, world, gates, replica, resume):
    @agent.skill(durable=True)
    async def work(run):
        async def quick():
            for _ in range(20):
                await run.step("quick", gates.has, "slow")

        async def buy():
            await run.step("quote", world.call, "quote")
            slow = asyncio.create_task(run.step("slow", gates.through, "slow"))
            await asyncio.wait([slow, asyncio.create_task(quick())], return_when="FIRST_COMPLETED")
            slow.cancel()
            await asyncio.wait([slow])
            return await run.step("buy", world.call, "buy")

        shipped, bought = await asyncio.gather(
            run.step("ship", world.call, "ship"), buy(), return_exceptions=True
        )
        if isinstance(shipped, Exception):
            raise shipped
        return bought

    world.broken = {"ship"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task, SKIP)) == "buy"
    assert (gates.entered, world.calls["buy"]) == (["slow"], 1)


async def test_a_step_that_a_fault_in_the_skill_cancelled_goes_on(
    agent, world, gates, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        async with asyncio.TaskGroup() as group:
            slow = group.create_task(run.step("slow", gates.through, "slow"))
            await run.step("quick", gates.has, "slow")
            if world.broken:
                raise KeyError
        return slow.result()

    world.broken = {"skill"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task)) == "slow"


@pytest.mark.parametrize("broken", ["in the child", "in the parent"])
async def test_a_secret_that_a_child_asked_for_is_asked_for_only_by_a_new_child(
    agent, world, replica, resume, broken
):
    tokens = []

    @agent.skill(durable=True, default=True)
    async def parent(run):
        await run.delegate(wire.server.url, "book", skill="child")
        return await run.step("ship", world.call, "in the parent", len(run.history))

    @agent.skill(durable=True)
    async def child(run):
        await run.step("note", tokens.append, (await run.ask("Token?", auth=True)).text)
        if "in the child" in world.broken:
            raise Failed("As planned")

    world.broken = {broken}
    wire = await replica()
    task = await failed(wire, await wire.send("old-token", task=await wire.send()))
    world.broken = set()
    task = await wire.at_rest(await resume(task))
    if broken == "in the child":
        await wire.send("new-token", task=task)
    assert await result(wire, task) == "in the parent"
    assert tokens == ["old-token", *["new-token"] * (broken == "in the child")]


async def test_a_resume_that_was_cut_off_is_finished_by_the_next(
    agent, world, replica, resume, operator, monkeypatch
):
    @agent.skill(durable=True)
    async def work(run):
        return await run.step("call", world.call, "call")

    async def cut_off(*_):
        raise StoreUnavailable

    world.broken = {"call"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(type(wire.server.store.upkeep), "dismiss_failure", cut_off)
        await resuming.resume(wire.server.store, task.id)
    await result(wire, await resume(task))
    assert (await operator("dead-letters"), (await wire.list()).total_size) == ([], 2)


async def test_a_callback_that_timed_out_is_open_before_the_successor_runs(agent, replica, resume):
    urls = []

    @agent.skill(durable=True)
    async def work(run):
        callback = await run.callback("approval")
        await run.step("mail", urls.append, callback.url)
        async with run.timeout("1h"):
            return (await callback.wait()).data

    wire = await replica()
    task = await wire.send(wait=False)
    await wire.advance("1h")
    await failed(wire, task)
    assert await post(urls[0], "approved") == 410
    await wire.server.store.upkeep.set_paused("subject", True)
    await wire.server.scheduler.read_paused()
    task = await resume(task)
    assert await post(urls[0], "approved") < 300
    await wire.server.store.upkeep.set_paused("subject", False)
    assert await result(wire, task) == "approved"


async def test_one_task_that_cannot_be_resumed_does_not_hold_up_its_group(
    agent, world, replica, operator
):
    @agent.skill(durable=True)
    async def work(run):
        if run.text == "paid":
            await run.step("pay", pay)
        if world.broken:
            raise ConnectionError

    world.broken = {"skill"}
    wire = await replica()
    paid, unpaid = await wire.send("paid"), await wire.send("unpaid")
    world.broken = set()
    resumed, left = await operator("resume", unpaid.id, "--alike")
    await result(wire, pb.Task(id=resumed["new_task_id"]))
    assert (left["task_id"], "its failure undoes" in left["error"]) == (paid.id, True)


@pytest.mark.parametrize("around", ["group", "wait", "shield", "shield in a step"])
async def test_a_timeout_whose_error_leads_to_no_step_starts_over(
    agent, gates, replica, resume, around
):
    @agent.skill(durable=True)
    async def work(run):
        async def timed():
            await run.step("first", str)
            async with asyncio.timeout(TIMEOUT), asyncio.TaskGroup() as group:
                start = group.create_task if around == "group" else asyncio.create_task
                slow = start(run.step("slow", gates.through, "slow"))
                if around != "group":
                    await (asyncio.wait([slow]) if around == "wait" else asyncio.shield(slow))
            return slow.result()

        async def until_it_has_finished():
            try:
                return await timed()
            except TimeoutError:
                gates.open_all()
                await run.step("later", gates.has)
                raise

        return await (run.step("outer", until_it_has_finished) if "step" in around else timed())

    wire = await replica()
    task = await wire.send(wait=False)
    await gates.has("slow")
    wire.skip()
    task = await failed(wire, task)
    gates.open_all()
    assert await result(wire, await resume(task, *[SKIP] * ("step" in around))) == "slow"


async def test_errors_that_the_skill_fails_over_after_catching_them_are_tried_again(
    agent, world, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        steps = [run.step("ship", world.call, name) for name in "abc"]
        shipped = await asyncio.gather(*steps, return_exceptions=True)
        if not all(isinstance(each, str) for each in shipped):
            raise Failed("Some were not shipped")
        return "".join(shipped)

    world.broken = {"a", "c"}
    wire = await replica()
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task)) == "abc"
    assert world.calls == {"a": 2, "b": 1, "c": 2}


@pytest.mark.parametrize("how", ["inside a step", "beside a branch", "cut off"])
async def test_it_refuses_after_a_refund_that_is_easy_to_miss(
    agent, world, gates, replica, resume, how
):
    async def order(run, refund):
        await run.step("charge", world.call, "charge")
        try:
            raise KeyError
        except KeyError:
            await refund()
            raise

    @agent.skill(durable=True)
    async def work(run):
        async def refund():
            await run.step("refund", gates.through, "refund")

        async def open_gate():
            gates.open_all()

        async def beside():
            await run.step("wait", gates.has, "refund")
            await run.step("open", open_gate)
            await run.sleep("1h")

        async def shipping():
            try:
                await run.step("ship", world.call, "ship")
            except ConnectionError:
                refunding = asyncio.create_task(refund())
                await gates.has("refund")
                refunding.cancel()
                raise

        if how == "inside a step":
            gates.open_all()
            await run.step("order", order, run, refund)
        else:
            await (shipping() if how == "cut off" else asyncio.gather(order(run, refund), beside()))

    world.broken = {"ship"}
    wire = await replica()
    with pytest.raises(SetupError, match="ran step 'refund' after its error"):
        await resume(await failed(wire, await wire.send()))


async def test_a_call_that_a_fault_in_the_skill_made_room_for_is_not_waited_for(
    agent, world, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        async def one(name):
            async with room:
                await run.step("fetch", world.call, name)
                if world.broken:
                    raise KeyError
                return await run.step("save", str.upper, name)

        room = asyncio.Semaphore(1)
        return "".join(await asyncio.gather(one("a"), one("b")))

    world.broken = {"the skill"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task)) == "AB"


async def test_a_finally_block_that_failed_too_does_not_hide_the_failure(
    agent, world, gates, replica, resume
):
    @agent.skill(durable=True)
    async def work(run):
        async def closing():
            try:
                return await run.step("slow", gates.through, "slow")
            finally:
                await run.step("close", lambda: 1 / (not world.broken))

        async with asyncio.TaskGroup() as group:
            slow = group.create_task(closing())
            await run.step("wait", gates.has, "slow")
            if world.broken:
                raise KeyError
        return slow.result()

    world.broken = {"the skill"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task, SKIP)) == "slow"


async def test_a_timeout_starts_over_though_another_fired_while_its_step_was_stopping(
    agent, world, gates, replica, resume
):
    stopping = asyncio.Event()

    async def slow():
        try:
            return await gates.through("slow")
        finally:
            stopping.set()
            await gates.through("stop")

    @agent.skill(durable=True)
    async def work(run):
        async def beside():
            await run.step("wait", stopping.wait)
            with suppress(TimeoutError):
                async with asyncio.timeout(0.001):
                    await run.sleep("1d")
            gates.open_all()

        timed = asyncio.wait_for(run.step("slow", slow), TIMEOUT)
        return (await asyncio.gather(timed, beside()))[0]

    wire = await replica()
    task = await wire.send(wait=False)
    await gates.has("slow")
    wire.skip()
    assert await result(wire, await resume(await failed(wire, task))) == "slow"


async def test_a_step_that_the_failure_cancelled_runs_though_a_timeout_fired_as_it_stopped(
    agent, world, gates, replica, resume
):
    stopping = asyncio.Event()

    async def slow():
        try:
            return await gates.through("slow")
        finally:
            stopping.set()
            await gates.through("stop")

    async def ship():
        if world.broken:
            await gates.has("slow")
        return await world.call("ship")

    @agent.skill(durable=True)
    async def work(run):
        lock = asyncio.Lock()

        async def both():
            async with lock, asyncio.TaskGroup() as group:
                tasks = [group.create_task(run.step(each.__name__, each)) for each in (slow, ship)]
            return " ".join(each.result() for each in tasks)

        async def next_in_line():
            async with lock:
                await run.sleep(0.001)

        async def beside():
            await run.step("wait", stopping.wait)
            with suppress(TimeoutError):
                async with asyncio.timeout(0.001):
                    await run.sleep("1d")
            gates.open_all()

        return (await asyncio.gather(both(), next_in_line(), beside()))[0]

    world.broken = {"ship"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    assert await result(wire, await resume(task, SKIP)) == "slow ship"


async def test_a_fault_in_the_skill_is_not_hidden_by_a_step_that_failed_after_it(
    agent, world, gates, replica, resume
):
    async def ship():
        if world.broken:
            await gates.has("closing")
        return await world.call("ship")

    @agent.skill(durable=True)
    async def work(run):
        async def closing():
            try:
                return await run.step("slow", gates.through, "slow")
            finally:
                await run.step("close", gates.through, "closing")

        async with asyncio.TaskGroup() as outer:
            shipped = outer.create_task(run.step("ship", ship))
            shipped.add_done_callback(lambda _: gates.open("closing"))
            async with asyncio.TaskGroup() as inner:
                slow = inner.create_task(closing())
                await run.step("wait", gates.has, "slow")
                if world.broken:
                    raise KeyError
        return f"{slow.result()} {shipped.result()}"

    world.broken = {"ship"}
    wire = await replica(hold_for=0.001)
    task = await failed(wire, await wire.send())
    world.broken = set()
    gates.open_all()
    assert await result(wire, await resume(task, SKIP)) == "slow ship"


async def test_a_step_that_was_cut_off_does_not_get_a_new_key_with_new_arguments(
    agent, gates, boot, resume
):
    order = "old"

    @agent.skill(durable=True)
    async def work(run):
        return await run.step("charge", gates.through, order)

    task = await (await boot()).send(wait=False)
    await gates.has("old")
    order = "new"
    gates.open("new")
    wire = await boot(hold_for=0.001)
    await failed(wire, await resume(await failed(wire, task)))
    assert gates.entered == ["old"]
