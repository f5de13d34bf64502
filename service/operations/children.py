"""Children: tasks that a durable skill starts on other agents, follows, and cancels when it must.

A child is recorded as owed before its message is sent, and stays so until it is known to have
ended. So whatever becomes of the parent or its process, no child is left running unknown.
"""

import asyncio
import base64
import inspect
import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NotRequired, TypedDict
from uuid import UUID

from google.protobuf.json_format import MessageToDict

from a2ad.client import (
    Chunk,
    Client,
    Event,
    InvalidResult,
    State,
    Task,
    TaskError,
    TaskFailed,
    TaskStream,
    Unreachable,
)
from a2ad.client.answers import OUTPUT_LOST
from a2ad.client.credentials import bearer
from a2ad.client.requests import fill_message
from a2ad.client.retry import Retry
from a2ad.core import errors, questions
from a2ad.core.backoff import backoff
from a2ad.core.extensions import ANCESTORS, HOPS
from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import AT_REST
from a2ad.core.parts import Content, to_parts
from a2ad.core.wire import copy_of, digest_of
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import peer_key
from ..api.handles import DelegateOptions
from ..api.outcomes import Failed
from ..runtime import states
from ..runtime.artifacts import Chunks
from ..runtime.durable import HOLDS_SECRET, DurableExecution
from ..runtime.execution import Execution
from ..runtime.invocation import Activity, Invocation
from ..runtime.records import SKIPPED
from ..runtime.values import digest
from ..store import payloads
from ..store.payloads import Operation, OperationState
from ..tasks import places
from ..telemetry import tracing
from ..telemetry.secrets import hide
from .peers import Peer, Peers
from .questions import Question

log = logging.getLogger("a2ad.delegation")

KIND = "delegate"
_HOP_LIMIT = "Delegation stopped at the limit of {} hops: the agents may be calling in a circle"
_IS_HOP_LIMIT = re.compile(_HOP_LIMIT.format(r"\d{1,6}"))
# How long a first message is left on its way, once the skill has stopped, to learn the child's id.
_SECONDS_TO_LEARN_ID = 5
# How long an agent that holds an answer may go on showing the question before it counts as new.
_SECONDS_TO_TAKE_ANSWER = 1
_DOUBT_MS = 2000 * _SECONDS_TO_LEARN_ID
_SECONDS_FOR_A_CANCEL = 10
_GIVE_UP_CANCELLING_MS = 24 * 3_600_000
# After these, unlike after a refusal, the message may have made a task.
_DOUBTFUL = (errors.Unavailable, errors.InternalError, errors.InvalidAgentResponse)
_NAMES_CONTEXT = re.compile(r"context(?![ _-]?(length|window))", re.IGNORECASE)  # Not a model's.
_NOT_TAKEN = (Unreachable, errors.ResourceExhausted)
# Recorded so that, after a break, the client looks for the answer that those messages began.
_STREAMS_MESSAGES = "streams messages"
_LONGEST_BEGINNING = 32
_ANSWER_IN_DOUBT = (
    "The last answer may not have arrived. If it is for this question, send it again."
)


class InDoubt(errors.Unavailable):
    """A first message may have arrived, and there is no way to learn what became of it."""


class Streamed(TypedDict):
    """Enough of an artifact to know it again."""

    length: int
    beginning: str
    """The digest of so many characters."""
    grows: bool
    """Whether chunks were appended. If so, an artifact that begins otherwise has lost some."""


class Child(TypedDict):
    """What is recorded of a child."""

    url: str
    message_id: str
    context_id: str
    """Made up for this child alone, unless `shares_context`, so that it can be found again."""
    shares_context: bool
    token: str | None
    repeat_until: int
    """Until when the agent takes the same message for a repeat."""
    task_id: str
    answers: int
    """How many of its questions have been dealt with."""
    refusal: str
    """Why it did not take the latest answer."""
    artifact_prefix: NotRequired[str]
    """Begins the ids that its artifacts have in the parent, if they are passed on."""
    headers: NotRequired[dict[str, str]]
    """The caller's that are passed on, since an agent may route even a cancel by them."""
    streamed: NotRequired[dict[str, Streamed]]
    """By id, the artifacts that it has streamed and may not have stored."""
    sent_at: NotRequired[int]
    answer_in_flight: NotRequired[str]
    """The id of an answer that may have arrived."""
    cancel_tries: NotRequired[int]
    cancelling_since: NotRequired[int]


async def delegate(
    execution: DurableExecution,
    peers: Peers,
    url: str,
    content: Sequence[Any],
    options: DelegateOptions,
) -> Task:
    message = _as_message(url, content, options)
    target = (peer_key(url), options.get("skill"), options.get("tag"))
    name = " ".join(filter(None, (target[0].partition("?")[0], *target[1:])))
    secrets = execution.secrets_seen()
    said = digest(MessageToDict(message), secrets) if secrets else digest(message)
    arguments = f"url={digest(target[0])} content={said}"

    async def work(invocation: Invocation) -> None:
        request = pb.SendMessageRequest(message=message)
        await Delegation(execution, peers, invocation, url, request, options).run()

    old_call = digest_of(message, *target).hex(), str
    invocation = await execution.journal.perform(KIND, name, arguments, work, old_call)
    task = recorded_task(invocation)
    if task.state is State.FAILED and _IS_HOP_LIMIT.fullmatch(task.note):
        # The one reason that goes up the chain by itself: it tells nothing of any agent.
        raise Failed(task.note)
    try:
        invocation.result()
    except TaskError as error:
        error.task = task
        raise
    if task.state is not State.COMPLETED:
        invocation.fail_with(TaskFailed("the task was canceled", task))
    return task


def recorded_task(invocation: Invocation) -> Task:
    """The child as it ended, well or not. Raises the error that kept that from being learnt."""
    data = invocation.operation.data
    if "task" not in data:
        invocation.result()
    return Task(pb.Task.FromString(base64.b64decode(data["task"])), data["skill"])


def _as_message(url: str, content: Sequence[Any], options: DelegateOptions) -> pb.Message:
    if not isinstance(url, str):
        raise TypeError(f"run.delegate takes the agent's URL first, not {type(url).__name__}")
    for name in options.keys() - DelegateOptions.__optional_keys__:
        raise TypeError(
            f"run.delegate has no option {name!r}; it has "
            f"{', '.join(DelegateOptions.__annotations__)}. "
            "Credentials and other settings of the connection go in agent.peer(url, ...)"
        )
    message = pb.Message(context_id=options.get("context_id"))
    fill_message(message, content, options.get("metadata"))
    return message


def reopen(operation: Operation) -> None:
    """For a resumed task. It takes over a child that has completed, and replaces any other."""
    data, has_completed = operation.data, operation.details.get("child state") == "COMPLETED"
    if has_completed and operation.settled_order and "task" in data and "error" not in data:
        operation.state = OperationState.DONE
    elif has_completed and "child" in data and not operation.owed:
        operation.reopen(SKIPPED, "child")
    else:
        if operation.owed:
            data["earlier child"] = data["child"] | {"token": None}
        operation.reopen(SKIPPED, "earlier child")
        operation.data["resumed as"] = new_id()
        operation.details.clear()


def artifact_prefixes(operations: Iterable[Operation]) -> set[str]:
    """Of the artifacts that these operations' children have passed on."""
    recorded = (each.data.get("child", {}) for each in operations if each.kind == KIND)
    return {child["artifact_prefix"] for child in recorded if "artifact_prefix" in child}


class Delegation:
    """Starts the child or finds it again, and follows it to its end."""

    def __init__(
        self,
        execution: DurableExecution,
        peers: Peers,
        invocation: Invocation,
        url: str,
        request: pb.SendMessageRequest,
        options: DelegateOptions,
    ) -> None:
        self._execution = execution
        self._peers = peers
        self._invocation = invocation
        self._operation = operation = invocation.operation
        self._request, message = request, request.message
        self._options = options
        # A resumed task needs a new child, and the same id would get it the old one.
        resumed_as = operation.data.get("resumed as")
        own_id = resumed_as or str(UUID(operation.public_id))
        self._child: Child = operation.data.get("child") or Child(
            url=url,
            message_id=own_id,
            context_id=message.context_id or own_id,
            shares_context=bool(message.context_id),
            token=None,
            repeat_until=0,
            task_id="",
            answers=0,
            refusal="",
        )
        self._child["token"] = options.get("caller_token")
        if options.get("stream") and not self._is_recorded:
            self._child["artifact_prefix"] = digest(operation.key)
        context = execution.context
        self._headers = {**tracing.outgoing(context.trace), HOPS: str(context.hops + 1)}
        self._headers |= _headers_of(self._child)
        own = [places.fingerprint(execution.writer.row.id)] if execution.in_conversation else []
        if ancestors := [*context.ancestors, *own]:
            self._headers[ANCESTORS] = ",".join(ancestors)
        self._mirrored: dict[str, Chunks] = {}
        self._from_before: dict[str, Streamed] = {}
        """What the child streamed before it was found again, of which the client knows nothing."""
        self._id_is_unsaved = False
        self._may_have_arrived = self._is_recorded
        """Whether an earlier try has sent the message, which a later refusal does not rule out."""
        self._resources = AsyncExitStack()
        connection = (
            peers.connection(execution.writer.row.agent, url) if self._is_recorded else None
        )
        self._retry = Retry(connection.retry_for if connection else 0)

    @property
    def _is_recorded(self) -> bool:
        return "child" in self._operation.data

    def _save(self) -> None:
        self._operation.data["child"] = self._child
        self._operation.details["child"] = self._child["task_id"]
        self._execution.save(self._operation)

    async def run(self) -> None:
        limit = self._peers.agents[self._execution.writer.row.agent].max_hops
        if self._execution.context.hops >= limit and not self._is_recorded:
            raise Failed(_HOP_LIMIT.format(limit))
        self._invocation.uncommitted = True
        self._execution.set_activity(self._invocation, Activity.FOLLOWING)
        try:
            self._note_end(await self._follow_through_outages())
        except errors.A2AError as error:
            if isinstance(error, TaskError):
                self._note_end(error.task)
            elif not (self._child["task_id"] or isinstance(error, _DOUBTFUL)):
                self._operation.owed &= self._may_have_arrived
            raise
        except asyncio.CancelledError:
            if self._id_is_unsaved or self._execution.state is states.State.LOST:
                self._peers.spawn(self._leave_id())
            raise

    async def _leave_id(self) -> None:
        """For whoever goes on with the child, or cancels it: this run can record no more."""
        if task_id := self._child["task_id"]:
            await self._execution.signal_late(self._operation.key, task_id.encode())

    def _as_recorded(self, task: Task) -> pb.Task:
        proto = copy_of(task.proto)
        del proto.history[:]
        return proto

    def _note_end(self, task: Task) -> None:
        proto = self._as_recorded(task)
        encoded = base64.b64encode(proto.SerializeToString()).decode()
        self._operation.data |= {"task": encoded, "skill": task.skill}
        if secrets := self._execution.transcript.secrets_in_answers(shown=False):
            # Encoded, a secret answer would not be found in the record, and so not be erased.
            shown = json.dumps(MessageToDict(proto))
            self._operation.data[HOLDS_SECRET] = hide(shown, secrets) != shown
        # A failure may also be that of another agent, which `answer` has asked.
        self._operation.details["child state"] = task.state.name
        if task.done and task.id == self._child["task_id"]:
            self._operation.owed, self._child["token"] = False, None

    async def _follow_through_outages(self) -> Task:
        peers, tenant, url = self._peers, self._execution.writer.row.agent, self._child["url"]
        while True:
            try:
                async with self._resources:
                    peer = await self._resources.enter_async_context(peers.use(tenant, url))
                    return await self._follow(peer)
            except errors.A2AError as error:
                self._execution.set_activity(self._invocation, Activity.FOLLOWING)
                if not await self._wait_out(error):
                    raise
                self._may_have_arrived = self._is_recorded

    async def _wait_out(self, error: errors.A2AError) -> bool:
        """An agent that has the child is waited for; one never reached may be a wrong address."""
        return isinstance(error, Unreachable) and await self._retry.wait(error.retry_after)

    # Following

    async def _follow(self, peer: Peer) -> Task:
        if "earlier child" in self._operation.data:
            await self._stop_or_take_over_earlier_child(peer)
        child = self._child
        if self._is_recorded:
            # What has been passed on is known from what is committed.
            await self._execution.journal.committed()
            self._mirrored.clear()
            self._from_before = dict(child.get("streamed", {}))
            await self._settle_doubt(peer)
        if child["task_id"]:
            task = await self._read(peer.client.watch(self._known_task(), headers=self._headers))
        else:
            task = await self._start(peer)
        while not task.done:
            task = await self._relay_question(peer, task)
        if task.state is State.COMPLETED and not _has_all(task, self._from_before):
            raise InvalidResult(OUTPUT_LOST, task)
        if output := task.closing_output:
            await self._mirror(Chunk(output.id, output.name, output.parts, False, True))
        return task

    def _known_task(self) -> Task:
        known = pb.Task(id=self._child["task_id"])
        if self._operation.data.get(_STREAMS_MESSAGES):
            known.history.add(role=pb.ROLE_AGENT)
        return Task(known, self._options.get("skill"))

    async def _read(self, stream: TaskStream, first: Event | None = None) -> Task:
        async with stream:
            if stream.task.proto.status.state not in AT_REST:
                self._execution.set_activity(self._invocation, Activity.FOLLOWING)
            if first:
                self._note_streamed(first, stream)
                await self._mirror(first, stream)
            async for event in stream:
                self._note_streamed(event, stream)
                await self._mirror(event, stream)
            return await stream.result()

    def _note_streamed(self, event: Event, stream: TaskStream) -> None:
        """Enough for a later run to tell whether the agent has kept what this one was sent."""
        if not (self._child["task_id"] and stream.may_not_be_stored):
            return
        if isinstance(event, Chunk):
            self._note_chunk(event, stream.latest)
        elif _STREAMS_MESSAGES not in self._operation.data and stream.speaks_in_pieces:
            self._operation.data[_STREAMS_MESSAGES] = True
            self._save()

    def _note_chunk(self, chunk: Chunk, sent: pb.StreamResponse | None) -> None:
        streamed = self._child.setdefault("streamed", {})
        update = sent.artifact_update if sent and sent.HasField("artifact_update") else None
        known = streamed.get(chunk.id)
        if chunk.parts and (not known or (update and not update.append)):
            text = chunk.text.strip()[:_LONGEST_BEGINNING]
            streamed[chunk.id] = Streamed(length=len(text), beginning=digest(text), grows=False)
            self._from_before.pop(chunk.id, None)
            # Some servers replace the whole artifact with each token.
            if streamed[chunk.id] != known:
                self._save()
        elif chunk.parts and update and known and not known["grows"]:
            known["grows"] = True
            self._save()

    async def _mirror(self, event: Event, stream: TaskStream | None = None) -> None:
        """Passes on parts and names only: ids, and the metadata that may hold them, stay behind."""
        if not self._options.get("stream"):
            return
        await self._execution.pace()
        if not isinstance(event, Chunk):
            if event.parts and event.state is State.WORKING:
                await self._execution.report(to_parts(event.parts[:]))
            return
        if event.restart or event.id not in self._mirrored:
            own_id = digest_of(pb.Artifact(artifact_id=event.id), self._operation.key).hex()
            own_id = self._child.get("artifact_prefix", "") + own_id
            chunks = Chunks(self._execution.writer, own_id, pb.Artifact(name=event.name))
            if event.id in self._mirrored:
                chunks.start_over([])
            self._mirrored[event.id] = chunks
        self._mirrored[event.id].add(to_parts(list(event.parts)) if event.parts else [])
        if event.last:
            self._mirrored[event.id].close()

    # Starting

    async def _stop_or_take_over_earlier_child(self, peer: Peer) -> None:
        """The task that this one resumes had not seen it end. It may have completed since."""
        data = self._operation.data
        earlier: Child = data["earlier child"] | {"token": self._child["token"]}
        earlier["task_id"] = earlier["task_id"] or await _find(earlier, peer.client)
        if earlier["task_id"] and await _stop(earlier, peer.client) is State.COMPLETED:
            self._child = earlier
            self._operation.details["child state"] = State.COMPLETED.name
            self._save()
        del data["earlier child"]

    async def _settle_doubt(self, peer: Peer) -> None:
        """An earlier run may have sent the message, and did not live to record the reply."""
        child = self._child
        child["task_id"] = _known_id(self._execution, self._operation)
        if child["task_id"] or (now_ms() < child["repeat_until"] and self._dedupe_window(peer)):
            return
        child["task_id"] = await _find(child, peer.client)
        if not child["task_id"]:
            raise InDoubt(
                "the message was cut off on its way, and may have arrived; the agent neither "
                "takes it for a repeat nor lists a task for it, so it was not resent"
            )
        self._save()

    def _dedupe_window(self, peer: Peer) -> float:
        skill = peer.terms.choose_skill(self._options.get("skill"), self._options.get("tag"))
        return peer.terms.dedupe_window(skill)

    async def _start(self, peer: Peer) -> Task:
        child, options = self._child, self._options
        request = copy_of(self._request)
        request.message.context_id = child["context_id"]
        stream = peer.client.stream(
            request,
            skill=options.get("skill"),
            tag=options.get("tag"),
            accept=options.get("accept", ()),
            message_id=child["message_id"],
            headers=self._headers,
        )
        self._execution.set_activity(self._invocation, Activity.SENDING)
        if is_first_try := not self._is_recorded:
            # Half the window, which leaves room for clocks that differ.
            child["repeat_until"] = now_ms() + round(self._dedupe_window(peer) * 500)
        self._operation.owed, child["sent_at"] = True, now_ms()
        self._save()
        await self._execution.until_awake()
        await self._execution.before_effect()
        try:
            first = await self._first_event(stream)
        except (*_NOT_TAKEN, errors.InvalidParams) as refusal:
            if is_first_try and not child["task_id"]:
                # It has made no task, so the next try need not be in doubt.
                del self._operation.data["child"]
                self._operation.owed = False
                self._execution.save(self._operation)
            # An agent need not accept a context id that it did not make.
            names_context = _NAMES_CONTEXT.search(f"{refusal} {refusal.field}")
            if isinstance(refusal, _NOT_TAKEN) or not names_context:
                raise
            if (context_id := await self._other_context()) is None:
                raise
            child["context_id"] = context_id
            return await self._start(peer)
        if child["task_id"]:
            self._id_is_unsaved = self._execution.closed
            self._save()
        return await self._read(stream, first)

    async def _other_context(self) -> str | None:
        """The id to try once the agent has refused the child's; None if there is no other."""
        return "" if self._child["context_id"] and not self._child["shares_context"] else None

    async def _first_event(self, stream: TaskStream) -> Event:
        """Goes on for a while if the skill stops waiting: without its id a child may be lost."""

        async def read() -> Event:
            try:
                return await anext(stream)
            finally:
                self._child["task_id"] = stream.task.id

        async def learn_id(resources: AsyncExitStack) -> None:
            async with resources, stream:
                await asyncio.wait([reading], timeout=_SECONDS_TO_LEARN_ID)
                reading.cancel()
                await asyncio.gather(reading, return_exceptions=True)
            await self._leave_id()

        reading = self._peers.spawn(read())
        try:
            return await asyncio.shield(reading)
        except asyncio.CancelledError:
            self._peers.spawn(learn_id(self._resources.pop_all()))
            raise

    # Questions

    async def _relay_question(self, peer: Peer, task: Task) -> Task:
        child = self._child
        asked = pb.Message(message_id=task.proto.status.message.message_id)
        question_id = digest_of(asked, self._operation.key, child["answers"])
        answer_id = str(UUID(bytes=question_id))
        has_arrived = any(seen.message_id == answer_id for seen in task.proto.history)
        was_sent = child.get("answer_in_flight") == answer_id
        if has_arrived or (was_sent and not peer.terms.dedupe_window(None, is_answer=True)):
            await asyncio.sleep(_SECONDS_TO_TAKE_ANSWER)
            task = await self._read(peer.client.watch(task, headers=self._headers))
            asks_the_same = task.proto.status.message.message_id == asked.message_id
            self._close_question(_ANSWER_IN_DOUBT if asks_the_same and not has_arrived else "")
            return task
        self._execution.set_activity(self._invocation, Activity.WORKING)
        # In a scope of its own, so that two children that ask alike each get their own answer.
        request = await self._execution.journal.inside(
            self._invocation, question_id.hex(), self._answer(peer, task), step=False
        )
        self._execution.set_activity(self._invocation, Activity.SENDING)
        child["answer_in_flight"] = answer_id
        self._save()
        await self._execution.until_awake()
        await self._execution.before_effect()
        async with peer.client.stream(
            request, task=task, message_id=answer_id, headers=self._headers
        ) as stream:
            try:
                first = await anext(stream)
            except _NOT_TAKEN:
                if not was_sent:
                    del child["answer_in_flight"]
                    self._save()
                raise
            except (errors.InvalidParams, errors.ContentTypeNotSupported) as refusal:
                reason = refusal.message.replace(task.id, "")
                reason = reason.replace(task.context_id or task.id, "")
                self._close_question(f"The answer was not accepted: {reason}")
                return await self._read(peer.client.watch(task, headers=self._headers))
            self._close_question()
            return await self._read(stream, first)

    async def _answer(self, peer: Peer, task: Task) -> pb.SendMessageRequest:
        """The skill's own answer if it has one, else the caller's."""
        status, refusal = task.proto.status, self._child["refusal"]
        parts = [
            copy_of(part) for part in to_parts(status.message.parts[:] or "More input is needed.")
        ]
        for_a_person = False
        for request in questions.parts_of_type(parts, questions.SCHEMA):
            tag = questions.tag_of(request)
            for_a_person = "answer_from" in tag
            # An id is unique only within its task. The client puts the child's own on the answer.
            own_id = digest((self._operation.key, tag.get("id") or self._child["answers"]))
            asked_by = tag.get("asked_by") or peer.client.card.name or None
            questions.set_tag(request, id=own_id, asked_by=asked_by)
        if (by_skill := self._options.get("answer")) and not (refusal or for_a_person):
            given = by_skill(task)
            if (given := await given if inspect.isawaitable(given) else given) is not None:
                return pb.SendMessageRequest(message=pb.Message(parts=to_parts(given)))
        parts += to_parts(refusal) if refusal else ()
        answer: Content = await Question(
            self._execution, parts, status.state, relayed=True
        ).answer()
        return pb.SendMessageRequest(message=pb.Message(parts=answer.parts))

    def _close_question(self, refusal: str = "") -> None:
        """Whatever the child shows from now on is a new question."""
        self._child["answers"] += 1
        self._child["refusal"] = refusal
        self._save()


def _has_all(task: Task, streamed: dict[str, Streamed]) -> bool:
    """Some servers store an artifact under another id, or as the closing message."""
    texts = {each.id: each.text.strip() for each in task.outputs if each.parts}
    return all(
        (artifact_id in texts and not seen["grows"])
        or any(digest(text[: seen["length"]]) == seen["beginning"] for text in texts.values())
        for artifact_id, seen in streamed.items()
    )


# Cancelling


async def cancel_all(peers: Peers, execution: Execution, operations: list[Operation]) -> int | None:
    """The Cleaner for children."""
    times = await asyncio.gather(*(_cancel(peers, execution, each) for each in operations))
    return min(filter(None, times), default=None)


async def _cancel(peers: Peers, execution: Execution, operation: Operation) -> int | None:
    child: Child = operation.data["child"]
    row, problem = execution.writer.row, None
    try:
        async with (
            asyncio.timeout(_SECONDS_FOR_A_CANCEL),
            peers.use(row.agent, child["url"]) as peer,
        ):
            if task_id := _known_id(execution, operation) or await _find(child, peer.client):
                child["task_id"] = operation.details["child"] = task_id
                operation.details["child state"] = (await _stop(child, peer.client)).name
        # One that is not found may have its message still on the way.
        operation.owed = not task_id and now_ms() < child.get("sent_at", 0) + _DOUBT_MS
    except (errors.A2AError, TimeoutError) as error:
        problem = error
    tries = child["cancel_tries"] = child.get("cancel_tries", 0) + 1
    where = child["url"].partition("?")[0]
    if (
        problem
        and now_ms() > child.setdefault("cancelling_since", now_ms()) + _GIVE_UP_CANCELLING_MS
    ):
        name = child["task_id"] or f"in context {child['context_id']}"
        why = f"Its child {name!r} at {where} may still be running"
        execution.fail_operation(operation, "child not cancelled", why, problem)
        del child["cancelling_since"]
    elif problem and tries == 1:
        log.warning("Task %s cannot cancel its child at %s yet: %r", row.id, where, problem)
    if not operation.owed:
        child["token"] = None
    execution.save(operation)
    pause_ms = round(1000 * backoff(tries, 0.25, 300))
    return execution.node.clock.now() + pause_ms if operation.is_owing else None


async def _stop(child: Child, client: Client) -> State:
    """Cancel it. Returns the state in which it has ended."""
    task_id, headers = child["task_id"], _headers_of(child)
    with suppress(errors.TaskNotFound):
        try:
            await client.cancel(task_id, headers=headers)
        except errors.TaskNotCancelable:
            return (await client.get(task_id, history=0, headers=headers)).state
    return State.CANCELED


def _known_id(execution: Execution, operation: Operation) -> str:
    late = execution.records.get(payloads.LATE + operation.key, b"")
    return operation.data["child"]["task_id"] or late.decode()


def _headers_of(child: Child) -> dict[str, str]:
    return child.get("headers", {}) | (bearer(child["token"]) if child["token"] else {})


async def _find(child: Child, client: Client) -> str:
    """The id of the task that the child's message made, if the agent lists it; else empty."""
    if not (context_id := child["context_id"]):
        return ""
    shared = child["shares_context"]
    tasks = client.tasks(
        context_id=context_id, history=None if shared else 0, headers=_headers_of(child)
    )
    with suppress(errors.UnsupportedOperation, errors.MethodNotFound):
        async for task in tasks:
            started = any(each.message_id == child["message_id"] for each in task.proto.history)
            if started or (task.context_id == context_id and not shared):
                return task.id
    return ""
