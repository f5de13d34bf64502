"""What has changed in an object and the data that it holds, as JSON, and making that change again.

Data is dicts, lists, deques, sets, tuples, dataclasses, Pydantic models, namespaces and objects of
the agent's own plain classes. Nothing else is looked into. Only what is new is written out: an
object that was there before is named by its path, so that it stays one object, and its secrets stay
out of the JSON.

A change is a list of [path, edits], one for each object that was edited. The edits are any of:

    set      [key, value] pairs
    delete   keys
    order    keys that move to the end, in turn
    splice   how many items of a sequence stay at its start and its end, and those between
    shift    where a run of items began that has moved, its length and digest, and those around it

A value is a JSON scalar, or else a list that begins with its kind. Each edit gives the outcome, not
the difference, so it does no harm where code that runs again has already made it.
"""

import dataclasses
import functools
import importlib
import inspect
import logging
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from ..api.outcomes import Failed
from ..api.run import Run
from ..runtime.errors import loaded_class
from ..runtime.values import Codec, digest
from ..runtime.versions import is_in

log = logging.getLogger("a2ad.adapters")

Contents = dict[Any, Any]
"""A shallow copy of an object, by key, index or attribute. A set's members are keys."""

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, deque, tuple)
_SETS = (set, frozenset)
_COLLECTIONS = (dict, *_SEQUENCES, *_SETS)
_CONTAINERS = (*_COLLECTIONS, BaseModel, SimpleNamespace)
_PLAIN_MODULES = ("abc", "collections", "collections.abc", "typing", "typing_extensions")
"""Their classes may be bases of a plain class."""
_CLIENT_METHODS = ("aclose", "__enter__", "__aenter__")
_CONNECTION_METHODS = ("aclose", "close", "connect")
_DEEPEST = 50
_MOST_COMPARED = 16
"""Of a run of items that has moved: how many places are tried, and how many items identify it."""
_ABSENT = dataclasses.MISSING


@functools.lru_cache(1024)
def _is_data(kind: type, folders: tuple[str, ...]) -> bool:
    if issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind):
        return True
    names = [base.__module__ for base in kind.__mro__[:-1] if base.__module__ not in _PLAIN_MODULES]
    return bool(names) and all(is_own(name, folders) for name in names)


@functools.cache
def is_own(module: str, folders: tuple[str, ...]) -> bool:
    # Not by `getattr`, which would load a lazy module.
    file = inspect.getattr_static(sys.modules.get(module), "__file__", None)
    return isinstance(file, str) and any(is_in(folder, file) for folder in folders)


@functools.lru_cache(1024)
def _has_any(kind: Any, methods: tuple[str, ...]) -> bool:
    return any(hasattr(kind, name) for name in methods)


def _is_cache(owner: Any, key: Any) -> bool:
    return not isinstance(owner, _COLLECTIONS) and isinstance(
        getattr(type(owner), key, None), functools.cached_property
    )


def _contents(value: Any) -> Contents:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, _SETS):
        return dict.fromkeys(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    state: Any = object.__getstate__(value) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


def held_by(value: Any) -> Iterable[Any]:
    return tuple(value if isinstance(value, _SEQUENCES) else _contents(value).values())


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

    def is_client(self, value: Any, depth: int = 3) -> bool:
        """Or a connection or a lock: something that each run makes for itself."""
        kind: Any = type(value)
        if issubclass(kind, Run) or _has_any(kind, _CLIENT_METHODS):
            return True
        if not (depth and _has_any(kind, _CONNECTION_METHODS)):
            return False
        # A ticket has a `close` too, but holds no connection.
        return not self.is_data(value) or any(
            _has_any(cast(Any, type(held)), _CONNECTION_METHODS) and self.is_client(held, depth - 1)
            for held in held_by(value)
        )

    def contents(self, value: Any, *, is_root: bool = False) -> Contents | None:
        """A root may well close the clients that it holds, and is data all the same."""
        if not self.is_data(value) or id(value) in self.shared:
            return None
        return None if not is_root and self.is_client(value) else _contents(value)

    def share_common(self, one: Any, other: Any) -> None:
        """Whatever both of these have at the same path."""
        pairs, seen = [(one, other)], set[int]()
        for one, other in pairs:
            if one is other:
                self.shared[id(one)] = one
            elif type(one) is type(other) and id(one) not in seen:
                seen.add(id(one))
                ones, others = (
                    self.contents(v, is_root=len(seen) == 1) or {} for v in (one, other)
                )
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

    def __init__(
        self, root: Any, bounds: Bounds, is_shared: Callable[[Any], bool] | None = None
    ) -> None:
        """`is_shared` finds more for the bounds to leave out."""
        self.bounds = bounds
        nodes: list[_Node] = []

        def add(value: Any, parent: _Node | None, key: Any) -> None:
            if is_shared and bounds.is_data(value) and is_shared(value):
                bounds.shared[id(value)] = value
            contents = bounds.contents(value, is_root=parent is None)
            node = self[id(value)] = _Node(value, contents, parent, key)
            nodes.append(node)

        add(root, None, None)
        for parent in nodes:
            if not parent.contents or _SCALARS.issuperset(map(type, parent.contents.values())):
                continue
            for key, value in parent.contents.items():
                if type(value) in _SCALARS or id(value) in self or _is_cache(parent.value, key):
                    continue
                add(value, parent, key)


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
        return list(map(self._key, _keys_to(node)))

    def _key(self, key: Any, *, is_new: bool = False) -> Any:
        """By its value, since its path may have this very key in it."""
        if type(key) in _SCALARS:
            return key
        if not _is_compared_by_id(key):
            return self._leaf(key) or self._new(key, _ABSENT, "A key")
        # A copy would be another key.
        node = self._before.get(id(key))
        can_be_named = not any(map(_is_compared_by_id, _keys_to(node))) if node else is_new
        if can_be_named:
            return self._value(key, name="A key")
        return self._leaf(key) or self._lost(key, _ABSENT, "A key")

    def _edits(self, owner: Any, old: Contents, new: Contents) -> dict[str, Any]:
        if isinstance(owner, _SEQUENCES):
            was, now = list(old.values()), list(new.values())
            start = _count_same(was, now)
            end = _count_same(was[start:][::-1], now[start:][::-1])
            source, target, length = _middle_run(was, now)
            if source != target and length > start + end:
                around = [list(map(self._value, v)) for v in (now[:target], now[target + length :])]
                return {"shift": [source, length, _digest_of_run(was, source, length), *around]}
            if len(was) != len(now) or isinstance(owner, tuple):
                between = now[start : len(now) - end]
                return {"splice": [start, end, [self._value(each) for each in between]]}
        is_object = not isinstance(owner, _COLLECTIONS)
        pairs = []
        for key, value in new.items():
            if _is_same(previous := old.get(key, _ABSENT), value):
                continue
            if self._is_made_again(owner, key, value, previous):
                self.is_complete = False
                continue
            name = f"{type(owner).__name__}.{key}" if is_object else "An item"
            pairs.append(
                [self._key(key, is_new=key not in old), self._value(value, previous, name)]
            )
        edits = {"set": pairs, "delete": [self._key(key) for key in old if key not in new]}
        if isinstance(owner, dict):
            # Each `in` consumes the iterator, so the keys that are found are in order already.
            unmoved = iter(old | new)
            moved = dropwhile(lambda key: key in unmoved, new)
            edits["order"] = [self._key(key, is_new=key not in old) for key in moved]
        return {kind: each for kind, each in edits.items() if each}

    def _is_made_again(self, owner: Any, key: Any, value: Any, previous: Any) -> bool:
        """Whether it is a client or a cache, which code makes when it finds none."""
        if id(owner) not in self._before:
            return False
        return _is_cache(owner, key) or (
            (previous is None or previous is _ABSENT)
            and id(value) not in self._before
            and self._after.bounds.is_client(value)
            and not self._leaf(value)  # Such as a Path, which has an `__enter__`.
        )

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
        if type(value) is datetime and (zone := getattr(value.tzinfo, "key", None)):
            return ["zoned", value.isoformat(), zone]
        if not self._after.bounds.is_data(value):
            with suppress(Exception):  # A secret, or of a class that Pydantic does not know.
                return ["leaf", _name_of(type(value)), Codec(type(value)).encode(value, "it")]
        return None

    def _new(self, value: Any, previous: Any, name: str) -> list[Any]:
        kind, bounds = type(value), self._after.bounds
        is_storable = bounds.is_data(value) and not bounds.is_client(value)
        if is_storable and self._depth < _DEEPEST and (arguments := _arguments(value)) is not None:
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
        return self._lost(value, previous, name)

    def _lost(self, value: Any, previous: Any, name: str) -> list[Any]:
        kind = type(value)
        self.is_complete = False
        # A replay keeps one that a hook has made again, if it cannot be the one this replaced.
        made_again = None if type(previous) is kind else _name_of(kind)
        return ["lost", f"{name}, a {kind.__name__},", made_again]


def _keys_to(node: _Node) -> list[Any]:
    keys = []
    while node.parent:
        keys.append(node.key)
        node = node.parent
    return keys[::-1]


def _is_compared_by_id(value: Any) -> bool:
    kind: Any = type(value)
    return value is not None and kind.__hash__ is object.__hash__


def _middle_run(was: list[Any], now: list[Any]) -> tuple[int, int, int]:
    """Of the items that stay with the middle one: where they began, and begin, and their number."""
    middle, runs = len(was) // 2, [(0, 0, 0)]
    places = [at for at, item in enumerate(now) if was and _is_same(item, was[middle])]
    for at in sorted(places, key=lambda at: abs(at - middle))[:_MOST_COMPARED]:
        back = _count_same(was[:middle][::-1], now[:at][::-1])
        runs.append((middle - back, at - back, back + _count_same(was[middle:], now[at:])))
    return max(runs, key=operator.itemgetter(2))


def _digest_of_run(items: list[Any], start: int, length: int) -> str:
    first = items[start : start + min(length, _MOST_COMPARED)]
    return digest([item if type(item) in _SCALARS else None for item in first])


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


def apply(change: list[Any], root: Any) -> list[Any]:
    """Returns the new objects. Raises if `root` lacks something that the change builds on."""
    reader = _Reader(root)
    # Paths are those from before the change, so all are followed before anything is edited.
    edited = [(owner := reader.at(path), reader.edits(owner, edits)) for path, edits in change]
    for owner, edits in edited:
        _edit(owner, edits)
    return list(reader.made.values())


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        self.made: dict[int, Any] = {}
        self._class_named = functools.cache(_class_named)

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
        if "shift" in written:
            *run, head, tail = written["shift"]
            items = [*map(self._value, head), *_run_in(list(owner), *run), *map(self._value, tail)]
            edits["splice"] = 0, 0, items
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
                return self.made[number]
            case ["longer", length, added]:
                if len(previous) < length:
                    raise LookupError("a text is shorter than it was")
                return previous[:length] + added
            case ["zoned", time, zone]:
                return datetime.fromisoformat(time).astimezone(ZoneInfo(zone))
            case ["leaf", name, encoded]:
                return Codec(self._class_named(name)).decode(encoded)
            case ["new", number, name, arguments, base, edits]:
                old = {} if base is None else _contents(self.at(base))
                return self._new(number, self._class_named(name), arguments, old, edits)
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
            self.made[number] = immutable.__new__(kind, items)
            return self.made[number]
        made = (kind if issubclass(kind, _CONTAINERS) else object).__new__(kind)
        self.made[number] = made
        if isinstance(made, defaultdict):
            made.default_factory = _class_named(*arguments)
        elif isinstance(made, deque):
            deque.__init__(made, (), *arguments)
        if isinstance(made, list | deque):
            made.extend(old.values())
        else:
            _edit(made, {"set": old.items()})
        _edit(made, self.edits(made, edits))
        _add_defaults(made)
        return made


def _run_in(items: list[Any], start: int, length: int, expected: str) -> list[Any]:
    """It is not at its `start` if code that runs again has already moved it."""
    starts = sorted(range(len(items) - length + 1), key=lambda at: abs(at - start))
    start = next((at for at in starts if _digest_of_run(items, at, length) == expected), start)
    if start + length > len(items):
        raise LookupError("a list is shorter than it was")
    return items[start : start + length]


def _add_defaults(made: Any) -> None:
    """For fields that a deploy has added to its class."""
    if isinstance(made, BaseModel):
        for name, info in type(made).model_fields.items():
            if name not in (fields := vars(made)) and not info.is_required():
                fields[name] = info.get_default(call_default_factory=True, validated_data=fields)
    elif dataclasses.is_dataclass(made):
        for field in dataclasses.fields(made):
            if not hasattr(made, field.name):
                make = field.default_factory
                if (default := field.default if make is _ABSENT else make()) is not _ABSENT:
                    object.__setattr__(made, field.name, default)


def _item(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict):
        return owner.get(key, _ABSENT)
    if isinstance(owner, _SEQUENCES):
        return owner[key] if key < len(owner) else _ABSENT
    if not (isinstance(owner, _SETS) or _is_cache(owner, key)):
        # Its own `__getattr__` may need fields that are yet to come.
        with suppress(AttributeError):
            return object.__getattribute__(owner, key)
    return _ABSENT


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
        with suppress(KeyError):  # That of a client.
            owner[key] = owner.pop(key)


def _class_named(name: str) -> Any:
    module, _, qualified_name = name.partition(":")
    importlib.import_module(module)  # A tool that does not run again may have imported it.
    # Pydantic makes `Page[int]` on first use, which may be in such a tool. `Page` has its fields.
    for candidate in (qualified_name, qualified_name.partition("[")[0]):
        if (kind := loaded_class(module, candidate, object)) is not None:
            return kind
    raise LookupError(f"there is no class {name}")


class _Lost:
    """Stands in for a value that could not be stored. The task fails if it is used."""

    _what: str

    def __init__(self, what: str) -> None:
        vars(self)["_what"] = what

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        why = f"{self._what} was set by a tool and cannot be stored, so it is gone after a replay"
        log.error("%s", why)
        raise Failed("The agent could not resume this task") from LookupError(why)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()


# Any other error might be shown to the model as a failed tool. Operators bypass `__getattr__`.
_OPERATORS = "add and floordiv matmul mod mul or pow sub truediv xor"
_USES = (
    "abs aenter aexit aiter anext await bool call delitem enter eq exit float fspath ge getitem gt "
    "hash index iter le len lt neg next repr round setattr setitem"
)
for _name in f"{_USES} {_OPERATORS} r{_OPERATORS.replace(' ', ' r')}".split():
    setattr(_Lost, f"__{_name}__", _Lost._fail)
