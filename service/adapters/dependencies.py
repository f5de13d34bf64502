"""Keeps what a framework's tools change in their dependencies, and makes it so again on a replay.

When a tool ends, whatever has changed since the last such note goes into its step's record, also if
it raised or was cancelled. Tools that run at once share one series of notes, since a change cannot
be traced to one of them. A replay applies each note before the first outcome that followed it.
"""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from ..api.agent import Agent
from ..api.skill import source_of
from ..runtime.durable import DurableExecution
from ..runtime.versions import folders_of, is_in
from ..store.payloads import Operation
from . import changes
from .changes import Bounds, Difference, Snapshot

NOTE = "changes"
"""In a step's record: the last outcome before it, its number and its change, as JSON."""


@dataclass
class MadeBy:
    """Given in place of dependencies: the function that makes them."""

    make: Callable[[], Any]


_in_use: "WeakValueDictionary[tuple[int, int], Dependencies]" = WeakValueDictionary()


class Dependencies:
    def __init__(self, execution: DurableExecution, given: Any) -> None:
        self.value = given.make() if isinstance(given, MadeBy) else given
        skill = source_of(execution.skill.function)
        self.bounds = Bounds(tuple(folders_of(skill)))
        # What other tasks share is the outside world, where a replay must not put old values back.
        if self.bounds.is_data(self.value):
            if isinstance(given, MadeBy):
                self.bounds.share_common(self.value, given.make())
            else:
                self.bounds.share(_reached_by(skill, self.bounds.folders))
        self._execution = execution
        self._kept = execution.journal.scope, given
        """So that their ids are not used again."""
        self._before: Snapshot | None = None
        self._running = 0
        self._last_outcome = self._last_number = 0
        self._known: set[str] = set()
        self._unapplied: list[list[Any]] = []

    @classmethod
    def of(cls, execution: DurableExecution, given: Any) -> "Dependencies":
        """Agents that run at once on one object get the same."""
        key = id(execution.journal.scope), id(given)
        if (found := _in_use.get(key)) is None:
            found = _in_use[key] = cls(execution, given)
        return found

    def expect(self, step: Operation) -> None:
        """The framework has called for this step, which may be on record."""
        for each in (step, *self._execution.journal.recorded.get(step.key, {}).values()):
            self._learn(each.data)

    def _learn(self, record: dict[str, Any]) -> None:
        if (note := record.get(NOTE)) and note not in self._known:
            self._known.add(note)
            last_outcome, number, change = json.loads(note)
            self._last_number = max(self._last_number, number)
            heapq.heappush(self._unapplied, [last_outcome, number, len(self._known), change])

    def handed_over(self, step: Operation) -> None:
        self._last_outcome = max(self._last_outcome, step.settled_order)
        self._apply(before=step.settled_order)

    def catch_up(self, record: dict[str, Any]) -> None:
        """With all notes, and that of a step which an earlier run may have finished only now."""
        self._learn(record)
        self._apply(before=float("inf"))

    def _apply(self, before: float) -> None:
        while self._unapplied and self._unapplied[0][0] < before:
            try:
                changes.apply(heapq.heappop(self._unapplied)[-1], self.value)
            except Exception as error:
                why = "What a tool changed in its dependencies does not fit those of the replay"
                self._execution.hold("step result unreadable", why, error)
                return

    @contextmanager
    def watching(self, record: dict[str, Any]) -> Iterator[None]:
        """Around a step's work. What changes between steps, a replay changes by itself."""
        self.catch_up(record)
        if not self._running:
            self._before = Snapshot(self.value, self.bounds)
        self._running += 1
        try:
            yield
        finally:
            if not self._execution.closed:
                record |= self.note()
            self._running -= 1

    def note(self) -> dict[str, str]:
        """The fields that a record gets for what has changed."""
        if self._before is None or not self._running:
            return {}
        before, self._before = self._before, Snapshot(self.value, self.bounds)
        if not (change := Difference(before, self._before).change):
            return {}
        self._last_number += 1
        note = json.dumps([self._last_outcome, self._last_number, change])
        self._known.add(note)
        return {NOTE: note}


def _reached_by(skill: Callable[..., Any], folders: Iterable[str]) -> list[Any]:
    """The variables of its module and closure, and those of the modules and agents among them."""
    found = _variables_in(getattr(skill, "__globals__", {}))
    for cell in getattr(skill, "__closure__", None) or ():
        with suppress(ValueError):  # Not yet assigned.
            found.append(cell.cell_contents)
    for value in found[:]:
        if isinstance(value, Agent):
            with suppress(RuntimeError):  # It is not being served.
                found.append(value.resources)
        elif isinstance(value, ModuleType):
            file = vars(value).get("__file__") or ""
            if any(is_in(folder, file) for folder in folders):
                found += _variables_in(vars(value))
    return found


def _variables_in(namespace: dict[str, Any]) -> list[Any]:
    return [value for name, value in namespace.items() if not name.startswith("__")]
