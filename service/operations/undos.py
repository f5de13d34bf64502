"""Undoing steps whose result no completed task has received. It needs no replay."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from google.protobuf.struct_pb2 import Struct

from a2ad.core.backoff import backoff

from ..api.call import Caller
from ..api.run import Run
from ..api.step import find, policy_of
from ..runtime import errors
from ..runtime.execution import Execution
from ..runtime.lanes import StillInLine
from ..runtime.trials import FATAL_CRASHES
from ..runtime.values import Codec, digest, load_arguments
from ..store.payloads import METADATA, CallContext, Operation
from ..tasks import headers
from ..telemetry.secrets import ANY_SECRET, current_secrets, in_credentials
from .tries import LOOK_AGAIN_MS, Encode, Tries

# Time enough for a rolling deploy, at pauses that double. Then earlier steps are undone first.
_MISSES_IN_ORDER = 8
# The grant wakes the task. It looks for itself too, since a deploy may have removed the limit.
_LONGEST_WAIT_IN_LINE_MS = 3_600_000
_UNRUNNABLE = "undo cannot be run by this code"


class _NotYet(Exception):
    def __init__(self, until: int, *, holds_others_up: bool = True) -> None:
        self.until = until
        self.holds_others_up = holds_others_up


class _RunAfterTheEnd(Run, AbstractAsyncContextManager[Any]):
    """Drops a step's output, and so also serves as each of its artifacts."""

    async def status(self, content: Any) -> None:
        return None

    write = status

    def artifact(self, name: str, **_: Any) -> Any:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None


async def undo_all(execution: Execution, steps: list[Operation]) -> int | None:
    """The Cleaner for steps. Those in flight finish first; then all are undone, latest first."""
    undos = [Undo(execution, step) for step in steps]
    times: dict[Undo, int] = {}
    for stage in (Undo.finish_step, Undo.undo):
        for undo in sorted(undos, key=Undo.finished_at, reverse=True):
            try:
                if undo not in times:
                    await undo.run(stage)
            except _NotYet as later:
                times[undo] = later.until
                if later.holds_others_up:
                    return min(times.values())
    return min(times.values(), default=None)


class Undo:
    def __init__(self, execution: Execution, step: Operation) -> None:
        self._execution = execution
        self._step = step
        self._plan: dict[str, Any] = step.data["undo"]
        self._clock = execution.node.clock

    def finished_at(self) -> tuple[int, int]:
        return self._plan.get("finished_at", self._step.settled_at), self._step.settled_order

    async def run(self, stage: Callable[["Undo"], Any]) -> None:
        if self._step.is_owing:
            credentials = in_credentials(headers.from_records(self._execution.records).secrets)
            current_secrets.set([ANY_SECRET, *credentials] if self._plan["secrets"] else [])
            try:
                await stage(self)
            finally:
                self._execution.save(self._step)

    async def finish_step(self) -> None:
        """Learn the step's outcome, by trying it again under its key if need be."""
        step, data = self._step, self._step.data
        if "value" in data:
            self._plan.setdefault("finished_at", step.settled_at or self._clock.now())
            return
        function = self._load(find, self._plan["step"])
        tries = Tries(self._execution, step, data, function, policy_of(function), step.public_id)
        await self._catch_up(tries)
        if "value" not in data and data.get("unsure"):
            args, kwargs = self._load(load_arguments, function, self._plan["arguments"], self._run)
            encode = Codec.for_result(function).to_record
            await self._try(tries, args, kwargs, lambda value: encode(value, "its result"))
        if "value" in data:
            self._plan["finished_at"] = self._clock.now()
        elif data.get("unsure"):
            why = f"Step {step.name!r}, with the key {step.public_id}, may have had its effect"
            self._give_up("effect of unknown outcome", why, tries)
        else:
            step.owed = False

    async def undo(self) -> None:
        step, plan = self._step, self._plan
        function = self._load(find, plan["function"])
        result_type = Codec.for_result(self._load(find, plan["step"]))
        result = self._load(result_type.decode, step.data["value"])
        key = digest(step.key) + digest(("undo", step.key))
        progress = plan.setdefault("tries", {})
        tries = Tries(self._execution, step, progress, function, policy_of(function), key)
        step.failure = ""
        await self._catch_up(tries)
        await self._try(tries, (result,), {}, lambda _: {"value": ""})
        if "value" in tries.progress:
            step.owed = False
        else:
            why = f"The undo of step {step.name!r}, with the key {key}, has used its tries"
            self._give_up("undo failed", why, tries)

    async def _catch_up(self, tries: Tries) -> None:
        if not await tries.catch_up():
            raise _NotYet(self._clock.now() + LOOK_AGAIN_MS)

    async def _try(self, tries: Tries, args: Any, kwargs: Any, encode: Encode) -> None:
        while not tries.is_over and tries.progress.get("cuts", 0) < FATAL_CRASHES:
            if (due := tries.progress.get("due", 0)) > self._clock.now():
                raise _NotYet(due)
            tries.error = None
            try:
                await tries.once_protected(lambda: tries.call(args, kwargs), encode)
            except StillInLine:
                raise _NotYet(self._clock.now() + _LONGEST_WAIT_IN_LINE_MS) from None

    def _load(self, load: Callable[..., Any], *arguments: Any) -> Any:
        """What this code cannot load, another replica's or the next deploy's may."""
        try:
            return load(*arguments)
        except Exception as error:
            misses = self._plan["misses"] = self._plan.get("misses", 0) + 1
            if not self._step.failure:
                why = f"Step {self._step.name!r} is to be undone"
                self._execution.fail_operation(self._step, _UNRUNNABLE, why, error, give_up=False)
            until = self._clock.now() + round(1000 * backoff(misses, 0.5, 30))
            raise _NotYet(until, holds_others_up=misses < _MISSES_IN_ORDER) from None

    def _give_up(self, cause: str, why: str, tries: Tries) -> None:
        last = tries.progress.get("last_error")
        error = tries.error or (last and errors.rebuild(last))
        self._execution.fail_operation(self._step, cause, why, error)
        # An operator who has it tried again gets all its tries anew.
        for name in ("tries", "over", "cuts", "due"):
            tries.progress.pop(name, None)

    def _run(self) -> Run:
        """For a step that takes `run`, once its skill is gone: it has the input and the key."""
        row, node = self._execution.writer.row, self._execution.node
        context = CallContext.load(row.origin)
        run = _RunAfterTheEnd(
            message=self._execution.writer.task.history[0],
            metadata=Struct.FromString(self._execution.records.get(METADATA, b"")),
            agent=row.agent,
            caller=Caller(row.caller, frozenset(context.scopes)),
            context_id=row.context_id,
            extensions=context.extensions,
            accepted_output_modes=context.output_modes,
            headers=headers.from_records(self._execution.records),
            tasks=node.queries,
        )
        run.task_id = row.id
        return run
