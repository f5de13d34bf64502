"""Random durable skills: a grammar, its generator, and its interpreter.

A seed decides a program. Durations and results are drawn anew at each real execution, so only the
records can make a replay agree with the run before it.

To extend the grammar, add a dataclass under `@node(weight)`, with `generate` and `run`. Whatever
`run` gets from the runtime goes through `at.observe` or `at.see`.
"""

import asyncio
import random
import secrets
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import starmap
from urllib.parse import urlsplit

from pydantic import BaseModel

from a2ad import Agent, Failed, InputRequired, Run, step, step_key
from a2ad.client import TaskFailed
from a2ad.core.lifecycle import TERMINAL
from a2ad.service.api.run import handle_of

LEAVES, COMPOUNDS = {}, {}
CASES = []
"""Those being run. A step with an undo can be given only plain data, so it looks them up."""


class Planned(Exception):
    """A failure that the program asks for."""


EXPECTED = (Planned, TimeoutError, TaskFailed)


def duration():
    return random.choice([0, 0.002, 0.02, 0.1]) * random.random()


def token():
    return secrets.token_hex(4)


# What happened


@dataclass(eq=False)
class Trace:
    """One run of a skill."""

    server: object
    seen: list = field(default_factory=list)
    """(scope, place, outcome), in order."""
    committed: int = 0
    """How many of those it had seen when its last commit began."""
    effects: list = field(default_factory=list)
    """(place, step key, Step) for each step function that it called."""
    settled: set = field(default_factory=set)
    """The keys of the operations whose outcomes it committed."""
    ending: object = None
    """What the program returned or raised."""


@dataclass(eq=False)
class Case:
    """One program, and all that its task did."""

    number: int
    seed: int
    program: object
    traces: list = field(default_factory=list)
    produced: set = field(default_factory=set)
    """(place, result) for each real execution of a step or a child."""
    children: list = field(default_factory=list)
    """The place of each child that started."""
    answers: set = field(default_factory=set)
    callbacks: dict = field(default_factory=dict)
    """The path of each callback that is yet to be posted to, by its place."""
    paid: dict = field(default_factory=dict)
    """The keys under which each place has paid."""
    refunded: set = field(default_factory=set)
    crashes: int = 0
    failure: object = None
    """Why the server held or failed it."""
    task: object = None

    @property
    def has_ended(self):
        return self.task is not None and self.task.status.state in TERMINAL


@dataclass(frozen=True)
class At:
    """Where the interpreter is. No two calls in a run have the same place."""

    run: Run
    case: Case
    trace: Trace
    out: object
    child_url: str
    place: str = ""
    scope: str = ""
    """The place of the step that it is inside."""

    def __truediv__(self, part):
        return replace(self, place=f"{self.place}/{part}")

    @property
    def latest(self):
        """The last outcome in this scope, whichever branch saw it."""
        return next((o for scope, _, o in reversed(self.trace.seen) if scope == self.scope), "")

    def see(self, outcome):
        # A run that has stopped is unwound by cancellations, which are no outcomes.
        if not handle_of(self.run).closed:
            self.trace.seen.append((self.scope, self.place, outcome))

    async def observe(self, kind, call, read=str):
        try:
            value = read(await call)
        except BaseException as error:
            self.see(f"{kind} raised {error!r}")
            raise
        self.see(f"{kind} gave {value}")
        return value

    def start(self, bodies):
        return [asyncio.create_task(body.run(self / n)) for n, body in enumerate(bodies)]


# The generator


def node(weight, kinds=COMPOUNDS):
    def register(cls):
        kinds[cls] = weight
        return dataclass(frozen=True)(cls)

    return register


@dataclass(frozen=True)
class Maker:
    random: random.Random
    depth: int
    in_step: bool = False

    def pick(self, *options):
        return self.random.choice(options)

    def one(self, **changes):
        inner = replace(self, depth=self.depth - 1, **changes)
        kinds = COMPOUNDS if self.random.random() < inner.depth / 2.5 else LEAVES
        [kind] = self.random.choices(list(kinds), list(kinds.values()))
        return kind.generate(inner)

    def several(self):
        return tuple(self.one() for _ in range(self.pick(2, 2, 3)))


def generate(seed):
    maker = Maker(random.Random(seed), depth=4)
    # Most failures are caught, so that most programs go on to be replayed.
    parts = [Catch(each) if maker.random.random() < 0.8 else each for each in maker.several()]
    return Sequence((*parts, maker.pick(Ask(), Step("last"))))


# Leaves


@node(10, LEAVES)
class Step:
    name: str
    form: str = "async"
    """Or "def", or "bare": with no arguments, so that only their order tells calls apart."""
    may_fail: bool = False
    tries: int = 1
    body: object = None

    @classmethod
    def generate(cls, make):
        form, may_fail = make.pick("async", "async", "def", "bare"), make.random.random() < 0.25
        return cls(make.pick("a", "b"), form, may_fail, make.pick(1, 3) if may_fail else 1)

    async def run(self, at):
        def begin():
            at.trace.effects.append((at.place, at.run.step_key, self))

        def end(inner=""):
            if self.may_fail and random.random() < 0.5:
                raise Planned(token())
            at.case.produced.add((at.place, result := token() + inner))
            return result

        def in_thread(*_):
            begin()
            time.sleep(duration())
            return end()

        async def in_loop(*_):
            begin()
            if "seconds=" in repr(self.body):
                await at.run.step("first", str)  # A step's timeouts are recorded from then on.
            inner = await self.body.run(replace(at / "in", scope=at.place)) if self.body else ""
            await asyncio.sleep(duration())
            return end(inner)

        function = in_thread if self.form == "def" else in_loop
        function = step(tries=self.tries, backoff=0.005)(function)
        arguments = () if self.form == "bare" else (at.place, at.latest)
        return await at.observe("step", at.run.step(self.name, function, *arguments))


async def refund(payment: tuple[int, str]) -> None:
    await asyncio.sleep(duration())
    CASES[payment[0]].refunded.add(payment[1])


@step(undo=refund)
async def pay(number: int, place: str) -> tuple[int, str]:
    CASES[number].paid.setdefault(place, set()).add(step_key())
    await asyncio.sleep(duration())
    return number, place


@node(3, LEAVES)
class Pay:
    @classmethod
    def generate(cls, make):
        return Step.generate(make) if make.in_step else cls()

    async def run(self, at):
        return await at.observe("payment", at.run.step("pay", pay, at.case.number, at.place))


class Answer(BaseModel):
    text: str


@node(3, LEAVES)
class Ask:
    is_typed: bool = False

    @classmethod
    def generate(cls, make):
        return Step.generate(make) if make.in_step else cls(make.pick(False, True))

    async def run(self, at):
        call = at.run.ask(at.place, schema=Answer if self.is_typed else None)
        return await at.observe("ask", call, lambda answer: answer.text)


@node(2, LEAVES)
class Sleep:
    @classmethod
    def generate(cls, make):
        return Step.generate(make) if make.in_step else cls()

    async def run(self, at):
        # The long one takes the task out of memory.
        seconds = 1.3 if random.random() < 0.05 else duration()
        return await at.observe("sleep", at.run.sleep(seconds))


@node(3, LEAVES)
class Doze:
    """A plain sleep, and then a call that only its order tells from others."""

    @classmethod
    def generate(cls, make):
        return Step.generate(make) if make.in_step else cls()

    async def run(self, at):
        await asyncio.sleep(0.0001 + duration())
        return await Step("a", "bare").run(at)


@node(2, LEAVES)
class Callback:
    @classmethod
    def generate(cls, make):
        return Step.generate(make) if make.in_step else cls()

    async def run(self, at):
        async def call():
            callback = await at.run.callback(at.place)
            at.case.callbacks[at.place] = urlsplit(callback.url).path
            return await callback.wait()

        return await at.observe("callback", call(), lambda reply: reply.data)


@node(2, LEAVES)
class Child:
    does: str

    @classmethod
    def generate(cls, make):
        child = cls(make.pick("work", "work", "ask", "ask", "fail", "hang"))
        return Timeout("timeout", 0.1, child) if child.does == "hang" else child

    async def run(self, at):
        call = at.run.delegate(at.child_url, f"{at.case.number} {at.place} {self.does}")
        return await at.observe("child", call, lambda task: task.text)


@node(3, LEAVES)
class Write:
    @classmethod
    def generate(cls, make):
        return cls()

    async def run(self, at):
        # A step that runs again may write something else.
        chunk = f"<{at.place}={token() if at.scope else ''}>"
        await at.out.write(chunk)
        return chunk


@node(0.5, LEAVES)
class Raise:
    @classmethod
    def generate(cls, make):
        return cls()

    async def run(self, at):
        raise Planned(at.place)


# Compounds


@node(3)
class Nest:
    """A step with a program inside it."""

    @classmethod
    def generate(cls, make):
        return Step(make.pick("a", "b"), body=make.one(in_step=True))


@node(3)
class Sequence:
    bodies: tuple

    @classmethod
    def generate(cls, make):
        return cls(make.several())

    async def run(self, at):
        return "".join([await body.run(at / n) for n, body in enumerate(self.bodies)])


@node(1)
class Loop:
    """The outcome before it decides how often."""

    body: object

    @classmethod
    def generate(cls, make):
        return cls(make.one())

    async def run(self, at):
        return await Sequence((self.body,) * (1 + zlib.crc32(at.latest.encode()) % 3)).run(at)


@node(3)
class Together:
    form: str
    bodies: tuple

    @classmethod
    def generate(cls, make):
        return cls(make.pick("gather", "gather all", "group", "as_completed"), make.several())

    async def run(self, at):
        calls = (body.run(at / n) for n, body in enumerate(self.bodies))
        match self.form:
            case "gather":
                results = await asyncio.gather(*calls)
            case "gather all":
                results = await asyncio.gather(*calls, return_exceptions=True)
            case "as_completed":
                results = [await each for each in asyncio.as_completed(at.start(self.bodies))]
            case "group":
                try:
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(call) for call in calls]
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
                results = [task.result() for task in tasks]
        return "".join(each for each in results if isinstance(each, str))


@node(1)
class Limited:
    """Branches that take turns."""

    width: int
    bodies: tuple

    @classmethod
    def generate(cls, make):
        return cls(make.pick(1, 2), make.several())

    async def run(self, at):
        room = asyncio.Semaphore(self.width)

        async def in_turn(number, body):
            async with room:
                return await body.run(at / number)

        return "".join(await asyncio.gather(*starmap(in_turn, enumerate(self.bodies))))


@node(3)
class Race:
    losers: str
    seconds: float | None
    bodies: tuple

    @classmethod
    def generate(cls, make):
        losers = make.pick("cancelled", "cancelled and awaited", "left running", "awaited")
        return cls(losers, make.pick(None, None, 0.01, 0.05), make.several())

    async def run(self, at):
        tasks = at.start(self.bodies)
        done, _ = await asyncio.wait(
            tasks, timeout=self.seconds, return_when=asyncio.FIRST_COMPLETED
        )
        at.see(f"race won by {[n for n, task in enumerate(tasks) if task in done]}")
        if "cancelled" in self.losers:
            for task in tasks:
                task.cancel()
        if "awaited" in self.losers:
            await asyncio.wait(tasks)
        return "".join(task.result() for task in tasks if task in done)


@node(4)
class Timeout:
    form: str
    seconds: float
    body: object

    @classmethod
    def generate(cls, make):
        forms = ["timeout", "timeout", "wait_for", "task", "shield", "sibling", "queue"]
        form = make.pick(*forms, *["durable"] * (0 if make.in_step else 3))
        return cls(form, make.pick(0, 0.001, 0.01, 0.05, 0.2, 60), make.one())

    async def run(self, at):
        try:
            match self.form:
                case "timeout":
                    async with asyncio.timeout(self.seconds):
                        return await self.body.run(at / 0)
                case "durable":
                    async with at.run.timeout(self.seconds):
                        return await self.body.run(at / 0)
                case "wait_for":
                    return await asyncio.wait_for(self.body.run(at / 0), self.seconds)
            [task] = at.start([self.body])
            match self.form:
                case "task":
                    return await asyncio.wait_for(task, self.seconds)
                case "shield":
                    return await asyncio.wait_for(asyncio.shield(task), self.seconds)
                case "queue":
                    task.add_done_callback((queue := asyncio.Queue()).put_nowait)
                    return await (await asyncio.wait_for(queue.get(), self.seconds))
                case "sibling":
                    return await asyncio.create_task(asyncio.wait_for(task, self.seconds))
        except TimeoutError:
            at.see("timed out")
            return await Step("after timeout").run(at / "late")


@node(1)
class Catch:
    body: object

    @classmethod
    def generate(cls, make):
        return cls(make.one())

    async def run(self, at):
        with suppress(*EXPECTED):
            return await self.body.run(at / 0)
        return await Step("after error").run(at / "caught")


@node(2)
class Finally:
    body: object
    last: object

    @classmethod
    def generate(cls, make):
        return cls(make.one(), make.one())

    async def run(self, at):
        try:
            return await self.body.run(at / 0)
        finally:
            await self.last.run(at / "finally")


# The agents


def interpreter(cases, child_url, current_server):
    """Runs the program of the case whose number it is sent."""
    agent = Agent("Interpreter", "Runs generated programs.")
    CASES[:] = cases

    @agent.skill(durable=True)
    async def interpret(run: Run) -> str:
        case = cases[int(run.text)]
        case.traces.append(trace := Trace(current_server()))
        async with run.artifact("written") as out:
            try:
                trace.ending = "=" + await case.program.run(At(run, case, trace, out, child_url))
            except EXPECTED as error:
                trace.ending = error
        if isinstance(trace.ending, Exception):
            raise Failed(repr(trace.ending))
        return trace.ending

    return agent


def child_agent(cases):
    agent = Agent("Child", "Works, asks, fails or hangs.")

    @agent.skill
    async def obey(run: Run) -> str:
        number, place, does = run.history[0].parts[0].text.split()
        case, is_answered = cases[int(number)], len(run.history) > 1
        if not is_answered:
            case.children.append(place)
        await asyncio.sleep(3600 if does == "hang" else duration())
        if does == "ask" and not is_answered:
            raise InputRequired(place)
        if does == "fail":
            raise Failed(token())
        case.produced.add((place, result := token()))
        return result

    return agent
