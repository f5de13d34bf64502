"""Timeouts, races and cancellations come out on a replay as they first did."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import pytest

from a2ad.core.extensions import QUESTION_ID
from a2ad.core.lifecycle import is_held
from tests.support.durable import both_stores, forever, on_postgres, outcome
from tests.support.waiting import TIMEOUT, eventually, skip

SOON, NEVER = 0.03, 3600


def always(seen):
    """What the first run and each replay saw. A crash just as a task parks adds a replay."""
    assert len(seen) > 1
    assert seen == [seen[0]] * len(seen)
    return seen[0]


async def time_out(wire, has_begun):
    """Send a task, and let its TIMEOUT run out once it has got so far. Returns it at rest."""
    task = await wire.send(wait=False)
    await eventually(has_begun)
    skip()
    return await wire.at_rest(task)


async def direct(seconds, work):
    async with asyncio.timeout(seconds):
        return await work()


async def wait_for(seconds, work):
    return await asyncio.wait_for(work(), seconds)


async def around_gather(seconds, work):
    async with asyncio.timeout(seconds):
        return (await asyncio.gather(work()))[0]


async def in_exit_stack(seconds, work):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(seconds))
        return await work()


async def in_context_manager(seconds, work):
    @asynccontextmanager
    async def limited():
        async with asyncio.timeout(seconds):
            yield

    async with limited():
        return await work()


async def in_generator(seconds, work):
    async def results():
        async with asyncio.timeout(seconds):
            result = await work()
        yield result

    [result] = [each async for each in results()]
    return result


every_timeout = pytest.mark.parametrize(
    "limit", [direct, wait_for, around_gather, in_exit_stack, in_context_manager, in_generator]
)


@every_timeout
async def test_a_call_that_timed_out_does_so_again_at_once(deploy, call, limit):
    seen = []

    async def work(run):
        try:
            seen.append(await limit(NEVER if seen else TIMEOUT, partial(call, run, "slow")))
        except TimeoutError:
            seen.append(await call(run, "refund"))
        return (await run.ask("And now?")).text

    task = await time_out(await deploy(work), lambda: call.made)
    call.go.set()
    wire = await deploy(work)

    assert outcome(await wire.send("done", task=task)) == ("COMPLETED", "done")
    assert set(seen) == {"REFUND"}
    assert call.made == ["slow", "refund"]


@every_timeout
async def test_a_call_that_was_in_time_is_so_again_however_short_the_time(deploy, limit):
    seen = []

    async def work(run):
        seen.append(await limit(0.001 if seen else NEVER, partial(run.step, "book", str, "booked")))
        return (await run.ask("And now?")).text

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "done")
    assert always(seen) == "booked"


@pytest.mark.parametrize("limit", [direct, around_gather])
async def test_a_call_that_was_in_time_is_so_again_after_its_deadline(deploy, call, limit):
    seen = []

    async def work(run):
        # As with `deadline - time.time()`, on a replay a day later.
        seen.append(await limit(-86400 if seen else NEVER, partial(call, run, "book")))
        return (await run.ask("And now?")).text

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "done")
    assert (always(seen), call.made) == ("BOOK", ["book"])


@pytest.mark.parametrize("limit", [wait_for, around_gather])
async def test_a_deadline_that_has_passed_by_a_deploy_refunds_nothing(deploy, limit):
    effects = []

    async def book(run):
        try:
            seconds = -86400 if effects else NEVER
            await limit(seconds, partial(run.step, "book", effects.append, "book"))
        except TimeoutError:
            await run.step("refund", effects.append, "refund")
        await run.ask("And now?")

    async def deployed(run):
        await book(run)

    task = await (await deploy(book)).send()
    await (await deploy(deployed)).send(task=task)

    assert effects == ["book"]


@pytest.mark.parametrize("first", ["outer", "inner"])
async def test_of_nested_timeouts_the_same_one_fires_again(deploy, call, first):
    seen = []

    async def work(run):
        outer, inner = (TIMEOUT, NEVER) if first == "outer" else (NEVER, TIMEOUT)
        if seen:
            outer, inner = inner, outer
        try:
            async with asyncio.timeout(outer):
                with suppress(TimeoutError):
                    await direct(inner, partial(call, run, "slow"))
                seen.append("inner")
        except TimeoutError:
            seen.append("outer")
        return (await run.ask("And now?")).text

    task = await time_out(await deploy(work), lambda: call.made)

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "done")
    assert set(seen) == {first}


async def test_replayed_timeouts_use_none_of_the_skills_time_limit(deploy):
    begun = []

    async def hang():
        begun.append(True)
        await forever()

    async def work(run):
        with suppress(TimeoutError):
            await direct(TIMEOUT, partial(run.step, "hang", hang))
        for n in range(6):
            await run.ask(f"Question {n}?")
        return "done"

    wire = await deploy(work, timeout=3 * TIMEOUT)
    task = await time_out(wire, lambda: begun)
    for _ in range(6):
        task = await wire.send("yes", task=task)

    assert outcome(task) == ("COMPLETED", "done")


@pytest.mark.parametrize("winner", [0, 1])
async def test_the_winner_of_a_race_wins_again(deploy, call, winner):
    seen = []

    async def work(run):
        async def entrant(n):
            return await call(run, "quick" if n == winner else "slow")

        entrants = [asyncio.create_task(entrant(n)) for n in range(2)]
        [won], _ = await asyncio.wait(entrants, return_when=asyncio.FIRST_COMPLETED)
        seen.append(entrants.index(won))
        call.go.set()
        await asyncio.gather(*entrants)
        return (await run.ask("And now?")).text

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("done", task=task)) == ("COMPLETED", "done")
    assert (always(seen), sorted(call.made)) == (winner, ["quick", "slow"])


async def test_a_call_that_the_skill_cancelled_never_runs_again(deploy, call):
    async def has_begun():
        await eventually(lambda: call.made)

    async def work(run):
        loser = asyncio.create_task(call(run, "slow"))
        await run.step("watch", has_begun)
        loser.cancel()
        await asyncio.wait([loser])
        await run.ask("And now?")
        return f"cancelled: {loser.cancelled()}"

    task = await (await deploy(work)).send()
    call.go.set()
    task = await (await deploy(work)).send(task=task)

    assert (outcome(task), call.made) == (("COMPLETED", "cancelled: True"), ["slow"])


# Questions


async def until_it_shows(wire, task, *wanted):
    async def shows_it():
        return outcome(await wire.get(task)) == wanted

    await eventually(shows_it, 10)


@every_timeout
async def test_a_timeout_around_a_question_fires_and_does_so_on_a_replay(deploy, limit):
    seen = []

    async def work(run):
        try:
            await limit(NEVER if seen else TIMEOUT, partial(run.ask, "Approve?"))
        except TimeoutError:
            seen.append("timed out")
        return (await run.ask("What instead?")).text

    wire = await deploy(work)
    task = await wire.send()
    assert outcome(task) == ("INPUT_REQUIRED", "Approve?")
    skip()
    await until_it_shows(wire, task, "INPUT_REQUIRED", "What instead?")

    named = {QUESTION_ID: (await wire.get(task)).status.message.message_id}
    task = await (await deploy(work)).send("tea", task=task, metadata=named)
    assert outcome(task) == ("COMPLETED", "tea")
    assert always(seen) == "timed out"


@both_stores
@pytest.mark.parametrize("how", ["crash", "handover"])
async def test_a_timeout_around_a_question_fires_after_a_restart(deploy, how):
    seconds = [NEVER]

    async def work(run):
        try:
            await direct(seconds[0], partial(run.ask, "Approve?"))
        except TimeoutError:
            return "nobody did"

    wire = await deploy(work)
    task = await wire.send()
    seconds[0] = SOON
    if how == "handover":
        await wire.server.stop(grace=30)

    await until_it_shows(await deploy(work), task, "COMPLETED", "nobody did")


async def test_a_timeout_around_a_childs_question_fires_and_cancels_the_child(deploy, worker):
    seconds = [NEVER]

    async def work(run):
        try:
            await direct(seconds[0], partial(run.delegate, worker.url, "ask"))
        except TimeoutError:
            return "nobody answered"

    task = await (await deploy(work)).send()
    assert outcome(task) == ("INPUT_REQUIRED", "Which one?")
    seconds[0] = 0.2

    await until_it_shows(await deploy(work), task, "COMPLETED", "nobody answered")
    await worker.comes_to("CANCELED")


async def test_a_question_is_put_while_other_branches_keep_starting_calls(deploy, call):
    async def work(run):
        async def poll(name):
            while True:
                await call(run, name)

        pollers = [asyncio.create_task(poll(name)) for name in "abc"]
        await call(run, "first")
        answer = await run.ask("Stop?")
        for poller in pollers:
            poller.cancel()
        return answer.text

    wire = await deploy(work)
    task = await wire.send()
    assert outcome(task) == ("INPUT_REQUIRED", "Stop?")
    assert outcome(await wire.send("yes", task=task)) == ("COMPLETED", "yes")


async def test_a_question_inside_a_step_is_an_error_that_says_what_to_do(deploy):
    async def work(run):
        try:
            await run.step("confirm", lambda: run.ask("Sure?"))
        except RuntimeError as error:
            return str(error)

    state, text = outcome(await (await deploy(work)).send())

    assert state == "COMPLETED"
    assert text.endswith("ask before the step, or between two steps")


@both_stores
async def test_branches_that_ask_the_very_same_question_each_get_their_own_answer(deploy):
    order, seen = [3, 1, 4, 0, 2], set()
    turns = [asyncio.Event() for _ in range(6)]
    turns[0].set()

    async def prepare(n):
        await turns[order.index(n)].wait()

    async def work(run):
        async def branch(n):
            await run.step("prepare", prepare, n)
            turns[order.index(n) + 1].set()
            answer = (await run.ask("Which?")).text
            seen.add((n, answer))
            return answer

        return "".join(await asyncio.gather(*map(branch, range(5))))

    wire = await deploy(work)
    task = await wire.send()
    await turns[-1].wait()
    for answer in "abcde":
        task = await wire.send(answer, task=task)
        if answer in "bd":
            wire = await deploy(work)

    assert outcome(task) == ("COMPLETED", "dbeac")
    assert seen == set(zip(order, "abcde", strict=True))


# Calls of one name

every_way_to_pass = pytest.mark.parametrize(
    "passing",
    [
        lambda pay, name: (pay, name),
        lambda pay, name: (lambda: pay(name),),
        lambda pay, name: (partial(pay, name),),
    ],
    ids=["argument", "lambda", "partial"],
)


@every_way_to_pass
async def test_a_loop_in_another_order_gets_each_call_its_own_result(deploy, passing):
    names, paid = ["ann", "bob", "cy"], []

    def pay(name):
        paid.append(name)
        return name.upper()

    async def work(run):
        receipts = {name: await run.step("pay", *passing(pay, name)) for name in names}
        await run.ask("And now?")
        return " ".join(f"{name}={receipt}" for name, receipt in receipts.items())

    task = await (await deploy(work)).send()
    names.reverse()
    task = await (await deploy(work)).send(task=task)

    assert outcome(task) == ("COMPLETED", "cy=CY bob=BOB ann=ANN")
    assert paid == ["ann", "bob", "cy"]


@every_way_to_pass
async def test_a_loop_cut_off_and_replayed_in_another_order_pays_nobody_twice(deploy, passing):
    names, paid, cut = ["ann", "bob", "cy"], [], asyncio.Event()

    async def work(run):
        for name in names:
            await run.step("pay", *passing(paid.append, name))
            if len(paid) == 2 and not cut.is_set():
                cut.set()
                await forever()
        return "done"

    task = await (await deploy(work)).send(wait=False)
    await cut.wait()
    names.reverse()
    wire = await deploy(work)

    async def is_on_hold():
        return is_held((await wire.get(task)).status)

    await eventually(is_on_hold, 10)
    assert paid == ["ann", "bob"]
    names[:] = "bob", "ann", "cy"
    assert outcome(await (await deploy(work)).at_rest(task)) == ("COMPLETED", "done")
    assert paid == ["ann", "bob", "cy"]


@pytest.mark.parametrize("together", [False, True])
async def test_calls_of_one_name_match_in_any_order(deploy, call, together):
    names = ["ann", "bob", "cy"]

    async def work(run):
        if together:
            results = await asyncio.gather(*(call(run, name) for name in names))
        else:
            results = [await call(run, name) for name in names]
        await run.ask("And now?")
        return " ".join(results)

    task = await (await deploy(work)).send()
    names.reverse()
    task = await (await deploy(work)).send(task=task)

    assert (outcome(task), sorted(call.made)) == (("COMPLETED", "CY BOB ANN"), ["ann", "bob", "cy"])


# Unwinding


@pytest.fixture
def unwinding():
    """`unwinding.skill` puts `run.cancelled` into `unwinding.seen` when it is stopped."""

    class Unwinding:
        seen = asyncio.Queue()

        async def skill(self, run):
            try:
                await self.wait(run)
            finally:
                self.seen.put_nowait(run.cancelled)

    return Unwinding()


async def test_a_run_that_parks_is_not_cancelled(deploy, unwinding):
    unwinding.wait = lambda run: run.ask("Ship it?")
    await (await deploy(unwinding.skill)).send()
    assert await unwinding.seen.get() is False


@pytest.mark.parametrize("how", ["handover", "crash", "cancel", "time limit"])
async def test_a_run_is_cancelled_only_if_its_task_has_ended(deploy, call, unwinding, how):
    unwinding.wait = lambda run: call(run, "slow")
    wire = await deploy(unwinding.skill, timeout=TIMEOUT if how == "time limit" else None)
    task = await wire.send(wait=False)
    await eventually(lambda: call.made)
    if how == "handover":
        await wire.server.stop()
    elif how == "crash":
        await deploy(unwinding.skill)
    elif how == "cancel":
        await wire.cancel(task)
    else:
        skip()

    assert await unwinding.seen.get() is (how in ("cancel", "time limit"))


@on_postgres
async def test_a_run_is_cancelled_by_a_cancel_on_another_replica(replica, call, unwinding):
    unwinding.wait = lambda run: call(run, "slow")
    task = await (await replica(unwinding.skill)).send(wait=False)
    await eventually(lambda: call.made)
    await (await replica(unwinding.skill)).cancel(task)

    assert await unwinding.seen.get() is True


@pytest.mark.parametrize("how", ["park", "handover", "crash"])
async def test_unwinding_makes_no_call_and_records_no_outcome(deploy, call, how):
    unwound = asyncio.Event()

    async def work(run):
        try:
            try:
                # The timeout keeps the run in memory, for the handover or the crash to stop.
                async with asyncio.timeout(None if how == "park" else NEVER):
                    answer = await run.ask("Ship it?")
            finally:
                await call(run, "tidy")
        except BaseException:
            unwound.set()
            return "swallowed"
        return answer.text

    wire = await deploy(work)
    task = await wire.send()
    if how == "handover":
        await wire.server.stop(grace=30)
    if how != "park":
        wire = await deploy(work)
    await unwound.wait()

    assert (outcome(await wire.get(task)), call.made) == (("INPUT_REQUIRED", "Ship it?"), [])
    assert outcome(await wire.send("yes", task=task)) == ("COMPLETED", "yes")
    assert call.made == ["tidy"]


async def spent(run):
    try:
        await direct(0, partial(run.step, "slow", forever))
    except TimeoutError:
        return "late"


async def in_a_sibling(run):
    task = asyncio.create_task(run.step("slow", asyncio.sleep, 0.2))
    [(done, _)] = await asyncio.gather(asyncio.wait([task], timeout=SOON))
    await task
    return len(done)


async def after_a_step(run):
    has_run = asyncio.Event()
    try:
        async with asyncio.timeout(TIMEOUT):
            await run.step("slow", has_run.set)
            if has_run.is_set():
                skip()
            await asyncio.sleep(0.2)
    except TimeoutError:
        return await run.step("late", str, "late")
    return await run.step("in time", str, "in time")


async def around_a_lock(run):
    lock = asyncio.Lock()

    async def use(name, seconds):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), lock:
                return await run.step(name, asyncio.sleep, 0.2, name)

    return await asyncio.gather(use("a", NEVER), use("b", SOON))


async def around_a_queue(run):
    queue = asyncio.Queue()

    async def produce():
        queue.put_nowait(await run.step("slow", asyncio.sleep, 0.2, "in time"))

    async def consume():
        with suppress(TimeoutError):
            return await wait_for(SOON, queue.get)

    return await asyncio.gather(produce(), consume())


@pytest.mark.parametrize(
    ("body", "timed_out"),
    [
        (spent, "late"),
        (in_a_sibling, 0),
        (after_a_step, "late"),
        (around_a_lock, ["a", None]),
        (around_a_queue, [None, None]),
    ],
)
async def test_a_timeout_that_cancels_no_call_fires_on_a_replay_too(deploy, body, timed_out):
    seen = []

    async def work(run):
        seen.append(await body(run))
        return (await run.ask("Go on?")).text

    task = await (await deploy(work)).send()

    assert outcome(await (await deploy(work)).send("yes", task=task)) == ("COMPLETED", "yes")
    assert always(seen) == timed_out


async def test_polling_does_not_keep_a_cut_off_step_from_starting_again(deploy):
    began = asyncio.Event()

    async def slow_at_first():
        if not began.is_set():
            began.set()
            await forever()

    async def work(run):
        seconds = 0 if began.is_set() else NEVER
        task = asyncio.create_task(run.step("work", slow_at_first))
        while not task.done():
            await asyncio.wait([task], timeout=seconds)
        return "done"

    task = await (await deploy(work)).send(wait=False)
    await began.wait()

    assert outcome(await (await deploy(work)).at_rest(task)) == ("COMPLETED", "done")


async def test_a_cancelled_branch_that_asks_in_its_clean_up_leaves_memory_too(deploy):
    unwound = asyncio.Event()

    async def work(run):
        async def loser():
            try:
                await run.step("slow", forever)
            finally:
                try:
                    await run.ask("Undo it?")
                finally:
                    unwound.set()

        task = asyncio.create_task(loser())
        await run.step("quick", str)
        task.cancel()
        await asyncio.wait([task])

    assert outcome(await (await deploy(work)).send()) == ("INPUT_REQUIRED", "Undo it?")
    await eventually(unwound.is_set)


async def test_a_question_that_a_replay_cancels_makes_way_for_the_next(deploy):
    seconds = [NEVER]

    async def work(run):
        first = asyncio.create_task(run.ask("First?"))
        await asyncio.wait([first, asyncio.create_task(run.step("wait", pause))], **first_of)
        first.cancel()
        return (await run.ask("Second?")).text

    async def pause():
        await asyncio.sleep(seconds[0])

    first_of = {"return_when": asyncio.FIRST_COMPLETED}
    task = await (await deploy(work)).send()
    seconds[0] = 0

    await until_it_shows(await deploy(work), task, "INPUT_REQUIRED", "Second?")
