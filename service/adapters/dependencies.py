"""Keeps what a framework's tools change in their dependencies, and makes it so again on a replay.

When a tool ends, whatever has changed since the last such note goes into its step's record, also if
it raised or was cancelled. Tools that run at once share one series of notes, since a change cannot
be traced to one of them. A replay applies each note before the first outcome that followed it.
"""

import functools
import heapq
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from ..api.agent import Agent
from ..api.skill import source_of
from ..runtime.durable import DurableExecution
from ..runtime.versions import folders_of
from ..store.payloads import Operation
from . import changes
from .changes import Bounds, Difference, Snapshot, is_own

NOTE = "changes"
"""In a step's record: the last outcome before it, its number and its change, as JSON."""
LATE_NOTE = "late changes"
"""Likewise for what hooks changed between the step's end and its outcome."""


@dataclass
class MadeBy:
    """Given in place of dependencies: the function that makes them."""

    make: Callable[[], Any]


_in_use: "WeakValueDictionary[tuple[int, int], Dependencies]" = WeakValueDictionary()


class Dependencies:
    def __init__(self, execution: DurableExecution, value: Any) -> None:
        self.value = value
        self._skill = source_of(execution.skill.function)
        self.bounds = Bounds(tuple(folders_of(self._skill)))
        self._execution = execution
        self._scope = execution.journal.scope
        """Kept, so that its id is not used again."""
        self._own: dict[int, Any] = {}
        """By id, objects that need no check of whether tasks share them."""
        self._before: Snapshot | None = None
        self._running = 0
        self._may_be_in_hook = False
        """Whether tools ran on past the last outcome, and so beside its hooks."""
        self._last_outcome = self._last_number = 0
        self._known: set[str] = set()
        self._unapplied: list[list[Any]] = []

    @classmethod
    def of(cls, execution: DurableExecution, given: Any) -> "Dependencies":
        """Agents that run at once on one object get the same."""
        value = given.make() if isinstance(given, MadeBy) else given
        key = id(execution.journal.scope), id(value)
        if (self := _in_use.get(key)) is None:
            self = _in_use[key] = cls(execution, value)
            if isinstance(given, MadeBy) and self.bounds.is_data(value):
                self.bounds.share_common(value, given.make())
                self._own = Snapshot(value, self.bounds)
        return self

    def expect(self, step: Operation) -> None:
        """The framework has called for this step, which may be on record."""
        for each in (step, *self._execution.journal.recorded.get(step.key, {}).values()):
            self._learn(each.data)

    def _learn(self, record: dict[str, Any]) -> None:
        for note in {record[name] for name in (NOTE, LATE_NOTE) if name in record} - self._known:
            self._known.add(note)
            last_outcome, number, change = json.loads(note)
            self._last_number = max(self._last_number, number)
            heapq.heappush(self._unapplied, [last_outcome, number, len(self._known), change])

    def handed_over(self, step: Operation) -> None:
        # A note may have caught a hook halfway, and a replay applies it after the whole hook.
        if self._may_be_in_hook and (note := self._note()):
            step.data[LATE_NOTE] = note
            self._execution.save(step)
        self._may_be_in_hook = bool(self._running)
        self._last_outcome = max(self._last_outcome, step.settled_order)
        self._apply(before=step.settled_order)

    def catch_up(self, record: dict[str, Any]) -> None:
        """With all notes, and that of a step which an earlier run may have finished only now."""
        self._learn(record)
        self._apply(before=float("inf"))

    def _apply(self, before: float) -> None:
        while self._unapplied and self._unapplied[0][0] < before:
            try:
                made = changes.apply(heapq.heappop(self._unapplied)[-1], self.value)
                self._own |= {id(each): each for each in made}
            except Exception as error:
                why = "What a tool changed in its dependencies does not fit those of the replay"
                self._execution.hold("step result unreadable", why, error)
                return

    @contextmanager
    def watching(self, record: dict[str, Any]) -> Iterator[None]:
        """Around a step's work. What changes between steps, a replay changes by itself."""
        self.catch_up(record)
        if not self._running:
            self._before = self._snapshot_of_own()
        self._running += 1
        try:
            yield
        finally:
            if not self._execution.closed:
                record |= self.note()
            self._running -= 1

    def _snapshot_of_own(self) -> Snapshot:
        """What tasks share is the outside world, where a replay must not put old values back."""
        shared = functools.cache(lambda: _shared_by_tasks(self._skill, self.bounds))
        return Snapshot(
            self.value,
            self.bounds,
            lambda value: id(value) not in self._own and id(value) in shared(),
        )

    def note(self) -> dict[str, str]:
        """The fields that a record gets for what has changed."""
        return {NOTE: note} if self._running and (note := self._note()) else {}

    def _note(self) -> str:
        assert self._before is not None
        before, self._before = self._before, Snapshot(self.value, self.bounds)
        self._own = {**self._before}
        if not (change := Difference(before, self._before).change):
            return ""
        self._last_number += 1
        note = json.dumps([self._last_outcome, self._last_number, change])
        self._known.add(note)
        return note


def _shared_by_tasks(skill: Callable[..., Any], bounds: Bounds) -> set[int]:
    """The ids of variables in its closure and the agent's modules, and of what those hold."""
    modules = [
        vars(each) for name, each in sys.modules.copy().items() if is_own(name, bounds.folders)
    ]
    found = [
        value
        for namespace in (getattr(skill, "__globals__", {}), *modules)
        for name, value in list(namespace.items())
        if not name.startswith("__")
    ]
    for cell in getattr(skill, "__closure__", None) or ():
        with suppress(ValueError):  # Not yet assigned.
            found.append(cell.cell_contents)
    for agent in [value for value in found if issubclass(type(value), Agent)]:
        with suppress(RuntimeError):  # It is not being served.
            found.append(agent.resources)
    ids = set(map(id, found))
    for value in {id(value): value for value in found}.values():
        ids.update(map(id, changes.held_by(value) if bounds.is_data(value) else ()))
    return ids
