"""`a2ad tasks`, `inspect`, `abort`, `pause`, `unpause` and `replicas`."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer
from google.protobuf.json_format import MessageToDict

from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import STATES
from a2ad.core.parts import Content
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.admin import tasks as admin
from a2ad.service.admin import timeline
from a2ad.service.admin.timeline import OperationView, Timeline
from a2ad.service.store.contract import Store

from .shared_flags import with_flags
from .store_access import JsonOption, Report, StoreOptions, as_time, counted
from .terminal import safe, safe_line

_LONGEST_LINE = 200
_LARGEST_TO_READ = 8 * 2**20

AgentArgument = Annotated[str, typer.Argument(help="Its tenant, as `a2ad tasks` shows it.")]


@with_flags
def tasks(
    store: StoreOptions,
    state: Annotated[
        list[str] | None, typer.Option(help="Such as working. May be repeated.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="An agent's tenant.")] = None,
    caller: Annotated[str | None, typer.Option(help="As in the audit log: key:alice.")] = None,
    held: Annotated[bool, typer.Option("--held", help="Only held tasks.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many at most.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List the tasks of all callers, those that changed last first."""
    states = [admin.state_called(name) for each in state or () for name in each.split(",")]
    found = store.run(
        lambda opened: admin.list_tasks(
            opened, states=states or STATES, agent=agent, caller=caller, held=held, limit=limit + 1
        ),
    )
    rows = [
        (
            each.id,
            _state_of(each),
            f"{each.agent}/{each.skill}",
            each.caller,
            as_time(each.status_at),
        )
        for each in found[:limit]
    ]
    _print_table(("TASK", "STATE", "SKILL", "CALLER", "SINCE"), rows, found, as_json, "No tasks.")
    if len(found) > limit:
        typer.echo(f"There are more than {limit:,}: raise --limit, or add a filter.", err=True)


@with_flags
def replicas(store: StoreOptions, as_json: JsonOption = False) -> None:
    """List the servers that are running on a store."""
    found = store.run(admin.replicas)
    rows = [
        (
            str(each.id),
            f"{each.report.host}:{each.report.pid}",
            each.report.version,
            f"{each.report.running}/{each.report.max_running}" + " draining" * each.report.draining,
            f"{each.lease_left_ms / 1000:.1f} s left" if each.lease_left_ms > 0 else "lapsed",
            ", ".join(each.report.agents),
        )
        for each in found
    ]
    headings = ("REPLICA", "HOST:PID", "VERSION", "RUNNING", "LEASE", "AGENTS")
    records = [_replica_as_json(each) for each in found]
    _print_table(headings, rows, records, as_json, "No server is running on this store.")


@with_flags
def abort(
    store: StoreOptions,
    task_ids: Annotated[list[str], typer.Argument(help="Tasks that have not ended.")],
    as_json: JsonOption = False,
) -> None:
    """Cancel any caller's tasks, with their undos and children."""

    async def work(opened: Store) -> None:
        checked = [(await admin.check_abortable(opened, each)).id for each in task_ids]
        report = Report(as_json)
        async with admin.own_canceller(opened) as canceller:
            for task_id in dict.fromkeys(checked):
                try:
                    await admin.abort(opened, canceller, task_id)
                except SetupError as ended:  # Since the check, perhaps with its parent.
                    report.item({"task_id": task_id, "aborted": False}, f"Not aborted: {ended}")
                else:
                    report.item({"task_id": task_id, "aborted": True}, f"Aborted {task_id}")

    store.run(work)


@with_flags
def pause(store: StoreOptions, agent: AgentArgument, as_json: JsonOption = False) -> None:
    """Have an agent accept work and start none. Tasks that are running go on."""
    store.run(lambda opened: admin.pause(opened, agent))
    Report(as_json).item({"agent": agent, "paused": True}, f"Paused {agent}")


@with_flags
def unpause(store: StoreOptions, agent: AgentArgument, as_json: JsonOption = False) -> None:
    """Have a paused agent start work again."""
    store.run(lambda opened: admin.unpause(opened, agent))
    Report(as_json).item({"agent": agent, "paused": False}, f"Unpaused {agent}")


@with_flags
def inspect(
    store: StoreOptions,
    task_id: Annotated[str, typer.Argument(help="Any caller's task.")],
    page: Annotated[int, typer.Option(min=1, help="Of its operations, 200 to a page.")] = 1,
    full: Annotated[bool, typer.Option("--full", help="Cut nothing short, however large.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a task's timeline, and what it is waiting for."""

    async def read(opened: Store) -> tuple[Timeline, timeline.Contents | None, str]:
        found = await timeline.read(opened, task_id, page)
        if page > found.pages:
            raise SetupError(f"task {found.task.id} has only {counted(found.pages, 'page')}")
        if not full and found.task.size > _LARGEST_TO_READ:
            return found, None, f"have {found.task.size:,} bytes, and are left out: add --full"
        try:
            return found, await timeline.contents(opened, found.task.id), ""
        except SetupError:  # What is left of a damaged task is still worth seeing.
            return found, None, "are damaged"

    found, contents, why_left_out = store.run(read)
    if as_json:
        typer.echo(json.dumps(_timeline_as_json(found, contents)))
        return
    lines = [*_heading(found), "", *_events(found, contents), *_ending(found, contents, page)]
    if why_left_out:
        lines.append(f"Its messages and output {why_left_out}.")
    for line in map(safe, lines):
        is_long = len(line) > _LONGEST_LINE and not full
        typer.echo(f"{line[:_LONGEST_LINE]}..." if is_long else line.rstrip())


def _heading(found: Timeline) -> Iterator[str]:
    task = found.task
    yield f"{task.id}  {_state_of(task)}"
    yield f"  skill    {task.agent}/{task.skill}"
    yield f"  caller   {safe_line(task.caller)}"
    yield f"  context  {safe_line(task.context_id)}"
    if replica := found.replica:
        yield f"  replica  {replica.id} ({replica.report.host}:{replica.report.pid})"
    for wait in found.waiting_for:
        until = f", until {as_time(wait.until)}" if wait.until else ""
        yield f"  waiting  for {safe_line(wait.what)}{until}"
    if found.predecessor:
        yield f"  follows  {found.predecessor}"
    if found.successor:
        yield f"  went on  as {found.successor}"


def _events(found: Timeline, contents: timeline.Contents | None) -> Iterator[str]:
    events = [
        (at or found.task.created_at, [f"{_speaker(message)}: {_said(message.parts)}"])
        for at, message in (contents.messages if contents else ())
    ]
    events += [(at, [state]) for state, at in found.transitions]
    events += [(each.opened_at, list(_operation(each))) for each in found.operations]
    for at, (first, *details) in sorted(events, key=lambda event: event[0]):
        yield f"{as_time(at, exactly=True)}  {safe_line(first)}"
        yield from (f"    {safe_line(detail)}" for detail in details)


def _operation(view: OperationView) -> Iterator[str]:
    took = f" after {(view.settled_at - view.opened_at) / 1000:g} s" if view.settled_at else ""
    name = f" {view.name!r}" if view.name else ""
    yield f"{'inner ' * bool(view.inside)}{view.kind}{name} {view.status}{took}"
    for label, tries in (("try", view.tries), ("undo, try", view.undo_tries)):
        for each in tries:
            began = as_time(each.began, exactly=True)
            yield f"{label} {each.number} at {began}: {each.error or 'succeeded'}"
    facts = {
        "error": None if view.tries else view.error,
        "result": view.result or (view.result_note and f"({view.result_note})"),
        "key": view.kind == "step" and view.status != "done" and view.key,
        "child": view.child_id and f"{view.child_id} {view.child_state or ''}",
        "posted by": view.posted_by,
        "dead letter": view.dead_letter,
    }
    yield from (f"{label}: {fact}" for label, fact in facts.items() if fact)


def _ending(found: Timeline, contents: timeline.Contents | None, page: int) -> Iterator[str]:
    if found.pages > 1:
        yield f"Page {page} of {found.pages}, of {counted(found.operation_count, 'operation')}."
    if contents:
        if contents.status.HasField("message"):
            yield f"status: {_said(contents.status.message.parts)}"
        for artifact in contents.artifacts:
            yield f"artifact {safe_line(artifact.name)}: {_said(artifact.parts)}"
    for hook in found.webhooks:
        fate = (
            f"given up: {hook.given_up}"
            if hook.given_up
            else counted(hook.attempts, "failed attempt")
        )
        yield safe_line(
            f"webhook {hook.id} at {hook.target}: {hook.undelivered} undelivered; {fate}"
        )
    if found.failure:
        yield f"cause: {safe_line(found.failure.cause)}"
        yield from (f"    {line}" for line in found.failure.detail.splitlines())


def _speaker(message: pb.Message) -> str:
    return "agent" if message.role == pb.ROLE_AGENT else "caller"


def _said(parts: Sequence[pb.Part]) -> str:
    content = Content(parts)
    data = "" if content.data is None else json.dumps(content.data, ensure_ascii=False)
    text = "".join(part.text for part in parts)
    return safe_line(" ".join([text, data, *(f"[file {each.name}]" for each in content.files)]))


def _state_of(task: admin.TaskSummary) -> str:
    return f"{task.state}, held" if task.held_at else task.state


def _print_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    records: Sequence[Any],
    as_json: bool,
    empty: str,
) -> None:
    if as_json:
        for record in records[: len(rows)]:
            typer.echo(json.dumps(_as_json(record)))
    elif rows:
        lines = [list(map(safe_line, row)) for row in (headings, *rows)]
        widths = [min(max(map(len, column)), 60) for column in zip(*lines, strict=True)]
        for line in lines:
            typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    else:
        typer.echo(empty)


def _replica_as_json(replica: admin.Replica) -> dict[str, Any]:
    report = replica.report._replace(agents=dict(replica.report.agents))
    return {
        "id": replica.id,
        **report._asdict(),
        "lease_left_seconds": replica.lease_left_ms / 1000,
    }


def _timeline_as_json(found: Timeline, contents: timeline.Contents | None) -> Any:
    record = vars(found) | {"replica": found.replica and _replica_as_json(found.replica)}
    record = _as_json(record)
    if contents:
        record["messages"] = [
            _as_json({"at": at}) | MessageToDict(message) for at, message in contents.messages
        ]
        record["status"] = MessageToDict(contents.status)
        record["artifacts"] = list(map(MessageToDict, contents.artifacts))
    return record


def _as_json(value: Any, name: str = "") -> Any:
    """With times as text."""
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if hasattr(value, "_asdict") else vars(value)
    if isinstance(value, dict):
        return {key: _as_json(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    is_time = name in ("at", "until", "began", "ended") or name.endswith("_at")
    return as_time(value, exactly=True) if is_time and type(value) is int else value
