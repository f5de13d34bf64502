"""Kinds of setting that people type: durations such as `90s` or `7d`, and lists with commas."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import NoDecode

from a2ad.core import durations

T = TypeVar("T")


def is_duration(field: FieldInfo) -> bool:
    return BeforeValidator(durations.read) in field.metadata


def takes(field: FieldInfo, kind: type) -> bool:
    """Whether its type is `kind`, or has that anywhere in it."""

    def has(annotation: Any) -> bool:
        return kind in (annotation, get_origin(annotation)) or any(map(has, get_args(annotation)))

    return has(field.annotation)


def is_file(source: str) -> bool:
    """Of `file.py` or `package.module`."""
    return source.endswith(".py") or "/" in source


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """To end an error with. Empty if nothing is near."""
    close = difflib.get_close_matches(name, known, 1, likeness)
    return f"; did you mean {close[0]}?" if close else ""


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The setting's name, unless the problem is with several together, and what is wrong."""
    first = error.errors()[0]
    return "".join(map(str, first["loc"][:1])), first["msg"].removeprefix("Value error, ")


def duration_as_typed(seconds: float) -> str:
    units = "dhm" if seconds > durations.SECONDS_IN["d"] else "hm"
    unit = next(
        (unit for unit in units if seconds and seconds % durations.SECONDS_IN[unit] == 0), "s"
    )
    return f"{seconds / durations.SECONDS_IN[unit]:g}{unit}"


def split_commas(value: object, *, comma: str = ",") -> object:
    """`comma` is a pattern, for lists whose items may have commas of their own."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return [each.strip() for item in value for each in re.split(comma, item) if each.strip()]
    return value


Duration = Annotated[float, Field(ge=0, le=durations.LONGEST), BeforeValidator(durations.read)]
"""In seconds."""

Size = Annotated[int, Field(gt=0), BeforeValidator(TypeAdapter(ByteSize).validate_python)]
"""In bytes, or with a unit: `16MiB`."""

CommaList = Annotated[list[T], NoDecode, BeforeValidator(split_commas)]
"""A flag that may be repeated, or a variable with commas."""


def check_options_need(settings: object, group: type[BaseModel], main: str) -> None:
    """The other settings of `group` are options of `main`, and mean nothing without it."""
    for name in group.model_fields:
        if getattr(settings, name) and not getattr(settings, main):
            raise ValueError(f"--{name.replace('_', '-')} needs --{main}")
