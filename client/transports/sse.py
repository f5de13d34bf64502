"""Reads server-sent events from bytes that arrive in pieces of any size."""

from typing import NamedTuple

from a2ad.core.errors import InvalidAgentResponse

_BOM = b"\xef\xbb\xbf"


class Frame(NamedTuple):
    name: bytes
    data: bytes
    id: bytes | None


class SseReader:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._at_start = True
        self._after_cr = False
        self._name = b""
        self._data = bytearray()
        self._id: bytes | None = None

    def feed(self, piece: bytes) -> list[Frame]:
        """The events that `piece` completes. One that is cut off is never returned."""
        frames = []
        data = self._data
        for line in self._lines(piece):
            if not line:
                if data:
                    frames.append(Frame(self._name, bytes(data[:-1]), self._id))
                    data.clear()
                self._name, self._id = b"", None
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                data += value.removeprefix(b" ")
                data += b"\n"
            elif field == b"id":
                self._id = value.removeprefix(b" ")
            elif field == b"event":
                self._name = value.removeprefix(b" ")
        if len(data) + len(self._partial) > self._limit:
            raise InvalidAgentResponse(f"an event is larger than the limit of {self._limit} bytes")
        return frames

    def _lines(self, piece: bytes) -> list[bytes]:
        if not piece:
            return []
        after_cr, self._after_cr = self._after_cr, piece.endswith(b"\r")
        if after_cr:
            piece = piece.removeprefix(b"\n")
        lines = piece.splitlines()
        rest = lines.pop() if lines and not piece.endswith((b"\n", b"\r")) else b""
        if lines:
            if self._partial:
                lines[0] = b"".join((self._partial, lines[0]))
                self._partial.clear()
            if self._at_start:
                lines[0], self._at_start = lines[0].removeprefix(_BOM), False
        self._partial += rest
        return lines
