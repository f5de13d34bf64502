import asyncio
import random
import uuid

import pytest

from a2ad import Agent, File, Run, connect
from a2ad.client import Chunk, TaskFailed, Unreachable
from a2ad.core.errors import A2AError
from a2ad.service.api.run import handle_of
from a2ad.service.store.payloads import CallContext
from tests.support.waiting import eventually

ALICE, BOSS = "a" * 32, "b" * 32


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(f'alice = "{ALICE}"\nboss = "{BOSS}"\n')
    return path


async def test_a_question_goes_up_and_its_answer_down(boss, worker, start, binding):
    boss.peer(worker.url, binding=binding)

    @boss.skill(durable=True)
    async def lead(run: Run):
        first = await run.delegate(worker.url, "shout")
        return f"{first.text}, {(await run.delegate(worker.url, 'ask')).text}"

    client = await start()
    task = await client.send("go")
    assert (task.state, task.question) == ("INPUT_REQUIRED", "Which one?")
    assert (await client.send("blue", task=task)).text == "SHOUT, ask: blue"
    assert worker.calls == ["shout", "ask"]


async def test_an_auth_answer_is_in_neither_history(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        return (await run.delegate(worker.url, "login")).text

    client = await start()
    task = await client.send("go")
    assert task.state == "AUTH_REQUIRED"
    task = await client.send("s3cret", task=task)
    assert task.text == "login: 6"
    [child] = await worker.tasks()
    assert (
        "s3cret" not in f"{(await client.get(task)).proto}{(await worker.client.get(child)).proto}"
    )


async def test_an_answer_that_the_child_refuses_is_asked_for_again(boss, worker, start):
    @boss.skill(durable=True, input_modes=["*/*"])
    async def lead(run: Run):
        return (await run.delegate(worker.url, "ask")).text

    client = await start()
    task = await client.send(File(b"x", "a.png"), task=await client.send("go"))
    assert task.question.startswith("Which one?\nThe answer was not accepted: ")
    assert (await client.send("blue", task=task)).text == "ask: blue"


async def test_the_skill_may_answer_by_itself(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        return (await run.delegate(worker.url, "ask", answer=lambda child: child.question[:5])).text

    assert (await (await start()).send("go")).text == "ask: Which"


async def test_output_streams_through_without_the_childs_ids(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        await run.delegate(worker.url, "slow", stream=True)
        await run.delegate(worker.url, "ask", stream=True)

    client = await start()
    stream, seen = client.stream("go"), []
    async for event in stream:
        seen.append(event.text)
        if event.text == "one ":
            worker.go.set()
    assert [text for text in seen if text] == ["Thinking", "one ", "two", "Which one?"]
    task = await client.send("blue", task=stream.task)
    assert [(a.name, a.text) for a in task.artifacts] == [
        ("slow.txt", "one two"),
        ("work", "ask: blue"),
    ]
    shown = str((await client.get(task)).proto)
    for child in await worker.tasks():
        child = await worker.client.get(child)
        ids = [child.id, child.context_id, *(artifact.id for artifact in child.artifacts)]
        ids += [message.message_id for message in child.proto.history]
        assert not [each for each in ids if each in shown]


async def test_a_child_works_on_while_its_parent_asks_and_no_chunk_repeats(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        async def ask_later():
            await eventually(lambda: handle_of(run).writer.task.artifacts)
            await run.ask("Sure?")

        await asyncio.gather(run.delegate(worker.url, "slow", stream=True), ask_later())

    client = await start()
    task = await client.send("go")
    assert (task.text, task.question) == ("one ", "Sure?")
    worker.go.set()
    stream = client.stream("yes", task=task)
    chunks = [(e.text, e.restart) async for e in stream if isinstance(e, Chunk) and e.text]
    assert (chunks, stream.task.text) == ([("two", False)], "one two")
    assert (worker.calls, worker.stopped) == (["slow"], [])


@pytest.mark.parametrize("seed", range(3))
async def test_a_fan_out_keeps_its_results_apart_in_any_order_of_replay(boss, worker, start, seed):
    orders, shuffler = (
        [f"{word} {n}" for word in ("ask", "shout") for n in range(4)],
        random.Random(seed),
    )

    @boss.skill(durable=True)
    async def lead(run: Run):
        shuffled = shuffler.sample(orders, len(orders))
        tasks = await asyncio.gather(*(run.delegate(worker.url, each) for each in shuffled))
        return {order: task.text for order, task in zip(shuffled, tasks, strict=True)}

    client = await start()
    task = await client.send("go")
    for answer in "abcd":
        assert task.question == "Which one?"
        task = await client.send(answer, task=task)
    assert all(text.lower().startswith(order) for order, text in task.data.items())
    assert sorted(text[-1] for text in task.data.values() if ":" in text) == list("abcd")
    assert sorted(worker.calls) == orders


async def test_the_same_content_twice_is_two_children(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        await asyncio.gather(*(run.delegate(worker.url, "same") for _ in range(3)))
        await run.ask("More?")
        await run.delegate(worker.url, "same")

    client = await start()
    await client.send("yes", task=await client.send("go"))
    assert worker.calls == ["same"] * 4


async def test_a_question_from_inside_a_step(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        async def inner() -> str:
            return (await run.delegate(worker.url, "ask")).text

        return await run.step("inner", inner)

    client = await start()
    assert (await client.send("blue", task=await client.send("go"))).text == "ask: blue"


async def test_a_replay_with_other_content_starts_no_second(boss, worker, start, caplog):
    @boss.skill(durable=True)
    async def lead(run: Run):
        await run.delegate(worker.url, f"ask {uuid.uuid4()}")

    client = await start(hold_for=0)
    with pytest.raises(TaskFailed):
        await client.send("blue", task=await client.send("go"))
    assert "other arguments than it was recorded with: content" in caplog.text
    await worker.comes_to("CANCELED")


async def test_failures_are_raised_alike_on_every_run(boss, worker, start, closed_port):
    nowhere, runs = f"http://127.0.0.1:{closed_port}", []

    @boss.skill(durable=True)
    async def lead(run: Run):
        runs.append([])
        for url, order in [(worker.url, "fail"), (worker.url, "reject"), (nowhere, "x")]:
            try:
                await run.delegate(url, order)
            except A2AError as error:
                runs[-1].append((type(error), str(error)))
        await run.ask("Go on?")

    client = await start()
    await client.send("yes", task=await client.send("go"))
    assert runs[0] == runs[1]
    assert [kind for kind, _ in runs[0]] == [TaskFailed, TaskFailed, Unreachable]
    assert worker.calls == ["fail", "reject"]


async def test_a_childs_failure_stays_opaque_and_stops_its_siblings(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        await asyncio.gather(run.delegate(worker.url, "slow"), run.delegate(worker.url, "fail"))

    with pytest.raises(TaskFailed, match="internal error"):
        await (await start()).send("go")
    await worker.comes_to("CANCELED", "FAILED")


async def test_a_child_that_someone_cancels_is_a_failure(boss, worker, start):
    @boss.skill(durable=True)
    async def lead(run: Run):
        with pytest.raises(TaskFailed) as failure:
            await run.delegate(worker.url, "slow")
        return failure.value.task.state

    client = await start()
    task = await client.send("go", wait=False)
    await worker.client.cancel((await eventually(worker.tasks))[0])
    assert (await client.wait(task)).text == "CANCELED"


@pytest.mark.parametrize("branches", [1, 2])
async def test_a_circle_ends_with_a_clear_error(serve, branches):
    agent, runs = Agent("Circle", "Asks itself.", max_hops=3), []

    @agent.skill(durable=True)
    async def again(run: Run):
        runs.append(run.task_id)
        async with asyncio.TaskGroup() as group:
            for _ in range(branches):
                group.create_task(run.delegate(server.url, run.text))

    server = await serve(agent)
    async with connect(server.url) as client:
        with pytest.raises(TaskFailed, match=r"limit of 3 hops.*circle"):
            await client.send("go")
    assert 4 <= len(runs) <= sum(branches**hop for hop in range(4))


async def test_the_trace_goes_on_and_the_callers_key_does_not(boss, start_worker, serve, keys):
    worker = await start_worker(api_keys=keys, allow_anonymous=True)

    @boss.skill(durable=True)
    async def lead(run: Run):
        await run.delegate(worker.url, "shout")

    server, trace_id = await serve(boss, api_keys=keys), "1234" * 8
    async with connect(server.url, api_key=ALICE) as client:
        await client.send("go", headers={"traceparent": f"00-{trace_id}-{'5' * 16}-01"})
    origin = CallContext.load(handle_of(worker.last_run).writer.row.origin)
    assert (origin.trace["traceparent"].split("-")[1], origin.hops) == (trace_id, 1)
    assert worker.last_run.caller.anonymous


@pytest.mark.parametrize("own", [True, False])
async def test_credentials_reach_the_child_and_serve_to_cancel_it(boss, start_worker, start, own):
    def authenticate(call):
        return call.headers.get("authorization", "").removeprefix("Bearer ") or None

    worker = await start_worker(authenticator=authenticate, allow_anonymous=True)
    boss.peer(worker.url + "/", token="boss")

    @boss.skill(durable=True)
    async def lead(run: Run):
        token = None if own else (await run.ask("Token?", auth=True)).text
        await run.delegate(worker.url, "ask", caller_token=token)

    client = await start()
    task = await client.send("go")
    if not own:
        task = await client.send("alice", task=task)
    name = "boss" if own else "alice"
    assert worker.last_run.caller.id.endswith(name)
    await client.cancel(task)
    async with connect(worker.url, token=name) as owner:
        assert (await owner.get(worker.last_run.task_id)).state == "CANCELED"


async def test_misuse_is_explained(boss, worker, start, caplog):
    @boss.skill
    async def plain(run: Run):
        await run.delegate(worker.url, "shout")

    @boss.skill(durable=True)
    async def keyed(run: Run):
        await run.delegate(worker.url, "shout", token="t")

    client = await start()
    for skill, advice in [("plain", "durable=True"), ("keyed", "agent.peer(url")]:
        with pytest.raises(TaskFailed):
            await client.send("go", skill=skill)
        assert advice in caplog.text
    assert worker.calls == []


async def test_a_child_that_ends_during_a_replay_waits_for_what_ended_before_it(
    boss, worker, start
):
    async def think():
        await eventually(lambda: worker.calls)

    async def child_is_recorded():
        rows = await client.server.store.operations(task.id)
        return any(row.kind == "delegate" and row.settled_order for row in rows)

    @boss.skill(durable=True)
    async def lead(run: Run):
        async def own_work():
            if worker.go.is_set():
                await eventually(child_is_recorded)
            await run.step("think", think)
            return "own work"

        async def childs_work():
            return (await run.delegate(worker.url, "slow")).text

        branches = [asyncio.create_task(each) for each in (own_work(), childs_work())]
        first = await next(asyncio.as_completed(branches))
        await run.ask(f"Is {first} enough?")
        return first

    client = await start()
    task = await client.send("go")
    worker.go.set()
    await worker.comes_to("COMPLETED")
    assert (await client.send("yes", task=task)).text == "own work"
