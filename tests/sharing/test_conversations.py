"""`@agent.skill(conversation=...)`: one task at a time owns a caller's context."""

import asyncio

import pytest
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.tasks import TaskUpdater
from pydantic import BaseModel

from a2ad import Agent, InputRequired
from a2ad.core.errors import ResourceExhausted, UnsupportedOperation
from a2ad.core.lifecycle import CANCELED, COMPLETED, INPUT_REQUIRED, SUBMITTED, WORKING
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.store.payloads import SUCCESSOR
from tests.sharing.kit import send_all, states
from tests.support.durable import both_stores, on_postgres
from tests.support.waiting import eventually
from tests.support.wire import message, text_of
from tests.waits.kit import post, result, suspended

TALK = {"context_id": "talk"}


@pytest.fixture
def chat(agent, gates):
    def declare(mode):
        @agent.skill(conversation=mode)
        async def chat(run):
            return await gates.through(run.text)

    return declare


@both_stores
async def test_messages_queue_in_order_and_other_conversations_go_on(chat, gates, callers):
    chat("queue")
    alice, bob = await callers("alice", "bob")
    first = await alice.send("a", wait=False)
    rest = await send_all(alice, "bcd", context_id=first.context_id)
    assert states([first, *rest]) == [WORKING] + [SUBMITTED] * 3
    await bob.send("bob's", wait=False, context_id=first.context_id)
    await alice.send("elsewhere", wait=False, **TALK)
    await gates.has("a", "bob's", "elsewhere")

    await alice.cancel(rest[0])
    for name in "acd":
        await gates.has(name, "bob's", "elsewhere")
        gates.open(name)


@both_stores
async def test_the_order_outlasts_a_crash(chat, gates, boot):
    chat("queue")
    tasks = await send_all(await boot(), "abc", **TALK)
    wire = await boot()
    gates.open_all()
    await result(wire, tasks[-1])
    assert (gates.entered, gates.most_inside) == (["a", "b", "c"], 1)


@both_stores
async def test_a_message_interrupts_the_owner_but_its_repeat_does_not(chat, gates, replica):
    chat("interrupt")
    wire = await replica()
    old = await wire.send("old", wait=False, **TALK)
    newer = message("new", **TALK)
    copies = await asyncio.gather(*(wire.send(newer, wait=False) for _ in range(3)))
    status = (await wire.get(old)).status
    assert (status.state, text_of(status.message)) == (
        CANCELED,
        "A newer message has interrupted this task",
    )
    assert (await wire.send(newer, wait=False)).id == copies[0].id == copies[1].id == copies[2].id
    gates.open_all()
    assert await result(wire, copies[0]) == "new"


async def test_a_message_that_is_refused_interrupts_nothing(chat, gates, replica):
    chat("interrupt")
    wire = await replica(max_task_bytes=2000)
    owner = await wire.send("owner", wait=False, **TALK)
    with pytest.raises(Exception, match="past the limit of 2000 bytes"):
        await wire.send("x" * 3000, **TALK)
    assert (await wire.get(owner)).status.state == WORKING


async def test_an_interrupt_needs_no_room_but_that_of_the_task_it_ends(chat, gates, replica):
    chat("interrupt")
    wire = await replica(max_running=1, max_queued=0)
    await wire.send("old", wait=False, **TALK)
    await wire.send("new", wait=False, **TALK)
    await gates.has("new")
    with pytest.raises(ResourceExhausted):
        await wire.send("elsewhere")


@on_postgres
async def test_of_messages_to_several_replicas_at_once_all_but_one_are_rejected(chat, replica):
    chat("reject")
    wires = [await replica(), await replica()]
    sends = (wire.send(wait=False, **TALK) for wire in wires * 5)
    outcomes = await asyncio.gather(*sends, return_exceptions=True)
    [owner] = (await wires[0].list()).tasks
    refusals = [each for each in outcomes if isinstance(each, UnsupportedOperation)]
    assert [each.metadata["busyWith"] for each in refusals] == [owner.id] * 9

    await wires[1].cancel(owner)
    assert (await wires[0].send(wait=False, **TALK)).status.state == WORKING


class Order(BaseModel):
    item: str


@both_stores
@pytest.mark.parametrize("mode", ["queue", "interrupt", "reject"])
async def test_a_message_with_only_the_context_answers_the_open_question(agent, replica, mode):
    @agent.skill(conversation=mode, durable=True)
    async def order(run, order: Order):
        return f"{(await run.ask('Size?')).text} {(await run.ask('Milk?')).text} {order.item}"

    @agent.skill(default=True)
    async def small_talk(run):
        return "Nice day"

    wire = await replica()
    opening, answer = message({"item": "tea"}, **TALK), message("large", **TALK)
    task = await wire.send(opening)
    for repeated in (opening, answer, answer, opening):
        again = await wire.send(repeated)
        assert (again.id, again.status.state) == (task.id, INPUT_REQUIRED)
    assert text_of(await wire.send(skill="small_talk", **TALK)) == "Nice day"
    assert text_of(await wire.send("black", **TALK)) == "large black tea"
    assert (await wire.send(answer)).id == task.id


async def test_of_two_messages_one_answers_and_the_other_comes_next(agent, replica):
    @agent.skill(conversation="queue")
    async def chat(run):
        if run.text == "start":
            raise InputRequired("Which?")
        return f"{len(run.history)} {run.text}"

    wire = await replica()
    await wire.send("start", **TALK)
    tasks = await asyncio.gather(wire.send("x", **TALK), wire.send("x", **TALK))
    assert sorted(map(text_of, tasks)) == ["1 x", "3 x"]


async def test_answers_by_context_add_their_webhook_once(agent, replica, closed_port):
    @agent.skill(conversation="queue")
    async def chat(run):
        raise InputRequired("More?")

    address = f"127.0.0.1:{closed_port}"
    wire = await replica(push_allow=[address])
    hook = {"task_push_notification_config": {"url": f"http://{address}/hook"}}
    for _ in range(3):
        task = await wire.send(configuration=hook, **TALK)
    assert len(await wire.server.store.outbox.of_task(task.id)) == 1


async def test_an_owner_keeps_its_conversation_while_it_sleeps(agent, replica):
    @agent.skill(conversation="queue", durable=True, concurrency=1)
    async def chat(run):
        await run.sleep(run.text)
        return run.text

    wire = await replica()
    sleeper, waiter = await send_all(wire, ["1d", "0s"], **TALK)
    await suspended(wire, sleeper)
    assert (await wire.send("0s")).status.state == COMPLETED
    assert (await wire.get(waiter)).status.state == SUBMITTED
    await wire.advance("1d")
    assert await result(wire, waiter) == "0s"


async def test_a_post_to_a_resumed_task_does_not_let_it_jump_the_line(
    agent, gates, replica, command
):
    urls = []

    @agent.skill(conversation="queue", durable=True)
    async def chat(run):
        if run.text == "resumed":
            await run.step("mail", urls.append, (await run.callback("approval")).url)
            if not gates.entered:
                raise ConnectionError
        return await gates.through(run.text)

    wire = await replica()
    failed = await wire.send("resumed", **TALK)
    await wire.send("owner", wait=False, **TALK)
    await gates.has("owner")
    await command("resume", failed.id)
    store = wire.server.store
    successor = pb.Task(id=(await store.records(failed.id))[SUCCESSOR].decode())
    await post(urls[0])

    async def has_seen_the_post():
        return (await store.row(successor.id)).signals_read or "resumed" in gates.entered

    await eventually(has_seen_the_post)
    await wire.advance(0)
    assert gates.entered == ["owner"]
    gates.open_all()
    assert await result(wire, successor) == "resumed"


@pytest.mark.parametrize("mode", ["queue", "interrupt"])
@pytest.mark.parametrize("path", ["talk", "aside talk"])
async def test_a_child_that_needs_its_ancestors_conversation_fails_at_once(
    agent, replica, mode, path
):
    @agent.skill(conversation=mode, durable=True)
    async def chat(run):
        context_id, _, rest = run.text.partition(" ")
        try:
            return (await run.delegate(wire.server.url, rest, context_id=context_id)).text
        except UnsupportedOperation as refusal:
            return refusal.message

    wire = await replica()
    assert "waiting for this very call" in await result(wire, await wire.send(path, **TALK))


async def test_a_hosted_executor_has_conversations_too(replica):
    class Executor:
        async def execute(self, context, queue):
            task = context.current_task or new_task_from_user_message(context.message)
            updater = TaskUpdater(queue, task.id, task.context_id)
            if context.current_task:
                await updater.add_artifact([new_text_part(context.get_user_input())])
                await updater.complete()
            else:
                await queue.enqueue_event(task)
                await updater.requires_input(updater.new_agent_message([new_text_part("Which?")]))

    card = {"name": "Hosted", "description": "Asks once."}
    wire = await replica(Agent.from_executor(Executor(), card, conversation="queue"))
    asking = await wire.send(**TALK)
    answered = await wire.send("this one", **TALK)
    assert (answered.id, text_of(answered)) == (asking.id, "this one")
