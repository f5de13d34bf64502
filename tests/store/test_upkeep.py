"""The contract, on every store: housekeeping and operators' queries."""

from a2ad.core.lifecycle import AUTH_REQUIRED, COMPLETED, FAILED, INPUT_REQUIRED, WORKING
from a2ad.service.store.contract import Failure, FailureGroup, StoredTask, WriteResult
from tests.store.kit import EVERYTHING, FUTURE, add, receipt, update, webhook, written


async def finished(store, state=COMPLETED, failure=None, **fields):
    row = await add(store, **fields)
    ending = update(row, state=state, owned=False, folded=2, snapshot=b"whole", failure=failure)
    return await written(store, ending)


async def test_only_expired_receipts_are_removed(store):
    for number in range(3):
        await add(store, receipt=receipt(b"%d" % number, lasts=-1))
    kept = await add(store, receipt=receipt())
    assert [await store.upkeep.expire_receipts(2) for _ in range(3)] == [2, 1, 0]
    assert await store.find_receipt(b"key") == kept.id


async def test_a_folded_log_is_dropped_and_the_task_still_reads(store):
    row = await finished(store)
    running = await written(store, update(await add(store), folded=2, snapshot=b"so far"))
    tail = update(running)
    await written(store, tail)

    assert await store.upkeep.drop_folded_logs(0, 9) == 0
    assert [await store.upkeep.drop_folded_logs(FUTURE, 1) for _ in range(3)] == [1, 1, 0]
    assert await store.read_log(row.id, 0, 1000) == []
    assert await store.read_log(running.id, 0, 1000) == [tail.segment]
    assert await store.load([row.id]) == [StoredTask(row, b"whole", [])]


async def test_an_undelivered_webhook_holds_the_log_and_the_task(store):
    row = await finished(store)
    await store.outbox.put(webhook(row))
    [hook] = await store.outbox.claim(1, 1, {})
    assert await store.upkeep.drop_folded_logs(FUTURE, 9) == 0
    assert await store.upkeep.delete_finished(["writer"], FUTURE, 9) == 0

    await store.outbox.release([(hook._replace(delivered=2), 0)])
    assert await store.upkeep.drop_folded_logs(FUTURE, 9) == 1
    assert await store.upkeep.delete_finished(["writer"], FUTURE, 9) == 1


async def test_a_webhook_given_up_holds_them_until_it_is_deleted(store):
    row = await finished(store)
    await store.outbox.put(webhook(row))
    [hook] = await store.outbox.claim(1, 1, {})
    await store.outbox.release([(hook._replace(error="refused"), 0)])
    assert await store.upkeep.drop_folded_logs(FUTURE, 9) == 0
    assert await store.upkeep.delete_finished(["writer"], FUTURE, 9) == 0
    await store.outbox.delete(row.id, hook.id)
    assert await store.upkeep.delete_finished(["writer"], FUTURE, 9) == 1


async def test_old_finished_tasks_are_deleted_whole(store):
    old = await finished(store, FAILED, Failure("Boom", ""), status_at=10, receipt=receipt())
    await finished(store, status_at=19)
    kept = [
        await finished(store, status_at=20),
        await finished(store, status_at=10, agent="editor"),
        await add(store, status_at=10),
        await add(store, status_at=10, state=INPUT_REQUIRED, owned=False),
    ]
    assert [await store.upkeep.delete_finished(["writer"], 20, 1) for _ in range(3)] == [1, 1, 0]

    assert [await store.row(row.id) for row in [old, *kept]] == [None, *kept]
    assert await store.read_log(old.id, 0, 1000) == await store.upkeep.failure_groups() == []
    assert await store.find_receipt(b"key") is None
    assert await store.count(EVERYTHING) == 3
    await add(store, receipt=receipt())


async def test_long_parked_tasks_are_found(store):
    old = [
        await add(store, state=state, status_at=10, owned=False)
        for state in (INPUT_REQUIRED, AUTH_REQUIRED)
    ]
    await add(store, state=INPUT_REQUIRED, status_at=20, owned=False)
    await add(store, state=INPUT_REQUIRED, status_at=10, owned=False, agent="editor")
    await finished(store, status_at=10)
    assert sorted(await store.upkeep.parked_since(["writer"], 20, 9)) == [row.id for row in old]
    assert len(await store.upkeep.parked_since(["writer"], 20, 1)) == 1


async def test_a_purge_takes_everything_of_one_caller(store):
    running = await add(store)
    running = await written(store, update(running, records={"a": b"1"}, webhook=webhook(running)))
    await finished(store)
    await finished(store, agent="editor")
    await add(store, caller="bob")

    assert [await store.upkeep.purge("alice", 2) for _ in range(3)] == [2, 1, 0]
    assert await store.upkeep.tally() == {("writer", WORKING): 1}
    assert await store.records(running.id) == {}
    assert await store.outbox.of_task(running.id) == []
    assert await store.commit([update(running)]) == [WriteResult.CONFLICT]


async def test_failures_are_grouped_and_dismissed(store):
    lone = await finished(store, FAILED, Failure("KeyError", "lone"), status_at=99)
    latest = await finished(store, FAILED, Failure("Timeout", "latest"), status_at=30)
    earlier = await finished(store, FAILED, Failure("Timeout", "earlier"), status_at=20)
    assert await store.upkeep.failure_groups() == [
        FailureGroup("writer", "draft", "Timeout", 2, 30, latest.id, "latest"),
        FailureGroup("writer", "draft", "KeyError", 1, 99, lone.id, "lone"),
    ]
    assert await store.upkeep.failed("writer", "draft", "Timeout", False) == [latest.id, earlier.id]
    assert await store.upkeep.failed("editor", "draft", "Timeout", False) == []

    await store.upkeep.dismiss_failure(lone.id)
    assert await store.upkeep.failure(lone.id) is None
    assert await store.upkeep.failure(latest.id) == Failure("Timeout", "latest")
    assert await store.upkeep.tally() == {("writer", FAILED): 3}


async def test_only_webhooks_that_can_never_be_called_again_expire(store):
    rows = [await finished(store), await add(store), await finished(store)]
    for row in rows:
        for name, delivered in [("behind", row.seq - 1), ("done", row.seq), ("too", row.seq)]:
            await store.outbox.put(webhook(row, name, delivered=delivered))

    async def left_after_a_pass(ended_before, limit):
        after = ""
        while after := await store.upkeep.expire_webhooks(ended_before, after, limit):
            pass
        return [len(await store.outbox.of_task(row.id)) for row in rows]

    assert await left_after_a_pass(0, 9) == [3, 3, 3]
    assert await left_after_a_pass(FUTURE, 1) == [1, 3, 1]
    assert [each.id for each in await store.outbox.of_task(rows[0].id)] == ["behind"]


async def test_each_agent_has_its_own_notes_and_a_purge_leaves_them(store):
    row = await add(store)
    for value in (b"first", b"second"):
        await store.set_note(row.agent, "é", value)
    await store.upkeep.purge(row.caller, 9)
    assert [await store.notes(agent) for agent in (row.agent, "other")] == [{"é": b"second"}, {}]
    await store.set_note(row.agent, "é", None)
    assert await store.notes(row.agent) == {}
