"""The tries of one function under its policy: a step's, or an undo's.

How far they have got is kept in a JSON object within the operation's record:

    tries    how many have raised or timed out
    due      when the next may start
    value    the result, once there is one
    shown    what a model is shown of a tool's result, if that cannot be told from `value`
    changes  what a tool has changed in its dependencies
    over     there will be no more, and `last_error` says why
    unsure   a try timed out or was cut off, so it may have had its effect
    cuts     how many were cut off
    running  the node and the id of a protected try that has started

A protected try is never cut off by its task: it runs apart from the execution, and if that can no
longer record its outcome, it leaves the outcome as a signal for whoever has the task next.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from a2ad.core.ids import new_id, now_ms

from ..api.outcomes import AuthRequired, InputRequired
from ..api.skill import is_async
from ..api.step import Policy, current_step_key
from ..runtime import errors
from ..runtime.backlog import user_of
from ..runtime.cleanup import Cleanup
from ..runtime.execution import Execution
from ..runtime.lanes import TakenPlace, wait_briefly
from ..runtime.threads import Thread
from ..store import payloads
from ..store.contract import WriteResult
from ..store.retry import WriteRefused, retry
from ..tasks import places
from ..telemetry import metrics, tracing

LOOK_AGAIN_MS = 1000
"""How long to leave a protected try that an earlier run began, and that still runs."""
_AT_ONCE_MS = 100
_LATEST_TRIES_SHOWN = 9

Outcome = dict[str, Any]
"""Of one try, as JSON: `value`, or `error` with `retry` and `unsure`, or `unstarted`.

Operators see its `times` and its error's `summary`. It is empty for a try that was cut off.
"""
Encode = Callable[[Any], Outcome]

_outer_places: ContextVar[dict[str, TakenPlace]] = ContextVar("a2ad_outer_places")
"""Those of the steps that the running code is inside, by the name of their limit."""


class Tries:
    def __init__(
        self,
        execution: Execution,
        operation: payloads.Operation,
        progress: dict[str, Any],
        function: Callable[..., Any],
        policy: Policy,
        key: str,
    ) -> None:
        self.progress = progress
        self.error: Exception | None = None
        """That of the latest try. It is the original, if the try ran in this process."""
        self._execution = execution
        self._operation = operation
        self._policy = policy
        self._key = key
        self._function = function
        self._place: TakenPlace | None = None
        self._thread: Thread | None = None

    @property
    def is_over(self) -> bool:
        return "value" in self.progress or "over" in self.progress

    async def call(self, args: Any, kwargs: Any) -> Any:
        """Call the function, be it `def` or `async def`."""
        current_step_key.set(self._key)
        if self._place and self._policy.limit:
            _outer_places.set(_outer_places.get({}) | {self._policy.limit.name: self._place})
        if self._thread:
            return await self._thread.call(self._function, args, kwargs)
        return await self._function(*args, **kwargs)

    async def once(self, body: Callable[[], Awaitable[Any]], encode: Encode) -> None:
        await self._take_room()
        try:
            # With its opening on disk, a step that a crash cuts off keeps its key and arguments.
            await self._execution.before_effect()
            self._note(await self._try(body, encode))
        finally:
            self._give_room_back()

    async def _take_room(self) -> None:
        """Always in this order, so that no two tries wait for each other."""
        execution, row = self._execution, self._execution.writer.row
        if limit := self._policy.limit:
            outer_places = _outer_places.get({})
            if (outer := outer_places.get(limit.name)) and outer.share():
                self._place = outer
            else:
                execution.node.lanes.check_nesting(limit.name, outer_places.keys() - {limit.name})
                place = places.in_limit(row, self._operation.key, limit)
                self._place = await execution.places.take(place, self._wait_for_grant)
        try:
            await self._until_awake()
            if not is_async(self._function):
                self._thread = await execution.node.step_threads.acquire(user_of(row))
        except BaseException:
            self._give_room_back()
            raise

    async def _wait_for_grant(self, grant: "asyncio.Future[None]") -> None:
        """A task that has ended waits in the store, or a long line would hold all clean-ups up."""
        await (wait_briefly(grant) if isinstance(self._execution, Cleanup) else grant)

    async def _until_awake(self) -> None:
        """An undo needs no running place."""

    def _give_room_back(self) -> None:
        """A function on a thread keeps its place in the limit until it has really returned."""
        place, thread, self._place, self._thread = self._place, self._thread, None, None
        give_place_back = place.give_back if place else lambda: None
        if thread:
            thread.give_back(give_place_back)
        else:
            give_place_back()

    async def _try(self, body: Callable[[], Awaitable[Any]], encode: Encode) -> Outcome:
        """One try, with its span and its count."""
        row, step, progress = self._execution.writer.row, self._operation, self.progress
        kind = metrics.STEP if progress is step.data else metrics.UNDO
        number, parent = progress.get("tries", 0) + 1, step.data.get("undo", {}).get("trace")
        began, ended, error = now_ms(), metrics.CUT_OFF, None
        with tracing.try_span(
            row, kind, step.name, self._function, self._key, number, parent
        ) as span:
            try:
                outcome = await self._outcome_of(body, encode)
                if "error" in outcome:
                    ended = metrics.RETRIED if outcome["retry"] else metrics.FAILED
                    error = self.error
                else:
                    ended = metrics.OK
                return outcome | {"times": [began, now_ms()]}
            finally:
                self._execution.node.metrics.count_try(row, kind, ended)
                if span:
                    tracing.note_try(span, ended, error)

    async def _outcome_of(self, body: Callable[[], Awaitable[Any]], encode: Encode) -> Outcome:
        policy = self._policy
        limit = asyncio.timeout(policy.timeout) if policy.timeout is not None else None
        try:
            if limit:
                async with limit:
                    value = await body()
            else:
                value = await body()
        except (InputRequired, AuthRequired):
            raise
        except Exception as raised:
            timed_out = bool(limit and limit.expired())
            overrun = f"{self._operation} ran past its timeout of {policy.timeout or 0:g} s"
            error = TimeoutError(overrun) if timed_out else raised
            has_more = self.progress.get("tries", 0) + 1 < policy.tries
            try:
                again = has_more and (timed_out or policy.retries(error))
            except Exception as fault:
                error, again = fault, False
            if again and self._thread:
                # A thread cannot be stopped, and tries must not overlap.
                await self._thread.returned()
            return self._failure(error) | {"retry": again, "unsure": timed_out}
        try:
            return encode(value)
        except TypeError as error:
            return self._failure(error) | {"retry": False, "unsure": True}

    def _failure(self, error: Exception) -> Outcome:
        self.error = error
        return {"error": errors.describe(error), "summary": errors.summary(error)}

    def _note(self, outcome: Outcome) -> None:
        progress = self.progress
        progress.pop("running", None)
        progress.pop("due", None)
        self._show(outcome)
        if "value" in outcome:
            progress["value"] = outcome["value"]
            # Stored only to run the step again, they would be rewritten at each stage of its undo.
            progress.get("undo", {}).pop("arguments", None)
            progress |= {key: outcome[key] for key in ("shown", "changes") if key in outcome}
        elif "error" in outcome:
            self.error = self.error or errors.rebuild(outcome["error"])
            progress["tries"] = failures = progress.get("tries", 0) + 1
            if outcome["unsure"]:
                progress["unsure"] = True
            if outcome["retry"]:
                progress["due"] = self._execution.node.clock.after(self._policy.pause(failures))
            else:
                progress["over"] = True
                progress["last_error"] = outcome["error"]
        elif "unstarted" not in outcome:
            progress["unsure"], progress["cuts"] = True, progress.get("cuts", 0) + 1

    def _show(self, outcome: Outcome) -> None:
        """To operators. A step whose one try began at once and succeeded needs no such note."""
        operation, is_undo = self._operation, self.progress is not self._operation.data
        began, ended = outcome.get("times", (0, now_ms()))
        is_plain = "value" in outcome and began - operation.opened_at < _AT_ONCE_MS
        if "unstarted" in outcome or (
            is_plain and not is_undo and "tries" not in operation.details
        ):
            return
        error = None if "value" in outcome else outcome.get("summary", "Cut off")
        tries = operation.details.setdefault("undo" if is_undo else "tries", [])
        number = tries[-1]["number"] + 1 if tries else 1
        tries.append({"number": number, "began": began or ended, "ended": ended, "error": error})
        del tries[1:-_LATEST_TRIES_SHOWN]

    # Protected tries

    async def catch_up(self) -> bool:
        """Learn what came of a protected try that an earlier run began. False if it still runs."""
        if not (running := self.progress.get("running")):
            return True
        node, key = self._execution.node, payloads.LATE + running["id"]
        # In this order, since a try leaves its outcome before it, or its node, is gone.
        if running["node"] == node.id:
            is_alive = running["id"] in node.protected
        else:
            is_alive = await retry(lambda: node.store.other_node_has(running["node"]))
        await self._execution.read_records()
        if key not in self._execution.records and is_alive:
            return False
        self._note(json.loads(self._execution.records.get(key, b"{}")))
        return True

    async def _leave_word(self, try_id: str, outcome: Outcome) -> None:
        try:
            await self._execution.signal_late(try_id, json.dumps(outcome).encode())
        except WriteRefused as refusal:
            lost = RuntimeError(f"the store does not take the outcome of this try: {refusal}")
            await self._leave_word(try_id, self._failure(lost) | {"retry": False, "unsure": True})

    async def once_protected(self, body: Callable[[], Awaitable[Any]], encode: Encode) -> None:
        execution, try_id = self._execution, new_id()
        loop, node = asyncio.get_running_loop(), execution.node
        may_start, finished, recorded = (loop.create_future() for _ in range(3))

        async def protected() -> None:
            outcome: Outcome = {}
            try:
                if not await may_start:
                    outcome = {"unstarted": True}
                    return
                outcome = await self._try(body, encode)
            except BaseException as error:
                is_stopping = node.is_closed or execution.writer.closed
                if is_stopping and isinstance(error, asyncio.CancelledError | GeneratorExit):
                    raise
                misplaced = RuntimeError(f"{self._operation} raised {type(error).__name__}")
                outcome = self._failure(misplaced) | {"retry": False, "unsure": True}
            finally:
                self._give_room_back()
                finished.set_result(outcome)
                if not (node.is_closed or await recorded):
                    await self._leave_word(try_id, outcome)

        await self._take_room()
        self._operation.owed = True
        self.progress["running"] = {"node": node.id, "id": try_id}
        execution.save(self._operation)
        node.protect(try_id, protected())
        is_recorded = False
        try:
            await execution.before_effect()
            may_start.set_result(True)
            self._note(await asyncio.shield(finished))
            if not execution.writer.closed:
                execution.save(self._operation)
                is_recorded = await execution.writer.flushed() is WriteResult.WRITTEN
        finally:
            with suppress(asyncio.InvalidStateError):
                may_start.set_result(False)
            recorded.set_result(is_recorded)
