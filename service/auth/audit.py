"""The audit log: one JSON line for each refusal and each call that changes state.

A line is handed to the operating system before its call is answered, so a kill loses none. Only
while the log takes no more, as when a pipe's reader is slow, do lines wait in memory.
"""

import asyncio
import logging
import os
import select
import stat
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import orjson

from a2ad.core.errors import (
    A2AError,
    PermissionDenied,
    ResourceExhausted,
    SetupError,
    Unauthenticated,
    Unavailable,
)

from ..api.call import Call
from ..telemetry import tracing

log = logging.getLogger("a2ad.auth")

_BESIDE_TERMINAL = Path("a2ad-audit.log")
_STDERR = 2
_RETRY_SECONDS = 0.005
_CLOSING_SECONDS = 5
_WRITES_AT_ONCE = 1000
# A pipe that is ready takes this much without blocking.
_PIPE_BYTES = 4096
_MOST_WAITING = 200_000
# The text of any other error may quote the request.
_EXPLAINED = (Unauthenticated, PermissionDenied, ResourceExhausted)


class AuditLog:
    def __init__(self, target: Path | None) -> None:
        if target is None and os.isatty(_STDERR):
            target = _BESIDE_TERMINAL
        self._off = str(target) == "off"
        self._path = target.expanduser().absolute() if target and str(target) != "-" else None
        self._waiting: deque[bytes] = deque()
        self._unrecorded = 0
        self._is_failing = False
        self._output: _Output | None = None
        self._retry: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._off:
            return
        try:
            self._output = _Output(self._path)
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._path} ({error.strerror}): choose another --audit-log"
            ) from None
        if self._path:
            log.info("Audit lines go to %s", self._path)

    async def close(self) -> None:
        with suppress(TimeoutError):
            if self._retry:
                await asyncio.wait_for(self._retry, 0.1 if self._is_failing else _CLOSING_SECONDS)
        if self._output:
            self._output.close()
            self._output = None

    def check_room(self) -> None:
        """Nothing is done that could not be recorded."""
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable("The server cannot write its audit log", retry_after=5)

    def note(self, method: str, call: Call, outcome: str, error: A2AError | None = None) -> None:
        if not self._output:
            return
        line: dict[str, object] = {
            "time": datetime.now(UTC),
            "level": "INFO",
            "logger": "a2ad.audit",
            "message": f"{method or 'Call'} {outcome}",
            "method": method,
            "outcome": outcome,
            "caller": call.caller.id if call.authenticated else None,
            "agent": call.tenant,
            "task_id": call.task_id if call.task_id.isprintable() else ascii(call.task_id),
            "binding": call.binding,
        }
        if call.trace:
            line["trace_id"], _ = tracing.ids_in(call.trace)
        if error:
            # Refusals go on for as long as the log is stuck, so those are only counted.
            if len(self._waiting) >= _MOST_WAITING:
                self._unrecorded += 1
                return
            line["address"] = call.peer.address()
            if isinstance(error, _EXPLAINED):
                line["cause"] = error.message
        if self._unrecorded:
            line["refusals_not_recorded"], self._unrecorded = self._unrecorded, 0
        self._waiting.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self._flush(self._output)
        if self._waiting and not self._retry:
            self._retry = asyncio.create_task(self._flush_later(self._output))

    def _flush(self, output: "_Output") -> None:
        waiting = self._waiting
        try:
            for _ in range(min(len(waiting), _WRITES_AT_ONCE)):
                if not (written := output.write(waiting[0])):
                    break
                if rest := waiting.popleft()[written:]:
                    waiting.appendleft(rest)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.error("Cannot write the audit log, and will try again: %s", error)
            self._is_failing = True

    async def _flush_later(self, output: "_Output") -> None:
        while self._waiting:
            await asyncio.sleep(_RETRY_SECONDS)
            self._flush(output)
        self._retry = None


class _Output:
    """A file, or else standard error. Raises OSError."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and os.fspath(path)
        self._open()

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        self._file = os.open(self._path, flags, 0o600) if self._path else _STDERR
        self._opened = os.fstat(self._file)
        self._poll = select.poll()
        self._poll.register(self._file, select.POLLOUT)

    def write(self, line: bytes) -> int:
        """Returns how many bytes it has taken. It never waits for a reader."""
        if self._path and self._was_rotated(self._path):
            old = self._file
            self._open()
            os.close(old)
        if stat.S_ISREG(self._opened.st_mode):
            return os.write(self._file, line)
        # Standard error is shared with other code, so it cannot be made non-blocking.
        return os.write(self._file, line[:_PIPE_BYTES]) if self._poll.poll(0) else 0

    def _was_rotated(self, path: str) -> bool:
        try:
            return not os.path.samestat(os.stat(path), self._opened)  # noqa: PTH116
        except FileNotFoundError:
            return True

    def close(self) -> None:
        if self._path:
            os.close(self._file)
