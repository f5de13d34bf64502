"""One skill: a function, and what its signature and options say about it."""

import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from a2ad.core import durations, values
from a2ad.core.durations import Duration
from a2ad.core.errors import invalid
from a2ad.core.parts import JSON, TEXT, File, to_parts
from a2ad.generated import a2a_pb2 as pb

from .call import Caller
from .headers import Headers
from .outcomes import TurnEnd
from .step import check_count

ConversationMode = Literal["queue", "interrupt", "reject"]


class SkillOptions(TypedDict, total=False):
    id: str
    """Default: the function's name."""
    name: str
    description: str
    """Default: the function's docstring."""
    tags: Sequence[str]
    examples: Sequence[str]
    input_modes: Sequence[str]
    """Media types, with `*` allowed. Default: text and JSON."""
    output_modes: Sequence[str]
    """Default: what the return annotation implies."""
    default: bool
    """Takes the messages that fit several skills."""
    durable: bool
    """May be replayed from the top: it resumes after a crash, and can step, ask and delegate."""
    task: bool
    """False replies with a direct message and stores nothing."""
    timeout: Duration | None
    """Time spent running, in all turns together, after which the task fails."""
    scopes: Sequence[str]
    """What a caller must hold."""
    extended: bool
    """Only authenticated callers see it, in the extended card."""
    concurrency: int | None
    """How many of its tasks may run at once, over all replicas."""
    conversation: ConversationMode | None
    """One task at a time owns a caller's context. This says what becomes of the next message."""


@dataclass(frozen=True, kw_only=True)
class Skill:
    function: Callable[..., Any]
    id: str
    name: str
    description: str
    tags: Sequence[str]
    examples: Sequence[str] = ()
    input_modes: Sequence[str] = (TEXT, JSON)
    output_modes: Sequence[str] = (TEXT, JSON)
    declares_output_modes: bool = False
    default: bool = False
    durable: bool = False
    task: bool = True
    timeout: float | None = None
    scopes: Sequence[str] = ()
    extended: bool = False
    concurrency: int | None = None
    conversation: ConversationMode | None = None
    is_async: bool = True
    input_model: type[BaseModel] | None = None
    output_type: TypeAdapter[Any] | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    enforces_modes: bool = True
    """False if the modes are only for the card, and the function judges its input itself."""
    keeps_place: bool = False
    """Whether a task that follows a child counts as running, so that limits hold for children."""
    on_idle_cancel: Callable[[pb.Task, Caller, Headers], Awaitable[None]] | None = None
    """Told when a task is cancelled between two turns."""

    def __post_init__(self) -> None:
        if self.timeout is not None:
            if not (seconds := durations.seconds(self.timeout, "timeout")):
                raise ValueError("timeout must be a positive number of seconds")
            object.__setattr__(self, "timeout", seconds)
        if self.concurrency is not None:
            check_count(self.concurrency, "concurrency")
        if self.conversation not in (None, *typing.get_args(ConversationMode)):
            raise ValueError(
                f'conversation takes "queue", "interrupt" or "reject", not {self.conversation!r}'
            )
        if (self.concurrency or self.conversation) and not self.task:
            raise TypeError(f"skill {self.id!r} needs task=True for concurrency or a conversation")

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], **options: Unpack[SkillOptions]
    ) -> "Skill":
        _check_options(function, options)
        skill_id = options.get("id") or function.__name__
        input_model, returns = _read_signature(function, skill_id)
        output_type = TypeAdapter(returns) if _is_model_shaped(returns) else None
        derived: dict[str, Any] = {
            "id": skill_id,
            "name": skill_id,
            "description": inspect.getdoc(function) or skill_id,
            "tags": [skill_id],
            "output_modes": [JSON] if output_type else _implied_output_modes(returns),
        }
        if input_model:
            derived |= {"input_modes": [JSON], "input_schema": input_model.model_json_schema()}
        derived.update(options)
        skill = cls(
            function=function,
            declares_output_modes="output_modes" in options,
            # A plain decorator around a durable skill is taken to hand its coroutine on.
            is_async=is_async(inspect.unwrap(function) if options.get("durable") else function),
            input_model=input_model,
            output_type=output_type,
            output_schema=output_type.json_schema(mode="serialization") if output_type else None,
            **derived,
        )
        if skill.durable and not (skill.is_async and skill.task):
            raise TypeError(f"durable skill {skill_id!r} must be `async def`, with task=True")
        return skill

    def read_arguments(self, message: pb.Message) -> tuple[Any, ...]:
        """What the function takes after `run`. Raises InvalidParams."""
        if self.input_model is None:
            return ()
        for index, part in enumerate(message.parts):
            if part.HasField("data"):
                # Through JSON, so that strict models accept dates and the like as JSON has them.
                data = orjson.dumps(values.to_python(part.data))
                try:
                    return (self.input_model.model_validate_json(data),)
                except ValidationError as error:
                    first = error.errors(include_url=False)[0]
                    field = f"message.parts[{index}].data{json_path(first['loc'])}"
                    raise invalid(field, f"is not valid: {first['msg']}") from None
        fields = ", ".join(self.input_model.model_fields)
        raise invalid("message.parts", f"needs a data part for skill {self.id!r}, with: {fields}")

    def output_parts(self, value: Any) -> list[pb.Part]:
        if isinstance(value, Coroutine):
            value.close()
            raise TypeError(f"skill {self.id!r} returned a coroutine: an `await` is missing")
        if isinstance(value, TurnEnd):
            raise TypeError(f"skill {self.id!r} returned {type(value).__name__}: `raise` it")
        if self.output_type:
            checked = self.output_type.validate_python(value, by_name=True)
            value = self.output_type.dump_python(
                checked, mode="json", by_alias=True, warnings="error"
            )
        return [] if value is None else to_parts(value)


def json_path(steps: Iterable[int | str]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def _check_options(function: Callable[..., Any], options: SkillOptions) -> None:
    if not callable(function):
        raise TypeError(f"@agent.skill takes its options by name, such as id={function!r}")
    for name, value in options.items():
        if name not in SkillOptions.__annotations__:
            known = ", ".join(SkillOptions.__annotations__)
            raise TypeError(f"@agent.skill has no option {name!r}; it has {known}")
        if isinstance(value, str) and SkillOptions.__annotations__[name] == Sequence[str]:
            raise TypeError(f"{name} takes a list, such as [{value!r}]")


def _read_signature(
    function: Callable[..., Any], skill_id: str
) -> tuple[type[BaseModel] | None, Any]:
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"skill {skill_id!r} cannot yield: stream with `run.artifact(...)`")
    signature = inspect.signature(function)
    returns = resolve_annotation(function, signature.return_annotation)
    parameters = list(signature.parameters.values())
    if parameters and _is_input_type(parameters[0].annotation):
        raise TypeError(
            f"skill {skill_id!r} must take `run: Run` first: read run.text or run.data,"
            " or take a pydantic model after it"
        )
    if len(parameters) > 1:
        model = resolve_annotation(function, parameters[1].annotation)
        if _is_model(model) and _all_optional(parameters[2:]):
            return model, returns
        if _is_model_shaped(model):
            raise TypeError(f"the input of skill {skill_id!r} must be one model, not {model}")
    if not parameters or not _all_optional(parameters[1:]):
        raise TypeError(f"skill {skill_id!r} must take `run`, and may take one pydantic model")
    return None, returns


def _is_input_type(annotation: Any) -> bool:
    """Left unresolved, since `Run` may be imported for type checkers only."""
    plain = (str, bytes, int, float, dict, list)
    if isinstance(annotation, str):
        return annotation.partition("[")[0] in [kind.__name__ for kind in plain]
    return (typing.get_origin(annotation) or annotation) in plain or _is_model_shaped(annotation)


def _all_optional(parameters: Iterable[inspect.Parameter]) -> bool:
    return all(parameter.default is not parameter.empty for parameter in parameters)


def source_of(function: Callable[..., Any]) -> Any:
    """The function as it was written, without a `partial` or decorators around it."""
    return inspect.unwrap(getattr(function, "func", function))


def resolve_annotation(function: Callable[..., Any], annotation: Any) -> Any:
    """One of the function's annotations as a type, even if it was written as a string."""
    if annotation is inspect.Signature.empty:
        return Any
    source = source_of(function)
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        scope = getattr(source, "__globals__", {})
        return typing.get_type_hints(holder, scope, include_extras=True)["it"]
    except NameError as error:
        raise TypeError(
            f"{source!r} is annotated with {error.name}, which its module lacks"
        ) from None


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _is_model_shaped(annotation: Any) -> bool:
    """A model, or lists, dicts and unions of nothing but models."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _is_model_shaped(arguments[0])
    if origin in (list, dict):
        return bool(arguments) and _is_model_shaped(arguments[-1])
    if origin in (typing.Union, types.UnionType):
        return all(_is_model_shaped(one) for one in arguments if one is not type(None))
    return origin is None and _is_model(annotation)


def _implied_output_modes(returns: Any) -> list[str]:
    if returns is str:
        return [TEXT]
    if (typing.get_origin(returns) or returns) is dict:
        return [JSON]
    if any(one in (bytes, File, pb.Part) for one in (returns, *typing.get_args(returns))):
        return ["*/*"]
    return [TEXT, JSON]
