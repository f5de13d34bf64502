"""Recorded steps: run once, then read back, as JSON in the function's annotated type."""

import base64
import functools
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from a2ad.generated import a2a_pb2 as pb

from ..outcomes import AuthRequired, InputRequired
from ..skill import resolve_annotation
from ..threads import Threads
from .journal import Journal, Step, current_step, public_id

_LOSSLESS = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
)
_MASK = '"**********"'


class StepFailed(Exception):
    """Stands in, on a replay, for a recorded exception whose class cannot be rebuilt."""


def current_step_key() -> str:
    if (step := current_step.get()) is None:
        raise RuntimeError("run.step_key can be read only inside a step's function")
    return public_id(step.key)


async def run_step(
    journal: Journal,
    threads: Threads,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if inspect.iscoroutine(function):
        function.close()
    if not callable(function):
        raise TypeError(f"run.step({name!r}, ...) takes a function and its arguments, not a call")
    result_type = _result_type(function)
    key, record = await journal.next_entry("step", name)
    if record is None:
        step = Step(key, current_step.get())
        record, error = await _execute(
            journal, step, name, lambda: threads.call(function, *args, **kwargs), result_type
        )
    else:
        error = _rebuild(record["error"]) if "error" in record else None
        for artifact_key, encoded in record["chunks"]:
            if writer := journal.open_artifacts.get(artifact_key):
                await writer.write_parts(
                    list(pb.Artifact.FromString(base64.b64decode(encoded)).parts)
                )
    journal.passed(key)
    if error:
        raise error
    return _decode(record["value"], result_type)


async def _execute(
    journal: Journal,
    step: Step,
    name: str,
    work: Callable[[], Any],
    result_type: TypeAdapter[Any] | None,
) -> tuple[dict[str, Any], Exception | None]:
    slot = (step.parent, name)
    if slot in journal.step_names_in_flight:
        raise RuntimeError(f"two steps called {name!r} are running at once: give each its own name")
    await journal.begin(step)
    journal.step_names_in_flight.add(slot)
    outer = current_step.set(step)
    branch = journal.branch
    record: dict[str, Any] = {"step": name}
    error = None
    try:
        try:
            record["value"] = _encode(await work(), result_type, name)
        except (InputRequired, AuthRequired):
            raise
        except Exception as raised:
            error = raised
            record["error"] = _describe(raised)
        record["chunks"] = [
            (key, base64.b64encode(pb.Artifact(parts=parts).SerializeToString()).decode())
            for key, parts in step.chunks
        ]
        journal.record(step.key, record, branch)
    finally:
        current_step.reset(outer)
        journal.step_names_in_flight.discard(slot)
        journal.end(step)
    await journal.committed()
    return record, error


def _result_type(function: Callable[..., Any]) -> TypeAdapter[Any] | None:
    if isinstance(function, type):
        return _adapter(function)
    try:
        annotation = resolve_annotation(function, inspect.signature(function).return_annotation)
    except ValueError:  # A built-in without a signature.
        return None
    return None if annotation is Any else _adapter(annotation)


@functools.lru_cache(256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        # In a tuple, because a model or a dataclass on its own takes no config.
        return TypeAdapter(tuple[annotation], config=_LOSSLESS)
    except PydanticUserError:
        raise TypeError(f"a step cannot return {annotation!r}: JSON cannot hold it") from None


def _encode(value: Any, result_type: TypeAdapter[Any] | None, name: str) -> str:
    try:
        if result_type is None:
            return json.dumps(value, default=_jsonable)
        checked = result_type.validate_python((value,), by_name=True)
        encoded = result_type.dump_json(checked, by_alias=True, round_trip=True).decode()
        if _decode(encoded, result_type) != checked[0] and _MASK in encoded:
            raise ValueError("a SecretStr or SecretBytes in it would come back masked")
    except (TypeError, ValueError) as error:
        raise TypeError(f"the result of step {name!r} cannot be recorded: {error}") from error
    return encoded


def _jsonable(value: Any) -> Any:
    if isinstance(value, (bytes, bytearray)):
        raise TypeError("it holds bytes, so its function needs a return annotation")
    return to_jsonable_python(value)


def _decode(encoded: str, result_type: TypeAdapter[Any] | None) -> Any:
    if result_type is None:
        return json.loads(encoded)
    return result_type.validate_json(encoded, by_name=True)[0]


def _describe(error: Exception) -> dict[str, Any]:
    attributes = {}
    extra = {"errno": error.errno, "strerror": error.strerror} if isinstance(error, OSError) else {}
    for name, value in (vars(error) | extra).items():
        with suppress(TypeError, ValueError):
            attributes[name] = json.loads(json.dumps(value))
    return {
        "classes": [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__],
        "args": json.loads(json.dumps(error.args, default=str, skipkeys=True)),
        "attributes": attributes,
        "text": str(error),
    }


def _rebuild(described: dict[str, Any]) -> Exception:
    """The recorded exception as its own class, or the nearest base that can be made.

    Only classes that are already loaded are used, and no constructor is run.
    """
    for depth, (module, qualified_name) in enumerate(described["classes"]):
        with suppress(KeyError, AttributeError, TypeError):
            kind: Any = functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
            if issubclass(kind, Exception) and (kind is not Exception or not depth):
                error: Exception = kind.__new__(kind)
                error.args = tuple(described["args"] or filter(None, [described["text"]]))
                for name, value in described["attributes"].items():
                    setattr(error, name, value)
                str(error)  # Its __str__ may need an attribute that JSON could not hold.
                return error
    return StepFailed(f"{described['classes'][0][1]}: {described['text']}")
