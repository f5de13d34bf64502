"""Agents with something for every part of the console, and a store that they have filled."""

import asyncio
import json
from collections import Counter
from typing import Literal, NamedTuple
from urllib.parse import quote

import pytest
from pydantic import BaseModel, Field

from a2ad import Agent, AuthRequired, File, Run, connect, step
from a2ad.client import TaskFailed
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.admin import dead_letters, timeline
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

MARKUP = """"'></textarea></pre><img id=injected src=x onerror=alert(1)><script>alert(1)</script>"""
OLGA, ALICE, MARKED = "the secret of olga", "the secret of alice", "the secret of a third"
"""The keys of an operator, of a caller, and of a caller whose name is MARKUP."""
KEYS = f"""
olga = {{ key = "{OLGA}", scopes = ["a2ad:admin"] }}
alice = {{ key = "{ALICE}", scopes = ["refunds"] }}
{json.dumps(MARKUP)} = "{MARKED}"
"""
SETTINGS = {"push_allow": ["127.0.0.1"], "push_attempts": 1}


class Address(BaseModel):
    city: str = Field(min_length=2)
    floor: int | None = None


class Order(BaseModel):
    item: str = Field(description="What to send.")
    count: int = Field(1, ge=1)
    speed: Literal["standard", "express"] = "standard"
    address: Address | None = None


class Confirmation(BaseModel):
    confirmed: bool
    note: str = ""


class Shop:
    """`pace` is how long a step takes, in seconds."""

    def __init__(self, pace=0):
        self.calls = Counter()
        self.bank_is_up = False
        self.price = 5
        self.gate = asyncio.Event()
        self.url = ""
        self.orders = Agent("Orders", "Takes orders, charges for them and has them shipped.")
        self.desk = Agent("Help desk", "Answers questions, and repeats what it is sent.")
        self._pace = pace
        self._declare_orders(self.orders)
        self._declare_desk(self.desk)

    async def _work(self, name, result, share=1):
        self.calls[name] += 1
        await asyncio.sleep(self._pace * share)
        return result

    def _declare_orders(self, agent):
        async def bank(text):
            await self._work("bank", None)
            if not self.bank_is_up:
                raise ConnectionError(f"the bank refused {text}")
            return "paid"

        @step(tries=3, backoff=max(self._pace, 0.01))
        async def charge(text):
            await self._work("charge", None, 0.7)
            if self.calls["charge"] % 3:
                raise TimeoutError(f"no answer about {text}")
            return {"payment": "pay_3Nk81", "for": text}

        @agent.skill(durable=True, default=True, examples=["Two lamps to Lisbon"])
        async def fulfil(run: Run) -> str:
            """Reserve, charge and ship an order."""
            await asyncio.gather(
                run.step("check stock", self._work, "check stock", {"left": 14}, 1.5),
                run.step("screen for fraud", self._work, "screen", "clear", 2.5),
            )
            await run.step("charge card", charge, run.text)
            await run.delegate(f"{self.url}/help-desk", run.text, skill="echo")
            await run.step("book courier", self._work, "book", "DHL 4471", 2)
            await run.status(f"On its way: {run.text}")
            await run.sleep("3d")
            return "delivered"

        @agent.skill(durable=True)
        async def order(run: Run, order: Order) -> str:
            """Place an order, which you are asked to confirm."""
            answer = await run.ask(f"Send {order.count} {order.item}?", schema=Confirmation)
            return f"{order.model_dump_json(exclude_unset=True)} {answer.confirmed}"

        @agent.skill(durable=True)
        async def pay(run: Run) -> str:
            """Reserve the goods, and then pay for them."""
            await run.step(f"reserve {run.text}", self._work, "reserve", run.text)
            return await run.step("pay", bank, run.text)

        @agent.skill(durable=True)
        async def settle(run: Run) -> str:
            """Pay, and send word if that fails."""
            try:
                return await run.step("pay", bank, run.text)
            except ConnectionError:
                await run.step(f"tell {run.text}", self._work, "tell", None)
                raise

        @agent.skill(durable=True)
        async def quote(run: Run) -> str:
            """Quote a price, and ask whether it will do."""
            await run.step("price", self._work, "price", self.price)
            return (await run.ask(f"Will that do for {run.text}?")).text

        @agent.skill(durable=True)
        async def pack(run: Run) -> str:
            """Pack once the goods are in, and then wait."""
            await run.step("wait for goods", self.gate.wait)
            await run.step("wrap", self._work, "wrap", None)
            await run.sleep("1d")
            return "packed"

    def _declare_desk(self, agent):
        @agent.skill(default=True, input_modes=["*/*"], examples=["Where is my parcel?"])
        async def echo(run: Run):
            """Repeat the text, the data and the files."""
            await self._work("echo", None)
            return list(run.message.parts)

        @agent.skill
        async def dictate(run: Run) -> None:
            """Write one word, and later another."""
            async with run.artifact("letter") as out:
                await out.write("Dear ")
                await self.gate.wait()
                await out.write(run.text)

        @agent.skill
        async def unlock(run: Run) -> str:
            """Ask for a password, and say how long it is."""
            if len(run.history) == 1:
                raise AuthRequired("Your password?")
            return f"{len(run.text)} characters"

        @agent.skill(task=False)
        async def whoami(run: Run) -> str:
            """Name the caller, in a direct reply."""
            return run.caller.id


class Scene(NamedTuple):
    """The ids of tasks."""

    waiting: str
    failed: str
    held: str
    asking: str
    echoed: str


async def fill(shop, server, text, key=None):
    """`text` goes wherever a caller can put one."""
    shop.url = server.url
    shop.orders.peer(f"{server.url}/help-desk", api_key=key)
    async with (
        connect(f"{server.url}/orders", api_key=key) as orders,
        connect(f"{server.url}/help-desk", api_key=key) as desk,
        Receiver(lambda call: 500) as receiver,
    ):
        named = {"context_id": text, "message_id": text, "metadata": {text: text}}
        files = File(text.encode(), text, "text/html"), File(name=text, url=f"javascript:{text}")
        webhook = pb.TaskPushNotificationConfig(id=text, url=receiver.url)
        echoed = await desk.send(text, {text: text}, *files, webhook=webhook, **named)
        asking = await orders.send({"item": text}, skill="order")
        failed = await fail(orders, text)
        held = await orders.send(text, skill="quote")
        await hold(shop, server, orders, held)
        waiting = await orders.send(text, skill="fulfil", wait=False)

        async def has_settled():
            waits = (await timeline.read(server.store, waiting.id)).waiting_for
            return any(w.what == "a sleep" for w in waits) and await dead_letters.webhook_groups(
                server.store
            )

        await eventually(has_settled)
    return Scene(waiting.id, failed.id, held.id, asking.id, echoed.id)


def pages_of(scene):
    """Every page, and whether it shows MARKUP once that has been sent, or is in its address."""
    markup = quote(MARKUP, safe="")
    plain = ["", "agents/orders", "replicas", "playground", "playground?skill=order"]
    showing = [f"tasks/{task_id}" for task_id in scene] + [f"tasks/{scene.echoed}/content"]
    showing += ["tasks", "dead-letters"]
    showing += [f"tasks?{name}={markup}" for name in ("id", "agent", "caller")]
    return dict.fromkeys(plain, False) | dict.fromkeys(showing, True)


async def fail(client, text, skill="pay"):
    with pytest.raises(TaskFailed) as failure:
        await client.send(text, skill=skill)
    return failure.value.task


async def hold(shop, server, client, task):
    """Answers a quote's question, after a change that its replay trips over."""
    await eventually(lambda: not server.scheduler.execution_of(task.id))
    shop.price += 1
    await client.send("yes", task=task, wait=False)

    async def is_held():
        return (await server.store.row(task.id)).held_at

    await eventually(is_held)
    shop.price -= 1
