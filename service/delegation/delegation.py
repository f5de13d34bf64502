"""One call of `run.delegate`: start the child or find it again, and follow it to its end."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, TypedDict
from uuid import UUID

from a2ad.client import Client, Event, Task, TaskError, TaskStream, Unreachable
from a2ad.client.retry import Retry
from a2ad.core.errors import A2AError, ContentTypeNotSupported, InvalidParams, Unavailable
from a2ad.core.ids import now_ms
from a2ad.core.parts import to_parts
from a2ad.generated import a2a_pb2 as pb

from ..engine.journal import Journal, Step, current_step
from ..engine.records import digest_of
from . import outcome
from .child import Child
from .mirror import Mirror
from .peers import Peer
from .recall import Recall

# How long a first message is left on its way, once the skill has stopped, to learn the child's id.
_LINGER_SECONDS = 5
# How long an agent that holds an answer may go on showing the question before it counts as new.
_SECONDS_TO_TAKE_ANSWER = 1


class DelegateOptions(TypedDict, total=False):
    skill: str | None
    tag: str | None
    context_id: str | None
    """That of an earlier child, to go on with its conversation."""
    metadata: Mapping[str, Any] | None
    accept: Sequence[str]
    stream: bool
    """Pass the child's artifacts and progress on to the caller as they come."""
    answer: Callable[[Task], Any] | None
    """Gets the child when it asks. Returns the answer, or None to put it to the caller."""
    caller_token: str | None
    """A bearer token that the caller gave to `run.ask`. It is stored until the task ends."""


class Delegation:
    def __init__(
        self,
        recall: Recall,
        journal: Journal,
        children: dict[str, Child],
        key: str,
        child: Child,
        parts: Sequence[pb.Part],
        options: DelegateOptions,
        headers: dict[str, str],
    ) -> None:
        self._recall = recall
        self._journal = journal
        self._live = journal.live
        self._children = children
        self._key = key
        self._child = child
        self._parts = parts
        self._options = options
        self._headers = headers | child.credentials
        self._step = Step(key, current_step.get())
        self._holding = False
        self._mirror: Mirror | None = None
        self._resources = AsyncExitStack()

    async def outcome(self) -> dict[str, Any]:
        child = self._child
        if child.outcome is None:
            child.outcome = await self._work()
            self._save()
            if not child.ended:
                self._recall.cancel(self._live.row, [child])
            await self._journal.committed()
        elif "abandoned_after" in child.outcome:
            # A timeout or a faster branch cancelled this call before, and should do so again.
            await asyncio.sleep(2 * child.outcome["abandoned_after"] + 1)
            gone = pb.Task(id=child.task_id, status=pb.TaskStatus(state=pb.TASK_STATE_CANCELED))
            return outcome.of_task(Task(gone))
        else:
            await self._journal.take_turn(self._key)
        return child.outcome

    async def _work(self) -> dict[str, Any]:
        child, began = self._child, time.monotonic()
        try:
            await self._hold()
            return outcome.of_task(await self._patiently())
        except A2AError as error:
            if isinstance(error, TaskError):
                child.ended = error.task.done
            elif not child.task_id:
                in_doubt = isinstance(error, Unavailable) and self._is_recorded
                child.ended = not in_doubt
            return outcome.of_error(error)
        except asyncio.CancelledError:
            if not self._live.closed and self._is_recorded:
                child.outcome = {"abandoned_after": time.monotonic() - began}
                self._recall.cancel(self._live.row, [child])
                self._save()
            raise
        finally:
            # On the next turn of the loop, by when the outcome is recorded.
            asyncio.get_running_loop().call_soon(self._let_go)

    async def _patiently(self) -> Task:
        """An agent that has the child is waited for; one never reached may be a wrong address."""
        peers, tenant, url = self._recall.peers, self._live.row.agent, self._child.url
        retry = Retry(peers.connection(tenant, url).retry_for) if self._is_recorded else None
        while True:
            try:
                async with self._resources:
                    peer = await self._resources.enter_async_context(peers.use(tenant, url))
                    return await self._follow(peer)
            except Unreachable as error:
                if not (retry and await retry.wait(error.retry_after)):
                    raise

    @property
    def _is_recorded(self) -> bool:
        return self._key in self._children

    def _save(self) -> None:
        self._children[self._key] = self._child
        ended = self._child.outcome
        settled = ended is not None and "abandoned_after" not in ended
        self._journal.record(self._key, {"child": self._child.dump()}, settled=settled)

    # While a message is on its way, the turn neither parks nor is handed over.

    async def _hold(self) -> None:
        if not self._holding:
            await self._journal.begin(self._step)
            self._holding = True

    def _let_go(self) -> None:
        if self._holding:
            self._holding = False
            self._journal.end(self._step)

    # Following

    async def _follow(self, peer: Peer) -> Task:
        child, client = self._child, peer.client
        if self._options.get("stream"):
            # A mirror starts from what is committed.
            await self._journal.committed()
            self._mirror = Mirror(self._live, self._key)
        if self._is_recorded and not child.task_id:
            await self._settle_doubt(peer)
        if child.task_id:
            task = await self._read(client.watch(self._known(), headers=self._headers))
        else:
            task = await self._start(peer)
        while not task.done:
            task = await self._relay_question(client, task)
        child.ended = True
        if self._mirror:
            self._mirror.finish(task)
        return task

    def _known(self) -> Task:
        return Task(pb.Task(id=self._child.task_id), self._options.get("skill"))

    async def _read(self, stream: TaskStream, first: Event | None = None) -> Task:
        mirror = self._mirror
        async with stream:
            if first and mirror:
                await mirror.take(first)
            async for event in stream:
                if self._holding and not stream.task.done and stream.task.question is None:
                    self._let_go()
                if mirror:
                    await mirror.take(event)
            return await stream.result()

    # Starting

    async def _settle_doubt(self, peer: Peer) -> None:
        """An earlier run may have sent the message, and did not live to record the reply."""
        child = self._child
        if now_ms() < child.repeat_until and self._dedupe_window(peer):
            return
        child.task_id = await child.find(peer.client)
        if not child.task_id:
            raise Unavailable(
                "the server stopped while it was sending the message, which may have arrived; the "
                "agent neither takes it for a repeat nor lists a task for it, so it was not resent"
            )
        self._save()

    def _dedupe_window(self, peer: Peer) -> float:
        skill = peer.promises.choose_skill(self._options.get("skill"), self._options.get("tag"))
        return peer.promises.dedupe_window(skill)

    async def _start(self, peer: Peer) -> Task:
        child, options = self._child, self._options
        stream = peer.client.stream(
            *self._parts,
            skill=options.get("skill"),
            tag=options.get("tag"),
            metadata=options.get("metadata"),
            accept=options.get("accept", ()),
            context_id=child.context_id,
            message_id=child.message_id,
            headers=self._headers,
        )
        if not self._is_recorded:
            # Half the window, which leaves room for clocks that differ.
            child.repeat_until = now_ms() + round(self._dedupe_window(peer) * 500)
            self._save()
        await self._journal.committed()
        try:
            first = await self._first_event(stream)
        except InvalidParams as refusal:
            # An agent need not accept a context id that it did not make.
            made_up = child.context_id and not child.shares_context
            if not (made_up and "context" in f"{refusal} {refusal.field}".lower()):
                raise
            child.context_id = ""
            self._save()
            return await self._start(peer)
        if child.task_id:
            self._save()
            if not stream.task.done and stream.task.question is None:
                self._let_go()
        return await self._read(stream, first)

    async def _first_event(self, stream: TaskStream) -> Event:
        """Goes on for a while if the skill stops waiting: without its id a child may be lost."""

        async def read() -> Event:
            try:
                return await anext(stream)
            finally:
                self._child.task_id = stream.task.id

        async def linger(resources: AsyncExitStack) -> None:
            async with resources, stream:
                await asyncio.wait([reading], timeout=_LINGER_SECONDS)
                reading.cancel()
                await asyncio.gather(reading, return_exceptions=True)

        reading = self._recall.spawn(read())
        try:
            return await asyncio.shield(reading)
        except asyncio.CancelledError:
            self._child.sending = self._recall.spawn(linger(self._resources.pop_all()))
            raise

    # Questions

    async def _relay_question(self, client: Client, task: Task) -> Task:
        child = self._child
        asked = task.proto.status.message
        question_id = digest_of(pb.Message(message_id=asked.message_id), self._key, child.answers)
        message_id = str(UUID(bytes=question_id))
        await self._hold()
        if any(seen.message_id == message_id for seen in task.proto.history):
            await asyncio.sleep(_SECONDS_TO_TAKE_ANSWER)
            return await self._look_again(client, task, "")
        parts = await self._answer(task, question_id.hex())
        stream = client.stream(*parts, task=task, message_id=message_id, headers=self._headers)
        try:
            first = await anext(stream)
        except (InvalidParams, ContentTypeNotSupported) as refusal:
            reason = refusal.message.replace(task.id, "").replace(task.context_id or task.id, "")
            return await self._look_again(client, task, f"The answer was not accepted: {reason}")
        self._count_answer("")
        if not stream.task.done and stream.task.question is None:
            self._let_go()
        return await self._read(stream, first)

    async def _answer(self, task: Task, question_id: str) -> Sequence[pb.Part]:
        # In a step of its own, so that two children that ask alike each get their own answer.
        outer = current_step.set(Step(question_id, self._step))
        try:
            if not self._child.refusal and (answer := self._options.get("answer")):
                given = answer(task)
                if (given := await given if inspect.isawaitable(given) else given) is not None:
                    return to_parts(given)
            status = task.proto.status
            parts = to_parts(status.message.parts[:] or "More input is needed.")
            if self._child.refusal:
                parts += to_parts(self._child.refusal)
            return (await self._journal.ask(parts, status.state)).parts
        finally:
            current_step.reset(outer)

    async def _look_again(self, client: Client, task: Task, refusal: str) -> Task:
        self._count_answer(refusal)
        return await self._read(client.watch(task, headers=self._headers))

    def _count_answer(self, refusal: str) -> None:
        self._child.answers += 1
        self._child.refusal = refusal
        self._save()
