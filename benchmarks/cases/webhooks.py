"""What webhooks cost the caller, and how fast they are delivered."""

import time

from tests.support.receiver import Receiver, hang

from ..load import operations
from ..load.rounds import drive
from .registry import case


class _Tally:
    """The operation that makes tasks with a webhook, and how many have yet to be heard of."""

    def __init__(self):
        self.receiver = Receiver(self._answer)
        self.deliveries = self._owed = 0

    def _answer(self, call):
        self.deliveries += 1
        self._owed -= b"TASK_STATE_COMPLETED" in call.body
        self.receiver.calls.clear()

    def counting(self, operation):
        def counted():
            self._owed += 1
            return operation()

        return counted

    async def settle(self):
        await self.receiver.until(lambda: self._owed <= 0)


async def _sender(bench, receiver):
    await bench.enter_async_context(receiver)
    server = await bench.serve("a2ad", "shout", f"--push-allow={receiver.address}")
    wire = await bench.dial(server, "jsonrpc")
    return server, operations.shout(wire, task_push_notification_config={"url": receiver.url})


@case("features", "webhooks", needs="a2ad")
async def webhooks(bench):
    tally = _Tally()
    server, send = await _sender(bench, tally.receiver)
    send = tally.counting(send)
    entrants = {
        "healthy receiver": (server, send),
        "receiver that hangs": await _sender(bench, Receiver(hang)),
    }
    work = "SendMessage with a webhook, JSON-RPC, 16 in flight"
    rows = await bench.compare(work, entrants, 16, length=0.5, settle=tally.settle)
    healthy, hanging = (row["p50_ms"] for row in rows.values())
    what = "SendMessage p50 with a receiver that hangs, against a healthy one"
    bench.find(what, hanging / healthy, "x", at_most=1.1)

    before, started = tally.deliveries, time.perf_counter()
    await drive(server, send, 64, count=bench.size(2000))
    await tally.settle()
    rate = (tally.deliveries - before) / (time.perf_counter() - started)
    bench.find("Webhook deliveries, while making their tasks", rate, "per second")
