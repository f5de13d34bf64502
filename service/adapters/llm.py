"""What the adapters of LLM frameworks share: one run of a framework's agent, made durable.

The framework's own loop runs again on each replay, and is handed records in place of its calls.
Times, ids and instructions may then differ, so none of them identifies a call:

- a model call goes by its position in the run;
- a tool call goes by the id that the model gave it;
- whatever else steers the loop, such as the list of tools, is recorded;
- so is what the user's code changes in its dependencies, wherever that code does not run again.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn, Protocol, TypeVar

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from a2ad.core import values
from a2ad.core.ids import new_id
from a2ad.core.parts import File, to_exact_part

from ..api.agent import Agent
from ..api.outcomes import TurnEnd
from ..api.run import Run, handle_of
from ..api.skill import SkillOptions, is_async
from ..api.step import Policy, has_policy, policy_of, runs_outside_step, with_policy
from ..runtime.artifacts import DurableArtifact
from ..runtime.branches import Relay, part_of
from ..runtime.durable import DurableExecution
from ..runtime.threads import call_for_future
from ..runtime.values import Codec, Unrecordable
from ..store.payloads import Operation
from .dependencies import Dependencies

T = TypeVar("T")

DEFAULT_NAME, DEFAULT_DESCRIPTION = "Assistant", "Answers with a language model."
TOOL_IS_GONE = "This tool is no longer available."
_DENIED = "The user did not approve this call."
# Half of a conversation's memory, and more text than a model takes.
_MOST_REMEMBERED = 2 * 2**20


class Approval(BaseModel):
    """Whether a tool may be called."""

    approved: bool
    reason: str = Field("", description="Why not. The model is told this.")

    @property
    def denial(self) -> str:
        return f"{_DENIED} {self.reason}".strip()


class ResultFormat(Protocol):
    """A tool's result as JSON and back, such that the model is shown the same of it."""

    def dump(self, result: Any) -> Any: ...

    def load(self, dumped: Any) -> Any: ...


class _ToolCodec(Codec):
    """Records a `@step` tool's result as its annotation says, which is how an undo gets it.

    Where the model would be shown something else of that, the framework's form is recorded too.
    """

    def __init__(
        self, function: Callable[..., Any], form: ResultFormat, dependencies: Dependencies
    ) -> None:
        self._form = form
        self._dependencies = dependencies
        # Only an undo cannot do without the annotation's form.
        self._tolerated = () if policy_of(function).undo else (TypeError,)
        self._results: list[Any] = []
        """The very result, if the function has run here."""
        super().__init__(Any)
        with suppress(*self._tolerated):
            self._adapter = Codec.for_result(function)._adapter

    def to_record(self, value: Any, what: str) -> dict[str, Any]:
        try:
            shown = json.dumps(self._form.dump(value))
        except ValueError as error:
            raise Unrecordable(f"{what} cannot be recorded: {error}") from error
        record = {"value": "[null]" if self.is_typed else "null", "shown": shown}
        with suppress(*self._tolerated):
            record["value"] = self.encode(value, what)
            if json.dumps(self._form.dump(self.decode(record["value"]))) == shown:
                del record["shown"]
        self._results = [value]
        return record | self._dependencies.note()

    def from_record(self, record: dict[str, Any]) -> Any:
        if self._results:
            return self._results[0]
        self._dependencies.catch_up(record)
        if "shown" in record:
            return self._form.load(json.loads(record["shown"]))
        return super().from_record(record)


class LLMRun:
    """Its methods take the framework's calls. They record JSON, and return it as it was stored."""

    def __init__(
        self,
        run: Run,
        start: str | dict[str, str],
        dependencies: Any,
        artifact: DurableArtifact | None,
        memory: str | None,
    ) -> None:
        self.id = start if isinstance(start, str) else start["id"]
        """The same on each replay. It keeps the calls of concurrent runs in one skill apart."""
        self._records_callbacks = not isinstance(start, str)
        """A run that began with a bare id has no steps for them, and its replay may add none."""
        execution = handle_of(run)
        assert isinstance(execution, DurableExecution)
        self._execution = execution
        self.dependencies = Dependencies.of(execution, dependencies)
        self.relay = Relay()
        self._run = run
        self._artifact = artifact
        self._memory = memory
        self._turns: list[list[Any]] = []

    @classmethod
    @asynccontextmanager
    async def start(
        cls, run: Run, dependencies: Any, artifact: str | None, memory: str | None
    ) -> AsyncIterator["LLMRun"]:
        async def begin() -> str | dict[str, str]:
            return {"id": new_id()}

        async with AsyncExitStack() as stack:
            start = await run.step("agent run", begin)
            out = await stack.enter_async_context(run.artifact(artifact)) if artifact else None
            assert out is None or isinstance(out, DurableArtifact)
            self = cls(run, start, dependencies, out, memory)
            if memory:
                self._turns = await run.memory.get(memory, [])
            with part_of(self.relay):
                yield self

    @property
    def history(self) -> list[Any]:
        """The framework's items from the conversation's earlier tasks."""
        return [item for turn in self._turns for item in turn]

    async def finish(self, output: Any, new_items: list[Any]) -> None:
        """Leave just `output` in the artifact, and add this run to the conversation."""
        if self._artifact:
            is_text = isinstance(output, str)
            has_text = self._artifact.keep_only(output if is_text else "")
            if not (has_text if is_text else output is None):
                if not isinstance(output, str | File):
                    output = to_exact_part(to_jsonable_python(output))
                await self._artifact.write(output)
        if self._memory:
            await self._run.memory.set(self._memory, _latest([*self._turns, new_items]))

    async def record(self, name: str, work: Callable[[], Awaitable[Any]], key: str = "") -> Any:
        """A step that `key` and its position identify."""

        async def call() -> Any:
            return await work()

        with self._calling():
            return await self._run.step(name, with_policy(call, Policy(key=self._key(key))))

    async def record_with_changes(
        self, name: str, work: Callable[[], Awaitable[Any]], key: str = ""
    ) -> Any:
        """Likewise for the user's code, with what it changes in the dependencies."""
        opened: list[Operation] = []

        def on_open(step: Operation) -> None:
            opened.append(step)
            self.dependencies.expect(step)

        async def call() -> Any:
            with self.dependencies.watching(opened[0].data):
                if self._execution.closed:
                    await self._execution.journal.stopped()
                return await work()

        policy = Policy(key=self._key(key), on_open=on_open)
        try:
            with self._calling():
                return await self._run.step(name, with_policy(call, policy))
        finally:
            if opened and not self._execution.closed:
                self.dependencies.handed_over(opened[0])
                if self._execution.closed:
                    await self._execution.journal.stopped()

    def records(self, *callbacks: object) -> bool:
        """Whether a call of these validators, tool guardrails or the like is to be a step."""
        return self._records_callbacks and not any(map(runs_outside_step, callbacks))

    async def constant(self, name: str, value: Any) -> Any:
        """`value` as the first run had it."""

        async def read() -> Any:
            return value

        return await self.record(name, read)

    async def call_model(self, request: Callable[[], Awaitable[Any]]) -> Any:
        # What the model said before this call was not the answer after all.
        if self._artifact:
            self._artifact.keep_only("")
        return await self.record("model", request)

    async def write(self, text: str) -> None:
        """Stream a piece of the answer, from inside `call_model`."""
        if text and self._artifact:
            await self._artifact.write(text)

    async def call_tool(
        self, name: str, call_id: str, work: Callable[[], Awaitable[Any]], *, as_step: bool
    ) -> Any:
        try:
            if as_step:
                return await self.record_with_changes(f"tool {name}", work, call_id)
            with self._calling():
                return await work()
        except TurnEnd as end:
            await self.end_with(end)

    async def call_function(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        signals: tuple[type[Exception], ...],
        form: ResultFormat,
    ) -> Any:
        """Call a tool's function under its `@step` policy. The framework's `signals` get no retry.

        That is a step inside the tool's own, since an undo needs the function's very result.
        """
        if not has_policy(function):
            if is_async(function):
                return await function(*args, **kwargs)
            result = await asyncio.to_thread(call_for_future, function, args, kwargs)
            return await result if isinstance(result, Awaitable) else result
        own = policy_of(function)
        policy = replace(
            own,
            key=self._key(""),
            retry_on=lambda error: not isinstance(error, signals) and own.retries(error),
        )
        name = getattr(function, "__name__", "tool")
        try:
            policy = replace(policy, codec=_ToolCodec(function, form, self.dependencies))
            call = self._run.step(name, with_policy(function, policy), *args, **kwargs)
        except TypeError as unrecordable:
            await self.end_with(unrecordable)
        try:
            return await call
        except Unrecordable as unrecordable:
            # The function has done its work. Told that it failed, the model would call it again.
            await self.end_with(unrecordable)

    async def ask_approval(self, tool: str, call_id: str, arguments: Any) -> Approval:
        shown = json.dumps(arguments, ensure_ascii=False)
        question = f"May {tool} be called with {shown}?"
        with self._calling():
            return await self._run.ask(question, schema=Approval, key=f"{self.id} {call_id}")

    async def end_with(self, error: Exception) -> NoReturn:
        """Past the framework, which might report the error to the model as a failed tool."""
        self._execution.end_with(error)
        await self._execution.journal.stopped()

    def _key(self, key: str) -> Callable[..., Any]:
        return lambda *_, **__: (self.id, key)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self.relay.calls += 1
        try:
            with part_of(None):
                yield
        finally:
            self.relay.calls -= 1


def _latest(turns: list[list[Any]]) -> list[list[Any]]:
    """As many as fit. Whole turns are dropped, so that no tool call loses its result."""
    kept: list[list[Any]] = []
    room = _MOST_REMEMBERED
    for turn in reversed(turns):
        if (size := len(json.dumps(turn))) > _MOST_REMEMBERED:
            continue
        if (room := room - size) < 0:
            break
        kept.append(turn)
    return kept[::-1]


def prompt_of(run: Run) -> list[str | File]:
    """The message for a model. A file's URL is only text, or the framework might fetch it."""
    files, prompt = iter(run.files), list[str | File]()
    for part in run.parts:
        if part.HasField("text"):
            prompt.append(part.text)
        elif part.HasField("data"):
            prompt.append(json.dumps(values.to_python(part.data), ensure_ascii=False))
        else:
            file = next(files)
            prompt.append(file.url or file)
    return prompt


def add_skill(
    agent: Agent, call: Callable[..., Awaitable[Any]], module: str, options: SkillOptions | None
) -> None:
    """Make `call`, which runs the framework, the agent's skill. `module` declares the agent."""
    defaults = SkillOptions(id="chat", description=agent.description, conversation="queue")
    chosen = defaults | (options or {}) | SkillOptions(durable=True)
    memory = "messages" if chosen["conversation"] else None

    async def skill(run: Run) -> None:
        await call(run, artifact=chosen["id"], memory=memory)

    # The code whose changes count as a deploy is found from here.
    skill.__module__ = module
    agent.skill(skill, **chosen)
