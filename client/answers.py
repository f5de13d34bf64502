"""Finds the answer of an agent that is not a2ad, wherever its server puts it.

The protocol's place for an answer is an artifact, or the message of the status at rest. Servers
also leave it in streamed messages or in the history. What is found there becomes that status's
message, so the rest of the client reads one shape.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile

from a2ad.core.lifecycle import ACTIVE, AT_REST, CANCELED, COMPLETED, PARKED, TERMINAL
from a2ad.core.wire import copy_of
from a2ad.generated import a2a_pb2 as pb

from .assembly import Assembly, joined, remainder
from .errors import InvalidResult
from .events import Chunk, Event
from .task import Task, has_text_or_data

OUTPUT_LOST = "the stream broke, and the agent did not store the output that was missed"
_LONGEST_TOKEN = 8


def fill_closing_message(task: pb.Task, message: pb.Message | None = None) -> None:
    """Gives a task that came to rest without a word `message`, or else its history's last."""
    state = task.status.state
    if state not in AT_REST or state == CANCELED or task.status.message.parts:
        return
    if state == COMPLETED and has_text_or_data(task):
        return
    if message := message or _last_of(_since_the_caller(task.history)):
        task.status.message.CopyFrom(message)


def _since_the_caller(history: Sequence[pb.Message]) -> list[pb.Message]:
    return list(takewhile(lambda message: message.role == pb.ROLE_AGENT, reversed(history)))[::-1]


def _last_of(messages: Iterable[pb.Message]) -> pb.Message | None:
    """The last message in whole, since those before it are progress notes or pieces of it."""
    said = [message for message in messages if message.parts]
    if not said:
        return None
    last, texts = said[-1], [_text_of(message.parts) for message in said]
    if len(said) > 2 and texts[-1].strip() == "".join(texts[:-1]).strip():
        return last
    if _are_tokens(texts):
        return _as_one(said)
    return _as_one([m for m in said if m.message_id == last.message_id != ""] or [last])


def _ends_in_pieces(said: Sequence[pb.Message]) -> bool:
    return bool(said) and _last_of(said) != said[-1]


def _are_tokens(texts: Sequence[str]) -> bool:
    """Unlike whole notes, they have spaces between them or, in scripts without those, are short."""
    if any(a.endswith(" ") or b.startswith(" ") for a, b in pairwise(texts)):
        return True
    are_short = len(texts) > 2 and max(map(len, texts)) <= _LONGEST_TOKEN
    return are_short and not "".join(texts).isascii()


def _as_one(pieces: Sequence[pb.Message]) -> pb.Message:
    whole = copy_of(pieces[-1])
    del whole.parts[:]
    whole.parts.extend(part for piece in pieces for part in piece.parts)
    return whole


def _text_of(parts: Iterable[pb.Part]) -> str:
    return "".join([part.text for part in parts])


class ForeignAssembly(Assembly):
    """Keeps what the stream said when a snapshot says less, and tells when to look further."""

    def __init__(self, known: pb.Task, rejoins: bool) -> None:
        """`rejoins` says that the task has gone on unwatched since it was as `known` has it."""
        super().__init__(known)
        self._question = copy_of(known.status.message) if known.status.state in PARKED else None
        self._said: list[pb.Message] = []
        """The agent's messages, whether they came in a status or as events of their own."""
        self._pieces: list[pb.Message] = []
        """Those of the second kind since the last of the first."""
        self._notes: list[Sequence[pb.Part]] = []
        """What was said before pieces that a break cut short, and so is not the answer."""
        self._ends_on_message = self._has_new_output = self._missed_pieces = False
        self._has_gap = rejoins
        """Whether there was a time when events may have been missed."""
        self._unbroken: set[str] = set()
        """The artifacts that this connection has streamed, so that no change was missed."""
        self._unfinished: set[str] = set()
        self._cut_short: set[str] = set()
        """Those that may lack chunks from a gap, and have not been seen whole since."""
        self._knew_messages = False
        if rejoins and known.status.state not in AT_REST:
            self._cut_short.update(self._names)
            self._knew_messages = bool(_since_the_caller(known.history))

    # What the stream asks

    @property
    def may_be_over(self) -> bool:
        """Whether the agent owes no more events, though some servers send more."""
        is_reply = self._ends_on_message and len(self._pieces) == 1 and not self._is_under_way
        return self.at_rest or is_reply

    @property
    def lacks_answer(self) -> bool:
        """Whether the task is at rest without an answer, which its stored form may then hold."""
        task = self.task
        if not task.id or task.status.state == CANCELED:
            return False
        if task.status.state == COMPLETED:
            if self._has_new_output and has_text_or_data(task):
                return False
            if not (self._has_new_output or self.from_snapshot):
                return True  # Its message may say no more than "Done".
        return not (task.status.message.parts or self._stored_message())

    @property
    def may_be_falsely_empty(self) -> bool:
        """Whether the task has completed with no output, and no snapshot has confirmed that."""
        task = self.task
        has_output = task.artifacts or task.status.message.parts or self._said
        return task.status.state == COMPLETED and not (has_output or self.from_snapshot)

    @property
    def speaks_in_pieces(self) -> bool:
        """Whether its latest messages may be pieces of an answer, and not whole notes."""
        return bool(self._pieces) or _ends_in_pieces(self._said[-3:])

    def disconnect(self, broken: bool) -> None:
        """The connection has ended, so events may be missed from here on."""
        self._unbroken.clear()
        if broken:
            self._has_gap = True
            self._cut_short |= self._unfinished
            self._missed_pieces |= bool(self._pieces) or _ends_in_pieces(self._said)
            if self._pieces:
                self._notes += [each.parts for each in self._said[: -len(self._pieces)]]
            self._said, self._pieces, self._ends_on_message = [], [], False

    def take_end(self) -> Sequence[Event]:
        """A stream that ends on messages has given a direct reply, even if it began a task."""
        if not self._ends_on_message or self._missed_pieces:
            return ()
        is_remark = self._is_under_way and self.task.artifacts
        return () if is_remark else self.take_reply(_as_one(self._pieces))

    def finish(self) -> None:
        """Settles the answer, or raises if part of it was lost with a connection."""
        task, stored = self.task, self._stored_message()
        has_answer = stored or task.status.message.parts or has_text_or_data(task)
        is_partial = self._cut_short or (self._missed_pieces and not has_answer)
        if message := self._fullest(stored):
            fill_closing_message(task, message)
        if is_partial and task.status.state == COMPLETED:
            raise InvalidResult(OUTPUT_LOST, Task(task))

    @property
    def _is_under_way(self) -> bool:
        return self.task.status.state in ACTIVE

    def _stored_message(self) -> pb.Message | None:
        if not self.from_snapshot:
            return None
        messages = _since_the_caller(self.task.history)
        # Not every history has the caller's answer to mark where the question ends.
        if self._question in messages and self.task.status.state in TERMINAL:
            del messages[: messages.index(self._question) + 1]
        return _last_of(each for each in messages if each.parts not in self._notes)

    def _fullest(self, stored: pb.Message | None) -> pb.Message | None:
        """The stored message, unless the stream carried that and more."""
        if not stored:
            return _as_one(self._pieces) if self._pieces else _last_of(self._said)
        streamed = _last_of(self._said)
        if not streamed or self._missed_pieces:
            return stored
        text, streamed_text = _text_of(stored.parts), _text_of(streamed.parts)
        has_more = any(stored.parts == each.parts for each in self._said) or (
            text and text != streamed_text and streamed_text.startswith(text)
        )
        return streamed if has_more else stored

    # Events

    def take(self, event: pb.StreamResponse) -> Sequence[Event]:
        kind = event.WhichOneof("payload")
        if kind == "message":
            return self._take_piece(event.message) if event.message.role != pb.ROLE_USER else ()
        if kind:
            self._ends_on_message = False
        if kind == "status_update":
            status = event.status_update.status
            message = status.message
            if status.state in ACTIVE and message.parts and message.role != pb.ROLE_USER:
                self._said.append(message)
                self._pieces = []
        elif kind == "artifact_update":
            self._note_chunk(event.artifact_update)
        return super().take(event)

    def _take_piece(self, message: pb.Message) -> Sequence[Event]:
        """Only what follows it tells a direct reply from a remark or a piece of the answer."""
        self._said.append(message)
        self._pieces.append(message)
        self._ends_on_message = True
        self._missed_pieces |= self._has_gap and len(self._pieces) > 1
        if self._is_under_way:
            return self.take_message(message)
        if self.from_snapshot and self.task.status.state in PARKED:
            # That snapshot was of the task as it stood before the caller's answer.
            self.at_rest = self.from_snapshot = False
        return ()

    def _note_chunk(self, update: pb.TaskArtifactUpdateEvent) -> None:
        artifact_id = update.artifact.artifact_id
        self._has_new_output = True
        if not update.append:
            self._cut_short.discard(artifact_id)
            self._unbroken.add(artifact_id)
        elif artifact_id not in self._names:
            # Some servers mark even a first chunk as appended. After a gap it may be a later one.
            (self._cut_short if self._has_gap else self._unbroken).add(artifact_id)
        if update.last_chunk:
            self._unfinished.discard(artifact_id)
        else:
            self._unfinished.add(artifact_id)

    def take_snapshot(self, task: pb.Task) -> Sequence[Event]:
        before = self.task
        task.context_id = task.context_id or before.context_id
        if self.at_rest and not self.from_snapshot:
            # A store may lag behind the stream, or keep no message with a status.
            is_same = task.status.state == before.status.state and not task.status.message.parts
            if is_same or (before.status.state in TERMINAL and task.status.state not in TERMINAL):
                task.status.CopyFrom(before.status)
        if self._knew_messages and not _since_the_caller(task.history):
            self._missed_pieces = True  # The agent streams messages that it does not store.
        if before.artifacts:
            self._restore_artifacts(task)
        events = super().take_snapshot(task)
        self._has_new_output |= any(isinstance(event, Chunk) and event.parts for event in events)
        return events

    def _restore_artifacts(self, task: pb.Task) -> None:
        """Puts into a snapshot the output that it leaves out."""
        artifacts = [copy_of(artifact) for artifact in task.artifacts]
        by_id = {artifact.artifact_id: artifact for artifact in artifacts}
        streamed = self._unbroken | self._cut_short
        for index, seen in enumerate(self.task.artifacts):
            key = seen.artifact_id
            new = (artifact for artifact in artifacts if artifact.artifact_id not in self._names)
            stored = by_id.get(key) or next((a for a in new if self._replaces(a, seen)), None)
            if stored is None:
                artifacts.insert(index, seen)
            elif not stored.parts or (key in streamed and _is_piece(stored, seen)):
                stored.CopyFrom(seen)
            else:
                self._cut_short.discard(key)
                if task.status.state in TERMINAL:
                    stored.artifact_id = key  # Readers would take another id for more output.
        del task.artifacts[:]
        task.artifacts.extend(artifacts)

    def _replaces(self, stored: pb.Artifact, seen: pb.Artifact) -> bool:
        """Some servers store their output under another id than they streamed it with."""
        if seen.artifact_id in self._cut_short and (first := _text_of(seen.parts[:1]).strip()):
            return first in _text_of(stored.parts)  # Later chunks may come after a gap.
        return remainder(seen.parts[:], stored.parts[:]) is not None


def _is_piece(stored: pb.Artifact, seen: pb.Artifact) -> bool:
    """A store that lags has an artifact's start, and one that cannot append has its last chunk."""
    piece, whole = stored.parts[:], seen.parts[:]
    is_less = joined(piece) != joined(whole)
    return is_less and (remainder(piece, whole) is not None or piece == whole[-len(piece) :])
