"""The witness, for a replica that has LONG_LEASE and in which that much time can pass at once."""

import signal
import time

from a2ad import Run
from a2ad.service.api.run import handle_of
from a2ad.service.store.postgres import lease
from tests.cluster.witness import agent, note
from tests.support.leases import LEASE, QUICK_BEATS
from tests.support.waiting import skip

lease.BEATS_PER_LEASE = QUICK_BEATS
# Sent to a frozen replica, this makes it find that it was frozen for a whole lease.
signal.signal(signal.SIGUSR1, lambda *_: skip(LEASE))


@agent.skill
async def block(run: Run) -> None:
    """Hold the event loop for a lease and a half."""
    note(run.text, "called")
    own = handle_of(run).node.store._session.lease
    for _ in range(6):
        skip(LEASE / 4)
        renewed = time.monotonic() + LEASE * lease.TRUSTED_SHARE
        while own._trusted_until < renewed:
            assert own.holds()
            time.sleep(0.01)
