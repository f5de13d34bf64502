"""`@step`: tries, pauses, timeouts and keys."""

import asyncio
import threading
from functools import partial
from itertools import count, pairwise

import pytest

import a2ad
from a2ad import Failed, Rejected, step
from a2ad.core.lifecycle import CANCELED, WORKING
from a2ad.service.runtime.threads import Thread
from tests.support.waiting import TIMEOUT, eventually, skip
from tests.support.wire import folded, text_of
from tests.waits.kit import also_replayed, failure, held, result, suspended


@pytest.fixture
def calls(agent):
    """`calls(function, *arguments)` gives the agent a skill that has that one step."""

    def calls(function, *arguments):
        @agent.skill(durable=True)
        async def skill(run):
            try:
                return await run.step("work", function, *arguments)
            except Exception as error:
                return repr(error)

    return calls


def failing(times, **policy):
    """A step that fails so often. Its `keys` has the step key of each try."""

    @step(**{"backoff": 0} | policy)
    async def work():
        work.keys.append(a2ad.step_key())
        if len(work.keys) <= times:
            raise OSError(f"try {len(work.keys)}")
        return "done"

    work.keys = []
    return work


@also_replayed
@pytest.mark.parametrize(
    ("policy", "tries", "outcome"),
    [
        ({}, 1, "OSError('try 1')"),
        ({"tries": 3}, 3, "OSError('try 3')"),
        ({"tries": 9}, 4, "done"),
        ({"tries": 9, "retry_on": KeyError}, 1, "OSError('try 1')"),
        ({"tries": 9, "retry_on": (KeyError, OSError)}, 4, "done"),
        ({"tries": 9, "retry_on": [OSError]}, 4, "done"),
        ({"tries": 9, "retry_on": lambda error: "1" in str(error)}, 2, "OSError('try 2')"),
    ],
)
async def test_a_step_is_tried_under_one_key_as_its_policy_says(
    boot, calls, policy, tries, outcome
):
    calls(work := failing(3, **policy))
    assert text_of(await (await boot()).send()) == outcome
    assert work.keys == work.keys[:1] * tries


@pytest.mark.parametrize("error", [Rejected, Failed])
async def test_an_error_that_ends_the_task_is_not_retried(boot, calls, error):
    tries = []

    @step(tries=3, backoff=0)
    def work():
        tries.append(1)
        raise error("no")

    calls(work)
    await (await boot()).send()
    assert tries == [1]


async def test_a_result_that_cannot_be_recorded_is_not_retried(boot, calls):
    tries = []
    calls(step(tries=3, backoff=0)(lambda: tries.append(1) or object()))
    said = text_of(await (await boot()).send())
    assert ("the result of step 'work' cannot be recorded" in said, tries) == (True, [1])


async def test_the_policy_of_a_partial_applies(boot, calls):
    work = failing(2)
    calls(step(tries=3, backoff=0)(partial(work)))
    assert text_of(await (await boot()).send()) == "done"


async def test_a_partial_of_a_step_keeps_its_policy(boot, calls):
    calls(partial(failing(2, tries=3)))
    assert text_of(await (await boot()).send()) == "done"


async def test_pauses_start_at_a_second_and_double_with_jitter_up_to_a_ceiling(boot, calls):
    times = []

    @step(tries=13)
    async def work():
        times.append(wire.server.clock.now() / 1000)
        raise OSError

    calls(work)
    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("1h")
    assert await result(wire, task) == "OSError()"
    longest = [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300]
    shares = [(b - a) / most for (a, b), most in zip(pairwise(times), longest, strict=True)]
    assert min(shares) >= 0.5
    assert max(shares[2:]) < 1.2
    assert len({round(share, 2) for share in shares}) > 3


async def test_a_pause_costs_no_memory_and_the_count_survives_a_crash(boot, calls):
    calls(work := failing(9, tries=3, backoff="2h"))
    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    wire = await boot()
    await wire.advance("59m")
    assert ((await wire.get(task)).status.state, len(work.keys)) == (WORKING, 1)
    await wire.advance("4h")
    assert (await result(wire, task), work.keys) == ("OSError('try 3')", work.keys[:1] * 3)


async def test_a_try_that_a_crash_cuts_off_does_not_count(boot, calls):
    keys = []

    @step(tries=2, backoff=0)
    async def work():
        keys.append(a2ad.step_key())
        if len(keys) == 2:
            await asyncio.Event().wait()
        raise OSError(len(keys))

    calls(work)
    task = await (await boot()).send(wait=False)
    await eventually(lambda: len(keys) == 2)
    assert (await result(await boot(), task), keys) == ("OSError(3)", keys[:1] * 3)


async def test_a_cancel_during_a_pause_ends_the_tries(boot, calls):
    calls(work := failing(9, tries=3, backoff="1h"))
    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    assert (await wire.cancel(task)).status.state == CANCELED
    await wire.advance("1d")
    assert len(work.keys) == 1


@also_replayed
async def test_a_timeout_around_a_pause_ends_the_tries(agent, boot):
    work = failing(9, tries=3, backoff="4h")

    @agent.skill(durable=True)
    async def skill(run):
        with pytest.raises(TimeoutError):
            async with run.timeout("1h"):
                await run.step("work", work)
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("2d")
    assert (await result(wire, task), len(work.keys)) == ("", 1)


@also_replayed
async def test_each_try_has_its_own_timeout_whatever_retry_on_says(boot, calls):
    tries = []

    @step(tries=2, backoff=0, timeout="20ms", retry_on=KeyError)
    async def work():
        tries.append(1)
        await asyncio.Event().wait()

    calls(work)
    said = text_of(await (await boot()).send())
    assert (said, tries) == ("TimeoutError(\"step 'work' ran past its timeout of 0.02 s\")", [1, 1])


async def test_tries_of_a_def_step_that_overruns_never_overlap(boot, calls, monkeypatch):
    marks, may_return, returned = [], threading.Semaphore(0), Thread.returned
    loop = asyncio.get_running_loop()
    # A try returns only once the next one waits for it.
    monkeypatch.setattr(Thread, "returned", lambda self: may_return.release() or returned(self))

    @step(tries=3, backoff=0, timeout=TIMEOUT)
    def work():
        marks.append("in")
        loop.call_soon_threadsafe(skip)
        may_return.acquire(timeout=60)
        marks.append("out")

    calls(work)
    assert text_of(await (await boot()).send()).startswith("TimeoutError")
    may_return.release()
    await eventually(lambda: len(marks) == 6)
    assert marks == ["in", "out"] * 3


@also_replayed
async def test_steps_that_finished_inside_a_try_are_not_redone(agent, boot):
    numbers, inner = count(), failing(1)

    @step(tries=2, backoff="1h")
    async def outer(run):
        return [await run.step("number", lambda: next(numbers)), await run.step("inner", inner)]

    @agent.skill(durable=True)
    async def skill(run):
        return str(await run.step("outer", outer, run))

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("1h")
    assert (await result(wire, task), inner.keys) == ("[0, 'done']", inner.keys[:1] * 2)


@also_replayed
@pytest.mark.parametrize("backoff", [0, "1h"])
@pytest.mark.parametrize("opened_in", ["skill", "step"])
async def test_only_the_last_tries_output_remains(agent, boot, opened_in, backoff):
    texts = iter([["a wrong ", "and long ", "start"], ["right"]])

    async def write(out):
        for chunk in (chunks := next(texts)):
            await out.write(chunk)
        if len(chunks) > 1:
            raise OSError

    async def open_and_write(run):
        async with run.artifact("story") as out:
            await out.write("<")
            await write(out)
            await out.write(">")

    @agent.skill(durable=True)
    async def skill(run):
        retried = step(tries=2, backoff=backoff)
        if opened_in == "step":
            await run.step("write", retried(open_and_write), run)
        else:
            async with run.artifact("story") as out:
                await out.write("<")
                await run.step("write", retried(write), out)
                await out.write(">")
        await run.sleep("1h")

    wire = await boot()
    task = await wire.send(wait=False)
    await wire.advance("3h")
    assert await result(wire, task) == "<right>"
    assert text_of(folded([event async for _, event in wire.resume(task, 0)])) == "<right>"


async def test_a_key_identifies_a_call_whose_arguments_differ_between_runs(agent, boot):
    tokens, fetched = count(), []

    @step(key=lambda page, *, token: page)
    async def fetch(page, *, token):
        fetched.append((page, token))
        return page

    @agent.skill(durable=True)
    async def skill(run):
        page = run.text if run.text == "steady" else f"page {next(tokens)}"
        got = await run.step("fetch", fetch, page, token=next(tokens))
        await run.sleep("1h")
        return got

    wire = await boot()
    steady = await wire.send("steady", wait=False)
    await wire.advance("1h")
    assert (await result(wire, steady), fetched) == ("steady", [("steady", 0)])
    changing = await wire.send("changing", wait=False)
    await wire.advance("1h")
    assert (await held(wire, changing), len(fetched)) == ("replay departs from its records", 2)


async def test_step_keys_differ_between_calls_and_tasks(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        async def nested():
            before = a2ad.step_key()
            inner = await run.step("key", a2ad.step_key)
            assert before == run.step_key == a2ad.step_key()
            return f"{before} {inner}"

        return " ".join([await run.step("key", nested), await run.step("key", a2ad.step_key)])

    wire = await boot()
    keys = [key for _ in range(2) for key in (await result(wire, await wire.send())).split()]
    assert len(set(keys)) == 6


async def test_there_is_no_step_key_outside_a_step(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("key", a2ad.step_key)
        return a2ad.step_key()

    wire = await boot()
    said = await failure(wire, await wire.send())
    assert said == "RuntimeError: the step key can be read only inside a step's function"


async def test_the_function_stays_callable_and_gets_all_keywords(agent, boot):
    @step(tries=2)
    def echo(**keywords):
        return str(keywords)

    @agent.skill(durable=True)
    async def skill(run):
        return await run.step("echo", echo, name="n", tries=5, timeout=6)

    assert (echo(tries=1), step(echo)) == ("{'tries': 1}", echo)
    assert text_of(await (await boot()).send()) == "{'name': 'n', 'tries': 5, 'timeout': 6}"


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"tries": 0}, "tries must be a whole number from 1 up, not 0"),
        ({"tries": 1.5}, "tries must be a whole number from 1 up, not 1.5"),
        ({"backoff": -1}, "backoff cannot be -1, which is negative"),
        ({"timeout": "long"}, "a step's timeout cannot be 'long'"),
        ({"retry_on": "OSError"}, "retry_on takes exception classes or a function"),
        ({"retry_on": (OSError, 503)}, "retry_on takes exception classes or a function"),
        ({"retry_on": int}, "retry_on takes exception classes or a function"),
        ({"key": "id"}, "key takes a function of the step's arguments"),
    ],
)
def test_a_bad_policy_is_an_error_that_names_the_cause(policy, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        step(**policy)


def test_options_go_by_name():
    with pytest.raises(TypeError, match="such as tries=3"):
        step(3)
