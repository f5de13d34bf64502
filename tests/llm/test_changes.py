"""A change to data, made again on a copy from its JSON."""

import copy
import enum
import functools
import json
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import pytest
from pydantic import BaseModel, PrivateAttr, SecretStr

from a2ad import Failed
from a2ad.service.adapters.changes import Bounds, Difference, Snapshot, apply

T = TypeVar("T")
BOUNDS = Bounds((str(Path(__file__).parent),))


class Size(enum.Enum):
    SMALL = 1


class Point(NamedTuple):
    x: Any


class Page(BaseModel, Generic[T], extra="allow"):
    item: T | None = None
    _seen: int = PrivateAttr(0)


@dataclass(frozen=True, slots=True)
class Login:
    key: Any = "plain-secret"
    tries: int = 0


class Plain:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return vars(self) == vars(other)


@dataclass
class State:
    value: Any = None
    items: list = field(default_factory=list)

    @functools.cached_property
    def cache(self):
        return object()


def replayed(make, change):
    """What `change` makes of `make()`, the same by way of its JSON, and that JSON."""
    live, again = make(), make()
    before = Snapshot(live, BOUNDS)
    change(live)
    text = json.dumps(Difference(before, Snapshot(live, BOUNDS)).change)
    apply(json.loads(text), again)
    return live, again, text


VALUES = [
    *(True, 2**70, 1.0, "\ud800", b"\xff", date(2030, 1, 2), Decimal("1.10"), Size.SMALL),
    *((1, [2]), Point(1), {1}, frozenset({(1, 2)}), {(1, Size.SMALL): 2}, deque([1], 3)),
    *(Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), SimpleNamespace(a=1)),
    *(Page[int](item=1, more=2), Page(), Login(), Plain([1]), State(State()), [], ()),
]


def test_values_come_back_as_they_were():
    for old in [1, *VALUES]:
        for new in VALUES:
            make = functools.partial(copy.deepcopy, State(old))
            live, again, _ = replayed(make, lambda s, new=new: setattr(s, "value", new))
            assert (again, type(again.value)) == (live, type(new))
            assert getattr(again.value, "maxlen", 3) == 3
            assert getattr(again.value, "default_factory", list) is list


def shape(root):
    """Its scalars in their order, and which of its containers are one object."""
    nodes = Snapshot(root, BOUNDS)
    numbers = {identity: [at] for at, identity in enumerate(nodes)}
    return [
        (type(node.value), [(k, numbers.get(id(v), repr(v))) for k, v in node.contents.items()])
        for node in nodes.values()
    ]


def edit_at_random(root, choose):
    nodes = [node.value for node in Snapshot(root, BOUNDS).values()]
    for _ in range(choose(range(1, 6))):
        owner, key = choose(nodes), choose("abc")
        value = choose([0, 1, True, "a", "ab", [], {}, deque(), Plain(1), copy.copy(choose(nodes))])
        value = choose([value, value, choose(nodes)])
        nodes += [value] * BOUNDS.is_data(value)
        if isinstance(owner, list | deque):
            if owner and choose([0, 1]):
                del owner[choose(range(len(owner)))]
            if choose([0, 1, 1]):
                owner.insert(choose(range(len(owner) + 1)), value)
        else:
            fields = owner if isinstance(owner, dict) else vars(owner)
            if isinstance(owner, dict) and choose([0, 1]):
                fields.pop(choose("abc"), None)
            fields[key if isinstance(owner, dict) else "value"] = value


def test_random_edits_keep_order_aliases_and_cycles():
    for seed in range(60):
        live, again, choose = {}, {}, random.Random(seed).choice
        for _ in range(15):
            before = Snapshot(live, BOUNDS)
            edit_at_random(live, choose)
            apply(json.loads(json.dumps(Difference(before, Snapshot(live, BOUNDS)).change)), again)
            assert shape(again) == shape(live), seed


def test_models_and_sets_are_edited_in_place():
    def change(state):
        state.value.item, state.value._seen, state.value.more = 1, 2, 3
        state.items[0] ^= {1, 3}

    live, again, _ = replayed(lambda: State(Page(), [{1, 2}]), change)
    assert (again, again.value.model_fields_set) == (live, {"item", "more"})


@pytest.mark.parametrize("key", ["plain-secret", SecretStr("plain-secret")])
def test_what_did_not_change_is_not_written(key):
    def change(state):
        state.items.append(state.value)
        state.value = replace(state.value, tries=1)

    live, again, text = replayed(lambda: State(Login(key)), change)
    assert (again, "secret" in text) == (live, False)


@pytest.mark.parametrize(
    "grow",
    [
        lambda state: state.items.append("new"),
        lambda state: state.items.insert(0, "new"),
        lambda state: setattr(state, "items", [*state.items, "new"]),
        lambda state: state.value.update(text=state.value["text"] + "new"),
        lambda state: state.value.update(row=(*state.value["row"], "new")),
        lambda state: setattr(state, "value", state.value | {"new": 1}),
    ],
)
def test_only_what_is_added_is_written(grow):
    def make():
        large = {"text": "old" * 500, "row": tuple(range(500))} | dict.fromkeys(range(500))
        return State(large, [{"old": at} for at in range(500)])

    live, again, text = replayed(make, grow)
    assert (again, len(text) < 200) == (live, True)


def test_resources_and_caches_are_left_alone():
    def change(state):
        state.value = state.cache and threading.Lock()

    assert replayed(State, change)[1:] == (State(), "[]")


@pytest.mark.parametrize("value", [SecretStr("plain-secret"), object(), iter([1]), len])
def test_what_cannot_be_stored_fails_the_task_that_uses_it(value):
    _, again, text = replayed(State, lambda state: setattr(state, "value", value))
    assert "plain-secret" not in text
    for use in (str, bool, list, lambda lost: lost.get_secret_value()):
        with pytest.raises(Failed) as raised:
            use(again.value)
        assert "State.value" in str(raised.value.__cause__)


def test_what_cannot_be_stored_stays_if_other_code_has_made_it_again():
    *_, text = replayed(State, lambda state: setattr(state, "value", SecretStr("one")))
    apply(json.loads(text), again := State(SecretStr("one")))
    assert again.value.get_secret_value() == "one"
