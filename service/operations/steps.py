"""Steps: run once, then read back. The first run reads its own record too."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from functools import partial
from typing import Any

from ..api.step import Policy, name_of, policy_of
from ..runtime import errors, format1
from ..runtime.durable import DurableExecution
from ..runtime.invocation import Activity, Invocation
from ..runtime.records import DEADLINE, FREELY, SKIPPED, retire
from ..runtime.values import Codec, digest, digest_arguments, dump_arguments, without_partials
from ..store.payloads import Operation, OperationState
from ..telemetry import tracing
from . import timers
from .tries import LOOK_AGAIN_MS, Tries

KIND = "step"


class _TriesInSkill(Tries):
    """While a try waits for its limit, the task gives up its running place."""

    _execution: DurableExecution

    def __init__(
        self,
        execution: DurableExecution,
        step: Invocation,
        function: Callable[..., Any],
        policy: Policy,
    ) -> None:
        operation = step.operation
        super().__init__(
            execution, operation, operation.data, function, policy, operation.public_id
        )
        self._step = step

    async def _wait_for_grant(self, grant: Awaitable[None]) -> None:
        self._execution.set_activity(self._step, Activity.WAITING)
        try:
            await grant
        finally:
            self._step.set_activity(Activity.WORKING)
        # Until it is taken over, the place stays the task's even if the task leaves memory.
        await self._until_awake()

    def _until_awake(self) -> Coroutine[Any, Any, None]:
        return self._execution.until_awake()


class Step:
    """One call of `run.step`."""

    def __init__(
        self,
        execution: DurableExecution,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._execution = execution
        self._name = name
        self._old_call = name, partial(format1.fingerprint, args, kwargs)
        self._policy = policy = policy_of(function)
        self._result_type: Codec = policy.codec or Codec.for_result(function)
        self._call = function, args, kwargs = without_partials(function, args, kwargs)
        # Now, since what the function closes over may have changed by the time it is awaited.
        secrets = execution.secrets_seen()
        if policy.key:
            self._arguments = f"key={digest(policy.key(*args, **kwargs), secrets)}"
        else:
            self._arguments = digest_arguments(function, args, kwargs, secrets)
        self._undo = policy.undo and {
            "step": name_of(function),
            "arguments": dump_arguments(name, function, args, kwargs),
            "function": name_of(policy.undo),
        }

    async def result(self) -> Any:
        journal = self._execution.journal
        step = await journal.open(KIND, self._name, self._arguments, self._work, self._old_call)
        if self._policy.on_open:
            self._policy.on_open(step.operation)
        try:
            await journal.wait(step)
        finally:
            if not step.ran:
                self._write_output_again(step)
        record = step.result()
        try:
            return self._result_type.from_record(record)
        except Exception as error:
            why = f"The recorded result of {step.operation} does not fit its function's return type"
            self._execution.hold("step result unreadable", why, error)
        return await journal.stopped()

    async def _work(self, step: Invocation) -> None:
        execution, operation = self._execution, step.operation
        data = operation.data
        step.uncommitted = True
        tries = _TriesInSkill(execution, step, self._call[0], self._policy)
        if self._result_type.is_typed:
            data["typed"] = True
        if self._undo:
            operation.details["undoable"] = True
            data["undo"] = self._undo | {"secrets": bool(execution.transcript.secrets)}
            data["undo"]["trace"] = tracing.current()  # The undo may run on any node, at any time.
            while not await tries.catch_up():
                until = execution.node.clock.now() + LOOK_AGAIN_MS
                await execution.wait_for_news(step, until, Activity.FOLLOWING)
        if tries.is_over:
            self._write_output_again(step)
        else:
            data.pop("output", None)
        while not tries.is_over:
            if "due" in data:
                await timers.wait_until(execution, step)
                del data["due"]  # Or a replay would take the pause for a timer that is late.
                execution.save(operation)
            await self._try(step, tries)
            if not (tries.is_over or execution.closed):
                self._forget_try(step)
        if "value" not in data:
            operation.owed = operation.owed and data.get("unsure", False)
            last = data["last_error"] if operation.owed else data.pop("last_error")
            raise tries.error or errors.rebuild(last)

    async def _try(self, step: Invocation, tries: Tries) -> None:
        execution, operation = self._execution, step.operation
        for timeout in timers.around(step):
            if timeout.deadline <= execution.node.clock.now():
                await timeout.is_over.wait()
                execution.save(operation)

        async def body() -> Any:
            return await execution.journal.inside(
                step, operation.key, tries.call(*self._call[1:]), step=True
            )

        encode = partial(self._result_type.to_record, what=f"the result of step {self._name!r}")
        tries.error = None
        await (tries.once_protected if self._undo else tries.once)(body, encode)

    def _forget_try(self, step: Invocation) -> None:
        """Only the last try's output stays. Steps that finished inside this one are not redone."""
        operation = step.operation
        for key in list(operation.data.get("output", ())):
            if artifact := self._execution.artifacts.get(key):
                artifact.take_back(operation)
        for each in (*reopen_inside(self._execution.journal.recorded, operation), operation):
            self._execution.save(each)
        self._execution.writer.crashes = 0

    def _write_output_again(self, step: Invocation) -> None:
        for key in list(step.operation.data.get("output", ())):
            if artifact := self._execution.artifacts.get(key):
                artifact.replay(step.operation)


def has_had_undoable_effect(step: Operation) -> bool:
    """Or may yet have it, as a try is still running."""
    signs = {"value", "unsure", "running"}
    return step.kind == KIND and "undo" in step.data and bool(signs & step.data.keys())


def has_finished(step: Operation) -> bool:
    """Whether it has a result, though it was cancelled before the skill was handed that."""
    return step.kind == KIND and step.state is OperationState.CANCELLED and "value" in step.data


def reopen_inside(
    by_scope: Mapping[str, Mapping[str, Operation]], step: Operation
) -> Iterator[Operation]:
    """The step's next try may call for any of its inner records, or for none. Yields them."""
    for inner in by_scope.get(step.key, {}).values():
        # One that was undone must not be called under its key again.
        had_effect = inner.owed or {"undo", "value"} <= inner.data.keys()
        if has_finished(inner) and not had_effect:
            inner.state = OperationState.DONE
        elif inner.kind == KIND and inner.abandoned and not had_effect:
            yield from reopen_inside(by_scope, inner)
            inner.reopen()
        elif inner.abandoned or inner.kind in (timers.TIMEOUT, DEADLINE):
            retire(inner)
        inner.data.pop("closed", None)
        inner.data[SKIPPED] = FREELY
        yield inner
