"""One seeded run: start jobs at a steady rate, break things meanwhile, let it settle, judge."""

import asyncio
import random
import re
from collections import Counter
from contextlib import aclosing, suppress
from itertools import cycle
from typing import NamedTuple

from a2ad.core.errors import InternalError, TaskNotFound, Unavailable
from a2ad.core.lifecycle import TERMINAL, state_name
from tests.chaos.checker import Ending, Violation, check
from tests.chaos.fleet import Fleet
from tests.chaos.jobs import PATIENCE
from tests.chaos.leftovers import await_leftovers, dead_letters
from tests.chaos.oversized import Oversized
from tests.chaos.workflows import new_job
from tests.support.waiting import eventually

SECONDS_PER_FAULT = 2.0
# On a slow machine, more callers would starve the database proxy that shares their event loop.
_MOST_JOBS_AT_ONCE = 150
_FENCE = "t.revision IS DISTINCT FROM w.expected"


class Report(NamedTuple):
    violations: list
    faults: Counter
    states: Counter
    events: int
    webhook_calls: int
    takeovers: int
    skills: Counter
    dead_letters: int


async def run_trial(folder, *, seed, tasks, rounds, settle=60, fencing=True):
    """A round is one fault of each kind. `settle` is how long tasks get to end after the last."""
    dice = random.Random(seed)
    async with Fleet(folder) as fleet:
        if not fencing:
            _remove_fencing(fleet)
        faults = [fault for _ in range(rounds) for fault in fleet.faults(dice)]
        kinds = cycle([new_job] * 24 + [Oversized])
        jobs = [next(kinds)(f"job{number}", seed, fleet) for number in range(tasks)]
        await _play(jobs, faults, dice, settle)

        await _await_webhooks(fleet.receiver, jobs, settle)
        violations = await await_leftovers(fleet, settle)
        unknown = await dead_letters(fleet)
        endings = {}
        for job in jobs:
            with suppress(TaskNotFound, InternalError):
                if job.task:
                    endings[job.key] = await job.anywhere(lambda wire, job=job: _read(wire, job))
        violations += check(jobs, endings, fleet.ledger.entries(), fleet.receiver.calls, unknown)
        violations += await _check_fleet(fleet, jobs[0], len(endings))
        logs = "".join(replica.log for replica in fleet.replicas)
    return Report(
        violations,
        Counter(name for name, *_ in faults),
        Counter(state_name(ending.task.status.state) for ending in endings.values()),
        sum(len(stream.events) for job in jobs for stream in job.streams),
        len(fleet.receiver.calls),
        sum(map(int, re.findall(r"Released (\d+) tasks", logs))),
        Counter(job.skill for job in jobs),
        len(unknown),
    )


async def _play(jobs, faults, dice, settle):
    async with asyncio.TaskGroup() as callers:
        running = set()
        async with asyncio.TaskGroup() as trouble:
            for number, (_, fault, *arguments) in enumerate(faults):
                share = jobs[number :: len(faults)]
                strike_at = dice.randrange(len(share) // 3, len(share))
                for place, job in enumerate(share):
                    running = {each for each in running if not each.done()}
                    if len(running) >= _MOST_JOBS_AT_ONCE:
                        await asyncio.wait(running, timeout=1, return_when=asyncio.FIRST_COMPLETED)
                    running.add(callers.create_task(job.run()))
                    if place == strike_at:
                        trouble.create_task(fault(*arguments))
                    await asyncio.sleep(SECONDS_PER_FAULT / len(share))
        _, stuck = await asyncio.wait(running, timeout=settle)
        for job in stuck:
            job.cancel()


async def _await_webhooks(receiver, jobs, settle):
    hooked = {job.task.id for job in jobs if job.task and job.webhook}

    def all_were_told_the_end():
        return hooked <= {call.task_id for call in receiver.calls if call.state in TERMINAL}

    with suppress(TimeoutError):
        await asyncio.wait_for(eventually(all_were_told_the_end), settle)


async def _read(wire, job):
    ending = Ending(await wire.get(job.task), [])
    # The log of a task that has not ended has no end to wait for.
    patience = PATIENCE * 5 if ending.task.status.state in TERMINAL else 0.1
    with suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(patience), aclosing(wire.resume(job.task, 0)) as stream:
            async for numbered in stream:
                ending.log.append(numbered)
    return ending


async def _check_fleet(fleet, job, known):
    found = [Violation("replica failed", f"exit code {code}") for code in fleet.bad_exits]
    for replica in fleet.replicas:
        if crash := re.search(r"Traceback.*(\n .*)*", replica.log):
            found.append(Violation("replica failed", crash[0]))
        # From the log, since a restart may free the task again.
        found += [
            Violation("task held", line) for line in re.findall(".* is held: .*", replica.log)
        ]
    known += len(await fleet.rows("SELECT id FROM a2ad.tasks WHERE skill = 'child'"))
    listed = (await job.anywhere(lambda wire: wire.list())).total_size
    if listed != known:
        found.append(Violation("task duplicated", f"{listed} are listed; callers know {known}"))
    return found


def _remove_fencing(fleet):
    """Rewrite the commit function in this database, so that it takes any writer's word."""
    source = fleet.postgres.sql(fleet.url, "SELECT pg_get_functiondef('a2ad.commit'::regproc)")
    assert source.count(_FENCE) == 1
    fleet.postgres.sql(fleet.url, source.replace(_FENCE, "false"))
