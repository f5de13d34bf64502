"""What lets a skill be replayed: keys that are the same on every run, and records under them.

A step, a question or an artifact is keyed by its task, the step it is in, its name and its
occurrence. Each record also notes what its branch had just done, so that concurrent branches that
use one name in turn get their own records back even if a replay runs them in another order.
"""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from a2ad.core.ids import new_id
from a2ad.generated import a2a_pb2 as pb

from .live import LiveTask
from .records import digest_of

if TYPE_CHECKING:
    from .artifacts import ArtifactWriter

log = logging.getLogger("a2ad.engine")

# Enough turns of the event loop for other branches to get through nested gathers and task groups.
_TURNS_TO_SETTLE = 20


@dataclass(eq=False)
class Step:
    """A step in flight."""

    key: str
    parent: "Step | None"
    chunks: list[tuple[str, list[pb.Part]]] = field(default_factory=list)
    """What it wrote to artifacts opened outside it, which a replay must write again."""

    @property
    def outermost(self) -> "Step":
        return self.parent.outermost if self.parent else self


current_step: ContextVar[Step | None] = ContextVar("a2ad_step", default=None)
_last_in_branch: ContextVar[str] = ContextVar("a2ad_branch", default="")


class Journal:
    def __init__(
        self,
        live: LiveTask,
        records: Mapping[str, bytes],
        answer_to: Callable[[str], pb.Message | None],
        *,
        lease_holds: Callable[[], bool],
        durable: bool,
    ) -> None:
        self.live = live
        self.open_artifacts: dict[str, ArtifactWriter] = {}
        self.step_names_in_flight: set[tuple[Step | None, str]] = set()
        self._records = records
        self._answer_to = answer_to
        self._lease_holds = lease_holds
        self.durable = durable
        # Each turn of a plain skill is new work, so its keys are too.
        self._root = live.row.id if durable else f"{live.row.id}:{live.seq}"
        self._occurrences: Counter[tuple[str, str, str]] = Counter()
        self._unreplayed = {key for key in records if key.startswith("top.")}
        self._caught_up = False
        self._busy: dict[Step, asyncio.Task[Any] | None] = {}
        self._ending: Callable[[], None] | None = None
        self._stopped = asyncio.Event()

    @property
    def replaying(self) -> bool:
        """Whether the skill is still going over ground that an earlier run covered."""
        return bool(self._unreplayed) and not self._caught_up

    # Keys and records

    async def next_entry(self, kind: str, name: str) -> tuple[str, dict[str, Any] | None]:
        """The key of this occurrence, and its record if an earlier run made one."""
        step = current_step.get()
        counter = (step.key if step else self._root, kind, name)
        quiet_turns = 0
        while True:
            if self.live.closed:
                raise asyncio.CancelledError
            key = _key("in" if step else "top", counter, self._occurrences[counter])
            record = json.loads(self._records[key]) if key in self._records else None
            mine = record is None or record["after"] == self.branch
            if mine or quiet_turns == _TURNS_TO_SETTLE:
                break
            # Another branch made this record: let it come for it. If none does, the code changed.
            unreplayed = len(self._unreplayed)
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if unreplayed == len(self._unreplayed) else 0
        self._occurrences[counter] += 1
        if record is not None:
            self._unreplayed.discard(key)
        return key, record

    @property
    def branch(self) -> str:
        """The last entry that the current asyncio task, or its ancestors, got past."""
        return _last_in_branch.get()

    def passed(self, key: str) -> None:
        """This branch has got past the entry, whether by running or by replaying it."""
        _last_in_branch.set(key)

    def record(self, key: str, record: Mapping[str, Any], branch: str | None = None) -> None:
        """Commits with, or after, everything written so far. Counts as progress.

        `branch` is what `self.branch` was when the key was taken, if it has moved on since.
        """
        after = self.branch if branch is None else branch
        value = json.dumps({**record, "after": after}).encode()
        self.live.check_room(len(value))
        self.live.record(key, value)
        self.live.crashes = 0

    async def committed(self) -> None:
        await self.live.flushed()
        if self.live.closed:
            raise asyncio.CancelledError

    # Steps in flight, and ending the turn between them

    async def begin(self, step: Step) -> None:
        if not self._lease_holds():
            self.live.release()
        if self.live.closed or (self._ending and not step.parent):
            await self.wait_for_stop()
        self._caught_up = True
        if not step.parent:
            self._busy[step] = asyncio.current_task()

    def end(self, step: Step) -> None:
        self._busy.pop(step, None)
        self._end_if_idle()

    def end_turn(self, ending: Callable[[], None]) -> None:
        """Start no more steps, and call `ending` once those in flight are recorded."""
        self._ending = self._ending or ending
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if self._ending and not self._busy and not self.live.closed:
            self._ending()

    async def wait_for_stop(self) -> NoReturn:
        # The turn's own cancellation must arrive here, not in the skill's clean-up code.
        await asyncio.sleep(0)
        await self._stopped.wait()
        raise asyncio.CancelledError

    def stop(self, main: "asyncio.Task[Any] | None") -> None:
        """Cancel the steps that the skill's `main` task will not reach by being cancelled."""
        self._stopped.set()
        for task in self._busy.values():
            if task and task is not main and not task.cancelling():
                task.cancel()

    # Questions

    async def ask(self, parts: Sequence[pb.Part], state: int) -> pb.Message:
        """The recorded answer to exactly this question; failing that, park the task with it."""
        key, record = await self.next_entry("ask", digest_of(pb.Message(parts=parts), state).hex())
        if record and (answer := self._answer_to(record["question"])):
            self.passed(key)
            return answer
        question_id = new_id()
        self.live.check_room(sum(part.ByteSize() for part in parts))
        entry = json.dumps({"question": question_id, "after": self.branch}).encode()

        def park() -> None:
            if any(other.startswith("top.ask.") for other in self._unreplayed):
                log.warning(
                    "Task %s asks anew: its replay did not repeat a question that was answered",
                    self.live.row.id,
                )
            self.live.record(key, entry)
            self.live.set_status(state, parts, question_id)

        if step := current_step.get():
            self._busy.pop(step.outermost, None)
        self.end_turn(park)
        return await self.wait_for_stop()


def _key(level: str, counter: tuple[str, str, str], occurrence: int) -> str:
    digest = hashlib.sha256(ascii((counter, occurrence)).encode()).hexdigest()
    return f"{level}.{counter[1]}.{digest[:32]}"


def public_id(key: str) -> str:
    """The part of a key that is fit to show: unique, and stable across replays."""
    return key[-32:]
