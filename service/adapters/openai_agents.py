"""Durable runs of an agent of the OpenAI Agents SDK.

The SDK has no hook around its calls. So each run gets copies of the agents, with their models,
tools and guardrails, in which the public methods that make those calls are replaced.
"""

import base64
import copy
import inspect
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

import agents
from agents import (
    Agent,
    FunctionTool,
    GuardrailFunctionOutput,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    Session,
    Tool,
    ToolApprovalItem,
    TResponseInputItem,
    Usage,
    function_tool,
)
from agents.function_schema import function_schema
from agents.items import TResponseStreamEvent
from agents.tool_context import ToolContext
from openai.types.responses import Response, ResponseOutputItem
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from a2ad.core.parts import File

from ..api.outcomes import TurnEnd
from ..api.run import Run
from ..api.step import runs_outside_step
from .llm import DEFAULT_DESCRIPTION, TOOL_IS_GONE, LLMRun, prompt_of

T = TypeVar("T")

_SIGNALS = (agents.AgentsException,)
_TOOL_VERDICT = agents.ToolGuardrailFunctionOutput
_USAGE = TypeAdapter(Usage)
_COUNTS = ("requests", "input_tokens", "output_tokens", "total_tokens")
_CONTENT = TypeAdapter(
    list[agents.ToolOutputText | agents.ToolOutputImage | agents.ToolOutputFileContent]
)
_LOCAL_TOOLS = (agents.ComputerTool, agents.CustomTool, agents.ApplyPatchTool)


async def run_openai_agents(
    run: Run,
    agent: Agent[Any],
    prompt: str | list[TResponseInputItem] | None = None,
    *,
    artifact: str | None = None,
    memory: str | None = None,
    stream: bool = True,
    **options: Any,
) -> RunResult:
    """`Runner.run(agent, prompt, **options)` in a durable skill, with each call a step.

    `prompt` defaults to the task's message, and `context` to `run`. The output goes to the artifact
    named `artifact`, token by token if `stream`. The conversation is kept under the key `memory`
    of `run.memory`.
    """
    if memory and options.get("session"):
        raise TypeError("give a session or a2ad's memory, not both: each would keep the history")
    if prompt is None:
        prompt = [_user_message(prompt_of(run))]
    items = agents.ItemHelpers.input_to_new_input_list(prompt)
    config = options.pop("run_config", None) or {}
    config = config if isinstance(config, RunConfig) else RunConfig(**config)
    async with LLMRun.start(run, options.pop("context", run), artifact, memory) as llm:
        context = llm.dependencies.value
        copies = _Copies(llm, config, stream and bool(artifact))
        if session := options.get("session"):
            options["session"] = _RecordedSession(session, llm)
        first, options["run_config"] = copies.agent(agent), copies.config
        result = await Runner.run(first, [*llm.history, *items], context=context, **options)
        while result.interruptions:
            state = result.to_state()
            for call in result.interruptions:
                if not copies.has(call.agent):
                    raise TypeError(
                        f"{call.name} needs approval inside an agent that is used as a tool: call "
                        "that agent with run_openai_agents, from a tool marked @outside_step"
                    )
                answer = await llm.ask_approval(call.name or "", call.call_id or "", _parsed(call))
                if answer.approved:
                    state.approve(call)
                else:
                    state.reject(call, rejection_message=answer.denial)
            result = await Runner.run(first, state, **options)
        added = [each for each in result.new_items if not isinstance(each, ToolApprovalItem)]
        await llm.finish(result.final_output, [*items, *(each.to_input_item() for each in added)])
    return result


def describe(agent: object) -> tuple[str, str]:
    """Its name and description."""
    if not isinstance(agent, Agent):
        raise TypeError(f"from_openai_agents takes an agents.Agent, not {type(agent)!r}")
    for tool in agent.tools:
        _refuse_if_unrecorded(tool)
    return agent.name, agent.handoff_description or DEFAULT_DESCRIPTION


def _user_message(prompt: list[str | File]) -> Any:
    def content(each: str | File) -> dict[str, str]:
        if isinstance(each, str):
            return {"type": "input_text", "text": each}
        url = f"data:{each.media_type};base64,{base64.b64encode(each.data or b'').decode()}"
        if each.media_type.startswith("image/"):
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        return {"type": "input_file", "file_data": url, "filename": each.name or "file"}

    is_plain = len(prompt) == 1 and isinstance(prompt[0], str)
    return {"role": "user", "content": prompt[0] if is_plain else list(map(content, prompt))}


def _parsed(call: ToolApprovalItem) -> Any:
    with suppress(ValueError):
        return json.loads(call.arguments or "{}")
    return call.arguments


def _changed(original: T, **attributes: Any) -> T:
    """A copy keeps the class and the private state, by which the SDK chooses its defaults."""
    changed = copy.copy(original)
    vars(changed).update(attributes)
    return changed


async def _result_of(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def _recorded_guardrail(llm: LLMRun, verdict_type: type, guardrail: Any, **changes: Any) -> Any:
    """A step, since a guardrail often asks a model."""
    name = guardrail.get_name()

    async def check(*args: Any) -> Any:
        verdict = await _result_of(guardrail.guardrail_function, *args)
        return to_jsonable_python(verdict, fallback=str)

    async def recorded(*args: Any) -> Any:
        call_id = args[0].context.tool_call_id if verdict_type is _TOOL_VERDICT else ""
        verdict = await llm.record_with_changes(f"guardrail {name}", partial(check, *args), call_id)
        return verdict_type(**verdict)

    return replace(guardrail, guardrail_function=recorded, name=name, **changes)


def _declared_by(handoff: Handoff[Any, Any]) -> tuple[Agent[Any] | None, object]:
    """The agent and the `on_handoff` that `agents.handoff` was given, if it made this one."""
    invoke: Any = handoff.on_invoke_handoff
    inner = next(iter(getattr(invoke, "args", ())), invoke)
    if getattr(inner, "__module__", "") != Handoff.__module__:
        return None, None
    given = inspect.getclosurevars(inner).nonlocals
    return given.get("agent"), given.get("on_handoff")


class _Copies(ModelProvider):
    """One run's agents and configuration. As its provider, it has the models given by name."""

    def __init__(self, llm: LLMRun, config: RunConfig, stream: bool) -> None:
        self._llm = llm
        self._original = config
        self._stream = stream
        self._agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        """By the id of the original, which is kept so that its id is not used again."""
        self.config = _changed(config, model_provider=self, **self._recorded_fields(config))

    def agent(self, original: Agent[Any]) -> Agent[Any]:
        if id(original) not in self._agents:
            agent = _changed(original, **self._recorded_fields(original))
            self._agents[id(original)] = original, agent
            tools = _Tools(self._llm, agent, self._original)
            vars(agent)["get_all_tools"] = partial(tools.as_first_listed, agent.get_all_tools)
            agent.handoffs = list(map(self._handoff, original.handoffs))
        return self._agents[id(original)][1]

    def has(self, agent: Agent[Any]) -> bool:
        return any(agent is each for _, each in self._agents.values())

    def _recorded_fields(self, owner: Agent[Any] | RunConfig) -> dict[str, Any]:
        # Tokens that have been streamed are past a guardrail's reach.
        self._stream &= not owner.output_guardrails
        first = {"run_in_parallel": False} if self._stream else {}
        recorded = partial(_recorded_guardrail, self._llm, GuardrailFunctionOutput)
        return {
            "model": self._model(owner.model) if isinstance(owner.model, Model) else owner.model,
            "input_guardrails": [recorded(g, **first) for g in owner.input_guardrails or ()],
            "output_guardrails": [recorded(g) for g in owner.output_guardrails or ()],
        }

    def _handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(target, Agent):
            return self.agent(target)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            call = partial(target.on_invoke_handoff, context, arguments)
            agent, on_handoff = _declared_by(target)
            if not (agent and on_handoff and self._llm.records(on_handoff)):
                return self.agent(await call())

            async def tell() -> None:
                await call()

            await self._llm.record_with_changes(f"handoff {target.tool_name}", tell)
            return self.agent(agent)

        handoff = _changed(target, on_invoke_handoff=invoke)
        if callable(check := target.is_enabled):
            handoff.is_enabled = lambda *args: self._llm.record_with_changes(
                f"offer {target.tool_name}", partial(_result_of, check, *args)
            )
        return handoff

    # Models

    def get_model(self, model_name: str | None) -> Model:
        return self._model(self._original.model_provider.get_model(model_name))

    def _model(self, model: Model) -> Model:
        async def send(request: dict[str, Any]) -> dict[str, Any]:
            request["tools"] = [tool for tool in request["tools"] if not isinstance(tool, _Gone)]
            schema = request["output_schema"]
            if self._stream and (schema is None or schema.is_plain_text()):
                return _dump(await self._write_text(model.stream_response(**request)))
            return _dump(await model.get_response(**request))

        async def get_response(**request: Any) -> ModelResponse:
            return _load(await self._llm.call_model(partial(send, request)))

        return _changed(model, get_response=get_response)

    async def _write_text(self, events: AsyncIterator[TResponseStreamEvent]) -> ModelResponse:
        response, items, last = None, list[ResponseOutputItem](), "no event"
        async for event in events:
            last = event.type
            if event.type == "response.output_text.delta":
                await self._llm.write(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.completed":
                response = event.response
        if response is None:
            raise ModelBehaviorError(f"The model's reply was not completed: it ended with {last}")
        usage = Usage()
        used = response.usage.to_dict(mode="json", exclude_none=True) if response.usage else {}
        usage.add(_USAGE.validate_python(used | {"requests": 1}))
        return ModelResponse(response.output or items, usage, response.id)


def _dump(response: ModelResponse) -> dict[str, Any]:
    plain = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
    return {name: getattr(response, name) for name in plain} | {
        "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
        "usage": _USAGE.dump_python(response.usage, mode="json"),
    }


def _load(dumped: dict[str, Any]) -> ModelResponse:
    # Without validation, as the client reads them: other providers leave fields out.
    output = Response.model_construct(output=dumped.pop("output")).output
    return ModelResponse(output, _USAGE.validate_python(dumped.pop("usage")), **dumped)


# Tools


class _Gone(FunctionTool):
    """Stands in for a tool that the first run had. A model is never offered it."""

    @classmethod
    def named(cls, name: str) -> "_Gone":
        async def invoke(context: ToolContext[Any], arguments: str) -> str:
            return TOOL_IS_GONE

        return cls(name, "", {}, invoke, strict_json_schema=False)


class _Tools:
    """Those of one agent."""

    def __init__(self, llm: LLMRun, agent: Agent[Any], config: RunConfig) -> None:
        self._llm = llm
        self._agent = agent
        self._config = config

    async def as_first_listed(
        self, get_all_tools: Callable[..., Any], run_context: RunContextWrapper[Any]
    ) -> list[Tool]:
        tools: list[Tool] = await get_all_tools(run_context)
        live = {tool.qualified_name: tool for tool in tools if isinstance(tool, FunctionTool)}
        hosted = [_refuse_if_unrecorded(t) for t in tools if not isinstance(t, FunctionTool)]
        # Whether each needs approval. None if that depends on the call.
        now = {n: None if callable(t.needs_approval) else t.needs_approval for n, t in live.items()}
        listed: list[Tool] = []
        for name, approval in (await self._llm.constant("list tools", now)).items():
            tool = live.get(name) or _Gone.named(name)
            check = partial(self._needs_approval, tool) if approval is None else approval
            recorded = _changed(
                tool,
                on_invoke_tool=self._invoker(tool),
                needs_approval=check,
                tool_input_guardrails=list(map(self._guardrail, tool.tool_input_guardrails or ())),
                tool_output_guardrails=list(
                    map(self._guardrail, tool.tool_output_guardrails or ())
                ),
            )
            listed.append(recorded)
        return [*listed, *hosted]

    def _guardrail(self, guardrail: Any) -> Any:
        if not self._llm.records(guardrail.guardrail_function):
            return guardrail
        return _recorded_guardrail(self._llm, _TOOL_VERDICT, guardrail)

    async def _needs_approval(
        self, tool: FunctionTool, context: RunContextWrapper[Any], arguments: Any, call_id: str
    ) -> bool:
        async def check() -> bool:
            if not callable(tool.needs_approval):
                return tool.needs_approval
            return _are_converted(tool, arguments) or bool(
                await _result_of(tool.needs_approval, context, arguments, call_id)
            )

        name = f"check approval of {tool.name}"
        return bool(await self._llm.record_with_changes(name, check, call_id))

    def _invoker(self, tool: FunctionTool) -> Callable[..., Any]:
        results = _Results(tool, self._agent)

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            # An agent inside the tool would otherwise inherit this run's models, and its artifact.
            context.run_config = self._config
            call_tool = partial(self._llm.call_tool, tool.qualified_name, context.tool_call_id)
            call = partial(self._call, tool, context, arguments, results)
            if runs_outside_step(_function_of(tool)):
                return await call_tool(call, as_step=False)

            async def call_and_dump() -> Any:
                # What it adds to `context.usage` must be added by a replay too.
                before, context.usage = copy.deepcopy(usage), copy.deepcopy(usage)
                data, *text = results.dump(await call())
                used = {n: getattr(context.usage, n) - getattr(before, n) for n in _COUNTS}
                return data, used, *text

            usage = context.usage
            try:
                data, used, *text = await call_tool(call_and_dump, as_step=True)
            finally:
                context.usage = usage
            usage.add(Usage(**used))
            return results.load([data, *text])

        return invoke

    async def _call(
        self, tool: FunctionTool, context: ToolContext[Any], arguments: str, results: "_Results"
    ) -> Any:
        """The SDK turns a function's errors into text for the model, so this goes in between."""
        if (function := _function_of(tool)) is None:
            return await tool.on_invoke_tool(context, arguments)
        ends: list[TurnEnd] = []

        @wraps(function)
        async def between(*args: Any, **kwargs: Any) -> Any:
            try:
                return await self._llm.call_function(function, args, kwargs, _SIGNALS, results)
            except TurnEnd as end:
                ends.append(end)

        invoker = function_tool(
            between, strict_mode=tool.strict_json_schema, use_docstring_info=False
        ).on_invoke_tool
        # In a copy of the tool, it handles errors as that tool was declared to.
        output = await replace(tool, on_invoke_tool=invoker).on_invoke_tool(context, arguments)
        if ends:
            raise ends[0]
        return output


class _Results:
    """The ResultFormat of one tool: its data, and then its text if that is not `str(data)`.

    A model is shown `str()` of an object, which may leave out some of its fields.
    """

    def __init__(self, tool: FunctionTool, agent: Agent[Any]) -> None:
        self._has_schema = bool(tool.output_json_schema)
        self._may_need_data = agent.tool_use_behavior != "run_llm_again" or "programmatic" in (
            tool.allowed_callers or ()
        )

    def dump(self, result: Any) -> list[Any]:
        if self._has_schema or _is_content(result):
            return [to_jsonable_python(result, fallback=str)]
        text = str(result)
        with suppress(ValueError):  # Such as bytes that are not text.
            if str(data := to_jsonable_python(result, fallback=str)) == text:
                return [data]
            if self._may_need_data and isinstance(data, dict | list):
                return [data, text]
        return [text]

    def load(self, dumped: list[Any]) -> Any:
        data, *text = dumped
        if not text:
            return data
        shown = _ShownDict(data) if isinstance(data, dict) else _ShownList(data)
        shown.text = text[0]
        return shown


class _ShownAsText:
    text: str

    def __str__(self) -> str:
        return self.text


class _ShownDict(_ShownAsText, dict[str, Any]):
    pass


class _ShownList(_ShownAsText, list[Any]):
    pass


def _is_content(result: Any) -> bool:
    """Whether the SDK gives it to the model as text, images and files."""
    members = result if isinstance(result, list | tuple) and result else [result]
    if any(isinstance(each, dict) and "type" not in each for each in members):
        return False
    with suppress(ValidationError):
        return bool(_CONTENT.validate_python(members))
    return False


def _function_of(tool: FunctionTool) -> Callable[..., Any] | None:
    function = getattr(tool, "__wrapped__", None)
    return function if inspect.isroutine(function) else None


def _are_converted(tool: FunctionTool, arguments: dict[str, Any]) -> bool:
    """The SDK asks for approval if the function would get other values than the check has seen.

    It cannot see that through a replaced invoker.
    """
    if (function := _function_of(tool)) is None:
        return False
    model = function_schema(function, strict_json_schema=False).params_pydantic_model
    try:
        return model(**arguments).model_dump(mode="json", by_alias=True) != arguments
    except ValidationError:
        return True


def _refuse_if_unrecorded(tool: Tool) -> Tool:
    if isinstance(tool, _LOCAL_TOOLS) or getattr(tool, "executor", None):
        raise TypeError(
            f"a {type(tool).__name__} cannot be a step, so each replay would repeat its effects: "
            "offer it as a function tool"
        )
    return tool


class _RecordedSession:
    """A replay reads the history as it was, and adds nothing again."""

    def __init__(self, session: Session, llm: LLMRun) -> None:
        self.session_id = session.session_id
        self.session_settings = getattr(session, "session_settings", None)
        self._session = session
        self._llm = llm

    async def get_items(self, limit: int | None = None) -> Any:
        return await self._llm.record("read session", partial(self._session.get_items, limit))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        await self._llm.record("add to session", partial(self._session.add_items, items))

    async def pop_item(self) -> Any:
        return await self._llm.record("pop from session", self._session.pop_item)

    async def clear_session(self) -> None:
        await self._llm.record("clear session", self._session.clear_session)
