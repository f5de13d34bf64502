"""One run of a skill, from WORKING until its task rests or is no longer this node's.

Whatever ends the run first, be it the skill, a cancel, a time limit or a takeover, closes the
task's writer. That cancels the skill's coroutine, and nothing it does afterwards is kept.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextvars import Context
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol

from google.protobuf.struct_pb2 import Struct
from opentelemetry.trace import Span

from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import COMPLETED, FAILED, PARKED, STATES, SUBMITTED, TERMINAL, WORKING
from a2ad.core.parts import Content, to_parts
from a2ad.generated import a2a_pb2 as pb

from .. import forks
from ..api import inputs
from ..api.awaiting import AwaitCheck
from ..api.call import Caller
from ..api.handles import ArtifactWriter, Memory, Operations, ReadTasks
from ..api.outcomes import Failed, TurnEnd
from ..api.run import Run
from ..api.skill import Skill
from ..api.step import MOST
from ..settings import Settings
from ..store import payloads
from ..store.contract import IN_LINE, LARGE_BYTES, Signal, Store, WriteResult
from ..store.payloads import CallContext
from ..store.retry import retry, write_or_refuse
from ..tasks import headers, places
from ..tasks.intake import FirstInput
from ..tasks.queries import Queries
from ..tasks.writer import TaskWriter, chunk_event
from ..telemetry import faults, tracing
from ..telemetry.logs import current_task
from ..telemetry.metrics import Metrics
from ..telemetry.secrets import current_secrets, redact, traceback_of, without_secrets
from . import branches
from .artifacts import Artifact
from .backlog import user_of
from .clock import Clock
from .lanes import Lanes, Places, TakenPlace, Wait
from .memory import TaskMemory
from .states import MOVES, State
from .threads import Threads
from .transcript import Transcript

log = logging.getLogger("a2ad.engine")

_SHORT_REASON_BYTES = 4096
NOT_RUN_AGAIN = (
    "The skill is not durable, so it was not run again; some of its work may have been done."
)


Cleaner = Callable[["Execution", list[payloads.Operation]], Awaitable[int | None]]
"""Tries once to do what operations of one kind owe, and saves those that then owe nothing.

Returns when to try again, if ever.
"""


class Node(Protocol):
    """What an execution needs of the scheduler that owns it."""

    id: str
    is_closed: bool
    protected: dict[str, "asyncio.Task[None]"]
    """The work under way that no task's end cuts off, by id."""
    clock: Clock
    metrics: Metrics
    store: Store
    queries: Queries
    lanes: Lanes
    skill_threads: Threads
    step_threads: Threads
    settings: Settings
    cleaners: Mapping[str, Cleaner]
    """By kind of operation."""

    def spawn(self, work: Coroutine[Any, Any, None], name: str = "") -> "asyncio.Task[None]": ...

    def protect(self, work_id: str, work: Coroutine[Any, Any, None]) -> None: ...

    async def read_signals(self, execution: "Execution") -> None: ...

    def signalled(self, task_id: str) -> None: ...

    def started(self, execution: "Execution") -> None:
        """The task is this execution's."""

    def finished(self, execution: "Execution") -> None:
        """It will write no more. Its state says how it ended."""


def hold(writer: TaskWriter, settings: Settings, cause: str, detail: str) -> None:
    """Keep a task that cannot be run as it is, or fail it if it has been held long enough."""
    until = (writer.held_at or now_ms()) + round(settings.hold_for * 1000)
    failure, task_id = faults.failure(cause, detail), writer.row.id
    # A run that has been overtaken finds its records erased. Its write is refused, and is no news.
    if now_ms() < until:
        writer.once_written(partial(log.warning, "Task %s is held: %s\n%s", task_id, *failure))
        writer.hold(failure, until)
    else:
        text = "Task %s fails, as it cannot be resumed: %s\n%s"
        writer.once_written(partial(log.error, text, task_id, *failure))
        writer.fail(to_parts("The agent could not resume this task"), failure)


class Execution:
    """This node's hold on one task, for as long as the task's writer is open."""

    def __init__(self, node: Node, writer: TaskWriter) -> None:
        self.node = node
        self.writer = writer
        self.state = State.STARTING
        self.records: dict[str, bytes] = {}
        self._places: Places | None = None
        writer.observer = self
        writer.size_limit = node.settings.max_task_bytes

    async def run(self) -> None:
        raise NotImplementedError

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        return self.node.spawn(work)

    @property
    def places(self) -> Places:
        self._places = self._places or Places(self.node.lanes, self.writer)
        return self._places

    def move(self, state: State) -> None:
        if state not in MOVES[self.state]:
            raise RuntimeError(f"an execution cannot move from {self.state.name} to {state.name}")
        self.state = state

    async def read_records(self) -> None:
        found = await retry(lambda: self.node.store.records(self.writer.row.id))
        self.records = found | self.records

    async def read_signals(self, count: int) -> None:
        """The store has counted this many signals, some of which are news."""
        await self.read_records()
        if self._places:
            await self._places.look()
        # Left unread by a run that has stopped, they make the task due again.
        if not self.writer.closed:
            self.writer.signals_read = max(self.writer.signals_read, count)

    async def signal_late(self, work_id: str, value: bytes) -> None:
        """Leave word of what some work has learnt, though this run may have stopped.

        Raises WriteRefused if the word is too large for the store.
        """
        signal = Signal(self.writer.row.id, payloads.LATE + work_id, value, STATES)
        send = partial(self.node.store.signal, signal)
        is_large = len(value) > LARGE_BYTES
        await (write_or_refuse(self.node.store, self.writer.row, send) if is_large else retry(send))
        self.node.signalled(signal.task_id)

    def save(self, operation: payloads.Operation) -> None:
        """Commits with, or after, all that the task has written so far."""
        if not self.writer.closed:
            self.writer.save(operation)
            self.need_room(0)

    def need_room(self, size: int) -> None:
        """Fail the task if it has none. A skill could catch an error, and go on unrecorded."""
        try:
            self.writer.check_room(size)
        except Failed as too_large:
            self.abort("Failed", too_large.content)

    def record(self, key: str, value: bytes) -> None:
        if not self.writer.closed:
            self.writer.record(key, value, len(self.records.get(key, b"")))
            self.records[key] = value

    def fail_operation(
        self,
        operation: payloads.Operation,
        cause: str,
        why: str,
        error: BaseException | None,
        *,
        give_up: bool = True,
    ) -> None:
        """Make a dead letter of what it owes."""
        if give_up:
            operation.data["given_up"] = True
        failure = faults.failure(cause, f"{traceback_of(error)}{why}" if error is not None else why)
        log.error("Task %s has a dead letter: %s\n%s", self.writer.row.id, *failure)
        operation.failure, operation.data["failure"] = failure

    async def before_effect(self) -> None:
        """Wait until all so far is on disk, and it is certain that no other node has the task."""
        await self.writer.flushed()
        if not (self.writer.closed or self.node.store.lease_holds()):
            self.writer.release()
        if self.writer.closed:
            await self._stopped()

    async def _stopped(self) -> NoReturn:
        raise asyncio.CancelledError

    def abort(self, cause: str, reason: str) -> None:
        if not self.writer.closed:
            self.writer.fail(to_parts(reason), faults.failure(cause, reason))

    @property
    def is_busy(self) -> bool:
        return True

    @property
    def can_move(self) -> bool:
        """Whether another node could take the task over with nothing lost."""
        return True

    def hand_over(self) -> None:
        """Leave the task for any node to take, as soon as that loses nothing."""
        if not self.writer.closed:
            self.writer.release()

    def abandon(self) -> None:
        """Stop as a crash would."""
        self.writer.lose()

    def writer_closed(self) -> None:
        writer = self.writer
        if writer.result is not None:
            self.move(State.LOST)
        elif writer.state in TERMINAL:
            self.move(State.ENDED)
        elif writer.changes().failure:
            self.move(State.HELD)
        else:
            self.move(State.PARKED if writer.state in PARKED else State.SUSPENDED)

    def writer_done(self) -> None:
        if self.writer.result is not WriteResult.WRITTEN:
            self.move(State.LOST)
        self.node.finished(self)


class SkillExecution(Execution):
    """Runs a plain skill, and is its TaskHandle."""

    _span: Span | None = None

    def __init__(
        self, node: Node, writer: TaskWriter, skill: Skill, first: FirstInput | None
    ) -> None:
        super().__init__(node, writer)
        self.skill = skill
        self.awaits = AwaitCheck()
        self._first = first
        if first and first.headers:
            self.records |= headers.as_records(first.headers)
        self._main: asyncio.Task[None] | None = None
        self._time_limit: asyncio.TimerHandle | None = None
        self._saved_state: dict[str, Any] | None = None
        self._thread = None if skill.is_async else node.skill_threads.take(user_of(writer.row))
        self._skill_place: TakenPlace | None = None
        """Its place within the skill's `concurrency`."""
        if first and skill.concurrency:
            writer.seize_place(place := places.in_skill(writer.row, skill.concurrency))
            self._skill_place = TakenPlace(node.lanes, writer, place.key)
        is_answered = writer.state in PARKED and writer.gathering is not None
        if (writer.state == SUBMITTED or is_answered) and (first or not skill.concurrency):
            self._show_working()

    def _show_working(self) -> None:
        self.writer.set_status(WORKING)
        self.writer.executing = True

    @property
    def _lacks_skill_place(self) -> bool:
        return bool(self.skill.concurrency) and not self._skill_place

    async def _take_skill_place(self, wait: Wait) -> None:
        writer = self.writer
        place = places.in_skill(writer.row, self.skill.concurrency or MOST)
        self._skill_place = await self.places.take(place, wait)
        if writer.closed:
            self._give_skill_place_back()
        elif writer.state == SUBMITTED:
            self._show_working()
        await writer.flushed()

    async def _wait_in_store(self, grant: "asyncio.Future[None]") -> None:
        if not self.writer.closed:
            self.writer.release(IN_LINE)
        await grant

    def _give_skill_place_back(self) -> None:
        if self._skill_place:
            self._skill_place.give_back()
            self._skill_place = None

    async def run(self) -> None:
        writer = self.writer
        # WORKING is on disk before the skill is called: that is what makes it at most once.
        if await writer.flushed() is not WriteResult.WRITTEN or writer.closed:
            return
        self._main = asyncio.current_task()
        self.node.started(self)
        current_task.set(writer.row.id)
        try:
            try:
                if self._lacks_skill_place:
                    if writer.state in PARKED:  # An answer's sender must not wait for the place.
                        await self.read_signals(writer.signals_read)
                    await self._take_skill_place(self._wait_in_store)
                first = self._first or await self._load()
                self._first = None
                if first.headers.credentials:
                    current_secrets.set(self.transcript.secrets)
                with tracing.skill_span(writer.row, first.context.trace) as self._span:
                    await self._run_skill(first)
            finally:
                self._main = None
        except BaseException as error:
            if not writer.closed:
                self.hold("stored task unreadable", "What is stored of it is damaged", error)

    async def _load(self) -> FirstInput:
        await self.read_signals(self.writer.signals_read)
        current_secrets.set(self.transcript.secrets)
        if self.transcript.secrets:
            branches.watch(asyncio.get_running_loop())
        messages = self.transcript.messages
        request = pb.SendMessageRequest(message=messages[0 if self.skill.durable else -1])
        metadata = self.records.get(payloads.ANSWER_METADATA, self.records.get(payloads.METADATA))
        request.metadata.CopyFrom(Struct.FromString(metadata or b""))
        try:
            arguments = self._read_arguments()
        except Exception as error:
            self.hold("input unreadable", "The skill no longer takes its input", error)
            raise
        context = CallContext.load(self.writer.origin)
        return FirstInput(request, arguments, context, self.transcript.headers)

    def _read_arguments(self) -> tuple[Any, ...]:
        model = self.skill.input_model
        if model and (record := self.records.get(payloads.INPUT)):
            return (inputs.load(model, record),)
        arguments = self.skill.read_arguments(self.transcript.messages[0])
        if arguments and self.skill.durable and payloads.INPUT not in self.records:
            self.writer.record(payloads.INPUT, inputs.dump(*arguments))
        return arguments

    async def _run_skill(self, first: FirstInput) -> None:
        try:
            try:
                value = await self._call_skill(first)
            finally:
                self._main = None
            if not self.writer.closed:
                self._complete(value)
        except BaseException as error:
            self.end_with(error)

    async def _call_skill(self, first: FirstInput) -> Any:
        if self.writer.held_at:
            self.writer.free()
            await self.writer.flushed()
        self.move(State.RUNNING)
        self.run_clock(True)
        run = self._make_run(first)
        if self._thread:
            return await self._thread.call(self.skill.function, (run, *first.arguments), {})
        return await self.skill.function(run, *first.arguments)

    def _make_run(self, first: FirstInput, operations: Operations | None = None) -> Run:
        row, message, context = self.writer.row, first.request.message, first.context
        message.task_id, message.context_id = row.id, row.context_id
        return Run(
            message=message,
            metadata=first.request.metadata,
            agent=row.agent,
            caller=Caller(row.caller, frozenset(context.scopes)),
            context_id=row.context_id,
            extensions=context.extensions,
            accepted_output_modes=context.output_modes,
            headers=first.headers,
            tasks=self.node.queries,
            handle=self,
            operations=operations,
        )

    def run_clock(self, running: bool) -> None:
        """Count the time from now on towards the skill's `timeout`, or stop counting."""
        self.writer.run_clock(running)
        if self._time_limit:
            self._time_limit.cancel()
        if running and (limit := self.skill.timeout):
            reason = f"The task ran past its time limit of {limit:g} s"
            self._time_limit = asyncio.get_running_loop().call_later(
                limit - self.writer.worked, self.abort, "time limit", reason, context=Context()
            )

    # The skill's TaskHandle

    @cached_property
    def transcript(self) -> Transcript:
        return Transcript(self.writer.task.history, self.records)

    @property
    def task(self) -> pb.Task:
        return self.writer.task

    @property
    def closed(self) -> bool:
        return self.writer.closed

    @property
    def cancelled(self) -> bool:
        # A plain task that is taken from its node is never run again.
        return self.state in (State.ENDED, State.LOST)

    @property
    def in_conversation(self) -> bool:
        return bool(self.skill.conversation)

    def memory(self) -> Memory:
        return TaskMemory(self.node.store, self.writer, self.awaits)

    def history(self) -> list[pb.Message]:
        self.transcript.show(len(self.transcript.messages))
        return self.transcript.read()

    def saved_state(self) -> dict[str, Any]:
        if self._saved_state is None:
            self._saved_state = json.loads(self.records.get(payloads.STATE, b"{}"))
        return self._saved_state

    def artifact(self, header: pb.Artifact, media_type: str) -> ArtifactWriter:
        return Artifact(self, self.writer, header, media_type)

    async def report(self, parts: Sequence[pb.Part]) -> None:
        await self.pace()
        self.set_status(WORKING, parts)

    async def read(self, name: str, read: ReadTasks) -> list[pb.Task]:
        return await retry(read)

    async def pace(self) -> None:
        if self.writer.must_pause():
            await self.writer.flushed()

    def add_chunk(self, event: pb.StreamResponse) -> None:
        update = event.artifact_update
        self.writer.emit(event, continues=update.append and not update.last_chunk)

    def set_status(
        self,
        state: int,
        parts: Sequence[pb.Part] = (),
        extra: pb.TaskStatusUpdateEvent | None = None,
    ) -> None:
        writer = self.writer
        writer.check_room(sum(each.ByteSize() for each in (*parts, extra) if each))
        if state == FAILED:
            self._fail("Failed", parts, extra)
        elif state in PARKED:
            self._park(state, parts, extra)
        else:
            writer.set_status(state, parts, extra=extra)

    # Endings

    def _complete(self, value: Any) -> None:
        self.awaits.raise_if_dropped()
        if parts := self.skill.output_parts(value):
            message = chunk_event(self.writer.row, new_id(), parts)
            update = message.artifact_update
            update.artifact.name = parts[0].filename or self.skill.id
            update.last_chunk = True
            self.writer.emit(message)
        self._show_completed()

    def _show_completed(self) -> None:
        self.writer.set_status(COMPLETED)

    def _fail(self, cause: str, parts: Sequence[pb.Part], extra: Any = None) -> None:
        # The reason often quotes an exception, and stays in the store.
        parts = [
            pb.Part(text=redact(part.text)) if redact(part.text) != part.text else part
            for part in parts
        ]
        self.writer.fail(parts, faults.failure(cause, without_secrets(Content(parts).text)), extra)

    def _park(self, state: int, parts: Sequence[pb.Part], extra: Any) -> None:
        writer = self.writer
        if self._saved_state is not None:
            saved = json.dumps(self._saved_state).encode()
            writer.check_room(len(saved) - len(self.records.get(payloads.STATE, b"")))
            self.record(payloads.STATE, saved)
        writer.set_status(state, parts, extra=extra)
        writer.crashes = 0
        writer.leave_lines()
        writer.release(None)

    def end_with(self, error: BaseException) -> None:
        forks.exit_if_child(error)
        if self.writer.closed:
            return None
        error = faults.unwrapped(error)
        if not isinstance(error, TurnEnd):
            where = f"Skill {self.skill.id!r} of task {self.writer.row.id}"
            message, failure = faults.report(error, where)
            return self.writer.fail(to_parts(message), failure)
        try:
            parts = to_parts(error.content) if error.content != "" or error.state in PARKED else []
            if error.state == FAILED:
                # A short reason needs no room: it may be the very news that there is none.
                if (size := sum(part.ByteSize() for part in parts)) > _SHORT_REASON_BYTES:
                    self.writer.check_room(size)
                self._fail(type(error).__qualname__, parts)
            else:
                self.set_status(error.state, parts)
        except BaseException as unusable:
            self.end_with(unusable)

    def hold(self, cause: str, why: str, error: BaseException | None = None) -> None:
        if not self.writer.closed:
            detail = f"{traceback_of(error)}{why}" if error is not None else why
            hold(self.writer, self.node.settings, cause, detail)

    @property
    def can_move(self) -> bool:
        return self.writer.state == SUBMITTED

    def writer_closed(self) -> None:
        super().writer_closed()
        if self._span and self.writer.result is None:
            tracing.note_rest(self._span, self.writer.state, self.writer.changes().failure)
        self.run_clock(False)
        self._stop_skill()

    def _stop_skill(self) -> None:
        if self._main:
            self._main.cancel()

    def writer_done(self) -> None:
        if self._thread:
            self._thread.give_back()
        if self._skill_place and not self.skill.durable:
            self._give_skill_place_back()
        super().writer_done()
