"""The contract, on every store: webhooks."""

import asyncio
from collections import Counter

from tests.store.kit import add, create, ids, update, webhook, written
from tests.support.waiting import eventually

HOUR = 3_600_000


async def claim(store):
    return await store.outbox.claim(100, 100, {})


async def held(store, **fields):
    """A task with three events, and its webhook, claimed."""
    row = await written(store, update(await add(store), events=2))
    await store.outbox.put(webhook(row, **fields))
    [hook] = await claim(store)
    return row, hook


async def test_webhooks_are_put_listed_and_deleted(store):
    row = await add(store)
    hooks = [webhook(row, id) for id in ("B", "a", "é")]
    for hook in reversed(hooks):
        assert await store.outbox.put(hook)
    assert not await store.outbox.put(webhook(create().row))
    assert await store.outbox.of_task(row.id) == hooks

    await store.outbox.delete(row.id, "a")
    await store.outbox.delete(row.id, "none")
    assert ids(await store.outbox.of_task(row.id)) == ["B", "é"]


async def test_one_that_comes_with_its_task_is_due(store):
    write = create()
    write.webhook = webhook(write.row)
    await written(store, write)
    assert await claim(store) == [write.webhook]
    assert await claim(store) == []


async def test_one_is_due_only_while_there_are_events_to_send(store):
    row = await add(store)
    await store.outbox.put(webhook(row, delivered=1))
    row = await written(store, update(row, events=0))
    assert await claim(store) == []

    await written(store, update(row))
    [hook] = await claim(store)
    await store.outbox.release([(hook._replace(delivered=2), 0)])
    assert await claim(store) == []


async def test_events_that_come_during_a_delivery_are_not_missed(store):
    row, hook = await held(store)
    await written(store, update(row))
    assert await claim(store) == []
    await store.outbox.release([(hook._replace(delivered=3), 0)])
    assert await claim(store) == [hook._replace(delivered=3)]


async def test_a_retry_waits_even_when_more_events_come(store):
    row, hook = await held(store)
    await store.outbox.release([(hook._replace(attempts=1), 30)])
    assert await eventually(lambda: claim(store)) == [hook._replace(attempts=1)]
    await store.outbox.release([(hook._replace(attempts=2), HOUR)])
    await written(store, update(row))
    assert await claim(store) == []


async def test_claims_are_shared_between_targets_longest_due_first(store):
    row = await add(store)
    for id, target in zip("zyxwvu", "aaabbc", strict=True):
        await store.outbox.put(webhook(row, id, target))
        await asyncio.sleep(0.003)  # Waiting is measured in milliseconds.
    await store.outbox.put(webhook(await add(store, agent="editor")))

    assert ids(await store.outbox.claim(2, 1, {})) == ["z", "w"]
    taken = await store.outbox.claim(9, 2, {"a": 1, "c": 5})
    assert Counter(hook.target for hook in taken) == {"a": 1, "b": 1}
    assert ids(await claim(store)) == ["x", "u"]


async def test_a_negative_busy_count_gives_a_target_more(store):
    row = await add(store)
    for id in "abcd":
        await store.outbox.put(webhook(row, id, "a"))
    assert len(await store.outbox.claim(9, 1, {"a": -2})) == 3


async def test_progress_is_saved_only_while_held(store):
    row, hook = await held(store)
    await store.outbox.put(other := webhook(row, "a"))
    advanced = [hook._replace(delivered=2), other._replace(delivered=2)]
    assert await store.outbox.advance(advanced) == [True, False]
    await store.outbox.release([(other._replace(delivered=3), 0)])
    assert await store.outbox.of_task(row.id) == [other, advanced[0]]

    await store.outbox.delete(row.id, hook.id)
    assert await store.outbox.advance([hook]) == [False]


async def test_one_replaced_during_a_delivery_keeps_its_place_and_starts_afresh(store):
    row, hook = await held(store)
    replacement = webhook(row, target="https://b.example:443", delivered=3)._replace(config=b"new")
    await store.outbox.put(replacement)
    assert await store.outbox.advance([hook]) == [False]
    assert await claim(store) == []

    await store.outbox.release([(hook._replace(delivered=1, attempts=9, error="refused"), HOUR)])
    assert await claim(store) == [replacement._replace(delivered=1)]


async def test_one_given_up_waits_to_be_revived_or_replaced(store):
    lost = []
    for _ in range(3):
        row, hook = await held(store)
        lost.append(hook._replace(attempts=9, error="HTTP 500 \0"))
        await store.outbox.release([(lost[-1], 0)])
        await written(store, update(row))
    assert await claim(store) == []
    assert await store.outbox.given_up(2) == lost[:2]

    afresh = [hook._replace(attempts=0, error=None) for hook in lost]
    await store.outbox.put(afresh[0])
    assert await claim(store) == afresh[:1]
    assert await store.outbox.revive(lost[1].task_id) == 1
    assert await claim(store) == afresh[1:2]
    assert await store.outbox.revive(None) == 1
    assert await claim(store) == afresh[2:]
    assert await store.outbox.given_up(9) == []


async def test_a_dead_nodes_deliveries_go_on_from_their_saved_place(store, restart):
    _, hook = await held(store)
    await store.outbox.advance([hook._replace(delivered=2)])
    assert await claim(await restart(store)) == [hook._replace(delivered=2)]
