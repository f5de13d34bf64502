"""One run of a durable skill: its replay, and what it costs while it waits.

It gives up its running place while it waits for operations, and leaves memory once it is certain
that it waits for nothing else. Correctness never depends on either.
"""

import asyncio
import json
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, NoReturn, Protocol

from a2ad.core.ids import new_id, now_ms
from a2ad.core.lifecycle import AUTH_REQUIRED, TERMINAL, WORKING
from a2ad.generated import a2a_pb2 as pb

from ..api.call import Caller
from ..api.handles import ArtifactWriter, Operations
from ..api.outcomes import AuthRequired, InputRequired, TurnEnd
from ..api.run import Run
from ..api.skill import Skill
from ..store import payloads
from ..store.contract import IN_LINE, Signal, WriteResult
from ..store.payloads import CallContext, Operation, Privacy
from ..store.retry import retry
from ..tasks.intake import FirstInput
from ..tasks.writer import TaskWriter
from ..telemetry import exceptions, faults
from ..telemetry.secrets import ANY_SECRET, current_secrets, hide
from .artifacts import DurableArtifact
from .cleanup import clean_up, load_operation, read_operations
from .execution import Node, SkillExecution
from .invocation import Activity, Invocation
from .journal import Journal, operations_behind
from .lanes import STAY_SECONDS
from .records import QUESTION
from .states import STOPPED, State
from .transcript import ASKED_AGAIN, strings_in
from .trials import Trials
from .warm_runs import WarmRuns

HOLDS_SECRET = "holds secret"
"""In an operation's data: it has a secret answer in a form that a search would not find."""

# Marking a task as not executing costs two writes, which a short wait is not worth.
_IDLE_SECONDS = 1.0
# A cancel on another node may first take the task from this one, and only then commit.
_SECONDS_TO_LEARN_OF_CANCEL = 1
_LEAVE_TO_OTHERS_MS = 1000
# A task is claimed this long before its timer, so that the claim's delay does not make it late.
_WAKE_EARLY_MS = 600
_SHORTEST_SUSPENSION_MS = 2 * _WAKE_EARLY_MS


class DurableNode(Node, Protocol):
    trials: Trials
    warm_runs: WarmRuns
    paused: set[str]
    replays_often: bool
    """For tests: whether to replay after every outcome."""
    versions: dict[str, str]
    """Of each agent's code."""
    operations_for: Callable[["DurableExecution"], Operations]

    def try_place(self, execution: SkillExecution) -> bool:
        """Whether it has a running place, if need be by taking one that is free."""

    async def take_place(self, execution: SkillExecution) -> None: ...

    def leave_place(self, execution: SkillExecution) -> None: ...


class DurableExecution(SkillExecution):
    node: DurableNode

    def __init__(
        self, node: DurableNode, writer: TaskWriter, skill: Skill, first: FirstInput | None
    ) -> None:
        self.version = node.versions[writer.row.agent]
        writer.code = writer.code or self.version
        super().__init__(node, writer, skill, first)
        if node.trials.suspects(writer):
            writer.executing = False
        self.journal = Journal(self)
        self.artifacts: dict[str, DurableArtifact] = {}
        """Those that are open, by key."""
        self._listeners: dict[asyncio.Future[None], Invocation | None] = {}
        self._code_has_changed = writer.code != self.version
        self._old_code_is_live = False
        self._held_since = writer.held_at
        self._has_ended = False
        self._has_taken_answer = False
        self._clock_runs = False
        self._cleaning = 0
        self._waking: asyncio.Future[None] | None = None
        self._taking_places: asyncio.Future[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._review_timer: asyncio.TimerHandle | None = None
        self._work: list[asyncio.Task[None]] = []
        self._run: Callable[[], Run | None] = lambda: None
        """The skill's, while it has one. It refers to this, so the reference is weak."""

    async def run(self) -> None:
        await super().run()
        if self._work:
            work, self._work = self._work, []
            await asyncio.wait(work)

    async def _load(self) -> FirstInput:
        node, writer = self.node, self.writer
        first = await super()._load()
        if payloads.IN_CONVERSATION in self.records:
            await self._check_turn()
        self.journal.root = self.records.get(payloads.ROOT, b"").decode() or writer.row.id
        rows = await read_operations(self)
        self.journal.load(load_operation(row, self.transcript) for row in rows)
        resumed = f"{payloads.RESUME}{writer.held_at}:"
        self.journal.skips_freely = any(
            key.startswith(resumed) and value == payloads.SKIP_RECORDS
            for key, value in self.records.items()
        )
        if self._code_has_changed:
            self._old_code_is_live = await retry(lambda: node.store.other_node_has(writer.code))
        if node.trials.suspects(writer):
            node.leave_place(self)
            await node.trials.admit(self)
            await node.take_place(self)
        if not writer.executing:
            writer.executing = True
            writer.changes()
            await self.journal.committed()
        return first

    async def _check_turn(self) -> None:
        """Any signal makes a task due, also one that still waits for its conversation."""
        granted = await retry(lambda: self.node.store.granted(self.writer.row.id))
        if payloads.CONVERSATION not in granted:
            if not self.writer.closed:
                self.writer.release(IN_LINE)
            await self._stopped()

    async def _call_skill(self, first: FirstInput) -> Any:
        self.move(State.RUNNING)
        self.context: CallContext = first.context
        journal, transcript = self.journal, self.transcript
        for question_id in transcript.erased:
            self.ask_secret_again(question_id)
            await journal.stopped()
        journal.top.attach()
        current_secrets.set(transcript.secrets)
        operations = journal.operations()
        asked = {each.data.get("question", "") for each in operations if each.kind == QUESTION}
        for operation in operations:
            self._clean_up_if_abandoned(operation)
        if self.writer.question_id and self.writer.question_id not in asked:
            await self._wait_for_raised_question()
        transcript.show(transcript.first_shown(asked))
        if not journal.top.replaying:
            self.caught_up()
        run = self._make_run(first, self.node.operations_for(self))
        self._run = weakref.ref(run)

        async def skill() -> Any:
            try:
                value = await self.skill.function(run, *first.arguments)
            except BaseException as error:
                is_meant = isinstance(faults.unwrapped(error), TurnEnd)
                await journal.top.confirm_end(None if is_meant else error)
                raise
            await journal.top.confirm_end(None)
            return value

        return await journal.top.run(skill())

    async def _wait_for_raised_question(self) -> None:
        """A skill that has raised a question runs again only for its answer. Undos go on."""
        self.writer.free()
        while self.writer.question_id:
            if self.writer.closed:
                await self.journal.stopped()
            elif self._cleaning:
                self._leave_places()
                await self.wait_for_news(None)
            else:
                self.writer.release(None)
        await self.until_awake()

    def ask_secret_again(self, question_id: str) -> None:
        """For a resumed task, whose replay cannot begin without the answer. This run stops."""
        writer, key = self.writer, payloads.ASKED_SECRET + question_id
        if writer.closed:
            return None
        if writer.question_id.startswith(ASKED_AGAIN):
            return writer.release(None)
        if self._has_taken_answer:
            return writer.release()
        question = next(each for each in self.transcript.messages if each.message_id == question_id)
        self.record(key, (new_question_id := ASKED_AGAIN + new_id()).encode())
        writer.set_status(AUTH_REQUIRED, question.parts, new_question_id)
        return writer.release(None)

    def secrets_seen(self) -> Sequence[str]:
        return self.transcript.secrets_in_answers(shown=True) if self._has_secrets else ()

    @property
    def _has_secrets(self) -> bool:
        return bool(self.transcript.secrets)

    def save(self, operation: Operation) -> None:
        if self._has_secrets:
            data, transcript = operation.data, self.transcript
            # A result is JSON itself, so in the whole its quotes and accents are escaped twice.
            text = "\n".join([json.dumps(data), *strings_in(data)])
            answers = transcript.secrets_in_answers(shown=False)
            if data.get(HOLDS_SECRET) or hide(text, answers) != text:
                operation.privacy = Privacy.SECRET
                # All that it takes to open it again, once its data has been erased.
                operation.details["occurrence"] = data.get("occurrence", 0)
            elif ANY_SECRET in transcript.secrets or hide(text, transcript.secrets) != text:
                operation.privacy = Privacy.PRIVATE
        super().save(operation)

    def end_with(self, error: BaseException) -> None:
        if not (self.writer.closed or issubclass(type(error), InputRequired | AuthRequired)):
            top = self.journal.recorded[""].values()
            acted_on = max((each.opened_after for each in top), default=0)
            with suppress(RecursionError):  # An operation's error is too deep to record.
                behind = set(operations_behind(error, acted_on))
                for operation in filter(None, behind):
                    operation.details["fatal"] = True
                    if None in behind:
                        operation.details[payloads.BESIDE_OWN_FAILURE] = True
                    self.save(operation)
                causes = set(map(id, exceptions.with_causes(error)))
                for operation, handled in self.journal.own_errors.items():
                    if id(handled) in causes or isinstance(handled, asyncio.CancelledError):
                        operation.details[payloads.HANDLES_OWN_FAILURE] = True
                        self.save(operation)
        super().end_with(error)

    # Signals

    async def read_signals(self, count: int) -> None:
        await super().read_signals(count)
        self._take_answer()
        self.announce()

    def take_signal(self, signal: Signal) -> None:
        """As `read_signals`, for one that this node has sent while this run was under way."""
        if signal.key not in self.records:
            self.records[signal.key] = signal.value
            self.writer.signals_read += 1
            self._take_answer()
            self.announce()

    async def wait_for_news(
        self, invocation: Invocation | None, until: int = 0, activity: Activity = Activity.WAITING
    ) -> None:
        """Wait for a signal, for a change of the open question, or until that time if one is given.

        The task may be suspended meanwhile, and is then due at that time.
        """
        loop = asyncio.get_running_loop()
        self._listeners[news := loop.create_future()] = invocation
        seconds = (until - self.node.clock.now()) / 1000
        if until:
            self.node.clock.note_timer(self.writer.row.id, until)
        timer = until and loop.call_later(seconds, self._tell, news, context=Context())
        try:
            if invocation:
                invocation.wake_at = until
                self.set_activity(invocation, activity)
            await news
        finally:
            self._tell(news)
            if timer:
                timer.cancel()

    def announce(self) -> None:
        for news in list(self._listeners):
            self._tell(news)

    def _tell(self, news: "asyncio.Future[None]") -> None:
        # At once, so that the task is not suspended before the listener has had its turn.
        if invocation := self._listeners.pop(news, None):
            invocation.wake_at = 0
            invocation.set_activity(Activity.WORKING)
        if not news.done():
            news.set_result(None)

    def _take_answer(self) -> None:
        """Add the answer to the open question, if it has come as a signal."""
        writer = self.writer
        signal = self.records.get(payloads.ANSWER + writer.question_id)
        if signal and not writer.closed:
            _, writer.origin, answer, _ = payloads.Answer.load(signal)
            if run := self._run():
                scopes = CallContext.load(writer.origin).scopes
                run.caller = Caller(writer.row.caller, frozenset(scopes))
            message = pb.Message.FromString(answer)
            self.transcript.add(message, secret=writer.state == AUTH_REQUIRED)
            writer.add_answer(answer)
            writer.set_status(WORKING)
            self._has_taken_answer = True

    # The skill's TaskHandle

    @property
    def cancelled(self) -> bool:
        return self._has_ended

    def history(self) -> list[pb.Message]:
        return self.transcript.read()

    def artifact(self, header: pb.Artifact, media_type: str) -> ArtifactWriter:
        return DurableArtifact(self, self.journal, self.artifacts, header, media_type)

    async def report(self, parts: Sequence[pb.Part]) -> None:
        await self.pace()
        # An open question stays the task's status.
        if self.writer.state == WORKING and not (self.journal.top.replaying or self.closed):
            self.set_status(WORKING, parts)

    async def pace(self) -> None:
        if self.writer.closed or self.writer.must_pause():
            await self.journal.pace()

    def _park(self, state: int, parts: Sequence[pb.Part], extra: Any) -> None:
        self.journal.skip_all()
        super()._park(state, parts, extra)
        if self._cleaning:
            self.writer.release()

    def _show_completed(self) -> None:
        # Steps whose results the task has received are not to be undone.
        unreceived = {each.operation for each in self.journal.invocations()}
        for each in self.journal.operations():
            if each.owed and each.settled_order and not each.abandoned and each not in unreceived:
                each.owed = False
                self.save(each)
        super()._show_completed()

    # The journal's Owner

    def settled(self, operation: Operation) -> None:
        if not self.journal.top.replaying:
            self.writer.crashes = 0
        if (seen := len(self.transcript.messages)) > 1:
            operation.data["history"] = seen
        self._clean_up_if_abandoned(operation)

    def hold(self, cause: str, why: str, error: BaseException | None = None) -> None:
        # A replay that has caught up frees the task, and may yet fail to read its last outcome.
        self.writer.held_at = self.writer.held_at or self._held_since
        current_secrets.set(self.transcript.secrets)  # A timer may be the caller.
        super().hold(cause, why, error)

    def handed_over(self, invocation: Invocation) -> None:
        if invocation.ran:
            self._held_since = 0
        if seen := invocation.operation.data.get("history"):
            self.transcript.show(seen)
        if self.node.replays_often and invocation.ran and not self._has_work_in_flight:
            self.writer.release()

    @property
    def is_busy(self) -> bool:
        journal = self.journal
        is_reacting = journal.is_replaying or not all(s.branches.quiet for s in journal.scopes)
        return self.state is State.STARTING or self._has_work_in_flight or is_reacting

    @property
    def _has_work_in_flight(self) -> bool:
        doing = self.journal.activities
        return any(doing[each] for each in (Activity.WORKING, Activity.SENDING, Activity.NESTING))

    def caught_up(self) -> None:
        self.writer.code = self.version
        self.writer.free()
        self._set_clock(True)

    def may_skip_records(self) -> bool:
        if self.journal.skips_freely:
            return True
        if self._old_code_is_live and not self.writer.closed:
            # Another replica still has the code that made the records, and can replay them all.
            self.writer.release(now_ms() + _LEAVE_TO_OTHERS_MS)
        return self._code_has_changed and not self._old_code_is_live

    def _clean_up_if_abandoned(self, operation: Operation) -> None:
        async def work() -> None:
            try:
                while not self.writer.closed and (due_at := await clean_up(self, [operation])):
                    if not self.writer.closed:
                        await self.wait_for_news(None, due_at)
            finally:
                self._cleaning -= 1
                self.announce()
                self.review()

        if operation.is_owing and operation.abandoned:
            self._cleaning += 1
            self.node.spawn(work())

    # Waiting

    def set_activity(self, invocation: Invocation, activity: Activity) -> None:
        if activity is not invocation.activity:
            invocation.set_activity(activity)
            self.review()

    def review(self) -> None:
        doing, writer = self.journal.activities, self.writer
        if doing[Activity.WORKING]:
            return self._set_clock(not self.journal.top.replaying)
        if self.state in STOPPED or self._waking:
            return None
        following = doing[Activity.SENDING] + doing[Activity.FOLLOWING]
        waiting, nesting = doing[Activity.WAITING], doing[Activity.NESTING]
        if self.state is State.HANDING_OVER:
            if not (doing[Activity.SENDING] or (nesting and self._has_step_that_can_end())):
                writer.release()
            return None
        self._set_clock(not self.journal.top.replaying and bool(following or not waiting))
        if not (following or waiting or self.journal.top.branches.timers):
            return None
        if not (following or self.journal.is_replaying) and self._has_forgotten_question():
            writer.withdraw_question()
            self.announce()
            return self.review()
        if waiting and not (following or nesting or self._cleaning) and self._suspend():
            return None
        if waiting or (following and not self.skill.keeps_place):
            self._leave_places()
        if self.state is State.RUNNING and not self._idle_timer:
            self._idle_timer = asyncio.get_running_loop().call_later(
                0 if writer.crashes else _IDLE_SECONDS, self._mark_if_idle, context=Context()
            )
        return None

    def _has_step_that_can_end(self) -> bool:
        """A step whose child asks a question is not waited for: the answer may take days."""
        inner = (each for each in self.journal.invocations() if each.step)
        return any(
            each.activity < Activity.NESTING or (each.activity is Activity.WAITING and each.wake_at)
            for each in inner
        )

    def _set_clock(self, running: bool) -> None:
        if running is not self._clock_runs and not self.writer.closed:
            self._clock_runs = running
            self.run_clock(running)

    def _has_forgotten_question(self) -> bool:
        """Whether the task asks something that no call waits for, as after a deploy."""
        asked, journal = self.writer.question_id, self.journal
        waited_for = (each.operation.data.get("question") for each in journal.invocations())
        return bool(asked) and journal.is_idle() and asked not in waited_for

    def _suspend(self) -> bool:
        if not self.journal.is_idle():
            return False
        node, writer, outcomes = self.node, self.writer, len(self.journal.recorded[""])
        # A paused agent queues answers, which a run in memory would take.
        is_paused = writer.row.agent in node.paused
        seconds = 0 if is_paused else node.warm_runs.seconds_to_stay(writer, outcomes)
        if seconds := max(seconds, self._places.seconds_to_stay if self._places else 0):
            if self._review_timer:
                self._review_timer.cancel()
            loop = asyncio.get_running_loop()
            self._review_timer = loop.call_later(seconds, self.review, context=Context())
            return False
        ahead = node.clock.ahead_ms
        times = [each.wake_at - ahead for each in self.journal.invocations() if each.wake_at]
        if times and min(times) - now_ms() < _SHORTEST_SUSPENSION_MS:
            return False
        writer.crashes = 0
        writer.release(min(times) - _WAKE_EARLY_MS if times else None)
        return True

    def _mark_if_idle(self) -> None:
        """Only a task that is executing is suspected when its process dies."""
        self._idle_timer = None
        soon = asyncio.get_running_loop().time() + _IDLE_SECONDS
        is_free = self.state is State.RUNNING and not self._waking
        if is_free and not self.journal.activities[Activity.WORKING] and self.journal.is_idle(soon):
            self.move(State.WAITING)
            self.writer.executing = False
            self.writer.changes()

    def _leave_places(self) -> None:
        self.node.leave_place(self)
        self._give_skill_place_back()

    def waking(self) -> "asyncio.Future[None] | None":
        if self._waking is None and self.state not in STOPPED:
            if self._lacks_skill_place or not self.node.try_place(self):
                self._taking_places = self.spawn(self._take_places())
            if self._taking_places or self.state is State.WAITING:
                self._waking = self.spawn(self._wake())
        return self._waking

    async def _take_places(self) -> None:
        if self._lacks_skill_place:
            await self._take_skill_place(self._wait_in_memory_first)
        await self.node.take_place(self)

    async def _wait_in_memory_first(self, grant: "asyncio.Future[None]") -> None:
        await asyncio.wait([grant], timeout=STAY_SECONDS)
        doing, scopes = self.journal.activities, self.journal.scopes
        is_needed_here = self._cleaning or doing[Activity.SENDING] or doing[Activity.NESTING]
        is_at_rest = all(scope.branches.wait_only_for_operations() for scope in scopes)
        await (
            grant
            if grant.done() or is_needed_here or not is_at_rest
            else self._wait_in_store(grant)
        )

    async def _wake(self) -> None:
        if self._taking_places:
            await asyncio.wait([self._taking_places])
            self._taking_places = None
        if self.state is State.WAITING:
            self.move(State.RUNNING)
            self.writer.executing = True
            self.writer.changes()
            await self.writer.flushed()
        self._waking = None

    async def until_awake(self) -> None:
        """Wait for a running place, and until the task counts as executing."""
        while waking := self.waking():
            await asyncio.shield(waking)

    async def _stopped(self) -> NoReturn:
        await self.journal.stopped()

    def run_alone(self, alone: bool) -> None:
        """Say whether it runs apart from other suspects, so that a crash would be its own doing."""
        self.record(payloads.FATAL_CRASH, str(self.writer.crashes + 1).encode() if alone else b"")

    # Stopping

    @property
    def can_move(self) -> bool:
        return True

    def hand_over(self) -> None:
        if self.state in (State.RUNNING, State.WAITING):
            self.move(State.HANDING_OVER)
            self.journal.handing_over = True
            self.review()
        elif self.state is State.STARTING:
            super().hand_over()

    def abandon(self) -> None:
        self.writer.lose()
        self._unwind()

    def _stop_skill(self) -> None:
        # Whether the task has really ended is known only once the last write is done.
        if self.state not in (State.ENDED, State.LOST):
            self._unwind()
        elif self._taking_places:
            self._taking_places.cancel()

    def writer_done(self) -> None:
        super().writer_done()
        if self.writer.result is WriteResult.WRITTEN:
            self._has_ended = self.state is State.ENDED
            self._unwind()
        elif self._main and not self.journal.is_unwound:
            self.node.spawn(self._learn_of_end())
        else:
            self._unwind()

    async def _learn_of_end(self) -> None:
        task_id = self.writer.row.id
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_LEARN_OF_CANCEL):
                while not self.journal.is_unwound:
                    row = await retry(lambda: self.node.store.row(task_id))
                    self._has_ended = row is None or row.state in TERMINAL
                    if row is None or self._has_ended or row.executing:
                        break
                    await asyncio.sleep(0.005)
        self._unwind()

    def _unwind(self) -> None:
        if not self.journal.is_unwound:
            for pending in (self._idle_timer, self._review_timer, self._taking_places):
                if pending:
                    pending.cancel()
            self._give_skill_place_back()
            if self._main:
                self._main.cancel()
            self._work = self.journal.unwind()
            self.announce()
