"""A step's values: its result as JSON and back, and a digest of its arguments."""

import dataclasses
import functools
import hashlib
import inspect
import json
import types
import typing
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Self

import orjson
from cachetools import LRUCache
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from a2ad.client import Task
from a2ad.core.parts import Content
from a2ad.core.wire import digest_of

from ..api.run import Run
from ..api.skill import resolve_annotation
from ..telemetry.secrets import hide

_LOSSLESS = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
)


class Unrecordable(TypeError):
    """JSON cannot hold a value, or would give it back changed."""


class Codec:
    """Values of one annotated type. Without a type, they come back as plain JSON values."""

    def __init__(self, annotation: Any) -> None:
        self._adapter = None if annotation is Any else _adapter(annotation)

    @property
    def is_typed(self) -> bool:
        """If so, its JSON has each value in a list of one."""
        return self._adapter is not None

    @classmethod
    def for_result(cls, function: Callable[..., Any]) -> "Codec":
        if isinstance(function, types.FunctionType) and not hasattr(function, "__wrapped__"):
            return cls(_returned_by_plain(function))
        return cls(_returned_by(function))

    def encode(self, value: Any, what: str) -> str:
        try:
            if self._adapter:
                checked = self._adapter.validate_python((value,), by_name=True)
                encoded = self._adapter.dump_json(checked, by_alias=True, round_trip=True).decode()
                value = checked[0]
            else:
                encoded = json.dumps(value, default=_jsonable)
            if (decoded := self.decode(encoded)) != value:
                _check_unharmed(value, decoded, "it")
        except (TypeError, ValueError) as error:
            raise Unrecordable(f"{what} cannot be recorded: {error}") from error
        return encoded

    def decode(self, encoded: str) -> Any:
        if self._adapter:
            return self._adapter.validate_json(encoded, by_name=True)[0]
        return json.loads(encoded)

    def to_record(self, value: Any, what: str) -> dict[str, Any]:
        """The fields that a step's record has for its result."""
        return {"value": self.encode(value, what)}

    def from_record(self, record: dict[str, Any]) -> Any:
        return self.decode(record["value"])


_RESOLVED = LRUCache[tuple[types.CodeType, int], tuple[Any, Any]](1024)


def _returned_by_plain(function: types.FunctionType) -> Any:
    """Reading a signature costs more than the rest of a step, and closures are made anew."""
    key = function.__code__, id(function.__globals__)
    written = function.__annotations__.get("return")
    if (known := _RESOLVED.get(key)) is None or known[0] != written:
        known = _RESOLVED[key] = written, _returned_by(function)
    return known[1]


def _returned_by(function: Callable[..., Any]) -> Any:
    if isinstance(function, type):
        return function
    try:
        annotation = resolve_annotation(function, inspect.signature(function).return_annotation)
    except ValueError:  # A built-in without a signature.
        return Any
    if typing.get_origin(annotation) in (Awaitable, Coroutine):
        annotation = (Any, *typing.get_args(annotation))[-1]
    if annotation is Self and (owner := getattr(function, "__self__", None)) is not None:
        return owner if isinstance(owner, type) else type(owner)
    return annotation


@functools.lru_cache(256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        # In a tuple, because a model or a dataclass on its own takes no config.
        return TypeAdapter(tuple[annotation], config=_LOSSLESS)
    except PydanticUserError:
        raise TypeError(f"a step cannot return {annotation!r}: JSON cannot hold it") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        raise TypeError("it holds bytes, so its function needs a return annotation")
    return to_jsonable_python(value)


def _check_unharmed(before: Any, after: Any, path: str) -> None:
    """JSON may simplify a value, as a tuple to a list or a date to text, but not change it."""
    if hasattr(before, "get_secret_value"):
        raise ValueError(f"{path} is a secret, which would come back masked")
    if (fields := _fields_of(before)) is not None:
        if not isinstance(after, dict) and not isinstance(before, type(after)):
            raise ValueError(f"{path} would come back as a {type(after).__name__}")
        others = after if isinstance(after, dict) else _fields_of(after) or {}
        for name in fields.keys() & others.keys():
            _check_unharmed(fields[name], others[name], f"{path}.{name}")
    elif isinstance(before, dict) and isinstance(after, dict):
        if len(before) != len(after):
            raise ValueError(f"{path} has keys that are the same in JSON")
        for key in before.keys() & after.keys():
            _check_unharmed(before[key], after[key], f"{path}[{key!r}]")
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple):
        for index, pair in enumerate(zip(before, after, strict=True)):
            _check_unharmed(*pair, f"{path}[{index}]")
    elif isinstance(before, str | bytes | int | float):
        is_nan = repr(before) == repr(after) == "nan" if isinstance(before, float) else False
        if before != after and not is_nan:
            raise ValueError(f"{path} would come back with another value")


def _fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


# Arguments

_JSON = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS


def without_partials(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    while isinstance(function, functools.partial):
        args, kwargs = function.args + args, function.keywords | kwargs
        function = function.func
    return function, args, kwargs


def dump_arguments(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, str | None]]:
    """Each one's keyword, if it has one, and its JSON; None stands for the `Run`."""
    given = [*(("", value) for value in args), *kwargs.items()]
    kinds = _argument_types(function, [keyword for keyword, _ in given])
    return [
        (
            keyword,
            None
            if isinstance(value, Run)
            else kind().encode(value, f"an argument of step {name!r}"),
        )
        for (keyword, value), kind in zip(given, kinds, strict=True)
    ]


def load_arguments(
    function: Callable[..., Any], dumped: list[tuple[str, str | None]], run: Callable[[], Run]
) -> tuple[list[Any], dict[str, Any]]:
    kinds = _argument_types(function, [keyword for keyword, _ in dumped])
    given = [
        (keyword, run() if encoded is None else kind().decode(encoded))
        for (keyword, encoded), kind in zip(dumped, kinds, strict=True)
    ]
    return [value for keyword, value in given if not keyword], {k: v for k, v in given if k}


def _argument_types(function: Callable[..., Any], keywords: list[str]) -> list[Callable[[], Codec]]:
    """From the keyword of each argument of a call; empty for those that go by position."""
    signature = inspect.signature(function)
    places = [place for place, keyword in enumerate(keywords) if not keyword]
    bound = signature.bind(*places, **{name: at for at, name in enumerate(keywords) if name})
    annotations: dict[int, Any] = {}
    for name, held in bound.arguments.items():
        many = (
            held.values() if isinstance(held, dict) else held if isinstance(held, tuple) else [held]
        )
        annotations |= dict.fromkeys(many, signature.parameters[name].annotation)

    def codec(annotation: Any) -> Codec:
        return Codec(resolve_annotation(function, annotation))

    return [functools.partial(codec, annotations[place]) for place in range(len(keywords))]


def digest_arguments(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    secrets: Collection[str],
) -> str:
    """`name=digest` for each argument of a call, and each plain value that it closes over."""
    digest_one = functools.partial(digest, secrets=secrets) if secrets else digest
    named = [*enumerate(args, 1), *sorted(kwargs.items())]
    if captured := sorted(map(digest_one, filter(_is_constant, _captured_by(function)))):
        named.append(("closure", captured))
    return " ".join([f"{ascii(name).strip(chr(39))}={digest_one(value)}" for name, value in named])


def _captured_by(function: Any) -> Iterator[Any]:
    if isinstance(function, types.FunctionType):
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                yield cell.cell_contents
        # As in `lambda name=name: ...`. A named function's defaults are its code, not its input.
        if "<" in function.__qualname__:
            yield from function.__defaults__ or ()


def _is_constant(value: Any) -> bool:
    """Working programs close over clocks, flags and caches, which differ between runs."""
    return type(value) in (str, int, bytes) or (
        type(value) is tuple and all(map(_is_constant, value))
    )


def digest(value: Any, secrets: Collection[str] = ()) -> str:
    """Secrets do not count: a digest could give them away, and a resumed task has new ones."""
    if secrets and isinstance(value, Content) and value.text in secrets:
        value = value.text
    try:
        plain = orjson.dumps(value, default=_plain, option=_JSON)
    except TypeError:
        plain = ascii(_canonical(value)).encode()
    if secrets:
        plain = hide(plain.decode(), secrets).encode()
    return hashlib.blake2b(plain, digest_size=8).hexdigest()


def _plain(value: Any) -> Any:
    """Fields left at their defaults do not count, so that a deploy may add one."""
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, BaseModel):
        return {name: item for name, item in value if name in value.model_fields_set}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((each, getattr(value, each.name, None)) for each in dataclasses.fields(value))
        return {each.name: item for each, item in fields if _is_given(each, item)}
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Message):
        return digest_of(value).hex()
    if isinstance(value, Task):
        return value.id
    if isinstance(value, Content):
        return list(value.parts)
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Decimal | PurePath | timedelta | float) else None


def _is_given(field: dataclasses.Field[Any], value: Any) -> bool:
    made = field.default_factory
    default = field.default if made is dataclasses.MISSING else made() if made in _EMPTY else made
    return type(value) is not type(default) or digest(value) != digest(default)


_EMPTY = (list, dict, set)


def _canonical(value: Any, depth: int = 0) -> Any:
    """For what orjson refuses: huge integers, lone surrogates, odd keys and circles."""
    if depth > 8 or value is None or isinstance(value, str | int):
        return value if depth <= 8 else None
    if isinstance(value, dict):
        return sorted(ascii(_canonical(pair, depth + 1)) for pair in value.items())
    if isinstance(value, list | tuple):
        return [_canonical(item, depth + 1) for item in value]
    return _canonical(_plain(value), depth + 1)
