"""Follows a task until it ends or asks, across dropped connections and restarts."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Self

from a2ad.core import errors, lifecycle
from a2ad.core.errors import A2AError, InvalidAgentResponse, Unavailable
from a2ad.core.extensions import LAST_EVENT_ID
from a2ad.core.methods import LEGACY_VERSION, METHODS
from a2ad.generated import a2a_pb2 as pb

from .answers import ForeignAssembly
from .assembly import Assembly
from .card_terms import CardTerms
from .errors import TaskFailed, Unreachable, WaitTimeout
from .events import Event, Status
from .link import Call, Link
from .retry import Backoff, Retry
from .task import Task
from .transports.contract import Progress

_SEND = METHODS["SendMessage"]
_GET, _SUBSCRIBE = METHODS["GetTask"], METHODS["SubscribeToTask"]
_PASSING = (Unavailable, errors.ResourceExhausted, errors.Unauthenticated)
# How agents say that they will not stream this task, most often because it has ended.
_NO_STREAM = (errors.UnsupportedOperation, errors.TaskNotFound, errors.MethodNotFound)
_NOT_STORED = (*_NO_STREAM, errors.InvalidParams)
_LONGEST_POLL = 1
_FIRST_LOOKOUT, _LONGEST_LOOKOUT = 2.0, 30.0
# How long another agent gets to add to a stream that seems over, and its store to catch up.
_GRACE_SECONDS = 2.0


@dataclass(slots=True)
class Plan:
    """What to follow: the task that a message starts or answers, or one that is under way."""

    known: pb.Task
    """What the caller has seen already; the stream may change this copy."""
    skill: str | None
    headers: dict[str, str]
    streaming: bool
    send: Call | None = None


class TaskStream:
    """The events of one task, each once and in order. The last is its closing Status."""

    def __init__(self, link: Link, terms: CardTerms, plan: Plan) -> None:
        self._link, self._terms, self._plan = link, terms, plan
        self._foreign = None if terms.resumes else ForeignAssembly(plan.known, not plan.send)
        self._assembly = self._foreign or Assembly(plan.known)
        self._send = plan.send
        self._progress = Progress()
        self._latest: pb.StreamResponse | None = None
        self._retry: Retry | None = None
        self._must_look = self._has_looked = self._finished = False
        self._has_reader = True
        self._events = self._follow()

    @property
    def task(self) -> Task:
        """The task so far, with its chunks assembled."""
        return Task(self._assembly.task, self._plan.skill)

    @property
    def latest(self) -> pb.StreamResponse | None:
        """The last event of this connection as the agent sent it, with its metadata."""
        return self._latest

    @property
    def may_not_be_stored(self) -> bool:
        """Whether the agent may forget what it streams. a2ad streams only what it has stored."""
        has_cursor = self._progress.last_event_id and self._has_cursors()
        return self._foreign is not None and not has_cursor

    @property
    def speaks_in_pieces(self) -> bool:
        """Whether another server seems to be streaming its answer as messages."""
        return self._foreign is not None and self._foreign.speaks_in_pieces

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self._events

    async def __anext__(self) -> Event:
        return await anext(self._events)

    async def result(self, timeout: float | None = None) -> Task:
        """Read what is left. Returns the task once it has ended or asks; raises if it failed."""
        if timeout is not None:
            try:
                async with asyncio.timeout(timeout):
                    return await self.result()
            except TimeoutError:
                problem = f"no result in {timeout:g} s; the task was not canceled"
                raise WaitTimeout(problem, self.task) from None
        self._has_reader = False
        async for _ in self._events:
            pass
        if not self._finished:
            raise RuntimeError("the stream was closed early; go on with client.wait(stream.task)")
        return checked(self.task, self._terms)

    async def aclose(self) -> None:
        """Stop following. The task goes on."""
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _follow(self) -> AsyncGenerator[Event, None]:
        assembly, pauses = self._assembly, Backoff(_LONGEST_POLL)
        try:
            while self._must_look or not assembly.at_rest:
                if self._must_look or not self._streams():
                    for event in await self._ask():
                        yield event
                    if not assembly.at_rest:
                        await asyncio.sleep(pauses.next_delay())
                    continue
                call = self._send or self._subscription()
                try:
                    async with aclosing(self._read_stream(call)) as events:
                        async for event in events:
                            yield event
                except A2AError as error:
                    for event in await self._recover(error, call):
                        yield event
            if foreign := self._foreign:
                if foreign.lacks_answer and not self._has_looked:
                    for event in await self._look_for_answer(foreign):
                        yield event
                foreign.finish()
        except A2AError as error:
            if assembly.task.id:
                error.metadata["taskId"] = assembly.task.id
            raise
        self._finished = True
        yield Status(assembly.task.status)

    async def _read_stream(self, call: Call) -> AsyncGenerator[Event, None]:
        """One connection's worth of events."""
        assembly, sending = self._assembly, call is self._send
        answering = sending and bool(assembly.task.id)
        transport = await self._link.prepare(call)
        source = transport.stream(call.method, call.request, call.sent_headers, self._progress)
        if self._foreign:
            source = self._until_quiet(source, self._foreign)
        self._latest = lookout = None
        self._has_looked = False
        try:
            async for response in source:
                self._latest = response
                if self._send:
                    self._send = self._retry = None
                if not (self._terms.resumes or lookout) and self._progress.cut:
                    lookout = asyncio.create_task(self._cut_if_forgotten())
                news = assembly.take(response)
                if self._has_reader:
                    for event in news:
                        yield event
                if news:
                    self._retry = None
                # Some servers hold the stream open at a question, so its end is not awaited.
                if assembly.at_rest and not self._may_say_more(answering):
                    break
            else:
                for event in self._ended_early():
                    yield event
        finally:
            if lookout:
                lookout.cancel()
            await source.aclose()
            if self._progress.last_event_id and self._has_cursors():
                self._foreign = None  # It is a2ad after all.
        self._link.was_reached, self._retry = True, None
        self._must_look |= self._may_have_gaps(sending, answering)

    async def _until_quiet(
        self, source: AsyncGenerator[pb.StreamResponse, None], foreign: ForeignAssembly
    ) -> AsyncGenerator[pb.StreamResponse, None]:
        """Ends a stream that stays silent, or breaks, once the agent owes no more events."""
        broken = False
        try:
            while True:
                if foreign.may_be_over and not self._may_be_stale():
                    async with asyncio.timeout(_GRACE_SECONDS):
                        response = await anext(source, None)
                else:
                    response = await anext(source, None)
                if response is None:
                    return
                yield response
        except TimeoutError:
            return
        except A2AError as error:
            is_harmless = foreign.at_rest or isinstance(error, Unavailable)
            if broken := self._may_be_stale() or not (foreign.may_be_over and is_harmless):
                raise
        finally:
            foreign.disconnect(broken)
            await source.aclose()

    def _may_say_more(self, answering: bool) -> bool:
        """Whether to read on, though the task is at rest."""
        if self._may_be_stale():
            return answering
        # Agno sends its answer in a snapshot after the last status.
        has_ended = self._assembly.task.status.state in lifecycle.TERMINAL
        return has_ended and self._foreign is not None and self._foreign.lacks_answer

    async def _look_for_answer(self, foreign: ForeignAssembly) -> Sequence[Event]:
        """Some servers only store their answer, and do not stream it."""
        # A failure to look matters only if the call would otherwise succeed with nothing.
        is_needed = foreign.may_be_falsely_empty
        deadline, pauses = time.monotonic() + _GRACE_SECONDS, Backoff(_LONGEST_POLL)
        try:
            while True:
                stored = await self._get(repeat_for=math.inf if is_needed else 0)
                if stored.status.state not in lifecycle.ACTIVE or time.monotonic() > deadline:
                    break
                await asyncio.sleep(pauses.next_delay())
            if stored.status.state in lifecycle.ACTIVE:
                stored.status.CopyFrom(foreign.task.status)
            return foreign.take_snapshot(stored)
        except A2AError as error:
            if is_needed and not isinstance(error, _NOT_STORED):
                raise
            return ()

    async def _cut_if_forgotten(self) -> None:
        """A stream can outlive its task: the official 0.3 server tells it of no cancel."""
        seconds = _FIRST_LOOKOUT
        while True:
            seen = self._latest
            await asyncio.sleep(seconds)
            seconds = min(seconds * 2, _LONGEST_LOOKOUT)
            if seen is self._latest and self._assembly.task.status.state in lifecycle.ACTIVE:
                with suppress(A2AError, RuntimeError):
                    at_rest = (await self._get()).status.state in lifecycle.AT_REST
                    if at_rest and seen is self._latest and self._progress.cut:
                        return self._progress.cut()

    def _streams(self) -> bool:
        # A 0.3 subscription has no snapshot, so it misses chunks, and it makes the official
        # Python server store each later chunk twice.
        is_legacy = self._link.endpoint.interface.protocol_version == LEGACY_VERSION
        return self._plan.streaming and (self._send is not None or not is_legacy)

    def _subscription(self) -> Call:
        headers, cursor = self._plan.headers, self._progress.last_event_id
        if cursor and cursor.isascii() and cursor.isdecimal() and self._has_cursors():
            headers = {**headers, LAST_EVENT_ID: cursor}
        self._progress.opened = False
        request = pb.SubscribeToTaskRequest(id=self._assembly.task.id)
        return Call(_SUBSCRIBE, request, headers, may_have_arrived=True)

    def _has_cursors(self) -> bool:
        # With no card to ask, the binding is gRPC, where only a2ad numbers its events.
        terms = self._terms
        return terms.resumes or not terms.card.name

    def _may_be_stale(self) -> bool:
        """An answer's stream may begin with the task as it stood before, still asking."""
        return self._assembly.from_snapshot and self._assembly.task.status.state in lifecycle.PARKED

    def _ended_early(self) -> Sequence[Event]:
        if self._send:
            raise Unavailable("the agent closed the stream before its first event")
        if self._assembly.at_rest and not self._may_be_stale():
            return ()
        if self._foreign and (reply := self._foreign.take_end()):
            return reply
        if not self._assembly.task.id:
            raise InvalidAgentResponse("the agent's stream ended without naming a task")
        self._must_look = True
        return ()

    def _may_have_gaps(self, sending: bool, answering: bool) -> bool:
        """Other servers can lose or repeat an event just after a subscription's snapshot."""
        if self._assembly.from_snapshot:
            return False
        if sending:
            return answering and not self._assembly.has_snapshot
        return not self._terms.resumes

    async def _recover(self, error: A2AError, call: Call) -> Sequence[Event]:
        retry = self._retry = self._retry or Retry(self._link.retry_for)
        if self._send:
            if task := await self._link.task_started_by(call, error):
                self._send = None
                return self._assembly.take_snapshot(task)
            if not await self._answer_arrived(error, call):
                await self._link.recover(error, call, retry)
            return ()
        if not self._assembly.task.id:
            raise error
        if isinstance(error, _PASSING):
            if self._progress.opened:
                self._link.was_reached = True
                retry.extend()
            call.repeat_for = math.inf  # The message arrived; next comes a subscription.
            await self._link.recover(error, call, retry)
            self._must_look = self._assembly.at_rest
            return ()
        # The task itself may tell more: agents report a skill's failure as an error of the stream.
        news = await self._ask()
        if not self._assembly.at_rest:
            if not isinstance(error, _NO_STREAM):
                raise error
            self._plan.streaming = False
        return news

    async def _answer_arrived(self, error: A2AError, call: Call) -> bool:
        """An answer that cannot be repeated shows in its task's history if it arrived."""
        in_doubt = isinstance(error, Unavailable) and not isinstance(error, Unreachable)
        message = call.request.message
        if call.repeatable or not in_doubt or not message.task_id:
            return False
        task = await self._get()
        if any(seen.message_id == message.message_id for seen in task.history):
            self._send, self._must_look = None, True
        return self._must_look

    async def _ask(self) -> Sequence[Event]:
        """Send without a stream, or else read the task as it stands."""
        self._must_look, self._progress.last_event_id = False, None
        call, assembly = self._send, self._assembly
        self._has_looked = call is None
        if call is None:
            return assembly.take_snapshot(await self._get())
        call.method = _SEND
        # Asked to return at once, an agent may answer an answer with the question it has just had.
        call.request.configuration.return_immediately = not call.request.message.task_id
        try:
            response = await self._link.send(call)
        except Unavailable as error:
            if await self._answer_arrived(error, call):
                return ()
            raise
        self._send = None
        if response.HasField("message"):
            return assembly.take_message(response.message)
        return assembly.take_snapshot(response.task)

    async def _get(self, repeat_for: float = math.inf) -> pb.Task:
        request = pb.GetTaskRequest(id=self._assembly.task.id)
        task: pb.Task = await self._link.call(
            Call(_GET, request, self._plan.headers, repeat_for, may_have_arrived=True)
        )
        return task


def checked(task: Task, terms: CardTerms) -> Task:
    """Raises unless the task is a good result, a question, or still under way."""
    state = task.proto.status.state
    if state == lifecycle.COMPLETED:
        terms.check_result(task)
    elif state in (lifecycle.FAILED, lifecycle.REJECTED):
        outcome = "failed" if state == lifecycle.FAILED else "was rejected"
        raise TaskFailed(f"the task {outcome}: {task.note or 'the agent gave no reason'}", task)
    return task
