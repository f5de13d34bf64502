import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a2ad.client.transports.sse import Frame, SseReader
from a2ad.core.errors import InvalidAgentResponse

BOM = b"\xef\xbb\xbf"
TOKENS = [b"data", b"id", b"event", b":", b" ", b"\n", b"\n\n", b"\r", b"\r\n", b"data: x", BOM]
streams = st.lists(st.sampled_from(TOKENS) | st.binary(max_size=3), max_size=40).map(b"".join)


def read_in_pieces(stream, cuts):
    reader, edges = SseReader(10_000), [0, *sorted(cuts), len(stream)]
    return [frame for start, end in pairwise(edges) for frame in reader.feed(stream[start:end])]


def read_whole(stream):
    """The format, written plainly."""
    frames, fields = [], []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        if line:
            fields.append(re.fullmatch(rb"([^:]*):? ?(.*)", line).groups())
            continue
        last = dict(fields)
        if data := [value for name, value in fields if name == b"data"]:
            frames.append(Frame(last.get(b"event", b""), b"\n".join(data), last.get(b"id")))
        fields = []
    return frames


@settings(max_examples=300)
@given(streams, st.lists(st.integers(0, 120), max_size=30))
def test_any_bytes_in_any_pieces_give_the_same_events(stream, cuts):
    assert read_in_pieces(stream, cuts) == read_whole(stream)


def test_comments_are_skipped_and_a_cut_event_is_dropped():
    stream = (
        BOM + b"id: 7\r\ndata: a\r\ndata:b\r\n\r\n: alive\n\nevent: error\ndata: c\n\ndata: cut\n"
    )
    expected = [Frame(b"", b"a\nb", b"7"), Frame(b"error", b"c", None)]
    assert read_in_pieces(stream, range(len(stream))) == expected


@pytest.mark.parametrize("piece", [b"x" * 60, b"data: xxxxxxxx\n" * 7])
def test_an_endless_event_is_refused(piece):
    reader = SseReader(100)
    reader.feed(piece)
    with pytest.raises(InvalidAgentResponse, match="limit"):
        reader.feed(piece)
