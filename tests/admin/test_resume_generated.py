"""Generated skills fail, and are mended and resumed until they complete.

`RESUME_SEEDS=1000:3000` tries those seeds. A seed fixes its program but not its timing, so to
chase a rare failure, repeat it: `RESUME_SEEDS=1234:1235 RESUME_COPIES=50`.
"""

import asyncio
import os
import re
from contextlib import suppress

import pytest

from a2ad.core.errors import UnsupportedOperation
from a2ad.core.lifecycle import COMPLETED, TERMINAL
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.admin.resume import RanAfterError, resume
from a2ad.service.store.payloads import HANDLES, Operation, OperationState
from tests.admin.programs import Case, duration, generate, interpreter, token

SEEDS = range(*map(int, os.environ.get("RESUME_SEEDS", "0:40").split(":")))
COPIES = int(os.environ.get("RESUME_COPIES", "1"))
BATCH, AT_ONCE = 300, 20
MOST_RESUMES, SECONDS_FOR_A_CASE = 15, 80


async def answer_until_it_ends(wire, task):
    while (task := await wire.at_rest(task)).status.state not in TERMINAL:
        await asyncio.sleep(duration())
        with suppress(UnsupportedOperation):  # It may have ended, or withdrawn its question.
            await wire.send(token(), task=task, wait=False)
    return task.status.state


async def see_through(wire, server, case, number):
    """As an operator who overrules every refusal, so that what follows one is checked too."""
    store, task = server.store, await wire.send(str(number), wait=False)
    while await answer_until_it_ends(wire, task) != COMPLETED:
        operations = list(map(Operation.load, await store.operations(task.id)))
        if "replay" in (failure := await store.upkeep.failure(task.id)).cause:
            assert any(followed_a_bug(case, each) for each in operations), failure.detail
            break
        error = repr(case.tasks[-1].ending)
        assert case.is_broken or not case.mended.endswith(error), "it failed as before"
        assert len(case.refusals) < MOST_RESUMES, "it keeps failing"
        case.recorded |= {(case.task, e.public_id) for e in operations if "value" in e.data}
        case.mended += error
        case.refusals.append("")
        try:
            task = pb.Task(id=await resume(store, task.id))
        except RanAfterError as refusal:
            case.refusals[-1] = refusal.warning
            task = pb.Task(id=await resume(store, task.id, skip_records=True))
        await server.scheduler.claim()
    for effect in case.effects:
        if effect.state == "delegated" and (await store.row(effect.key)).state == COMPLETED:
            effect.state = "finished"


def followed_a_bug(case, operation):
    """Such a call may rest on the bug, which no record shows. The successor may then be held."""
    has_finished = operation.state is OperationState.DONE and HANDLES not in operation.details
    return has_finished and max(operation.opened_at, operation.settled_at - 1) >= case.first_bug_at


def check(case, effect, task):
    """One effect, against what a later task did."""
    place, seen = effect.place, {at: outcome for _, at, outcome in case.tasks[task].seen}
    was_refused = any(case.refusals[effect.task : task])
    changed = {at: was for at, was in effect.causes if seen.get(at, was) != was}
    again = {each.key for each in case.effects if (each.task, each.place) == (task, place)}
    has_finished = effect.state == "finished"

    # A step with a program inside has its effects there.
    is_nest = any(each.place.startswith(f"{place}/") for each in case.effects)
    was_cut_off = effect.state == "began" and not is_nest
    is_recorded = (effect.task, effect.key) in case.recorded
    if is_recorded or (effect.is_clean_up and (has_finished or was_cut_off)):
        departures = [at for at in changed if "Cancelled" not in seen[at]]
        assert was_refused or not departures, f"{place} followed from {departures}, now changed"
    if has_finished and again - {effect.key}:
        assert was_refused, f"{place} was repeated"
        assert effect.is_clean_up, f"{place} was repeated, and is no clean-up"
        # Only a step's error shows by its text whether it is the same one.
        is_unsure = re.search("Cancelled|Timeout|<", str(effect.causes))
        assert changed or is_unsure, f"{place} cleaned up twice after one error"
    # Inside a step, the rule for tries holds instead.
    if has_finished and effect.is_clean_up and "/in" not in place:
        is_stale = re.search("Error|Planned", str(changed)) and seen.get(place) == effect.result
        assert not is_stale, f"{place} was skipped, as it had cleaned up after another error"


def describe(case, problem):
    lines = [f"Seed {case.seed}: {str(problem) or 'it did not end'}", repr(case.program)]
    for number, (trace, refusal) in enumerate(zip(case.tasks, [*case.refusals, ""], strict=False)):
        lines += [f"Task {number}:", *(f"  {place}: {seen}" for _, place, seen in trace.seen)]
        effects = {each.place: each.state for each in case.effects if each.task == number}
        lines.append(f"  Its effects: {effects}. {refusal and 'It '}{refusal}")
    return "\n".join(lines)


@pytest.mark.parametrize("first", SEEDS[::BATCH])
async def test_a_successor_repeats_nothing_skips_nothing_and_ends(first, serve, dial):
    seeds = list(range(first, min(first + BATCH, SEEDS.stop))) * COPIES
    cases = [Case(seed, generate(seed)) for seed in seeds]
    server = await serve(interpreter(cases, lambda: server.url), hold_for=0.001)
    wire, queue, problems = await dial(server), enumerate(cases), []

    async def operator():
        for number, case in queue:
            try:
                async with asyncio.timeout(SECONDS_FOR_A_CASE):
                    await see_through(wire, server, case, number)
                for effect in case.effects:
                    for task in range(effect.task + 1, len(case.tasks)):
                        check(case, effect, task)
            except (AssertionError, TimeoutError) as problem:
                problems.append(describe(case, problem))

    await asyncio.gather(*(operator() for _ in range(AT_ONCE)))
    if problems:
        pytest.fail("\n\n".join(sorted(problems, key=len)), pytrace=False)
