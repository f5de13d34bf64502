"""A change to data, made again on a copy from its JSON."""

import copy
import enum
import functools
import io
import json
import random
import threading
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from contextlib import ExitStack
from dataclasses import dataclass, field, make_dataclass, replace
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, create_model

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
    Path("report.pdf"),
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
        lambda state: state.value.update({7: state.value.pop(7)}),
        lambda state: setattr(state, "items", [*state.items[1:], "new"]),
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
    uses = [str, bool, list, float, next, lambda lost: lost.get_secret_value()]
    uses += [lambda lost: 1 + lost, lambda lost: lost < 1, lambda lost: setattr(lost, "a", 1)]
    for use in (*uses, ExitStack().enter_context):
        with pytest.raises(Failed) as raised:
            use(again.value)
        assert "State.value" in str(raised.value.__cause__)


def test_what_cannot_be_stored_stays_if_other_code_has_made_it_again():
    *_, text = replayed(State, lambda state: setattr(state, "value", SecretStr("one")))
    apply(json.loads(text), again := State(SecretStr("one")))
    assert again.value.get_secret_value() == "one"


def test_a_time_keeps_its_zone():
    noon = datetime(2030, 1, 2, 12, tzinfo=ZoneInfo("Europe/Paris"))
    _, again, _ = replayed(State, lambda state: setattr(state, "value", noon))
    assert (again.value, again.value.tzinfo) == (noon, noon.tzinfo)


class Priced(Protocol):
    def price(self): ...


class Product(Plain, Priced):
    pass


class Shelf(UserDict):
    pass


class Ticket(Plain):
    def close(self):
        self.value = "closed"


class Wrapper(Plain):
    def __getattr__(self, name):
        return getattr(self.value, name)


@pytest.mark.parametrize("kind", [Product, Shelf, Ticket, Wrapper])
def test_own_classes_are_data(kind):
    def change(state):
        state.value.value = 2
        state.items.append(kind({"a": 1}))

    live, again, _ = replayed(lambda: State(kind({})), change)
    assert (again, again.value.value) == (live, 2)


class Api:
    token = connection = None

    def connect(self):
        self.token, self.connection = "plain-secret", io.BytesIO()


@dataclass
class Session:
    token: Any = None

    async def aclose(self):
        pass


def test_own_clients_are_left_alone():
    def make():
        return State(items=[Api(), Session()])

    def change(state):
        state.value = Api()
        state.value.connect()
        state.items[0].connect()
        state.items[1].token = "plain-secret"

    assert replayed(make, change)[2] == "[]"


def test_the_root_is_never_taken_for_a_client():
    class Own(Plain):
        async def aclose(self):
            pass

    assert replayed(lambda: Own(1), lambda own: setattr(own, "value", 2))[1].value == 2


def test_a_client_that_was_replaced_is_not_used_again():
    _, again, _ = replayed(lambda: State(io.BytesIO()), lambda s: setattr(s, "value", io.BytesIO()))
    with pytest.raises(Failed):
        again.value.write(b"for the other one")


def test_a_cache_is_left_alone_once_it_is_filled():
    class Own:
        seen = functools.cached_property(lambda _: [])

    apply(json.loads(replayed(Own, lambda own: own.seen.append(1))[2]), again := Own())
    live = Own()
    live.seen.append(1)
    before = Snapshot(live, BOUNDS)
    live.seen.append(2)
    apply(Difference(before, Snapshot(live, BOUNDS)).change, again)
    assert again.seen == []


class Seat:
    """Equal only to itself."""


def test_keys_that_are_equal_only_to_themselves():
    def make():
        seats = [Seat(), Seat()]
        return SimpleNamespace(seats=seats, taken={seats[0]}, names={seats[0]: []})

    def change(hall):
        hall.seats.append(Seat())
        hall.taken ^= set(hall.seats)
        hall.names[hall.seats[0]].append("Ada")

    _, again, _ = replayed(make, change)
    assert (again.taken, again.names) == (set(again.seats[1:]), {again.seats[0]: ["Ada"]})


@pytest.mark.parametrize("make", [lambda: {Seat(): 1}, lambda: {(seat := Seat()): seat}])
def test_such_a_key_does_not_fit_if_nothing_else_leads_to_it(make):
    with pytest.raises(Failed):
        replayed(make, dict.clear)


@pytest.mark.parametrize("is_made_already", [False, True])
@pytest.mark.parametrize("add", [deque.append, deque.appendleft])
def test_a_window_that_moves_is_not_written_again(add, is_made_already):
    def make():
        return deque(map(str, range(500)), 500)

    live, _, text = replayed(make, lambda window: add(window, "new"))
    apply(json.loads(text), again := live.copy() if is_made_already else make())
    assert (again, len(text) < 200) == (live, True)


def test_a_window_that_a_hook_has_moved_part_of_the_way():
    def make():
        return deque("abcbdbeb", 8)

    live, _, text = replayed(make, lambda window: window.extend("hb"))
    (again := make()).append("h")
    apply(json.loads(text), again)
    assert again == live


def test_random_edits_of_long_lists():
    for seed in range(300):
        draw = random.Random(seed).randrange
        kind, items = (list, deque, tuple)[seed % 3], [draw(1 + seed) for _ in range(60)]
        edited = items[draw(9) : 60 - draw(9)]
        for _ in range(draw(4)):
            edited.insert(draw(70), -1)

        def change(state, kind=kind, edited=edited, in_place=seed % 2):
            if in_place and kind is not tuple:
                state.value.clear()
                state.value.extend(edited)
            else:
                state.value = kind(edited)

        live, again, _ = replayed(functools.partial(copy.deepcopy, State(kind(items))), change)
        assert again == live, seed


@pytest.mark.parametrize("is_model", [False, True])
def test_a_field_that_a_deploy_adds_gets_its_default(is_model, monkeypatch):
    def deploy(**fields):
        if is_model:
            fields = {name: (list, Field(default_factory=list)) for name in fields}
            kind = create_model("Item", **fields)
        else:
            fields = [(name, list, field(default_factory=list)) for name in fields]
            kind = make_dataclass("Item", fields)
        kind.__module__ = __name__
        monkeypatch.setitem(globals(), "Item", kind)
        return kind

    old = deploy(sizes=list)
    *_, text = replayed(list, lambda items: items.append(old(sizes=[1])))
    new = deploy(sizes=list, tags=list)
    apply(json.loads(text), again := [])
    assert again == [new(sizes=[1])]


def test_a_generic_model_comes_back_in_a_process_that_has_not_filled_in_its_type():
    *_, text = replayed(list, lambda items: items.append(Page[int](item=1)))
    assert "Page[int]" in text
    apply(json.loads(text.replace("Page[int]", "Page[float]")), again := [])
    assert again == [Page[float](item=1)]
