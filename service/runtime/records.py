"""The recorded operations of one scope, and which of them a run has called for. No I/O."""

import hashlib
from collections import Counter, defaultdict, deque

from ..store.payloads import Operation
from ..store.payloads import OperationState as State
from . import format1

QUESTION, DEADLINE = "ask", "deadline"

SKIPPED = "skipped"
"""In an operation's data: a run need not call for it. If one does, the record still stands."""
BY_NAME, FREELY = "by name", "freely"
"""Its values: whether a new call of the same name is still taken for a replay gone wrong."""
_RETIRED = "retired"


def retire(operation: Operation) -> None:
    """It stays on record, so its key stays taken. No call will match it, and none needs to."""
    operation.arguments = _RETIRED
    operation.data[SKIPPED] = FREELY


class Records:
    def __init__(self, root: str, scope: str, by_key: dict[str, Operation]) -> None:
        """Keys derive from `root`: the task's id, or that of the task which it resumes."""
        self.by_key = by_key
        self._scope = scope
        self._root = scope or root
        self._occurrences: Counter[tuple[str, object]] = Counter()
        records = sorted(by_key.values(), key=lambda each: each.data.get("occurrence", 0))
        calls = [each for each in records if each.state is not State.NOTED]
        self._unclaimed = {each.key: each for each in calls}
        self._by_call: defaultdict[tuple[str, str, str], deque[Operation]] = defaultdict(deque)
        self._by_name: defaultdict[tuple[str, str], deque[Operation]] = defaultdict(deque)
        self._has_format_1 = False
        for each in calls:
            is_old = format1.is_unmatched(each)
            self._has_format_1 |= is_old
            self._by_call[each.kind, "" if is_old else each.name, each.arguments].append(each)
            self._by_name[each.kind, each.name].append(each)
        required = [each for each in records if SKIPPED not in each.data]
        self.outcomes = sorted((each for each in required if each.settled_order), key=_order)
        """Those that a replay must be handed."""
        self.last_order = max(map(_order, records), default=0)
        self.surely_seen = max((each.opened_after for each in required), default=0)
        """The last outcome that an earlier run is known to have acted on."""
        self._expected = [each for each in required if each.state is not State.NOTED]
        self._expected.sort(key=lambda each: each.opened_after)
        self._expected.reverse()

    def next_key(self, kind: str, name: object) -> tuple[str, int]:
        """The key of the next occurrence of this name, and its number."""
        occurrence = self._occurrences[kind, name]
        self._occurrences[kind, name] = occurrence + 1
        digest = hashlib.sha256(ascii(((self._root, kind, name), occurrence)).encode()).hexdigest()
        return f"{'in' if self._scope else 'top'}.{kind}.{digest[:32]}", occurrence

    def claim(
        self, kind: str, name: object, shown: str, arguments: str, old: format1.Call | None
    ) -> Operation:
        """A call's record, by name and arguments and then by occurrence, or else a new one."""
        operation = self._unclaimed_call(kind, shown, arguments)
        if not operation and old and self._has_format_1:
            operation = self._unclaimed_call(kind, "", format1.arguments(self._root, kind, *old))
        while not operation:
            key, occurrence = self.next_key(kind, name)
            if key not in self.by_key:
                operation = self.by_key[key] = Operation(key, self._scope, kind, shown)
                operation.data["occurrence"] = occurrence
            elif key in self._unclaimed and format1.is_unmatched(self.by_key[key]):
                operation = self.by_key[key]
        operation.name, operation.arguments = shown, arguments
        self._unclaimed.pop(operation.key, None)
        return operation

    def _unclaimed_call(self, kind: str, name: str, arguments: str) -> Operation | None:
        alike = self._by_call.get((kind, name, arguments))
        while alike:
            if (operation := alike.popleft()).key in self._unclaimed:
                return operation
        return None

    def first_missed(self) -> Operation | None:
        """The earliest call that the replay must make, and has not."""
        expected = self._expected
        while expected and expected[-1].key not in self._unclaimed:
            expected.pop()
        return expected[-1] if expected else None

    def missed(self) -> list[Operation]:
        return [each for each in reversed(self._expected) if each.key in self._unclaimed]

    def expect_no_more(self) -> None:
        self._expected = []

    def conflict_with(self, new: Operation) -> str:
        """Why this new call may be a recorded one whose arguments have changed; else empty."""
        namesakes = self._by_name.get((new.kind, new.name))
        while namesakes:
            each = namesakes[0]
            if each.key in self._unclaimed and each.data.get(SKIPPED) != FREELY:
                differing = set(new.arguments.split()) ^ set(each.arguments.split())
                names = ", ".join(sorted({one.rpartition("=")[0] for one in differing}))
                how = "with other arguments than it was recorded with"
                return f"The replay calls {new} {how}: {names}"
            namesakes.popleft()
        return ""

    def add_deadline(self, order: int, which: dict[str, object]) -> Operation:
        """That a timeout has fired."""
        key, _ = self.next_key(DEADLINE, order)
        fired = self.by_key[key] = Operation(key, self._scope, DEADLINE, "", state=State.NOTED)
        fired.settled_order, fired.data = order, which
        return fired

    def deadlines_around(self, operation: Operation) -> list[Operation]:
        fired = (e for e in self.by_key.values() if e.kind == DEADLINE and e.arguments != _RETIRED)
        return sorted(
            (each for each in fired if each.data.get("around") == operation.key), key=_order
        )


def _order(operation: Operation) -> int:
    return operation.settled_order
