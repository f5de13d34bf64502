"""Reshaping JSON that may be malformed. What has the wrong type is left for the codec to name."""

from collections.abc import Callable
from functools import wraps
from typing import Any

Json = dict[str, Any]
Reshape = Callable[[Any], Any]


def on_objects(reshape: Callable[[Json], Any]) -> Reshape:
    @wraps(reshape)
    def guarded(source: Any) -> Any:
        return reshape(source) if isinstance(source, dict) else source

    return guarded


def each(reshape: Reshape) -> Reshape:
    return lambda items: [reshape(item) for item in items] if isinstance(items, list) else items


def changed(source: Json, **reshapes: Reshape) -> Json:
    """A copy of `source` with the named members, where present, reshaped."""
    result = source.copy()
    for key, reshape in reshapes.items():
        if key in result:
            result[key] = reshape(result[key])
    return result


def renamed(source: Json, **new_names: str) -> Json:
    return {new_names.get(key, key): value for key, value in source.items()}


def camel_case(source: Json) -> Json:
    """For the members that a translation looks up itself; the codec reads both spellings."""
    return {_camel(key) if "_" in key else key: value for key, value in source.items()}


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))
