"""What calls meet while a client's token issuer is slow or down."""

import asyncio

import pytest

from a2ad.client import TokenSource
from a2ad.client.tokens import TokenUnavailable


async def test_a_slow_renewal_holds_up_no_call_that_has_a_good_token(monkeypatch):
    monkeypatch.setattr("a2ad.client.tokens._RENEW_AT", 0)
    issued = asyncio.Queue()
    source = TokenSource(issued.get)
    issued.put_nowait(("old", 100))
    assert await source.get() == "old"
    renewing, other = [asyncio.create_task(source.get()) for _ in range(2)]
    await asyncio.sleep(0)
    assert other.done() and other.result() == "old"
    issued.put_nowait(("new", 100))
    assert await renewing == "new"


async def test_calls_that_wait_together_share_one_failure():
    tries = []

    async def fetch():
        tries.append(1)
        await asyncio.sleep(0)
        raise TokenUnavailable("no token")

    source = TokenSource(fetch)
    outcomes = await asyncio.gather(*(source.get() for _ in range(50)), return_exceptions=True)
    assert ({type(each) for each in outcomes}, len(tries)) == ({TokenUnavailable}, 1)
    with pytest.raises(TokenUnavailable):
        await source.get()
    assert len(tries) == 2
