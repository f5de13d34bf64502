"""Streams of a task's events: each once, in order, in bounded memory.

Local commits are handed to subscribers directly. Whatever a subscriber lacks, because it was slow
or another node wrote it, it reads from the log.
"""

import asyncio
from collections.abc import Callable, Collection

from a2ad.core.errors import A2AError, Unavailable

from ..memory import Reservation
from ..store.contract import Head, Store
from ..store.retry import despite_cancellation
from .accepted import cut_off
from .log import Event, unpack

_BUFFER_EVENTS = 1024
# More than this at once needs room in the memory budget. A batch of tokens is less.
_BUFFER_BYTES = 256 * 1024
_READ_BYTES = 128 * 1024


class EventStream:
    """One subscriber's view. Whoever opens it must close it."""

    def __init__(self, opening: list[Event], cursor: int, until: Collection[int] = ()) -> None:
        """Yields `opening`, then, once fed, the events after `cursor` up to a state in `until`."""
        self.first_seq = opening[0].seq if opening else cursor + 1
        self.on_close: list[Callable[[], None]] = []
        self._ready = opening
        self._ready_bytes = 0
        self._cursor = cursor
        self._known = cursor
        """The latest event known to be in the log."""
        self._until = until
        self._feed: _Feed | None = None
        self._behind = False
        self._error: A2AError | None = None
        self._changed = asyncio.Event()
        self._is_waiting = False
        self._memory: Reservation | None = None
        self._has_room = bool(opening)
        """Whether the room that `_memory` holds is for the events that are ready."""

    def count_in(self, memory: Reservation) -> None:
        """Make each large batch wait for room in `memory`, which has room for the opening."""
        self._memory = memory

    async def next_batch(self) -> list[Event]:
        """Every event that is ready, waiting for one if need be. Empty at the end.

        The batch before must have been let go of, since its room is released.
        """
        if self._memory and not self._has_room:
            self._memory.release()
        while not self._ready:
            if self._error:
                raise self._error
            if self._feed is None:
                return []
            if self._behind:
                try:
                    await self._catch_up(self._feed)
                except Unavailable as error:
                    self.end(error)
            else:
                if self._memory:
                    self._memory.release()  # It may have been for events that were no news.
                self._changed.clear()
                self._is_waiting = True
                try:
                    await self._changed.wait()
                finally:
                    self._is_waiting = False
        batch, self._ready, self._ready_bytes, self._has_room = self._ready, [], 0, False
        return batch

    def end(self, error: A2AError) -> None:
        """Raise `error` after the events that are ready, unless those are its last."""
        if self._feed:
            is_cut_off = isinstance(error, Unavailable)
            self._error = cut_off(self._feed.task_id, error) if is_cut_off else error
            self._detach()

    def close(self) -> None:
        self._detach()
        if self._memory:
            self._memory.release()
        while self.on_close:
            self.on_close.pop()()

    def _detach(self) -> None:
        if self._feed:
            self._feed.remove(self)
            self._feed = None
            self._changed.set()

    async def _catch_up(self, feed: "_Feed") -> None:
        after, known, news = self._cursor, self._known, feed.news
        events, size = await feed.read(after)
        memory = self._memory if events and size > _BUFFER_BYTES else None
        if memory and not memory.try_send(_key(events), size):
            # Only reading tells the size, and the wait must not keep what was read.
            del events
            await memory.reserve_to_send(self, size)
            events, size = await feed.read(after)
        if events[0].seq > after + 1 if events else known > after:
            self.end(Unavailable("This stream fell behind the log; subscribe again"))
        elif self._feed:
            self._take(events)
            self._has_room = bool(memory and self._ready)
            self._behind = size >= _READ_BYTES or feed.news != news or self._cursor < self._known

    def _offer(self, events: list[Event], size: int) -> None:
        self._known = max(self._known, events[-1].seq)
        if events[0].seq > self._cursor + 1 or not self._makes_room(events, size):
            self._behind = True
        else:
            self._ready_bytes += size
            self._take(events)
        self._changed.set()

    def _makes_room(self, events: list[Event], size: int) -> bool:
        if self._ready_bytes + size <= _BUFFER_BYTES:
            return len(self._ready) < _BUFFER_EVENTS
        # More is only for a subscriber that takes it at once.
        if self._ready or not self._is_waiting:
            return False
        self._has_room = not self._memory or self._memory.try_send(_key(events), size)
        return self._has_room

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if event.seq > self._cursor:
                self._cursor = event.seq
                self._ready.append(event)
                if event.state in self._until:
                    self._detach()
                    return

    def _nudge(self, seq: int | None) -> None:
        if seq is None or seq > self._cursor:
            self._known = max(self._known, seq or 0)
            self._behind = True
            self._changed.set()


def _key(events: list[Event]) -> tuple[Event, Event]:
    """The same for subscribers that hold the very same objects."""
    return events[0], events[-1]


class _Feed:
    """One task's subscribers. Those at the same place share one read of the log."""

    def __init__(self, feeds: "Feeds", task_id: str) -> None:
        self._feeds = feeds
        self.task_id = task_id
        self.streams: dict[EventStream, None] = {}
        self.news = 0
        """Counts signs that the log has grown."""
        self._reads: dict[tuple[int, int], asyncio.Task[tuple[list[Event], int]]] = {}

    def remove(self, stream: EventStream) -> None:
        del self.streams[stream]
        if not self.streams:
            del self._feeds.by_task[self.task_id]

    async def read(self, after: int) -> tuple[list[Event], int]:
        """The next events, and the bytes that were read for them."""
        # A read that began before the latest news may miss it, so it is not shared.
        key = (after, self.news)
        if key not in self._reads:
            self._reads[key] = asyncio.create_task(self._read(after))
            self._reads[key].add_done_callback(lambda _: self._reads.pop(key))
        return await despite_cancellation(self._reads[key])

    async def _read(self, after: int) -> tuple[list[Event], int]:
        segments = await self._feeds.store.read_log(self.task_id, after, _READ_BYTES)
        size = sum(len(segment.body) + len(segment.message or b"") for segment in segments)
        return unpack(segments, after), size


class Feeds:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.by_task: dict[str, _Feed] = {}
        self._closed_with: A2AError | None = None

    def attach(self, task_id: str, stream: EventStream, *, current: bool = False) -> EventStream:
        """Feed `stream`. `current` promises that the log has nothing after its cursor yet."""
        if task_id not in self.by_task:
            self.by_task[task_id] = _Feed(self, task_id)
        feed = stream._feed = self.by_task[task_id]
        feed.streams[stream] = None
        feed.news += 1
        stream._behind = not current
        if self._closed_with:
            stream.end(self._closed_with)
        return stream

    def count_streams(self) -> int:
        return sum(len(feed.streams) for feed in self.by_task.values())

    def publish(self, task_id: str, events: list[Event]) -> None:
        if events and (feed := self.by_task.get(task_id)):
            feed.news += 1
            size = sum([len(event.wire) for event in events])
            for stream in list(feed.streams):
                stream._offer(events, size)

    def nudge(self, task_id: str, seq: int | None = None) -> None:
        """The task's log may have grown; to `seq`, if that is known."""
        if feed := self.by_task.get(task_id):
            feed.news += 1
            for stream in feed.streams:
                stream._nudge(seq)

    def cursors(self, task_id: str) -> dict[EventStream, int]:
        """The last event that each of its streams has."""
        feed = self.by_task.get(task_id)
        return {stream: stream._cursor for stream in feed.streams} if feed else {}

    def fail_if_ahead(self, cursors: dict[EventStream, int], head: Head) -> None:
        """End the streams that had, before `head` was read, an event that a failover has lost."""
        for stream, cursor in cursors.items():
            # A stream that had the real last event is over by now, and `end` leaves it alone.
            if cursor > head.seq or (cursor == head.seq and head.ended):
                stream.end(Unavailable("The task store has lost this task's latest events"))

    def fail(self, task_id: str, error: A2AError) -> None:
        if feed := self.by_task.get(task_id):
            for stream in list(feed.streams):
                stream.end(error)

    def close(self, error: A2AError) -> None:
        self._closed_with = error
        for task_id in list(self.by_task):
            self.fail(task_id, error)
