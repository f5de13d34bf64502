"""`@step(undo=...)`: what is undone, when, and what an operator sees if that fails."""

import asyncio
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from functools import partial

import pytest
from pydantic import BaseModel, create_model

import a2ad
from a2ad import Failed, InputRequired, Rejected, Run, step
from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import CANCELED, COMPLETED, FAILED, REJECTED, WORKING
from a2ad.service.api.run import handle_of
from tests.support.durable import both_stores, on_postgres
from tests.support.waiting import TIMEOUT, eventually
from tests.support.wire import send_request, text_of
from tests.waits.kit import (
    also_replayed,
    failure,
    held,
    json_lines,
    owes_nothing,
    post,
    result,
    suspended,
)


class Receipt(BaseModel):
    item: str


class Bank:
    """Logs calls, such as "pay a". Those in `broken` raise, and those in `gates` wait."""

    def __init__(self):
        self.log, self.keys, self.broken, self.gates = [], [], set(), {}

    async def call(self, what):
        self.log.append(what)
        self.keys.append(a2ad.step_key())
        if what in self.gates:
            await self.gates[what].wait()
        if what in self.broken:
            raise OSError(f"cannot {what}")

    def block(self, what):
        self.gates[what] = asyncio.Event()
        return self.gates[what]

    async def sees(self, what):
        await eventually(lambda: what in self.log)


bank = Bank()


@pytest.fixture(autouse=True)
def _empty_bank():
    bank.__init__()


@step(tries=2, backoff="1h")
async def refund(receipt: Receipt) -> None:
    await bank.call(f"refund {receipt.item}")


@step(undo=refund)
async def pay(item: str) -> Receipt:
    await bank.call(f"pay {item}")
    return Receipt(item=item)


@step(undo=refund, tries=2, backoff=0, timeout="20ms")
async def pay_quickly(item: str) -> Receipt:
    return await pay(item)


@step(undo=refund, tries=2, backoff="1h")
async def pay_patiently(item: str) -> Receipt:
    return await pay(item)


@step(undo=refund, tries=2, retry_on=lambda error: error.status == 503)
async def pay_with_a_faulty_policy(item: str) -> Receipt:
    return await pay(item)


@step(undo=refund)
async def pay_and_get_cancelled(item: str) -> Receipt:
    await pay(item)
    raise asyncio.CancelledError


@step(undo=refund)
async def pay_for_the_message(run: Run) -> Receipt:
    receipt = await pay(run.text)
    await run.status("Paid")
    async with run.artifact("receipt") as out:
        await out.write("Paid")
    return receipt


@step(undo=refund)
async def pay_by_link(run: Run) -> Receipt:
    return await pay((await run.callback("paid")).url)


@pytest.fixture
def shop(agent):
    """Pays for each word of the message, and sleeps for a day."""

    @agent.skill(durable=True)
    async def shop(run):
        for item in run.text.split():
            await run.step("pay", pay, item)
        await run.sleep("1d")


async def cancel_asleep(wire, items):
    task = await wire.send(items, wait=False)
    await suspended(wire, task)
    assert (await wire.cancel(task)).status.state == CANCELED
    return task


@also_replayed
@pytest.mark.parametrize(
    ("error", "state"), [(Failed, FAILED), (Rejected, REJECTED), (KeyError, FAILED)]
)
async def test_finished_steps_are_undone_latest_first_under_keys_of_their_own(
    agent, boot, error, state
):
    @agent.skill(durable=True)
    async def skill(run):
        for item in "abc":
            with suppress(OSError):
                await run.step("pay", pay, item)
        raise error("no")

    bank.broken.add("pay b")
    wire = await boot()
    task = await wire.send()
    await owes_nothing(wire.server.store, task)
    assert task.status.state == state
    assert bank.log == ["pay a", "pay b", "pay c", "refund c", "refund a"]
    assert len(set(bank.keys)) == 5


@also_replayed
async def test_a_completed_task_undoes_nothing(shop, boot):
    wire = await boot()
    task = await wire.send("a b", wait=False)
    await wire.advance("2d")
    await result(wire, task)
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a", "pay b"]


async def test_steps_that_ran_at_once_are_undone_in_the_reverse_of_their_finishing(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        slow = asyncio.create_task(run.step("pay", pay, "slow"))
        await run.step("pay", pay, "fast")
        gate.set()
        await slow
        raise Failed("no")

    gate, wire = bank.block("pay slow"), await boot()
    await owes_nothing(wire.server.store, await wire.send())
    assert bank.log[2:] == ["refund slow", "refund fast"]


@also_replayed
@pytest.mark.parametrize("fails", [False, True])
async def test_a_step_inside_another_is_undone_only_if_the_task_does_not_complete(
    agent, boot, fails
):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("outer", lambda: run.step("pay", pay, "a"))
        await run.step("other", int)
        if fails:
            raise Failed("no")

    wire = await boot()
    await owes_nothing(wire.server.store, await wire.send())
    assert bank.log == ["pay a"] + ["refund a"] * fails


async def test_an_undo_does_not_delay_the_end_and_runs_again_after_a_crash(shop, boot):
    gate = bank.block("refund a")
    task = await cancel_asleep(await boot(), "a b")
    await bank.sees("refund a")
    wire = await boot()
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log[2:] == ["refund b", "refund a", "refund a"]
    assert bank.keys[-1] == bank.keys[-2]


@both_stores
async def test_a_step_in_flight_at_a_cancel_finishes_and_is_undone_first(shop, boot):
    gate, wire = bank.block("pay b"), await boot()
    task = await wire.send("a b c", wait=False)
    await bank.sees("pay b")
    assert (await wire.cancel(task)).status.state == CANCELED
    assert bank.log == ["pay a", "pay b"]
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a", "pay b", "refund b", "refund a"]

    async def has_no_records():
        return not await wire.server.store.records(task.id)

    await eventually(has_no_records)


@on_postgres
async def test_a_cancel_on_another_replica_lets_the_step_finish_and_undoes_it_once(shop, replica):
    gate, here, there = bank.block("pay b"), await replica(), await replica()
    task = await here.send("a b c", wait=False)
    await bank.sees("pay b")
    assert (await there.cancel(task)).status.state == CANCELED
    await eventually(lambda: not here.server.scheduler.execution_of(task.id))
    assert bank.log == ["pay a", "pay b"]
    gate.set()
    await owes_nothing(there.server.store, task)
    assert bank.log == ["pay a", "pay b", "refund b", "refund a"]


async def test_a_step_that_reports_after_a_cancel_is_not_cut_off(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay_for_the_message, run)

    gate, wire = bank.block("pay a"), await boot()
    task = await wire.send("a", wait=False)
    await bank.sees("pay a")
    await wire.cancel(task)
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a", "refund a"]


async def test_a_step_that_fails_after_a_cancel_is_not_undone(shop, boot):
    gate, wire = bank.block("pay a"), await boot()
    bank.broken.add("pay a")
    task = await wire.send("a", wait=False)
    await bank.sees("pay a")
    await wire.cancel(task)
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a"]


async def test_a_cancel_between_tries_starts_no_other(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay_patiently, "a")

    bank.broken.add("pay a")
    wire = await boot()
    task = await cancel_asleep(wire, "go")
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a"]


@both_stores
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_drain_waits_for_the_step_which_is_not_run_again(shop, replica, cancelled):
    gate, wire = bank.block("pay a"), await replica(grace=100)
    task = await wire.send("a", wait=False)
    await bank.sees("pay a")
    if cancelled:
        await wire.cancel(task)
    stopping = asyncio.create_task(wire.server.stop())
    await eventually(lambda: wire.server.scheduler.draining)
    assert not stopping.done()
    gate.set()
    await stopping

    wire = await replica()
    await wire.advance("2d")
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a"] + ["refund a"] * cancelled


async def test_a_step_that_outlasts_the_grace_runs_again_under_its_key(shop, replica):
    gate, wire = bank.block("pay a"), await replica(grace=0.01)
    task = await wire.send("a", wait=False)
    await bank.sees("pay a")
    await wire.server.stop()
    gate.set()
    wire = await replica()
    await wire.advance("2d")
    await result(wire, task)
    assert (bank.log, bank.keys[0]) == (["pay a", "pay a"], bank.keys[1])


async def test_a_step_that_a_crash_cut_off_runs_again_after_the_end_and_is_undone(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay_for_the_message, run)

    gate, wire = bank.block("pay a"), await boot()
    task = await wire.send("a", wait=False)
    await bank.sees("pay a")
    await wire.cancel(task)
    wire = await boot()
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert (bank.log, bank.keys[0]) == (["pay a", "pay a", "refund a"], bank.keys[1])


@also_replayed
@pytest.mark.parametrize("ends_first", ["step", "task"])
async def test_a_step_in_flight_at_a_timeout_is_undone_though_the_task_completes(
    agent, boot, ends_first
):
    @agent.skill(durable=True)
    async def skill(run):
        with pytest.raises(TimeoutError):
            async with run.timeout(TIMEOUT):
                await run.step("pay", pay, "a")
                await run.step("pay", pay, "b")
        await run.ask("Timed out. Go on?")

    gate, wire = bank.block("pay a"), await boot()
    task = await wire.send(wait=False)
    await bank.sees("pay a")
    wire.skip()
    task = await wire.at_rest(task)
    assert (text_of(task.status.message), bank.log) == ("Timed out. Go on?", ["pay a"])
    if ends_first == "step":
        gate.set()
        await bank.sees("refund a")
        await wire.advance(0)
        wire = await boot()
    assert (await wire.send(task=task)).status.state == COMPLETED
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay a", "refund a"]


@also_replayed
@pytest.mark.parametrize("caught", [False, True])
async def test_a_step_that_overruns_its_last_try_is_an_effect_of_unknown_outcome(
    agent, boot, command, caught
):
    @agent.skill(durable=True)
    async def skill(run):
        with suppress(TimeoutError if caught else ()):
            await run.step("pay", pay_quickly, "a")

    bank.block("pay a")
    wire = await boot()
    task = await wire.send()
    await eventually(lambda: wire.server.store.upkeep.failed_operations(1))
    await wire.advance(0)
    letter = json_lines(await command("dead-letters", task.id, "--json"))[-1]
    assert (letter["kind"], letter["cause"]) == ("owed", "effect of unknown outcome")
    assert f"Step 'pay', with the key {bank.keys[0]}, may have had its effect" in letter["detail"]
    assert bank.log == ["pay a", "pay a"]

    bank.gates.clear()
    await command("resume", task.id)
    await owes_nothing(wire.server.store, task)
    assert (bank.log[2:], bank.keys[2]) == (["pay a", "refund a"], bank.keys[0])


@pytest.mark.parametrize(
    ("function", "error"),
    [(pay_with_a_faulty_policy, "AttributeError"), (pay_and_get_cancelled, "RuntimeError")],
)
async def test_a_try_that_breaks_in_an_unusual_way_is_not_repeated(agent, boot, function, error):
    @agent.skill(durable=True, timeout=TIMEOUT)
    async def skill(run):
        await run.step("pay", function, "a")

    if function is pay_with_a_faulty_policy:
        bank.broken.add("pay a")
    wire = await boot()
    said = await failure(wire, await wire.send())
    await wire.advance(0)
    assert (said.partition(":")[0], bank.log) == (error, ["pay a"])


@pytest.fixture
async def failed_undo(shop, boot):
    """Of three undos, the middle one has used its tries."""
    bank.broken.add("refund b")
    wire = await boot()
    task = await cancel_asleep(wire, "a b c")
    await wire.advance("29m")
    assert bank.log[3:] == ["refund c", "refund b"]
    await wire.advance("1h")
    assert bank.log[3:] == ["refund c", "refund b", "refund b", "refund a"]
    return wire, task


@both_stores
async def test_only_the_undo_that_keeps_failing_is_a_dead_letter_until_resumed(
    failed_undo, command
):
    wire, task = failed_undo
    assert (await command("dead-letters")).splitlines()[:2] == [
        "1 task left work owed for 'pay': undo failed",
        f"    latest: {task.id}",
    ]
    [letter] = json_lines(await command("dead-letters", task.id, "--json"))
    assert letter["detail"].splitlines()[-2:] == [
        "OSError: cannot refund b",
        f"The undo of step 'pay', with the key {bank.keys[4]}, has used its tries",
    ]

    bank.broken.clear()
    assert await command("resume", task.id) == f"Resumed {task.id}\n"
    await owes_nothing(wire.server.store, task)
    assert (bank.log[7:], bank.keys[7]) == (["refund b"], bank.keys[4])
    assert await command("dead-letters") == "No dead letters.\n"


async def test_a_resumed_undo_gets_all_its_tries_and_may_fail_again(failed_undo, command, boot):
    wire, task = failed_undo
    await command("resume", task.id)
    await wire.advance("1d")
    await (await boot()).advance("1d")
    assert bank.log[7:] == ["refund b", "refund b"]
    assert "undo failed" in await command("dead-letters", task.id)


@both_stores
async def test_a_dismissed_undo_never_runs(failed_undo, command):
    wire, task = failed_undo
    with pytest.raises(SetupError, match="has not failed: use --redeliver or a2ad resume"):
        await command("dead-letters", task.id, "--rerun")
    assert await command("dead-letters", task.id, "--dismiss") == f"Dismissed {task.id}\n"
    assert await command("dead-letters") == "No dead letters.\n"
    with pytest.raises(SetupError, match="is CANCELED: neither held nor failed"):
        await command("resume", task.id)
    await wire.advance("1d")
    assert (bank.log[7:], await wire.server.store.operations(task.id, owed=True)) == ([], [])


@pytest.mark.parametrize("made_in", ["skill", "step"])
async def test_the_dead_letter_of_an_undo_shows_no_token(agent, boot, command, caplog, made_in):
    @agent.skill(durable=True)
    async def skill(run):
        if made_in == "step":
            await run.step("pay", pay_by_link, run)
        else:
            await run.step("pay", pay, (await run.callback("paid")).url)
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    bank.broken.add(bank.log[0].replace("pay", "refund", 1))
    await wire.cancel(task)
    await wire.advance("1d")
    letter = await command("dead-letters", task.id)
    assert "undo failed" in letter
    assert bank.log[0][-43:] not in letter + caplog.text


@both_stores
async def test_retention_waits_for_an_undo_and_purge_says_that_it_drops_it(shop, boot, command):
    gate, wire = bank.block("refund b"), await boot()
    task, store = await cancel_asleep(wire, "a b"), wire.server.store
    await bank.sees("refund b")
    assert await store.upkeep.delete_finished(["subject"], 2**62, 9) == 0
    said = await command("purge", "anonymous", "--yes")
    assert said == "Deleted 1 task of 'anonymous'.\nDropped 2 pending undos.\n"

    gate.set()
    await wire.advance("1d")
    assert bank.log == ["pay a", "pay b", "refund b"]
    left = await store.row(task.id), await store.operations(task.id), await store.records(task.id)
    assert left == (None, [], {})


@pytest.mark.parametrize("required", [False, True])
async def test_a_field_is_added_to_a_result_while_the_task_sleeps(
    agent, boot, monkeypatch, required
):
    async def file(receipt):
        await bank.call(f"file {receipt.item}")

    @agent.skill(durable=True)
    async def skill(run):
        await run.step("file", file, await run.step("pay", pay, "a"))
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    wider = create_model("Receipt", item=str, currency=str if required else (str, "EUR"))
    monkeypatch.setitem(pay.__annotations__, "return", wider)
    wire = await boot()
    await wire.advance("1d")
    if required:
        assert await held(wire, task) == "step result unreadable"
    assert (await wire.get(task)).status.state == (WORKING if required else COMPLETED)
    assert bank.log == ["pay a", "file a"]


OLD_CODE = f"""
import sys
from a2ad import Agent

sys.modules["{__name__}"] = None  # It lacks this module, whatever is on its path.
agent = Agent("Subject", "Is being replaced.")

@agent.skill(durable=True)
async def skill(run):
    await (await run.callback("go")).wait()
"""


@on_postgres
async def test_a_new_replica_takes_over_what_an_old_one_cannot_run(
    agent, replica, spawn, dial, tmp_path
):
    urls = {}

    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay, run.text)
        urls[run.text] = (callback := await run.callback("go")).url
        await callback.wait()
        return "new"

    new = await replica()
    goes_on, cancelled = await new.send("a", wait=False), await new.send("b", wait=False)
    await suspended(new, goes_on)
    await suspended(new, cancelled)
    new.server.scheduler.draining = True
    (tmp_path / "old.py").write_text(OLD_CODE)
    old = await spawn("old.py")
    assert await post(urls["a"].replace(new.server.url, old.url)) == 200
    await (await dial(old)).cancel(cancelled)
    [(_, undo)] = await eventually(lambda: new.server.store.upkeep.failed_operations(1))
    assert undo.failure == "undo cannot be run by this code"

    new.server.scheduler.draining = False
    assert await result(new, goes_on) == "new"
    await old.kill(signal.SIGTERM)
    await new.advance("1m")
    await owes_nothing(new.server.store, cancelled)
    assert sorted(bank.log) == ["pay a", "pay b", "refund b"]


@pytest.mark.parametrize("undo", [lambda _: None, partial(refund), bank.call, "refund"])
def test_an_undo_that_has_no_name_is_an_error(undo):
    with pytest.raises(TypeError, match=r"cannot be reached by name.*top level of a module"):
        step(undo=undo)(text_of)


def test_a_step_with_an_undo_needs_a_name_too():
    with pytest.raises(TypeError, match=r"<lambda>.* cannot be reached by name"):
        step(undo=refund)(lambda: None)


async def test_a_step_whose_undo_has_lost_its_name_does_not_start(shop, boot, monkeypatch):
    monkeypatch.delattr(sys.modules[__name__], "refund")
    wire = await boot()
    assert "cannot be reached by name" in await failure(wire, await wire.send("a"))
    assert bank.log == []


async def test_a_step_whose_arguments_cannot_be_stored_does_not_start(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay, object())

    wire = await boot()
    task = await wire.send()
    detail = (await wire.server.store.upkeep.failure(task.id)).detail
    assert ("an argument of step 'pay' cannot be recorded" in detail, bank.log) == (True, [])


@step(tries=2, backoff="100ms")
async def refund_soon(receipt: Receipt) -> None:
    await refund(receipt)


@step(undo=refund_soon)
async def pay_to_refund_soon(item: str) -> Receipt:
    return await pay(item)


@step(undo=refund)
async def pay_the_account(run: Run) -> Receipt:
    return await pay(dict(run.metadata).get("account", "nobody"))


async def time_out_a_payment(run, pay=pay, item="a"):
    """It goes through only afterwards."""
    gate = bank.block(f"pay {item}")

    async def is_under_way():
        await bank.sees(f"pay {item}")

    paying = asyncio.create_task(run.step("pay", pay, item))
    await run.step("wait", is_under_way)
    paying.cancel()
    await asyncio.wait([paying])
    gate.set()


async def test_a_retried_step_pays_under_a_new_key_after_a_refund(agent, boot):
    @step(tries=2, backoff=0)
    async def checkout(run: Run) -> Receipt:
        if bank.log:
            return await run.step("pay", pay, "a")
        await time_out_a_payment(run)
        await eventually(lambda: not any(each.owed for each in handle_of(run).journal.operations()))
        raise TimeoutError

    @agent.skill(durable=True)
    async def skill(run):
        return (await run.step("checkout", checkout, run)).item

    assert text_of(await (await boot()).send()) == "a"
    assert bank.log == ["pay a", "refund a", "pay a"]
    assert bank.keys[2] != bank.keys[0]


async def test_an_undo_goes_on_while_a_raised_question_stays_open(agent, boot):
    runs = []

    @agent.skill(durable=True)
    async def skill(run):
        runs.append(run.history[-1].parts[0].text)
        if len(runs) == 1:
            await time_out_a_payment(run, pay_to_refund_soon)
            raise InputRequired("The bank is slow. What now?")

    bank.broken.add("refund a")
    wire = await boot()
    task = await wire.send("go")
    # In real time: `advance` signals the task, which would hide a missing due time.
    await eventually(lambda: bank.log == ["pay a", "refund a", "refund a"])
    await suspended(wire, task)
    assert (await wire.send("leave it", task=task)).status.state == COMPLETED
    assert runs == ["go", "leave it"]


async def test_an_undos_pause_holds_no_running_place(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        if run.text == "pay":
            await time_out_a_payment(run)
            await run.sleep("1d")

    bank.broken.add("refund a")
    wire = await boot(max_running=1)
    await wire.send("pay", wait=False)
    await bank.sees("refund a")
    assert (await wire.send()).status.state == COMPLETED


@both_stores
async def test_a_resume_counts_while_other_undos_are_under_way(shop, boot, command):
    gate, wire = bank.block("refund a"), await boot()
    bank.broken.add("refund b")
    task = await cancel_asleep(wire, "a b")
    await bank.sees("refund b")
    advancing = asyncio.create_task(wire.advance("2h"))
    await bank.sees("refund a")
    bank.broken.clear()
    await command("resume", task.id)
    gate.set()
    await advancing
    await owes_nothing(wire.server.store, task)
    assert bank.log[2:] == ["refund b", "refund b", "refund a", "refund b"]


@both_stores
async def test_nothing_is_left_of_a_step_that_was_undone_before_the_end(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await time_out_a_payment(run)
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(wait=False)
    await bank.sees("refund a")
    await suspended(wire, task)
    await wire.advance("2d")
    assert (await wire.at_rest(task)).status.state == COMPLETED
    assert await wire.server.store.records(task.id) == {}


async def test_an_undo_that_is_gone_does_not_hold_earlier_ones_up(agent, boot, monkeypatch):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay, "a")
        await run.step("pay", pay_to_refund_soon, "b")
        await run.sleep("1d")

    wire = await boot()
    task = await wire.send(wait=False)
    await suspended(wire, task)
    monkeypatch.delitem(globals(), "refund_soon")
    await wire.cancel(task)
    await wire.advance("10m")
    assert bank.log == ["pay a", "pay b", "refund a"]


async def test_a_damaged_step_is_a_dead_letter_and_holds_no_undo_up(shop, boot, store, command):
    wire = await boot()
    task = await wire.send("a b", wait=False)
    await suspended(wire, task)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE operations SET payload = x'ff' WHERE settled_order = 2")
    await wire.cancel(task)
    await wire.advance(0)
    assert bank.log[2:] == ["refund a"]
    assert "stored task unreadable" in await command("dead-letters")


@both_stores
async def test_a_step_that_runs_again_after_the_end_has_its_metadata(agent, boot):
    @agent.skill(durable=True)
    async def skill(run):
        await run.step("pay", pay_the_account, run)

    gate, wire, request = bank.block("pay acme"), await boot(), send_request(wait=False)
    request.metadata["account"] = "acme"
    task = (await wire.call("SendMessage", request)).task
    await bank.sees("pay acme")
    await wire.cancel(task)
    wire = await boot()
    gate.set()
    await owes_nothing(wire.server.store, task)
    assert bank.log == ["pay acme", "pay acme", "refund acme"]
