"""Python's JSON values to and from `google.protobuf.Value`, with nothing rounded or dropped."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from google.protobuf.struct_pb2 import ListValue, Struct, Value

from .errors import InvalidParams, invalid

# protobuf cannot parse a reply nested much deeper, so such a value would make its task unreadable.
MAX_DEPTH = 30
_MAX_EXACT_INTEGER = 2**53


class _Fault(Exception):
    """Gathers its path while it unwinds, so that good values pay nothing for paths."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def under(self, step: object) -> "_Fault":
        self.path = (f"[{step}]" if isinstance(step, int) else f".{str(step)[:40]}") + self.path
        return self

    def at(self, root: str, depth: int) -> InvalidParams:
        return invalid(root + self.path, self.problem.replace("{depth}", str(depth)))


_TOO_DEEP = "is nested deeper than the limit of {depth} levels"
_NOT_FINITE = "must be a finite number"


def to_python(value: Value) -> Any:
    """Whole numbers come back as `int`."""
    kind = value.WhichOneof("kind")
    if kind == "string_value":
        return value.string_value
    if kind == "number_value":
        number = value.number_value
        return int(number) if number.is_integer() and abs(number) <= _MAX_EXACT_INTEGER else number
    if kind == "struct_value":
        return struct_to_python(value.struct_value)
    if kind == "list_value":
        return [to_python(item) for item in value.list_value.values]
    return value.bool_value if kind == "bool_value" else None


def struct_to_python(struct: Struct) -> dict[str, Any]:
    """Keys come back sorted: protobuf keeps no order, and its own differs between processes."""
    fields = struct.fields
    return {key: to_python(fields[key]) for key in sorted(fields)}


def fill(target: Value | Struct, source: Any, path: str, depth: int = MAX_DEPTH) -> None:
    """Copy `source` into `target`, or raise InvalidParams naming the place under `path`."""
    try:
        if isinstance(target, Value):
            _fill_value(target, source, depth)
        elif isinstance(source, Mapping):
            _fill_struct(target, source, depth)
        else:
            raise _Fault("must be an object")
    except _Fault as fault:
        raise fault.at(path, depth) from None


def _fill_value(target: Value, source: Any, depth: int) -> None:
    if isinstance(source, str):
        try:
            target.string_value = source
        except ValueError:
            raise _Fault("is not valid Unicode") from None
    elif isinstance(source, bool):
        target.bool_value = source
    elif isinstance(source, int):
        if abs(source) > _MAX_EXACT_INTEGER:
            raise _Fault("is an integer past 2^53, which would be rounded; send it as a string")
        target.number_value = source
    elif isinstance(source, float):
        if not math.isfinite(source):
            raise _Fault(_NOT_FINITE)
        target.number_value = source
    elif isinstance(source, (dict, Mapping)):
        _fill_struct(target.struct_value, source, depth)
    elif isinstance(source, (list, tuple)):
        _fill_list(target.list_value, source, depth)
    elif source is None:
        target.null_value = 0  # type: ignore[assignment]
    elif hasattr(source, "model_dump"):
        _fill_value(target, source.model_dump(mode="json", by_alias=True), depth)
    else:
        raise _Fault(f"is a {type(source).__name__}, which JSON cannot hold")


def _fill_struct(target: Struct, source: Mapping[Any, Any], depth: int) -> None:
    if not depth:
        raise _Fault(_TOO_DEEP)
    target.SetInParent()
    fields = target.fields
    for key, item in source.items():
        try:
            _fill_value(fields[key], item, depth - 1)
        except _Fault as fault:
            raise fault.under(key) from None
        except (TypeError, ValueError):
            raise _Fault("has a key that is not Unicode text") from None


def _fill_list(target: ListValue, source: list[Any] | tuple[Any, ...], depth: int) -> None:
    if not depth:
        raise _Fault(_TOO_DEEP)
    target.SetInParent()
    add = target.values.add
    for index, item in enumerate(source):
        try:
            _fill_value(add(), item, depth - 1)
        except _Fault as fault:
            raise fault.under(index) from None


def check(value: Value | Struct, path: str, depth: int = MAX_DEPTH, room: int = sys.maxsize) -> int:
    """Refuse what protobuf can carry but JSON cannot, and nesting past `depth`.

    Returns `room` less the values inside, and looks no further once that is negative.
    """
    try:
        if isinstance(value, Value):
            return _check_value(value, depth, room)
        return _check_items(value.fields.items(), depth, room - len(value.fields))
    except _Fault as fault:
        raise fault.at(path, depth) from None


def _check_value(value: Value, depth: int, room: int) -> int:
    kind = value.WhichOneof("kind")
    if kind == "number_value":
        if not math.isfinite(value.number_value):
            raise _Fault(_NOT_FINITE)
    elif kind == "struct_value":
        fields = value.struct_value.fields
        return _check_items(fields.items(), depth, room - len(fields))
    elif kind == "list_value":
        items = value.list_value.values
        return _check_items(enumerate(items), depth, room - len(items))
    elif kind is None:
        raise _Fault("holds no value")
    return room


def _check_items(items: Any, depth: int, room: int) -> int:
    if not depth:
        raise _Fault(_TOO_DEEP)
    for step, item in items:
        if room < 0:
            break
        try:
            room = _check_value(item, depth - 1, room)
        except _Fault as fault:
            raise fault.under(step) from None
    return room
