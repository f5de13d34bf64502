"""Random durable skills that fail until they are mended, built on the replay tests' grammar."""

import asyncio
import math
import random
import re
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from a2ad import Agent, Failed, Run
from a2ad.core.ids import now_ms
from tests.replay import programs as replay
from tests.replay.programs import At, Planned, Trace, token

_causes = ContextVar("causes", default=())
"""(place, outcome) for each part of the program that the running code has waited for."""
_is_handling = ContextVar("is_handling", default=False)


def duration():
    return random.choice([0, 0.002, 0.02, 0.05]) * random.random()


@dataclass
class Effect:
    """One call of a step's function, or one child."""

    task: int
    place: str
    key: str
    causes: tuple
    is_clean_up: bool
    state: str = "began"
    result: str = ""


@dataclass(eq=False)
class Case:
    """One program, and all that its task and that one's successors did."""

    seed: int
    program: object
    tasks: list = field(default_factory=list)
    """The Trace of each one's last run."""
    refusals: list = field(default_factory=list)
    """For each resume. Empty if it needed no `skip_records`."""
    mended: str = ""
    """The errors that have ended its tasks."""
    first_bug_at: float = math.inf
    effects: list = field(default_factory=list)
    delegated: dict = field(default_factory=dict)
    """By a child's place: its causes, and whether it is clean-up."""
    recorded: set = field(default_factory=set)
    """(task, step key) for each result that a failed task had stored."""

    @property
    def task(self):
        """The number of the one that runs now."""
        return len(self.refusals)

    @property
    def is_broken(self):
        """For the first task, and in a third of the cases for the second too."""
        return self.task <= (self.seed % 3 == 0)


@dataclass(frozen=True)
class Maker(replay.Maker):
    def one(self, **changes):
        inner = replace(self, depth=self.depth - 1, **changes)
        kinds = COMPOUNDS if self.random.random() < inner.depth / 2.5 else LEAVES
        [kind] = self.random.choices(list(kinds), list(kinds.values()))
        return Seen(kind.generate(inner))


def generate(seed):
    maker = Maker(random.Random(seed), depth=3 + seed % 2)
    programs = iter(maker.one, None)
    program = next(each for each in programs if re.search("fails|hangs|Bug", repr(each)))
    return replay.Sequence((program, Seen(Step())))


@dataclass(frozen=True)
class Seen:
    """Notes how its body ended."""

    body: object

    def __repr__(self):
        return repr(self.body)

    async def run(self, at):
        causes = _causes.get()
        try:
            outcome = await self.body.run(at / "")
        except BaseException as error:
            outcome = repr(error)
            raise
        finally:
            at.see(outcome)
            _causes.set((*causes, (at.place, outcome)))
        return outcome


@dataclass(frozen=True)
class Step:
    does: str = "works"
    """It "fails" or "hangs" only while its case is broken."""
    body: object = None

    @classmethod
    def generate(cls, make):
        return cls(make.pick("works", "works", "fails"))

    async def run(self, at):
        async def work(place):
            case, key = at.case, at.run.step_key
            effect = Effect(case.task, place, key, _causes.get(), _is_handling.get())
            case.effects.append(effect)
            if self.body:
                await self.body.run(replace(at / "in", scope=place))
            await asyncio.sleep(3600 if self.does == "hangs" and case.is_broken else duration())
            if self.does == "fails" and case.is_broken:
                effect.state = "failed"
                raise Planned(token())
            effect.state, effect.result = "finished", token()
            return effect.result

        return await at.run.step(self.does, work, at.place)


class Nest:
    @classmethod
    def generate(cls, make):
        return Step(make.pick("works", "works", "fails"), make.one(in_step=True))


@dataclass(frozen=True)
class Bug:
    """A fault in the skill's own code. Once it has ended a task, it is mended.

    Its error is its place in angle brackets.
    """

    @classmethod
    def generate(cls, make):
        return cls()

    async def run(self, at):
        if f"<{at.place}>" not in at.case.mended:
            at.case.first_bug_at = min(at.case.first_bug_at, now_ms())
            raise Planned(f"<{at.place}>")
        return ""


@dataclass(frozen=True)
class Sleep:
    @classmethod
    def generate(cls, make):
        return Step() if make.in_step else cls()

    async def run(self, at):
        await at.run.sleep(duration())
        return ""


@dataclass(frozen=True)
class Ask:
    @classmethod
    def generate(cls, make):
        return Step() if make.in_step else cls()

    async def run(self, at):
        return (await at.run.ask(at.place)).text


@dataclass(frozen=True)
class Child:
    does: str

    @classmethod
    def generate(cls, make):
        return cls(make.pick("works", "works", "fails"))

    async def run(self, at):
        at.case.delegated[at.place] = _causes.get(), _is_handling.get()
        order = f"{at.run.text} {at.place} {self.does}"
        return (await at.run.delegate(at.child_url, order, skill="obey")).text


@dataclass(frozen=True)
class Timeout:
    form: str
    seconds: float
    body: object

    @classmethod
    def generate(cls, make):
        form = make.pick("timeout", "wait_for", "shield", "timeout" if make.in_step else "durable")
        seconds = make.pick(0.01, 0.05, 0.2, 60)
        hangs = seconds < 1 and form != "shield" and make.pick(False, True)
        return cls(form, seconds, Seen(Step("hangs")) if hangs else make.one())

    async def run(self, at):
        if at.scope:
            await at.run.step("first", str, at.place)  # Its timeouts are recorded from then on.
        # Once mended, it times out only if its records say so.
        seconds = self.seconds if at.case.is_broken else 60
        try:
            if self.form in ("timeout", "durable"):
                async with (at.run.timeout if self.form == "durable" else asyncio.timeout)(seconds):
                    return await self.body.run(at / 0)
            [task] = at.start([self.body])
            awaited = asyncio.shield(task) if self.form == "shield" else task
            return await asyncio.wait_for(awaited, seconds)
        except TimeoutError as error:
            error.args = error.args or (at.place,)
            raise


class Together(replay.Together):
    async def run(self, at):
        if self.form != "group":
            return await super().run(at)
        # Its errors are left in their group, so that each keeps its cause.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(body.run(at / n)) for n, body in enumerate(self.bodies)]
        return "".join(task.result() for task in tasks)


@dataclass(frozen=True)
class Try:
    form: str
    body: object
    handler: object

    @classmethod
    def generate(cls, make):
        forms = "finally", "finally", "raise", "Failed", "fall back", "go on", "raise later"
        return cls(make.pick(*forms), make.one(), make.one())

    async def handle(self, at, error):
        _causes.set((*_causes.get(), (f"{at.place}/error", repr(error))))
        outer = _is_handling.set(_is_handling.get() or error is not None)
        try:
            return await self.handler.run(at / ("next" if error is None else "handler"))
        finally:
            _is_handling.reset(outer)

    async def run(self, at):
        caught = BaseException if self.form == "finally" else Exception
        try:
            result = await self.body.run(at / 0)
        except caught as error:
            failure = error
            # No record would show that a step after this block came after a bug.
            if self.form == "raise later" and "<" in repr(error):
                raise
            if self.form == "fall back":
                return await self.handle(at, error)
            if self.form not in ("go on", "raise later"):
                await self.handle(at, error)
                if self.form == "Failed":
                    raise Failed(repr(error)) from error
                raise
        else:
            return result + (await self.handle(at, None) if self.form == "finally" else "")
        result = await self.handle(at, None)
        if self.form == "raise later":
            raise failure
        return result


LEAVES = {Step: 10, Bug: 1, Sleep: 1, Ask: 1, Child: 1}
COMPOUNDS = {replay.Sequence: 3, Together: 4, replay.Race: 3, replay.Limited: 1}
COMPOUNDS |= {Nest: 2, Timeout: 3, Try: 5}


def interpreter(cases, url):
    agent = Agent("Interpreter", "Runs generated programs.")

    @agent.skill(durable=True, default=True)
    async def interpret(run: Run) -> str:
        case, trace = cases[int(run.text)], Trace(None)
        case.tasks[case.task :] = [trace]
        try:
            trace.ending = await case.program.run(At(run, case, trace, None, url()))
        except Exception as error:
            trace.ending = error
            raise
        return "done"

    @agent.skill
    async def obey(run: Run) -> str:
        number, place, does = run.text.split()
        case = cases[int(number)]
        effect = Effect(case.task, place, run.task_id, *case.delegated[place], "delegated")
        case.effects.append(effect)
        await asyncio.sleep(duration())
        if does == "fails" and case.is_broken:
            raise Failed(token())
        effect.result = token()
        return effect.result

    return agent
