"""Writing an artifact in chunks."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from a2ad.core.parts import to_parts
from a2ad.generated import a2a_pb2 as pb

from .events import Event
from .journal import Journal, current_step, public_id
from .live import LiveTask


def chunk_event(live: LiveTask, artifact_id: str, parts: Sequence[pb.Part]) -> pb.StreamResponse:
    event = pb.StreamResponse()
    update = event.artifact_update
    update.task_id, update.context_id = live.row.id, live.row.context_id
    artifact = update.artifact
    artifact.artifact_id = artifact_id
    artifact.parts.extend(parts)
    return event


class ArtifactWriter:
    """From `run.artifact`. On a replay, one that was closed stands; one cut off starts over."""

    def __init__(self, journal: Journal, header: pb.Artifact, media_type: str) -> None:
        self._journal = journal
        self._header = header
        self._media_type = media_type
        self._key = ""
        self._after_bytes = False
        self._last: Event | None = None

    async def __aenter__(self) -> Self:
        if self._key:
            raise RuntimeError(f"artifact {self._header.name!r} has been opened before")
        self._key, record = await self._journal.next_entry("artifact", self._header.name)
        self._stands = record is not None
        self._id = public_id(self._key)
        self._branch = self._journal.branch
        self._opened_in = current_step.get()
        self._journal.open_artifacts[self._key] = self
        return self

    async def write(self, chunk: Any) -> None:
        """Add text, bytes, data or a File, as one event. It does not wait for the disk."""
        parts = to_parts(chunk, self._media_type)
        is_bytes = isinstance(chunk, (bytes, bytearray, memoryview))
        if is_bytes and self._after_bytes:
            # Bare bytes continue the file before them; with a media type they would start another.
            parts[0].media_type = ""
        self._after_bytes = is_bytes
        await self.write_parts(parts)

    async def write_parts(self, parts: list[pb.Part]) -> None:
        journal, live = self._journal, self._journal.live
        if self._key not in journal.open_artifacts:
            raise RuntimeError("write to an artifact inside `async with run.artifact(...)`")
        if self._stands:
            return
        # Pausing before the chunk, not after it, lets the closing mark catch the last one.
        if live.must_pause():
            await live.flushed()
        event = chunk_event(live, self._id, parts)
        if self._last:
            event.artifact_update.append = True
        else:
            event.artifact_update.artifact.MergeFrom(self._header)
        self._last = live.emit(event)
        step = current_step.get()
        while step and step is not self._opened_in:
            step.chunks.append((self._key, parts))
            step = step.parent

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        journal, live = self._journal, self._journal.live
        del journal.open_artifacts[self._key]
        if error is not None:
            return
        if self._last:
            live.check_room()
            if live.is_gathering(self._last):
                self._last.message.artifact_update.last_chunk = True
                self._last.wire = self._last.message.SerializeToString()
            else:
                marker = chunk_event(live, self._id, [pb.Part(text="")])
                marker.artifact_update.append = marker.artifact_update.last_chunk = True
                live.emit(marker)
            if journal.durable:
                journal.record(self._key, {"artifact": self._header.name}, self._branch)
        journal.passed(self._key)
