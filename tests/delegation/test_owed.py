"""A parent owes its children their cancelling, and holds no running place while it waits."""

import asyncio

import pytest

from a2ad.core.errors import TaskNotFound
from tests.support.durable import both_stores, outcome
from tests.support.waiting import eventually


@pytest.fixture
def lead(worker):
    async def lead(run):
        return (await run.delegate(worker.url, run.text)).text if run.text != "alone" else "done"

    return lead


@pytest.fixture(autouse=True)
def cancels_reply_at_once(monkeypatch):
    monkeypatch.setattr("a2ad.service.tasks.service.SECONDS_TO_PASS_ON", 0)


@pytest.mark.parametrize("order", ["slow", "ask"])
async def test_a_child_is_cancelled_though_the_process_that_started_it_died(
    deploy, lead, worker, order
):
    task = await (await deploy(lead)).send(order, wait=order == "ask")
    await eventually(lambda: worker.calls)
    await (await deploy(lead)).cancel(task)

    await worker.comes_to("CANCELED")


@both_stores
@pytest.mark.parametrize("then", ["nothing", "a crash", "the skill is removed"])
async def test_a_child_that_was_unreachable_is_cancelled_once_it_is_back(
    deploy, lead, worker, start_worker, then
):
    wire = await deploy(lead)
    task = await wire.send("ask")
    await worker.server.stop()
    assert outcome(await wire.cancel(task)) == ("CANCELED", "")
    if then != "nothing":
        await deploy(lead, id="work" if then == "a crash" else "other")

    await (await start_worker()).comes_to("CANCELED")


@both_stores
async def test_retention_waits_until_the_child_is_cancelled(deploy, lead, worker, start_worker):
    wire = await deploy(lead, retention=0.05)

    async def until_deleted(task):
        async def is_deleted():
            return await wire.server.store.row(task.id) is None

        await eventually(is_deleted, 20)

    task = await wire.send("ask")
    await worker.server.stop()
    await wire.cancel(task)
    await until_deleted(await wire.send("alone"))
    assert outcome(await wire.get(task)) == ("CANCELED", "")

    worker = await start_worker()
    await until_deleted(task)
    assert await worker.states() == ["CANCELED"]
    with pytest.raises(TaskNotFound):
        await wire.get(task)


@pytest.mark.parametrize("in_step", [False, True])
async def test_parents_leave_their_running_place_to_their_children(deploy, in_step):
    async def count_down(run):
        async def delegate():
            return (await run.delegate(wire.server.url, str(int(run.text) - 1))).text

        if run.text == "0":
            return "0"
        return run.text + await (run.step("delegate", delegate) if in_step else delegate())

    wire = await deploy(count_down, max_running=1)
    tasks = await asyncio.gather(*(wire.send("2") for _ in range(3)))

    assert list(map(outcome, tasks)) == [("COMPLETED", "210")] * 3


@both_stores
async def test_a_childs_question_inside_a_step_does_not_repeat_the_steps_effects(deploy, worker):
    effects = []

    async def work(run):
        async def order():
            effects.append("charge")
            answers = [(await run.delegate(worker.url, f"ask {n}")).text for n in range(2)]
            effects.append("ship")
            return ", ".join(answers)

        return await run.step("order", order)

    wire = await deploy(work)
    task = await wire.send()
    for answer in ("red", "blue"):
        assert outcome(task) == ("INPUT_REQUIRED", "Which one?")
        task = await wire.send(answer, task=task)

    assert outcome(task) == ("COMPLETED", "ask 0: red, ask 1: blue")
    assert (effects, worker.calls) == (["charge", "ship"], ["ask 0", "ask 1"])


@pytest.mark.parametrize("in_step", [False, True])
async def test_parents_that_wake_together_keep_to_max_running(deploy, worker, in_step):
    busy, counts, go = set(), [], asyncio.Event()

    async def finish(task_id):
        busy.add(task_id)
        counts.append(len(busy))
        await go.wait()
        busy.remove(task_id)

    async def work(run):
        async def both():
            await run.delegate(worker.url, "slow")
            await (finish(run.task_id) if in_step else run.step("finish", finish, run.task_id))

        await (run.step("both", both) if in_step else both())
        return "done"

    wire = await deploy(work, max_running=2)
    tasks = [await wire.send(wait=False) for _ in range(6)]
    await eventually(lambda: len(worker.calls) == 6)
    worker.go.set()
    executions = wire.server.scheduler._executions
    await eventually(lambda: len(busy) + sum(bool(each._taking_places) for each in executions) == 6)
    go.set()

    assert [outcome(await wire.at_rest(task)) for task in tasks] == [("COMPLETED", "done")] * 6
    assert max(counts) == 2
