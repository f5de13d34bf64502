"""What has changed in an object and the data that it holds, as JSON, and making that change again.

Data is dicts, lists, deques, sets, tuples, dataclasses, Pydantic models, namespaces and objects of
the agent's own plain classes. Nothing else is looked into. Only what is new is written out: an
object that was there before is named by its path, so that it stays one object, and its secrets stay
out of the JSON.

A change is a list of [path, edits], one for each object that was edited. The edits are any of:

    set      [key, value] pairs
    delete   keys
    order    all keys, if their order does not follow from the above
    splice   how many items of a sequence stay at its start and its end, and those between

A value is a JSON scalar, or else a list that begins with its kind. Each edit gives the outcome, not
the difference, so it does no harm where code that runs again has already made it.
"""

import dataclasses
import functools
import importlib
import logging
import operator
import sys
from abc import ABC
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, NoReturn

from pydantic import BaseModel

from ..api.outcomes import Failed
from ..api.run import Run
from ..runtime.errors import loaded_class
from ..runtime.values import Codec
from ..runtime.versions import is_in

log = logging.getLogger("a2ad.adapters")

Contents = dict[Any, Any]
"""A shallow copy of an object, by key, index or attribute. A set's members are keys."""

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, deque, tuple)
_SETS = (set, frozenset)
_COLLECTIONS = (dict, *_SEQUENCES, *_SETS)
_CONTAINERS = (*_COLLECTIONS, BaseModel, SimpleNamespace)
_RESOURCE_METHODS = ("close", "aclose", "connect", "__enter__", "__aenter__")
_DEEPEST = 50
_ABSENT = dataclasses.MISSING


@functools.lru_cache(1024)
def _is_data(kind: type, folders: tuple[str, ...]) -> bool:
    if issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind):
        return True
    bases = (base for base in kind.__mro__ if base not in (object, ABC, Generic))
    files = [str(getattr(sys.modules.get(base.__module__), "__file__", "")) for base in bases]
    is_own = all(any(is_in(folder, file) for folder in folders) for file in files)
    return bool(files) and is_own and not _is_resource(kind)


def _is_resource(kind: type) -> bool:
    """A client, a connection or a lock, which each run makes for itself."""
    return issubclass(kind, Run) or any(hasattr(kind, name) for name in _RESOURCE_METHODS)


def _contents(value: Any) -> Contents:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, _SETS):
        return dict.fromkeys(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    state: Any = object.__getstate__(value) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


@dataclasses.dataclass
class Bounds:
    """Which objects are looked into."""

    folders: tuple[str, ...]
    """Those of the agent's own code."""
    shared: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By id, objects that are not the run's own."""

    def is_data(self, value: Any) -> bool:
        kind: type = type(value)
        return _is_data(kind, self.folders)

    def contents(self, value: Any) -> Contents | None:
        return _contents(value) if self.is_data(value) and id(value) not in self.shared else None

    def share(self, values: Iterable[Any]) -> None:
        """These, and what they hold directly."""
        for value in values:
            if (contents := self.contents(value)) is not None:
                self.shared |= zip(map(id, contents.values()), contents.values(), strict=True)
                self.shared[id(value)] = value

    def share_common(self, one: Any, other: Any) -> None:
        """Whatever both of these have at the same path."""
        pairs, seen = [(one, other)], set[int]()
        for one, other in pairs:
            if one is other:
                self.shared[id(one)] = one
            elif type(one) is type(other) and id(one) not in seen:
                seen.add(id(one))
                ones, others = self.contents(one) or {}, self.contents(other) or {}
                pairs += [(v, others.get(k)) for k, v in ones.items() if type(v) not in _SCALARS]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _SCALARS and one == other)


class _Node(NamedTuple):
    value: Any
    """Kept, so that its id is not used again."""
    contents: Contents | None
    parent: "_Node | None"
    key: Any


class Snapshot(dict[int, _Node]):
    """The objects that `root` leads to, by id."""

    def __init__(self, root: Any, bounds: Bounds) -> None:
        self.bounds = bounds
        nodes = [_Node(root, bounds.contents(root), None, None)]
        self[id(root)] = nodes[0]
        for parent in nodes:
            if not parent.contents or _SCALARS.issuperset(map(type, parent.contents.values())):
                continue
            for key, value in parent.contents.items():
                if type(value) not in _SCALARS and id(value) not in self:
                    node = self[id(value)] = _Node(value, bounds.contents(value), parent, key)
                    nodes.append(node)


class Difference:
    """`change` leads from one snapshot of a root to a later one."""

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self.is_complete = True
        """False if something new cannot be stored."""
        self._before, self._after = before, after
        self._numbers: dict[int, int] = {}
        """Of the new objects, by id."""
        self._depth = 0
        self.change: list[Any] = []
        for identity, node in before.items():
            old, new = node.contents, after[identity].contents if identity in after else None
            if old is None or new is None:
                continue
            is_same = all(map(operator.is_, old.values(), new.values())) and [*old] == [*new]
            if not is_same and (edits := self._edits(node.value, old, new)):
                self.change.append([self._path(node), edits])

    def _path(self, node: _Node) -> list[Any]:
        keys = []
        while node.parent:
            keys.append(node.key)
            node = node.parent
        return list(map(self._key, reversed(keys)))

    def _key(self, key: Any) -> Any:
        """Never by its path, which may have this very key in it."""
        return key if type(key) in _SCALARS else self._leaf(key) or self._new(key, _ABSENT, "A key")

    def _edits(self, owner: Any, old: Contents, new: Contents) -> dict[str, Any]:
        if isinstance(owner, _SEQUENCES):
            was, now = list(old.values()), list(new.values())
            start = _count_same(was, now)
            end = _count_same(was[start:][::-1], now[start:][::-1])
            if len(was) != len(now) or isinstance(owner, tuple):
                between = now[start : len(now) - end]
                return {"splice": [start, end, [self._value(each) for each in between]]}
        is_object = not isinstance(owner, _COLLECTIONS)
        pairs = []
        for key, value in new.items():
            if _is_same(previous := old.get(key, _ABSENT), value):
                continue
            if self._is_made_again(owner, key, value):
                self.is_complete = False
                continue
            name = f"{type(owner).__name__}.{key}" if is_object else "An item"
            pairs.append([self._key(key), self._value(value, previous, name)])
        edits = {"set": pairs, "delete": [self._key(key) for key in old if key not in new]}
        if isinstance(owner, dict) and [key for key in old | new if key in new] != list(new):
            edits["order"] = list(map(self._key, new))
        return {kind: each for kind, each in edits.items() if each}

    def _is_made_again(self, owner: Any, key: Any, value: Any) -> bool:
        """Whether it is a resource or a cache, which code makes when it finds none."""
        if id(owner) not in self._before or id(value) in self._before:
            return False
        is_resource = not self._after.bounds.is_data(value) and _is_resource(type(value))
        if isinstance(owner, _COLLECTIONS):
            return is_resource and isinstance(owner, dict)
        return is_resource or isinstance(getattr(type(owner), key, None), functools.cached_property)

    def _value(self, value: Any, previous: Any = _ABSENT, name: str = "An item") -> Any:
        """`previous` is what it replaces, with which it may have much in common."""
        if type(value) is type(previous) is str and previous and value.startswith(previous):
            return ["longer", len(previous), value[len(previous) :]]
        if type(value) in _SCALARS:
            return value
        if leaf := self._leaf(value):
            return leaf
        if id(value) in self._before:
            return ["old", self._path(self._before[id(value)])]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        return self._new(value, previous, name)

    def _leaf(self, value: Any) -> list[Any] | None:
        """Such as a date, bytes or an enum's member."""
        if not self._after.bounds.is_data(value):
            with suppress(Exception):  # A secret, or of a class that Pydantic does not know.
                return ["leaf", _name_of(type(value)), Codec(type(value)).encode(value, "it")]
        return None

    def _new(self, value: Any, previous: Any, name: str) -> list[Any]:
        kind = type(value)
        is_storable = self._after.bounds.is_data(value) and self._depth < _DEEPEST
        if is_storable and (arguments := _arguments(value)) is not None:
            number = self._numbers.setdefault(id(value), len(self._numbers))
            node = self._after.get(id(value))
            new = node.contents if node and node.contents is not None else _contents(value)
            like = self._before.get(id(previous)) if type(previous) is kind else None
            old = like and like.contents
            self._depth += 1
            edits = self._edits(value, old or {}, new)
            self._depth -= 1
            base = self._path(like) if like and old else None
            return ["new", number, _name_of(kind), arguments, base, edits]
        self.is_complete = False
        # A replay keeps one that a hook has made again, if it cannot be the one this replaced.
        made_again = None if type(previous) is kind else _name_of(kind)
        return ["lost", f"{name}, a {kind.__name__},", made_again]


def _count_same(ones: list[Any], others: list[Any]) -> int:
    pairs = enumerate(map(_is_same, ones, others))
    return next((at for at, is_same in pairs if not is_same), min(len(ones), len(others)))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _arguments(value: Any) -> list[Any] | None:
    """What its class needs besides its contents. None if that cannot be stored."""
    if isinstance(value, defaultdict):
        factory = value.default_factory
        return [_name_of(factory)] if isinstance(factory, type) else None
    if isinstance(value, _COLLECTIONS) and getattr(value, "__dict__", None):
        return None
    return [value.maxlen] if isinstance(value, deque) else []


def apply(change: list[Any], root: Any) -> None:
    """Raises if `root` lacks something that the change builds on."""
    reader = _Reader(root)
    # Paths are those from before the change, so all are followed before anything is edited.
    edited = [(owner := reader.at(path), reader.edits(owner, edits)) for path, edits in change]
    for owner, edits in edited:
        _edit(owner, edits)


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._made: dict[int, Any] = {}

    def at(self, path: list[Any]) -> Any:
        found = self._root
        for key in map(self._value, path):
            if (found := _item(found, key)) is _ABSENT:
                raise LookupError(f"there is nothing at {path}")
        return found

    def edits(self, owner: Any, written: dict[str, Any]) -> dict[str, Any]:
        edits: dict[str, Any] = {}
        if "splice" in written:
            start, end, items = written["splice"]
            edits["splice"] = start, end, list(map(self._value, items))
        edits["set"] = [
            (key := self._value(written_key), self._value(value, _item(owner, key)))
            for written_key, value in written.get("set", ())
        ]
        return edits | {k: list(map(self._value, written.get(k, ()))) for k in ("delete", "order")}

    def _value(self, written: Any, previous: Any = _ABSENT) -> Any:
        match written:
            case ["old", path]:
                return self.at(path)
            case ["again", number]:
                return self._made[number]
            case ["longer", length, added]:
                if len(previous) < length:
                    raise LookupError("a text is shorter than it was")
                return previous[:length] + added
            case ["leaf", name, encoded]:
                return Codec(_class_named(name)).decode(encoded)
            case ["new", number, name, arguments, base, edits]:
                old = {} if base is None else _contents(self.at(base))
                return self._new(number, _class_named(name), arguments, old, edits)
            case ["lost", what, made_again]:
                return previous if _name_of(type(previous)) == made_again else _Lost(what)
        return written

    def _new(
        self, number: int, kind: Any, arguments: list[Any], old: Contents, edits: dict[str, Any]
    ) -> Any:
        """No constructor of the user's is run: it has had its effect on the contents."""
        if immutable := next((b for b in (tuple, frozenset) if issubclass(kind, b)), None):
            items = list(old.values()) if immutable is tuple else set(old)
            _edit(items, self.edits(items, edits))
            self._made[number] = immutable.__new__(kind, items)
            return self._made[number]
        made = (kind if issubclass(kind, _CONTAINERS) else object).__new__(kind)
        self._made[number] = made
        if isinstance(made, defaultdict):
            made.default_factory = _class_named(*arguments)
        elif isinstance(made, deque):
            deque.__init__(made, (), *arguments)
        if isinstance(made, list | deque):
            made.extend(old.values())
        else:
            _edit(made, {"set": old.items()})
        _edit(made, self.edits(made, edits))
        return made


def _item(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict):
        return owner.get(key, _ABSENT)
    if isinstance(owner, _SEQUENCES):
        return owner[key] if key < len(owner) else _ABSENT
    return _ABSENT if isinstance(owner, _SETS) else getattr(owner, key, _ABSENT)


def _edit(owner: Any, edits: dict[str, Any]) -> None:
    if "splice" in edits:
        start, end, between = edits["splice"]
        if start + end > len(owner):
            raise LookupError("a list is shorter than it was")
        last = [owner.pop() for _ in range(len(owner) - start)][:end]
        owner.extend([*between, *reversed(last)])
    put: Callable[[Any, Any, Any], object] = operator.setitem
    drop: Callable[[Any, Any], object] = operator.delitem
    if isinstance(owner, set):
        put, drop = lambda members, key, _: members.add(key), set.discard
    elif not isinstance(owner, _COLLECTIONS):
        put, drop = object.__setattr__, object.__delattr__
    for key in edits.get("delete", ()):
        with suppress(KeyError, AttributeError):
            drop(owner, key)
    for key, value in edits["set"]:
        put(owner, key, value)
    for key in edits.get("order", ()):
        owner[key] = owner.pop(key)


def _class_named(name: str) -> Any:
    module, _, qualified_name = name.partition(":")
    importlib.import_module(module)  # A tool that does not run again may have imported it.
    if (kind := loaded_class(module, qualified_name, object)) is None:
        raise LookupError(f"there is no class {name}")
    return kind


class _Lost:
    """Stands in for a value that could not be stored. The task fails if it is used."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        why = f"{self._what} was set by a tool and cannot be stored, so it is gone after a replay"
        log.error("%s", why)
        raise Failed("The agent could not resume this task") from LookupError(why)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __len__ = __repr__ = _fail
