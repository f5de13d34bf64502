"""An agent that leaves a marker in every kind of content, and a caller who checks each later."""

import asyncio

import aiohttp
from pydantic import BaseModel

from a2ad import Agent, InputRequired, Run, step
from a2ad.generated import a2a_pb2 as pb
from tests.support.durable import outcome
from tests.support.push_fixtures import configs, inline, settled
from tests.support.waiting import POLL, eventually, skip
from tests.support.wire import message, text_of

MARK = "xyzzy"
agent = Agent("Clinic", "Keeps what nobody else may read.")
calls = []


class Patient(BaseModel):
    name: str


async def note(text):
    calls.append(text)
    return f"noted {text}"


async def unbook(booking):
    raise RuntimeError(f"cannot undo {booking}")


@step(undo=unbook)
async def book(text):
    return f"booking for {text}"


@agent.skill(default=True)
async def echo(run: Run) -> str:
    await run.status(f"reading {run.text}")
    return run.text


@agent.skill
async def long(run: Run) -> None:
    async with run.artifact(f"{MARK} notes") as out:
        for _ in range(20):
            await run.status(MARK)
            await out.write(MARK)


@agent.skill
async def stateful(run: Run) -> str:
    if "first" not in run.state:
        run.state["first"] = run.text
        raise InputRequired(f"More on {run.text}?")
    return run.state["first"]


@agent.skill(durable=True, conversation="queue")
async def remember(run: Run) -> str:
    before = await run.memory.get(f"{MARK} key", "")
    await run.memory.set(f"{MARK} key", before + run.text)
    return before


@agent.skill(durable=True)
async def visit(run: Run, patient: Patient) -> str:
    noted = await run.step(f"note {MARK}", note, patient.name)
    result = await run.callback("result")
    await run.step("order", note, result.url)
    posted = (await result.wait()).data
    password = await run.ask(f"The {MARK} password?", auth=True)
    answer = await run.ask(f"Is {patient.name} well?")
    return f"{noted}, {posted}, {len(password.text)}, {answer.text}"


@agent.skill(durable=True)
async def doomed(run: Run) -> None:
    await run.step("book", book, run.text)
    raise LookupError(f"No room for {run.text}")


class Visits:
    """`hook` is to refuse calls until `check`."""

    def __init__(self, hook):
        self.hook = hook
        self.first = message(f"{MARK} once", message_id="1", metadata={"about": MARK})

    async def make(self, wire):
        calls.clear()
        self.hook.answer = lambda call: 410
        webhook = inline(f"{self.hook.url}/{MARK}", token=MARK)
        self.echo = await wire.send(self.first, configuration=webhook)
        await settled(wire.server, self.echo)
        self.long = await wire.send(skill="long")
        request = {
            "message": message(f"{MARK} state", skill="stateful"),
            "metadata": {"about": MARK},
            "configuration": {"accepted_output_modes": ["text/plain", f"text/{MARK}"]}
            | inline(f"{self.hook.url}/{MARK}"),
        }
        self.stateful = (await wire.call("SendMessage", request)).task
        await wire.send(f"{MARK} memory", skill="remember", context_id="talk")
        self.doomed = await wire.send(MARK, skill="doomed")
        await eventually(lambda: wire.server.store.upkeep.failed_operations(1))
        self.visit = await wire.send({"name": MARK}, skill="visit", wait=False)
        await eventually(lambda: len(calls) == 2)
        async with aiohttp.ClientSession() as session:
            (await session.post(calls[1], json=f"{MARK} result")).raise_for_status()
        await wire.at_rest(self.visit)
        await wire.send(f"{MARK} password", task=self.visit)

    async def check(self, wire, operator):
        assert (await wire.send(self.first)).id == self.echo.id
        assert text_of(await wire.get(self.long)) == MARK * 20
        assert text_of(await wire.send("no", task=self.stateful)) == f"{MARK} state"
        assert text_of(await wire.send("", skill="remember", context_id="talk")) == f"{MARK} memory"
        ended = outcome(await wire.send("yes", task=self.visit))
        assert (ended, len(calls)) == (("COMPLETED", f"noted {MARK}, {MARK} result, 14, yes"), 2)
        assert (await wire.list(status=pb.TASK_STATE_COMPLETED)).total_size == 6

        letters = str(await operator("dead-letters"))
        for said in (f"No room for {MARK}", "undo failed", "HTTP 410", self.hook.address):
            assert said in letters, letters
        alike = await operator("dead-letters", self.doomed.id, "--alike")
        assert f"cannot undo booking for {MARK}" in str(alike)
        assert f"noted {MARK}" in str(await operator("inspect", self.visit.id))

        [config] = await configs(wire, self.echo)
        assert (config.url, config.token) == (f"{self.hook.url}/{MARK}", MARK)
        self.hook.answer = lambda call: 200
        await operator("dead-letters", "--redeliver")
        skip(POLL)
        async with asyncio.timeout(60):
            *_, last = await self.hook.until_state(self.echo)
        assert last.headers["A2A-Notification-Token"] == MARK
        await wire.call(
            "DeleteTaskPushNotificationConfig", {"task_id": self.echo.id, "id": config.id}
        )
        assert not await configs(wire, self.echo)
