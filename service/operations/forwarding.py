"""Forwarding: a delegation in which the child, on the agent's upstream, is the whole task.

Sending once, finding the child again and cancelling it are the delegation's. What differs is that
all the child says comes through as it is, and that an upstream which is down is waited for.
"""

import asyncio
import logging
from contextlib import suppress
from contextvars import Context

from a2ad.client import Chunk, Event, InvalidCard, InvalidResult, Status, Task, TaskStream
from a2ad.client.requests import named_skill
from a2ad.client.retry import Retry
from a2ad.core import errors
from a2ad.core.extensions import QUESTION_ID
from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import AT_REST, AUTH_REQUIRED, COMPLETED, FAILED, PARKED, STATES, WORKING
from a2ad.core.parts import to_parts
from a2ad.generated import a2a_pb2 as pb

from ..api import foreign_events
from ..api.outcomes import Failed, Rejected, TurnEnd
from ..runtime.durable import DurableExecution
from ..runtime.errors import summary
from ..runtime.invocation import Invocation
from ..store.contract import TaskFilter
from ..store.payloads import details_of
from ..store.retry import retry
from .children import KIND, Delegation, InDoubt, recorded_task
from .peers import Peer, Peers
from .questions import Question

log = logging.getLogger("a2ad.delegation")

UPSTREAM = "upstream"
"""The peer's name. It is recorded in place of a URL, so that the upstream may move."""

# A proxy in front of an agent that is down may answer 404 for its card.
_OUTAGES = (errors.Unavailable, errors.ResourceExhausted, InvalidCard)
_REFUSALS = (
    errors.InvalidParams,
    errors.ContentTypeNotSupported,
    errors.ExtensionSupportRequired,
    errors.UnsupportedOperation,
    errors.RequestTooLarge,
)
_WAITING = "The agent is not available just now. This task waits for it."
_SHORTEST_PAUSE_FOR_AUTH_MS = 2000
_EARLIER_TASKS_TO_ASK = 10


async def forward(
    execution: DurableExecution, peers: Peers, request: pb.SendMessageRequest, wait_for: float
) -> None:
    """Ends the task as its child ends."""

    async def work(invocation: Invocation) -> None:
        await Forwarding(execution, peers, invocation, request, wait_for).run()

    invocation = await execution.journal.perform(KIND, UPSTREAM, "", work)
    operation = invocation.operation
    try:
        task = recorded_task(invocation).proto
        if task.status.state == COMPLETED:
            invocation.result()  # The client may have found fault with it.
    except errors.A2AError as error:
        ending = _ending_for(error, has_child=bool(operation.details.get("child")))
        if isinstance(ending, Failed):
            log.warning("Task %s fails at its upstream: %s", execution.task.id, summary(error))
        raise ending from error
    for artifact in task.artifacts:
        artifact.artifact_id = new_id()
        foreign_events.add_chunk(execution, foreign_events.in_one_chunk(artifact))
    if task.status.state == FAILED:
        operation.details["fatal"] = True  # So that `a2ad resume` starts another child.
        execution.save(operation)
    execution.set_status(task.status.state, *foreign_events.read_status(_status_of(task)))


def _ending_for(error: errors.A2AError, *, has_child: bool) -> TurnEnd:
    """What the upstream has said is passed on. The client's own errors name its address."""
    if isinstance(error, _REFUSALS) and not has_child:
        return Rejected(error.message)
    if isinstance(error, errors.InternalError | InvalidResult):
        return Failed(error.message)
    if isinstance(error, InDoubt):
        return Failed("The message may have reached the agent, so it was not sent again")
    if isinstance(error, errors.TaskNotFound):
        return Failed("The agent has lost this task; some of its work may have been done")
    if isinstance(error, _OUTAGES):
        return Failed("The agent stayed unavailable for too long")
    return Failed("The call to the agent failed; its operator has the cause in the log")


def _status_of(task: pb.Task) -> pb.TaskStatusUpdateEvent:
    return pb.TaskStatusUpdateEvent(status=task.status, metadata=task.metadata)


class Forwarding(Delegation):
    def __init__(
        self,
        execution: DurableExecution,
        peers: Peers,
        invocation: Invocation,
        request: pb.SendMessageRequest,
        wait_for: float,
    ) -> None:
        super().__init__(execution, peers, invocation, UPSTREAM, request, {})
        self._child["artifact_prefix"] = ""  # All the task's artifacts are the child's.
        given = execution.transcript.headers
        self._child["headers"] = {n: v for n, v in given.items() if n not in given.credentials}
        self._headers = self._child["headers"] | self._headers
        if asked := ",".join(execution.context.extensions):
            self._headers |= {"a2a-extensions": asked, "x-a2a-extensions": asked}
        self._references = request.message.reference_task_ids[:]
        self._retry = Retry(wait_for)
        self._artifact_ids: set[str] = set()
        """Those of this child's that have been passed on."""
        self._note = execution.task.status.message.parts[:]
        """What the task's status says now."""
        self._passed_on: pb.StreamResponse | None = None

    # Outages

    async def _wait_out(self, error: errors.A2AError) -> bool:
        if isinstance(error, InDoubt) or not isinstance(error, _OUTAGES):
            return False
        is_unsent = not self._is_recorded and self._execution.writer.state == WORKING
        if is_unsent and self._note != (note := to_parts(_WAITING)):
            log.warning("Task %s waits for its upstream: %s", self._execution.task.id, error)
            self._note = note
            self._execution.set_status(WORKING, note)
        return await self._retry.wait(error.retry_after)

    # Starting

    def _dedupe_window(self, peer: Peer) -> float:
        return peer.terms.dedupe_window(named_skill(self._request))

    async def _start(self, peer: Peer) -> Task:
        message = self._request.message
        if not self._dedupe_window(peer):
            # There is one try, and a proxy's 503 does not say whether the message has arrived.
            await self._peers.check(self._execution.writer.row.agent, UPSTREAM)
        message.reference_task_ids[:] = await self._children_of(self._references, "references")
        return await super()._start(peer)

    async def _children_of(self, task_ids: list[str], key: str) -> list[str]:
        """Recorded, since a message that is sent again is a repeat only if it is the very same."""
        data = self._operation.data
        if task_ids and key not in data:
            found = [await self._details_of(each) for each in dict.fromkeys(task_ids)]
            data[key] = [each["child"] for each in found if each.get("child")]
        return list(data.get(key, ()))

    async def _details_of(self, task_id: str) -> dict[str, str]:
        """Of the forwarding of one of the caller's own tasks; empty for any other id."""
        node, own = self._execution.node, self._execution.writer.row
        with suppress(errors.TaskNotFound):
            await retry(lambda: node.queries.row(own.agent, own.caller, task_id))
            for row in await retry(lambda: node.store.operations(task_id)):
                if (row.kind, row.name) == (KIND, UPSTREAM):
                    return details_of(row)
        return {}

    async def _other_context(self) -> str | None:
        """The one that the upstream has made for this conversation, or else none."""
        node, own = self._execution.node, self._execution.writer.row
        refused = self._child["context_id"]
        if refused != self._request.message.context_id:
            return "" if refused else None
        in_context = TaskFilter(own.agent, own.caller, STATES, own.context_id)
        for row in await retry(lambda: node.store.page(in_context, None, _EARLIER_TASKS_TO_ASK)):
            context_id = (await self._details_of(row.id)).get("child context")
            if context_id and context_id != refused:
                return context_id
        return ""

    # Following

    def _known_task(self) -> Task:
        """With the output so far, so that the client yields only the rest."""
        known = super()._known_task()
        known.proto.artifacts.extend(self._execution.task.artifacts)
        self._artifact_ids = {artifact.artifact_id for artifact in known.proto.artifacts}
        return known

    def _note_chunk(self, chunk: Chunk, sent: pb.StreamResponse | None) -> None:
        """The task's own artifacts are the record."""

    async def _mirror(self, event: Event, stream: TaskStream | None = None) -> None:
        # A closing message goes with the outcome. So does a direct reply, which comes only once.
        if not (stream and (task := stream.task.proto).id):
            return
        self._retry.extend()
        await self._execution.pace()
        details = self._operation.details
        if task.context_id != details.get("child context", self._request.message.context_id):
            details["child context"] = task.context_id
            self._save()
        sent = stream.latest if stream.latest is not self._passed_on else None
        if isinstance(event, Chunk):
            self._pass_chunk_on(event, task, sent)
        else:
            self._pass_status_on(event, task, sent)

    def _pass_chunk_on(self, chunk: Chunk, task: pb.Task, sent: pb.StreamResponse | None) -> None:
        """`sent` is the upstream's latest event, if that is new. Else this is from a snapshot."""
        if sent and sent.HasField("artifact_update"):
            event = self._passed_on = sent
        else:
            whole = next(each for each in task.artifacts if each.artifact_id == chunk.id)
            event = foreign_events.in_one_chunk(whole)
            del event.artifact_update.artifact.parts[:]
            event.artifact_update.artifact.parts.extend(chunk.parts)
            event.artifact_update.last_chunk = chunk.last
        update = event.artifact_update
        update.append = chunk.id in self._artifact_ids and not chunk.restart
        if update.append and event is not sent:
            update.artifact.ClearField("extensions")  # Appending would list each twice.
        update.artifact.artifact_id = chunk.id or UPSTREAM
        self._artifact_ids.add(chunk.id)
        foreign_events.add_chunk(self._execution, event)

    def _pass_status_on(
        self, status: Status, task: pb.Task, sent: pb.StreamResponse | None
    ) -> None:
        execution, state = self._execution, status.proto.state
        update, is_new = pb.TaskStatusUpdateEvent(status=status.proto), False
        if sent and (sent.HasField("message") or sent.status_update.status.state == state):
            self._passed_on, is_new = sent, True
            update.metadata.CopyFrom(sent.status_update.metadata)
        elif task.metadata != execution.task.metadata:
            update.metadata.CopyFrom(task.metadata)
        if execution.writer.question_id and state not in PARKED:
            # It has gone on without an answer, as when it gets a credential some other way.
            execution.set_status(WORKING)
            self._note = []
            self._close_question()
        if state in AT_REST:
            # Shown with the question or the outcome, which are made from the task.
            task.metadata.MergeFrom(update.metadata)
            return
        parts, extra = foreign_events.read_status(update)
        if parts != self._note or (is_new and parts) or extra.metadata.fields:
            self._note = parts
            execution.set_status(WORKING, parts, extra)

    def _as_recorded(self, task: Task) -> pb.Task:
        """Without the artifacts, which have been passed on, unless it is a direct reply."""
        proto = task.proto
        ending = pb.Task(id=proto.id, status=proto.status, metadata=proto.metadata)
        if not proto.id:
            ending.artifacts.append(foreign_events.reply_as_artifact(proto.history[0]))
        return ending

    # Questions

    async def _answer(self, peer: Peer, task: Task) -> pb.SendMessageRequest:
        state, refusal = task.proto.status.state, self._child["refusal"]
        parts, extra = foreign_events.read_status(_status_of(task.proto))
        parts += to_parts(refusal) if refusal else ()
        question = Question(self._execution, parts, state, relayed=True, extra=extra)
        look = self._look_again_later() if state == AUTH_REQUIRED else None
        try:
            await question.answer()
        finally:
            self._invocation.wake_at = 0
            if look:
                look.cancel()
        self._note, request = [], question.request()
        answer = request.message
        answer.ClearField("context_id")
        references, key = answer.reference_task_ids, f"references {self._child['answers']}"
        references[:] = await self._children_of(references[:], key)
        if QUESTION_ID in answer.metadata:
            del answer.metadata[QUESTION_ID]
        return request

    def _look_again_later(self) -> asyncio.TimerHandle:
        """A credential may reach the upstream out of band, so the task wakes, ever more rarely.

        Each run begins by reading the child. The timer is for a task that stays in memory.
        """
        execution, writer = self._execution, self._execution.writer
        waited_ms = now_ms() - writer.row.status_at if writer.question_id else 0
        pause_ms = max(_SHORTEST_PAUSE_FOR_AUTH_MS, waited_ms // 10)
        self._invocation.wake_at = execution.node.clock.now() + pause_ms
        loop = asyncio.get_running_loop()
        return loop.call_later(pause_ms / 1000, execution.hand_over, context=Context())
