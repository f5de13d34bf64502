"""A step's exception as JSON, and back as an exception that the same `except` catches."""

import functools
import json
import sys
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from ..telemetry import exceptions
from ..telemetry.faults import storable
from ..telemetry.secrets import without_secrets

_LONGEST_SUMMARY = 1000


class StepFailed(Exception):
    """Stands in for a recorded exception whose class cannot be rebuilt."""


def describe(error: Exception) -> dict[str, Any]:
    """Never raises. Of an exception that will not be described, only the class is kept."""
    with suppress(BaseException):
        if not isinstance(error, ExceptionGroup) or exceptions.is_small(error, causes=False):
            return _describe(error)
    return {"classes": _classes(error), "args": [], "attributes": {}, "text": ""}


def _classes(error: Exception) -> list[tuple[str, str]]:
    return [(str(kind.__module__), kind.__qualname__) for kind in type(error).__mro__]


def _describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, ExceptionGroup):
        return {"text": error.message, "group": list(map(describe, error.exceptions))}
    if isinstance(error, ValidationError):
        problems = [(each["type"], each["msg"], each["loc"]) for each in error.errors()]
        return {"text": error.title, "problems": problems}
    slots = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
    attributes = {}
    for name, value in (vars(error) | {name: getattr(error, name) for name in slots}).items():
        with suppress(TypeError, ValueError):
            if value is not None or name not in slots:
                attributes[name] = json.loads(json.dumps(value))
    return {
        "classes": _classes(error),
        "args": json.loads(json.dumps(error.args, default=str, skipkeys=True)),
        "attributes": attributes,
        "text": exceptions.text_of(error),
    }


def summary(error: Exception) -> str:
    """As operators see it."""
    text = without_secrets(exceptions.text_of(error))
    return storable(f"{exceptions.name_of(error)}: {text}"[:_LONGEST_SUMMARY])


def rebuild(described: dict[str, Any], original: Exception | None = None) -> Exception:
    """As its own class, or else the nearest base that can be made.

    Only classes that are already loaded are used, and no constructor is run.
    """
    if "group" in described:
        return ExceptionGroup(described["text"], list(map(rebuild, described["group"])))
    if "problems" in described:
        problems = [
            InitErrorDetails(type=PydanticCustomError(kind, text), loc=tuple(place), input=None)
            for kind, text, place in described["problems"]
        ]
        return ValidationError.from_exception_data(described["text"], problems, hide_input=True)
    for depth, (module, qualified_name) in enumerate(described["classes"]):
        with suppress(BaseException):  # The class may be gone, or its own code may raise.
            kind: Any = (
                loaded_class(module, qualified_name)
                if original is None
                else type(original).__mro__[depth]
            )
            if issubclass(kind, Exception) and (kind is not Exception or not depth):
                error: Exception = kind.__new__(kind)
                error.args = tuple(described["args"] or filter(None, [described["text"]]))
                for name, value in described["attributes"].items():
                    setattr(error, name, value)
                str(error)  # Its __str__ may need an attribute that JSON could not hold.
                return error
    return StepFailed(f"{described['classes'][0][1]}: {described['text']}")


def loaded_class(module: str, qualified_name: str, base: type = Exception) -> Any:
    if qualified_name.replace(".", "").isidentifier():
        return functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
    # Made inside a function, so only its bases know of it. The latest definition is this run's.
    found, classes = None, [base]
    for kind in classes:
        classes += type.__subclasses__(kind)
        if (kind.__module__, kind.__qualname__) == (module, qualified_name):
            found = kind
    return found
