"""Durable runs of a pydantic-ai agent, through capabilities that are added to each run."""

import copy
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import (
    AgentRunResult,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelRetry,
    ModelSettings,
    NativeOutput,
    PartDeltaEvent,
    PartStartEvent,
    PromptedOutput,
    RequestUsage,
    RunContext,
    RunUsage,
    TextOutput,
    TextPart,
    TextPartDelta,
    ToolDefinition,
    ToolDenied,
    ToolFailed,
    ToolOutput,
    ToolReturn,
    UserContent,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ReinjectSystemPrompt
from pydantic_ai.exceptions import ToolRetryError
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import Tool
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_core import SchemaValidator, core_schema

from a2ad.core.parts import File

from ..api.run import Run
from ..api.step import has_policy, runs_outside_step
from . import changes
from .llm import DEFAULT_DESCRIPTION, DEFAULT_NAME, TOOL_IS_GONE, LLMRun, prompt_of

T = TypeVar("T")

_SIGNALS = (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)
_GONE = "a2ad_gone"
"""In the metadata of a tool that only stands in for one that the first run had."""
_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())
_REQUEST_USAGE = TypeAdapter(RequestUsage)
_RUN_USAGE = TypeAdapter(RunUsage)
_TOOL_RESULT: TypeAdapter[tuple[ToolReturn[Any], bool]] = TypeAdapter(
    tuple[ToolReturn, bool], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)
"""The result, and whether the tool itself made it a ToolReturn."""


async def run_pydantic_ai(
    run: Run,
    agent: AbstractAgent[Any, T],
    prompt: str | Sequence[UserContent] | None = None,
    *,
    artifact: str | None = None,
    memory: str | None = None,
    stream: bool = True,
    **options: Any,
) -> AgentRunResult[T]:
    """`agent.run(prompt, **options)` in a durable skill, with each model and tool call a step.

    `prompt` defaults to the task's message, and `deps` to `run`. The output goes to the artifact
    named `artifact`, token by token if `stream`. The conversation is kept under the key `memory`
    of `run.memory`.
    """
    if prompt is None:
        content = list(map(_user_content, prompt_of(run)))
        prompt = content[0] if len(content) == 1 and isinstance(content[0], str) else content
    async with LLMRun.start(run, options.pop("deps", run), artifact, memory) as llm:
        added = [_ModelSteps(llm, stream and bool(artifact)), _ToolSteps(llm)]
        functions = _output_functions(options.get("output_type") or agent.output_type)
        if (functions := [*functions, *_validators(agent)]) and llm.records(*functions):
            added.append(_OutputSteps(llm))
        options = {"deps": llm.dependencies.value, "run_id": llm.id, "infer_name": False, **options}
        options["capabilities"] = [*(options.get("capabilities") or ()), *added]
        if llm.history:
            earlier = ModelMessagesTypeAdapter.validate_python(llm.history)
            options["message_history"] = [*(options.get("message_history") or ()), *earlier]
            # The system prompt is in the first turn, which may have been dropped.
            options["capabilities"].append(ReinjectSystemPrompt())
        result: AgentRunResult[T] = await agent.run(prompt, **options)
        output: Any = result.output
        if isinstance(output, BinaryContent):
            output = File(output.data, media_type=output.media_type)
        await llm.finish(output, _dump(result.new_messages()) if memory else [])
    return result


def describe(agent: object) -> tuple[str, str]:
    """Its name and description."""
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"from_pydantic_ai takes a pydantic_ai.Agent, not {type(agent)!r}")
    return agent.name or DEFAULT_NAME, agent.description or DEFAULT_DESCRIPTION


def _user_content(content: str | File) -> UserContent:
    if isinstance(content, str):
        return content
    return BinaryContent(content.data or b"", media_type=content.media_type)


def _dump(messages: list[ModelMessage]) -> list[Any]:
    dumped: list[Any] = ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    return dumped


def _load_response(dumped: list[Any]) -> ModelResponse:
    (response,) = ModelMessagesTypeAdapter.validate_python(dumped)
    assert isinstance(response, ModelResponse)
    return response


# Models


@dataclass
class _ModelSteps(AbstractCapability[Any]):
    llm: LLMRun
    stream: bool

    def get_ordering(self) -> CapabilityOrdering:
        # Another wrapper may send the request itself, and never call those inside it.
        return CapabilityOrdering(position="outermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _RecordedModel(model, self.llm, self.stream)


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, llm: LLMRun, stream: bool) -> None:
        super().__init__(wrapped)
        self._llm = llm
        self._stream = stream

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        tools = model_request_parameters.function_tools
        offered = [tool for tool in tools if not _is_gone(tool)]
        parameters = replace(model_request_parameters, function_tools=offered)

        async def send() -> list[Any]:
            if not self._stream:
                return _dump([await self.wrapped.request(messages, model_settings, parameters)])
            async with self.wrapped.request_stream(messages, model_settings, parameters) as reply:
                await self._write_text(reply)
            return _dump([reply.get()])

        return _load_response(await self._llm.call_model(send))

    async def _write_text(self, reply: StreamedResponse) -> None:
        asked = reply.model_request_parameters
        is_answer = asked.allow_text_output and asked.output_object is None
        async for event in reply:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if is_answer:
                    await self._llm.write(text)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """For the agent's own event handlers, which get each part whole, from the record."""
        response = await self.request(messages, model_settings, model_request_parameters)
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=parameters, replay_events=True
        )

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        async def count() -> Any:
            usage = await self.wrapped.count_tokens(
                messages, model_settings, model_request_parameters
            )
            return _REQUEST_USAGE.dump_python(usage, mode="json")

        return _REQUEST_USAGE.validate_python(await self._llm.record("count tokens", count))

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        async def compact() -> list[Any]:
            response = self.wrapped.compact_messages(request_context, instructions=instructions)
            return _dump([await response])

        return _load_response(await self._llm.record("compact", compact))


class _Queued:
    """The messages that one step gives to `ctx.enqueue`."""

    _current = ContextVar["_Queued | None"]("a2ad_queued", default=None)

    def __init__(self, ctx: RunContext[Any]) -> None:
        self.has_run = False
        self.dumped: list[Any] = []
        self._ctx = ctx

    @contextmanager
    def watching(self) -> Iterator[None]:
        queue: Any = self._ctx.pending_messages

        def note() -> None:
            if self._current.get() is self:
                added = queue[-1]
                self.dumped.append([_dump(added.messages), added.priority, added.placement])

        self.has_run = True
        self._current.set(self)
        with queue.watch_append(note):
            yield

    def replay(self, dumped: list[Any]) -> None:
        for messages, priority, placement in () if self.has_run else dumped:
            loaded = ModelMessagesTypeAdapter.validate_python(messages)
            # Some placements take only parts, not whole messages.
            content = loaded[0].parts if len(loaded) == 1 else loaded
            self._ctx.enqueue(*cast(Any, content), priority=priority, placement=placement)


# Output


def _output_functions(output_type: Any) -> list[Any]:
    if isinstance(output_type, list | tuple):
        return [function for each in output_type for function in _output_functions(each)]
    if isinstance(output_type, ToolOutput):
        return _output_functions(output_type.output)
    if isinstance(output_type, NativeOutput | PromptedOutput):
        return _output_functions(output_type.outputs)
    if isinstance(output_type, TextOutput):
        return [output_type.output_function]
    is_function = inspect.isroutine(output_type) or isinstance(output_type, partial)
    return [output_type] if is_function else []


def _validators(agent: AbstractAgent[Any, Any]) -> list[Any]:
    if isinstance(agent, WrapperAgent):
        return _validators(agent.wrapped)
    return [each.function for each in getattr(agent, "_output_validators", ())]


@dataclass
class _OutputSteps(AbstractCapability[Any]):
    """Makes one step of an output's function and validators, which may ask a model or act."""

    llm: LLMRun

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        # No type is known for the result, so it is recorded as a change to this list.
        held, queued = [output], _Queued(ctx)
        snapshot = partial(changes.Snapshot, held, self.llm.dependencies.bounds)

        async def process() -> dict[str, Any]:
            before, usage = snapshot(), copy.deepcopy(ctx.usage)
            outcome: dict[str, Any]
            try:
                with queued.watching():
                    held[0] = await handler(output)
            except ModelRetry as retry:
                outcome = {"retry": retry.message}
            except ToolRetryError as retry:
                outcome = {"retry": str(retry.tool_retry.content)}
            else:
                result = changes.Difference(before, snapshot())
                outcome = {"change": result.change} if result.is_complete else {}
            used = _RUN_USAGE.dump_python(ctx.usage - usage, mode="json")
            return outcome | {"used": used, "queued": queued.dumped}

        outcome = await self.llm.record_with_changes("output", process, ctx.tool_call_id or "")
        if not queued.has_run:
            if not outcome.keys() & {"change", "retry"}:
                return await handler(output)  # Its result could not be stored.
            changes.apply(outcome.get("change", []), held)
            ctx.usage.incr(_RUN_USAGE.validate_python(outcome["used"]))
            queued.replay(outcome["queued"])
        if "retry" in outcome:
            raise ModelRetry(outcome["retry"])
        return held[0]


# Tools


class _Results:
    """The ResultFormat of this framework."""

    def dump(self, result: Any) -> Any:
        is_own = isinstance(result, ToolReturn)
        record = result if is_own else ToolReturn(result), is_own
        return _TOOL_RESULT.dump_python(record, mode="json", by_alias=True)

    def load(self, dumped: Any) -> Any:
        result, is_own = _TOOL_RESULT.validate_python(dumped)
        return result if is_own else result.return_value


_RESULTS = _Results()


@dataclass
class _ToolSteps(AbstractCapability[Any]):
    llm: LLMRun

    def get_ordering(self) -> CapabilityOrdering:
        # Wrappers such as tool search keep state in the run, and so must run on each replay.
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        marked = toolset.visit_and_replace(lambda leaf: _MarkedFunctions(leaf, self.llm))
        return _RecordedTools(marked, self.llm)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        results = DeferredToolResults()
        for call in requests.approvals:
            call_id = call.tool_call_id
            answer = await self.llm.ask_approval(call.tool_name, call_id, call.args_as_dict())
            results.approvals[call_id] = answer.approved or ToolDenied(answer.denial)
        return results


@dataclass
class _RecordedTools(WrapperToolset[Any]):
    llm: LLMRun

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Those that the first run had at this point, to be called in the same way."""
        live = await self.wrapped.get_tools(ctx)
        fields = ("kind", "sequential", "durable")
        now = {name: {f: getattr(live[name].tool_def, f) for f in fields} for name in live}
        tools = {}
        for name, recorded in (await self.llm.constant("list tools", now)).items():
            tool = live.get(name) or ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(name=name, metadata={_GONE: True}),
                max_retries=ctx.max_retries,
                args_validator=_ANY_ARGUMENTS,
            )
            tools[name] = replace(tool, tool_def=replace(tool.tool_def, **recorded))
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def call(ctx: RunContext[Any] = ctx) -> Any:
            if _is_gone(tool.tool_def):
                raise ToolFailed(TOOL_IS_GONE)
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def call_and_dump() -> Any:
            # What it adds to `ctx.usage` must be added by a replay too.
            before, usage = copy.deepcopy(ctx.usage), copy.deepcopy(ctx.usage)
            with queued.watching():
                result = await call(replace(ctx, usage=usage))
            used = _RUN_USAGE.dump_python(usage - before, mode="json")
            return *_RESULTS.dump(result), used, *queued.dumped

        call_id, queued = ctx.tool_call_id or "", _Queued(ctx)
        if tool.tool_def.durable is False:
            return await self.llm.call_tool(name, call_id, call, as_step=False)
        record = await self.llm.call_tool(name, call_id, call_and_dump, as_step=True)
        result, is_own, used, *messages = record
        ctx.usage.incr(_RUN_USAGE.validate_python(used))
        queued.replay(messages)
        return _RESULTS.load([result, is_own])


@dataclass
class _MarkedFunctions(WrapperToolset[Any]):
    """Applies `@step` and `@outside_step`, where no other toolset yet hides the functions."""

    llm: LLMRun

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        return {name: self._marked(name, tool) for name, tool in tools.items()}

    def _marked(self, name: str, tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
        if isinstance(tool, FunctionToolsetTool) and isinstance(tool.toolset, FunctionToolset):
            declared = tool.toolset.tools[tool.original_name or name]
            if runs_outside_step(declared.function):
                return replace(tool, tool_def=replace(tool.tool_def, durable=False))
            if has_policy(declared.function):
                return replace(tool, call_func=self._under_policy(declared), is_async=True)
        return tool

    def _under_policy(self, declared: Tool[Any]) -> Callable[..., Any]:
        async def function(*args: Any, **kwargs: Any) -> Any:
            return await self.llm.call_function(declared.function, args, kwargs, _SIGNALS, _RESULTS)

        return replace(declared.function_schema, function=function, is_async=True).call


def _is_gone(tool: ToolDefinition) -> bool:
    return _GONE in (tool.metadata or {})
