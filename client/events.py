"""What a stream yields."""

from collections.abc import Sequence
from typing import TypeAlias

from a2ad.core.parts import Content
from a2ad.generated import a2a_pb2 as pb

from .task import Artifact, State, state_of


class Chunk(Artifact):
    """More of an artifact. With `restart`, it replaces all earlier chunks of that `id`."""

    __slots__ = ("last", "restart")

    def __init__(
        self, artifact_id: str, name: str, parts: Sequence[pb.Part], restart: bool, last: bool
    ) -> None:
        self.id = artifact_id
        self.name = name
        self.parts = parts
        self.restart = restart
        self.last = last

    def __repr__(self) -> str:
        return f"<Chunk of {self.name or self.id!r}: {self.text[:40]!r}>"


class Status(Content):
    """A new state or a note on progress. Its text, data and files are those of its message."""

    __slots__ = ("proto",)

    def __init__(self, proto: pb.TaskStatus) -> None:
        self.proto = proto
        self.parts = proto.message.parts

    @property
    def state(self) -> State:
        return state_of(self.proto)

    def __repr__(self) -> str:
        return f"<Status {self.state}: {self.text[:40]!r}>"


Event: TypeAlias = Chunk | Status
