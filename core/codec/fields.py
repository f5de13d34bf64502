"""What the reader and the writer need to know about a field."""

from collections.abc import Callable
from typing import Any, TypeVar

from google.api import field_behavior_pb2
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

K = TypeVar("K")
V = TypeVar("V")


class Table(dict[K, V]):
    """A dictionary that builds each entry on first use."""

    def __init__(self, build: Callable[[K], V]) -> None:
        self._build = build

    def __missing__(self, key: K) -> V:
        value = self[key] = self._build(key)
        return value


def is_required(field: FieldDescriptor) -> bool:
    options: Any = field.GetOptions()
    return field_behavior_pb2.REQUIRED in options.Extensions[field_behavior_pb2.field_behavior]


def map_value(field: FieldDescriptor) -> FieldDescriptor | None:
    """The field that describes a map's values; None if `field` is not a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def is_repeated(field: FieldDescriptor) -> bool:
    # protobuf 5 has only `label` for this and protobuf 7 only `is_repeated`, so ask a message.
    assert field.containing_type
    return hasattr(getattr(GetMessageClass(field.containing_type)(), field.name), "extend")


def type_name(field: FieldDescriptor) -> str:
    return field.message_type.full_name if field.message_type else ""
