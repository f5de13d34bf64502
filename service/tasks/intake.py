"""Accepting a message: as a new task, as an answer, or as a repeat of one already accepted."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from a2ad.core.errors import A2AError, InternalError, Unavailable, UnsupportedOperation, invalid
from a2ad.core.extensions import QUESTION_ID
from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import ACTIVE, PARKED, SUBMITTED, state_name
from a2ad.core.wire import digest_of
from a2ad.generated import a2a_pb2 as pb

from ..api import inputs, routing
from ..api.agent import Agent
from ..api.call import Call, Caller
from ..api.headers import Headers
from ..api.run import Run
from ..api.skill import Skill
from ..settings import Settings
from ..store import payloads
from ..store.contract import (
    Receipt,
    Signal,
    Store,
    StoreUnavailable,
    TaskRow,
    Webhook,
    WriteResult,
)
from ..store.payloads import CallContext
from . import headers, places, taskless
from .cancelling import Canceller
from .committer import Committer
from .log import Event, Unreadable, restore
from .queries import Queries
from .writer import TaskWriter, with_ids

T = TypeVar("T")

PermitTask = Callable[[Agent, Caller], Awaitable[AbstractContextManager[None]]]
"""Refuses a caller one more task, or holds a place for it until it is committed."""


class WebhookFor(Protocol):
    """The webhook that came with a send."""

    @property
    def record_key(self) -> str:
        """Marks, among the task's records, that a send has brought this webhook."""

    def __call__(self, task_id: str, skipped: int) -> Webhook:
        """Make it, given the last event that it is not to be sent."""

    async def fit_into(self, task_id: str) -> None:
        """The send is an answer to this task, which may have webhooks already."""

    async def repeated(self, task_id: str) -> None:
        """The send has turned out to be a repeat, so nothing of it was stored."""


class Send(NamedTuple):
    agent: Agent
    request: pb.SendMessageRequest
    call: Call
    webhook_for: WebhookFor | None = None

    @property
    def user(self) -> tuple[str, str]:
        return self.agent.tenant, self.call.caller.id


class FirstInput(NamedTuple):
    """A new task's input, which need not be read back from the store."""

    request: pb.SendMessageRequest
    arguments: tuple[Any, ...]
    context: CallContext
    headers: Headers


class Runtime(Protocol):
    """What the task methods need of whoever runs skills."""

    queries: Queries
    paused: set[str]
    """The agents that accept work and start none."""
    call_router: taskless.Call
    call_direct: taskless.Call
    """Each takes the agent's tenant and the caller's id, as a pair, before the function."""

    def running(self, task_id: str) -> TaskWriter | None:
        """The writer of a task that this node owns."""

    def now(self) -> int:
        """By the clock of durable timers."""

    def check_serving(self) -> None:
        """Raises Unavailable if this node can accept nothing now."""

    def can_start(self, writer: TaskWriter, skill: Skill, size: int) -> bool:
        """Whether a task of this size can start here now, unqueued. Raises as `check_serving`."""

    def check_queue(self, user: tuple[str, str]) -> None:
        """Raises ResourceExhausted if this agent and caller may queue no more."""

    def start(self, writer: TaskWriter, skill: Skill, first: FirstInput | None = None) -> None:
        """Run the skill once everything that `writer` has gathered is committed."""

    def queue(self, writer: TaskWriter, *, in_line: bool) -> None:
        """Store the task for whichever node has room first; if `in_line`, once it has a place."""

    async def signal(self, signal: Signal) -> WriteResult:
        """As `Store.signal`, and the task hears of it at once."""

    def spawn(self, work: Coroutine[Any, Any, None], name: str = "") -> Awaitable[None]:
        """Run something apart from the call that asks for it."""


class Accepted(NamedTuple):
    task_id: str
    writer: TaskWriter | None = None
    """None for a repeat, and for an answer that went as a signal to a run elsewhere."""
    events: list[Event] | None = None
    """For a new task, those that its acceptance committed."""
    signalled_after: int = 0
    """For an answer that went as a signal, an event at which its question was open."""


class Intake:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        runtime: Runtime,
        settings: Settings,
        permit_task: PermitTask,
        canceller: Canceller,
    ) -> None:
        self._store = store
        self._committer = committer
        self._runtime = runtime
        self._permit_task = permit_task
        self._canceller = canceller
        self._window_ms = round(settings.effective_dedupe_window * 1000)
        self._size_limit = settings.max_task_bytes
        self._authenticator_header = (settings.authenticator_header or "").lower()

    async def accept(self, send: Send) -> Accepted | pb.Message:
        """A Message is a direct skill's reply."""
        accepted = await self._route(send)
        if isinstance(accepted, Accepted):
            send.call.task_id = accepted.task_id
            if accepted.writer is None and send.webhook_for:
                await send.webhook_for.repeated(accepted.task_id)
        return accepted

    async def _route(self, send: Send) -> Accepted | pb.Message:
        message = send.request.message
        _make_canonical(message)
        if message.task_id:
            return await self._once(send, self._receipt(send, ""), self._answer_named_task)
        skill_id = routing.requested_skill(send.request)
        is_routed = skill_id is None and send.agent.route
        may_answer = send.agent.has_conversations and message.context_id
        receipt = None
        line: list[str] = []
        if is_routed or may_answer:
            # Where the message goes may differ the next time, and so is no part of the key.
            receipt = self._receipt(send, skill_id or "")
            line, repeat = await self._look(send, receipt)
            if accepted := repeat or await self._answer_owner(send, receipt, line, skill_id):
                return accepted
        if is_routed and send.agent.route:
            call_router = partial(self._runtime.call_router, send.user)
            skill_id = await taskless.route(send.agent.route, self._input(send), call_router)
        skill = routing.choose_skill(send.agent, skill_id, message, send.call.caller)
        receipt = receipt or self._receipt(send, skill_id or skill.id)
        try:
            _check_caller(send, skill)
            arguments = skill.read_arguments(message)
        except A2AError:
            # What was valid when it was accepted need not be valid now.
            if repeat := await self._find_repeat(receipt):
                return repeat
            raise
        if not skill.task:
            if send.agent.tenant in self._runtime.paused:
                raise Unavailable("The agent is paused, and this skill cannot wait", retry_after=5)
            send.call.memory.release()
            call_direct = partial(self._runtime.call_direct, send.user)
            return await taskless.reply(skill, self._input(send), arguments, call_direct)
        return await self._once(send, receipt, self._create, skill, arguments, line)

    def _receipt(self, send: Send, skill_id: str) -> Receipt | None:
        if not self._window_ms:
            return None
        scope = (send.agent.tenant, send.call.caller.id, skill_id)
        return Receipt(digest_of(send.request.message, *scope), now_ms() + self._window_ms)

    async def _once(
        self,
        send: Send,
        receipt: Receipt | None,
        attempt: Callable[..., Awaitable[T]],
        *arguments: Any,
    ) -> T | Accepted:
        """A message that is refused may be a repeat. Those are rare, so only then is it asked."""
        try:
            return await attempt(send, receipt, *arguments)
        except A2AError as refusal:
            can_ask = not isinstance(refusal, StoreUnavailable)
            if can_ask and (repeat := await self._find_repeat(receipt)):
                return repeat
            raise

    async def _look(self, send: Send, receipt: Receipt | None) -> tuple[list[str], Accepted | None]:
        """The first tasks in the message's conversation, and the task that it repeats, if any.

        In this order, so that a message is never taken for the successor of its own task.
        """
        line: list[str] = []
        if (context_id := send.request.message.context_id) and send.agent.has_conversations:
            line = await self._store.line(places.conversation_lane(*send.user, context_id), 2)
        return line, await self._find_repeat(receipt)

    async def _find_repeat(self, receipt: Receipt | None) -> Accepted | None:
        task_id = await self._store.find_receipt(receipt.key) if receipt else None
        return Accepted(task_id) if task_id else None

    # New tasks

    async def _create(
        self,
        send: Send,
        receipt: Receipt | None,
        skill: Skill,
        arguments: tuple[Any, ...],
        line: list[str],
    ) -> Accepted:
        """It tries to start with the places that it needs, and joins their lines if that fails."""
        agent, request, call, _ = send
        skill_is_full = False
        first = FirstInput(request, arguments, _context_of(send), self._headers(send))
        with await self._permit_task(agent, call.caller):
            while True:
                is_behind = bool(skill.conversation) and await self._is_behind(send, skill, line)
                writer = self._new_task(send, receipt, skill, first)
                try:
                    if writer.size > self._size_limit:
                        raise self._too_large()
                    can_start = self._runtime.can_start(writer, skill, writer.size)
                    starts = can_start and not (is_behind or skill_is_full)
                    # A task that interrupts another needs no more room than that one had.
                    has_interrupted = skill.conversation and line and not is_behind
                    if not (starts or has_interrupted):
                        self._runtime.check_queue(send.user)
                except A2AError:
                    writer.lose()
                    raise
                if arguments and (skill.durable or not starts):
                    writer.record(payloads.INPUT, inputs.dump(*arguments))
                if skill.conversation:
                    enter = writer.join_line if is_behind else writer.seize_place
                    enter(places.in_conversation(writer.row))
                    writer.record(payloads.IN_CONVERSATION, b"")
                events = writer.changes().events
                if await self._commit(writer, skill, starts, first, is_behind=is_behind):
                    return Accepted(writer.row.id, writer, events)
                line, repeat = await self._look(send, receipt)
                if repeat:
                    return repeat
                # The commit may have been refused as the retry of one whose answer was lost.
                if not receipt and await self._store.row(writer.row.id):
                    return Accepted(writer.row.id)
                skill_is_full = bool(skill.concurrency) and not (skill.conversation and line)

    def _new_task(
        self, send: Send, receipt: Receipt | None, skill: Skill, first: FirstInput
    ) -> TaskWriter:
        request = send.request
        writer = TaskWriter.create(
            self._committer,
            send.agent.tenant,
            send.call.caller.id,
            skill.id,
            request.message,
            name_skill=bool(skill.output_schema),
        )
        _note_call(writer, send, receipt, first.context)
        if request.HasField("metadata"):
            writer.record(payloads.METADATA, request.metadata.SerializeToString())
        if first.headers:
            _note_headers(writer, first.headers)
        return writer

    def _headers(self, send: Send) -> Headers:
        return headers.wanted(send.agent, send.call, self._authenticator_header)

    async def _is_behind(self, send: Send, skill: Skill, line: list[str]) -> bool:
        """Whether a new task must wait for its conversation, once its skill's mode is applied."""
        if not line:
            return False
        owner, mode = line[0], skill.conversation
        if places.fingerprint(owner) in send.call.ancestors:
            raise UnsupportedOperation(
                "This conversation belongs to a task that is waiting for this very call, so the "
                "call could never run: delegate in a context of its own"
            )
        if mode == "reject":
            raise UnsupportedOperation(
                f"This conversation is busy with task {owner}: wait for it to end, or cancel it",
                metadata={"busyWith": owner},
            )
        if mode == "queue":
            return True
        # A message that is going to be refused interrupts nothing.
        if (size := send.request.message.ByteSize()) > self._size_limit:
            raise self._too_large()
        if not self._runtime.running(owner) and (row := await self._store.row(owner)):
            await send.call.memory.reserve(row.size + size)  # Cancelling it loads it.
        self._runtime.check_serving()
        if len(line) > 1:
            self._runtime.check_queue(send.user)
        await self._canceller.cancel(owner, "A newer message has interrupted this task")
        return len(line) > 1

    # Answers

    async def _answer_named_task(self, send: Send, receipt: Receipt | None) -> Accepted:
        asked = await self._runtime.queries.row(*send.user, send.request.message.task_id)
        if accepted := await self._answer(send, receipt, asked):
            return accepted
        raise UnsupportedOperation("Another call has just answered or ended this task")

    async def _answer_owner(
        self, send: Send, receipt: Receipt | None, line: list[str], skill_id: str | None
    ) -> Accepted | None:
        """None unless the conversation's owner asks something, and takes this as the answer."""
        if not line or places.fingerprint(line[0]) in send.call.ancestors:
            return None
        owner = await self._store.row(line[0])
        if not (owner and owner.state in PARKED and skill_id in (None, owner.skill)):
            return None
        accepted = await self._once(send, receipt, self._answer, owner)
        return accepted or await self._find_repeat(receipt)

    async def _answer(self, send: Send, receipt: Receipt | None, asked: TaskRow) -> Accepted | None:
        """None if another call has answered or ended the task first."""
        request, owner = send.request, (*send.user, asked.id)
        skill = _skill_to_answer(send, asked)
        if send.webhook_for:
            await send.webhook_for.fit_into(asked.id)
        answer = with_ids(request.message, asked)
        if asked.size + len(answer) > self._size_limit:
            raise self._too_large()
        await send.call.memory.reserve(asked.size + len(answer))
        running = self._runtime.running(asked.id)
        if running and skill.durable and running.row.status_at == asked.status_at:
            return await self._signal_answer(send, receipt, running, answer)
        # The loser of a race tries again only while the very same question is open.
        while True:
            stored = await self._runtime.queries.stored(*owner)
            row = stored.row
            if (row.state, row.status_at) != (asked.state, asked.status_at):
                break
            writer = TaskWriter(self._committer, row, await restore(stored))
            if isinstance(writer.fold, Unreadable):
                writer.release()  # Whoever claims it will hold it, with the cause.
                raise InternalError("This task cannot take an answer until its operator mends it")
            if not skill.durable and _names_another(request.message, writer.question_id):
                raise UnsupportedOperation(
                    "This answers an earlier question: the task asks another"
                )
            if stored.awake:
                return await self._signal_answer(send, receipt, writer, answer)
            if await self._resume(send, receipt, writer, skill, answer):
                return Accepted(row.id, writer)
            if writer.result is WriteResult.DUPLICATE:
                break
        return None

    async def _signal_answer(
        self, send: Send, receipt: Receipt | None, writer: TaskWriter, answer: bytes
    ) -> Accepted | None:
        """Answer a task that some node runs. `writer` has it as committed, with its question."""
        row, question_id = writer.row, writer.task.status.message.message_id
        origin = _durable_context(send, writer).dump()
        value = payloads.Answer(self._runtime.now(), origin, answer, _to_pass_on(send)).dump()
        key = payloads.ANSWER + question_id
        signal = Signal(row.id, key, value, PARKED, row.status_at, receipt)
        if await self._runtime.signal(signal) is not WriteResult.WRITTEN:
            return None
        if writer.answered == question_id and not send.webhook_for:
            # The run is this node's, so the reply can come from memory. The signal is safe already.
            with suppress(StoreUnavailable):
                if await writer.flushed(patient=False) is WriteResult.WRITTEN:
                    return Accepted(row.id, writer)
        return Accepted(row.id, signalled_after=row.seq)

    async def _resume(
        self, send: Send, receipt: Receipt | None, writer: TaskWriter, skill: Skill, answer: bytes
    ) -> bool:
        """Take up a task that nobody owns, in the write that adds its answer."""
        # An answer is never refused for a full queue: its task has been accepted.
        can_start = self._runtime.can_start(writer, skill, writer.size + len(answer))
        starts = can_start and not skill.concurrency
        context = _durable_context(send, writer) if skill.durable else _context_of(send)
        if skill.durable:
            answered = payloads.Answer(self._runtime.now(), metadata=_to_pass_on(send))
            writer.record(payloads.ANSWER + writer.question_id, answered.dump())
        else:
            writer.record(payloads.ANSWER_METADATA, send.request.metadata.SerializeToString())
            if send.agent.headers:
                _note_headers(writer, self._headers(send))
        _note_call(writer, send, receipt, context)
        writer.add_answer(answer)
        if not starts:
            writer.set_status(SUBMITTED)
        return await self._commit(writer, skill, starts)

    def _too_large(self) -> A2AError:
        return invalid("message", f"takes the task past the limit of {self._size_limit} bytes")

    async def _commit(
        self,
        writer: TaskWriter,
        skill: Skill,
        starts: bool,
        first: FirstInput | None = None,
        *,
        is_behind: bool = False,
    ) -> bool:
        """`is_behind` says that it waits for its conversation."""
        if starts:
            self._runtime.start(writer, skill, first)
        else:
            if skill.concurrency and not is_behind:
                writer.join_line(places.in_skill(writer.row, skill.concurrency))
            self._runtime.queue(writer, in_line=is_behind or bool(skill.concurrency))
        return await writer.flushed(patient=False) is WriteResult.WRITTEN

    def _input(self, send: Send) -> Run:
        """For a router or a direct skill, which have no task."""
        request, call = send.request, send.call
        return Run(
            message=request.message,
            metadata=request.metadata,
            agent=send.agent.tenant,
            caller=call.caller,
            context_id=request.message.context_id or new_id(),
            extensions=call.extensions,
            accepted_output_modes=request.configuration.accepted_output_modes[:],
            headers=self._headers(send),
            tasks=self._runtime.queries,
        )


def _make_canonical(message: pb.Message) -> None:
    """Remove what one binding keeps and another drops, so that a repeat looks the same on all."""
    message.DiscardUnknownFields()
    holders: list[pb.Message | pb.Part] = [message, *message.parts[:]]
    for holder in holders:
        if holder.HasField("metadata") and not holder.metadata.fields:
            holder.ClearField("metadata")


def _to_pass_on(send: Send) -> bytes:
    """An answer's request metadata. A durable skill of our own sees only its first request's."""
    is_upstream = send.agent.remote_skills is not None
    return send.request.metadata.SerializeToString() if is_upstream else b""


def _names_another(answer: pb.Message, question_id: str) -> bool:
    named = answer.metadata.fields.get(QUESTION_ID)
    return named is not None and named.string_value != question_id


def _context_of(send: Send) -> CallContext:
    call = send.call
    modes = send.request.configuration.accepted_output_modes[:]
    return CallContext(
        tuple(call.caller.scopes), call.extensions, modes, call.trace, call.hops, call.ancestors
    )


def _durable_context(answer: Send, writer: TaskWriter) -> CallContext:
    """A durable skill goes on with the first call's wishes, and the answer's rights and trace."""
    scopes = tuple(answer.call.caller.scopes)
    return CallContext.load(writer.origin)._replace(scopes=scopes, trace=answer.call.trace)


def _note_call(
    writer: TaskWriter, send: Send, receipt: Receipt | None, context: CallContext
) -> None:
    writer.origin = context.dump()
    changes = writer.changes()
    changes.accepts_message = True
    changes.receipt = receipt
    if send.webhook_for:
        changes.webhook = send.webhook_for(writer.row.id, writer.row.seq)
        writer.record(send.webhook_for.record_key, b"")


def _note_headers(writer: TaskWriter, given: Headers) -> None:
    for key, value in headers.as_records(given).items():
        writer.record(key, value)


def _check_caller(send: Send, skill: Skill) -> None:
    if skill.scopes:
        routing.check_scopes(f"Skill {skill.id!r}", skill.scopes, send.call.caller)
    if send.request.HasField("configuration"):
        routing.check_output(skill, send.request.configuration.accepted_output_modes)


def _skill_to_answer(send: Send, row: TaskRow) -> Skill:
    message = send.request.message
    if message.context_id and message.context_id != row.context_id:
        raise invalid("message.contextId", f"is not the context of task {row.id}")
    if row.state not in PARKED:
        advice = "wait for it to ask" if row.state in ACTIVE else "start a new task in its context"
        raise UnsupportedOperation(
            f"Task {row.id} is {state_name(row.state)} and takes no message: {advice}"
        )
    skill = send.agent.skills.get(row.skill)
    if skill is None or not skill.task:
        raise UnsupportedOperation(f"The agent no longer has this task's skill, {row.skill!r}")
    _check_caller(send, skill)
    routing.check_input(skill, message.parts, answer=True)
    return skill
