"""`a2ad dead-letters` and `a2ad resume`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import TERMINAL
from a2ad.service.admin import dead_letters as letters
from a2ad.service.admin import resume as resuming
from a2ad.service.admin.tasks import find
from a2ad.service.store.contract import Store

from .shared_flags import with_flags
from .store_access import JsonOption, Report, StoreOptions, as_time, counted

_DETAIL_LINES = 3


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


@with_flags
def dead_letters(
    store: StoreOptions,
    task_ids: Annotated[
        list[str] | None, typer.Argument(help="Tasks to show in full, or to act on.")
    ] = None,
    alike: Annotated[bool, _flag("--alike", "Also every task in the same group.")] = False,
    rerun: Annotated[bool, _flag("--rerun", "Run failed tasks again, as new ones.")] = False,
    redeliver: Annotated[
        bool, _flag("--redeliver", "Resume webhooks that were given up; with no task, all.")
    ] = False,
    dismiss: Annotated[
        bool, _flag("--dismiss", "Take tasks off the list, and delete their given-up webhooks.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show failed and held tasks, and webhooks that were given up, in groups; or retry them."""
    if rerun + redeliver + dismiss > 1:
        raise SetupError("give only one of --rerun, --redeliver and --dismiss")
    if not task_ids and (rerun or dismiss or alike):
        raise SetupError("name a task, as in: a2ad dead-letters TASK_ID --alike --rerun")
    report = Report(as_json)

    async def work(opened: Store) -> None:
        if not task_ids:
            await (_redeliver(opened, None, report) if redeliver else _overview(opened, report))
            return
        act = _rerun if rerun else _redeliver if redeliver else _dismiss if dismiss else _show
        chosen = await _choose(opened, task_ids, alike, rerun, redeliver, dismiss)
        await _act_on_all(chosen, lambda task_id: act(opened, task_id, report), report)

    store.run(work)


@with_flags
def resume(
    store: StoreOptions,
    task_ids: Annotated[list[str], typer.Argument(help="Tasks that are held or have failed.")],
    alike: Annotated[bool, _flag("--alike", "Also every task in the same group.")] = False,
    skip_records: Annotated[
        bool,
        _flag(
            "--skip-records",
            "Go on, though records are left unmatched, or steps ran after the error.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Try held tasks, or failed undos, again; or go on with failed tasks from their records."""

    async def work(opened: Store) -> None:
        chosen = []
        for task_id in task_ids:
            chosen.append((row := await find(opened, task_id)).id)
            await resuming.prepare(opened, row.id, skip_records=skip_records)
            if alike:
                letter = await letters.read(opened, row.id)
                is_owing = letter.owed and row.state in TERMINAL
                chosen += await (letters.owing_alike if is_owing else letters.failed_alike)(
                    opened, letter
                )

        async def act(task_id: str) -> None:
            new_id = await resuming.resume(opened, task_id, skip_records=skip_records)
            record, line = {"task_id": task_id, "resumed": True}, f"Resumed {task_id}"
            if new_id != task_id:
                record, line = record | {"new_task_id": new_id}, f"{line} as {new_id}"
            report.item(record, line)

        await _act_on_all(chosen, act, report)

    report = Report(as_json)
    store.run(work)


async def _act_on_all(
    task_ids: list[str], act: Callable[[str], Awaitable[None]], report: Report
) -> None:
    """A task that the action does not fit holds up none of the others in its group."""
    is_any_left = False
    for task_id in dict.fromkeys(task_ids):
        try:
            await act(task_id)
        except SetupError as misfit:
            is_any_left = True
            report.item({"task_id": task_id, "error": str(misfit)}, f"Left out: {misfit}")
    if is_any_left:
        raise typer.Exit(1)


async def _choose(
    store: Store, task_ids: list[str], alike: bool, rerun: bool, redeliver: bool, dismiss: bool
) -> list[str]:
    """Every id is checked before any is acted on, so that a mistake changes nothing."""
    chosen = []
    for task_id in task_ids:
        letter = await letters.read(store, task_id)
        if (rerun or dismiss) and letter.row.held_at:
            raise SetupError(f"task {letter.row.id} is held, not failed: use a2ad resume")
        if rerun and not letter.failure:
            raise SetupError(f"task {letter.row.id} has not failed: use --redeliver or a2ad resume")
        if redeliver and not letter.webhooks:
            raise SetupError(f"task {letter.row.id} has no webhook that was given up")
        if rerun:
            resuming.check_no_credentials(letter.row.id, await store.records(letter.row.id))
        chosen.append(letter.row.id)
        if alike and not redeliver:
            chosen += await letters.failed_alike(store, letter)
        if alike and not (rerun or redeliver):
            chosen += await letters.owing_alike(store, letter)
        if alike and not rerun:
            chosen += await letters.given_up_alike(store, letter)
    return chosen


async def _overview(store: Store, report: Report) -> None:
    failures, webhooks = await store.upkeep.failure_groups(), await letters.webhook_groups(store)
    owed = await letters.owed_groups(store)
    if not (failures or webhooks or owed):
        report.note("No dead letters.")
        return
    for group in failures:
        at, facts = as_time(group.latest_at), group._asdict()
        kind = "held" if facts.pop("held") else "failed"
        ending = group.latest_detail.rstrip().splitlines()[-_DETAIL_LINES:]
        report.item(
            {"kind": kind, **facts, "latest_at": at},
            f"{counted(group.tasks, 'task')} of {group.agent}/{group.skill} {kind}: {group.cause}",
            "\n".join(
                [f"latest: {group.latest_task_id} at {at}", *(line[:200] for line in ending)]
            ),
        )
    for (name, cause), task_ids in sorted(owed.items(), key=lambda group: -len(group[1])):
        facts = {
            "name": name,
            "cause": cause,
            "tasks": len(task_ids),
            "latest_task_id": task_ids[-1],
        }
        headline = f"{counted(len(task_ids), 'task')} left work owed for {name!r}: {cause}"
        report.item({"kind": "owed", **facts}, headline, f"latest: {task_ids[-1]}")
    for each in webhooks:
        report.item(
            {"kind": "given_up", **each._asdict()},
            f"{counted(each.webhooks, 'webhook')} at {each.target} given up: {each.cause}",
            f"latest: {each.latest_task_id}",
        )
    if sum(each.webhooks for each in webhooks) == letters.MOST_LISTED:
        typer.echo(f"Only the first {letters.MOST_LISTED:,} webhooks are counted.", err=True)
    report.note("\nNext: a2ad dead-letters TASK_ID [--alike] [--rerun | --redeliver | --dismiss]")
    if owed or failures:
        report.note("  or: a2ad resume TASK_ID [--alike], which repeats nothing that is recorded")


async def _show(store: Store, task_id: str, report: Report) -> None:
    row, failure, webhooks, owed = await letters.read(store, task_id)
    about = {"task_id": row.id, "agent": row.agent, "skill": row.skill, "caller": row.caller}
    title = f"{row.id} ({row.agent}/{row.skill}, for {row.caller})"
    if failure:
        kind, at = "held" if row.held_at else "failed", as_time(row.held_at or row.status_at)
        record = {"kind": kind, **about, "at": at, **failure._asdict()}
        report.item(record, f"{title} {kind} at {at}: {failure.cause}", failure.detail)
    for each in owed:
        record = {"kind": "owed", **about, **each._asdict()}
        report.item(record, f"{title} left work owed: {each.cause}", each.detail)
    for webhook in webhooks:
        waiting = row.seq - webhook.delivered
        facts = {"webhook": webhook.id, "target": webhook.target, "cause": webhook.error}
        report.item(
            {"kind": "given_up", **about, **facts, "attempts": webhook.attempts, "events": waiting},
            f"{title} has webhook {webhook.id} at {webhook.target} given up: {webhook.error}",
            f"{counted(webhook.attempts, 'attempt')}; {counted(waiting, 'event')} not delivered",
        )


async def _rerun(store: Store, task_id: str, report: Report) -> None:
    new_id = await resuming.rerun(store, task_id)
    report.item({"task_id": task_id, "new_task_id": new_id}, f"{task_id} runs again as {new_id}")


async def _redeliver(store: Store, task_id: str | None, report: Report) -> None:
    resumed = await store.outbox.revive(task_id)
    report.item(
        {"task_id": task_id, "resumed": resumed},
        f"Resumed {counted(resumed, 'webhook')}{f' of {task_id}' if task_id else ''}",
    )


async def _dismiss(store: Store, task_id: str, report: Report) -> None:
    await letters.dismiss(store, task_id)
    report.item({"task_id": task_id, "dismissed": True}, f"Dismissed {task_id}")
