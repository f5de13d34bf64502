"""Log lines, as text or JSON, that name the task and the trace that they were written under."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from . import tracing
from .secrets import redact, traceback_of

current_task: ContextVar[str] = ContextVar("a2ad_task", default="")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def _ids() -> tuple[str, str, str]:
    """Of the task, the trace and the span. Empty where there is none."""
    carrier = tracing.current()
    return current_task.get(), *(tracing.ids_in(carrier) if carrier else ("", ""))


class _Formatter(logging.Formatter):
    def formatException(self, info: Any) -> str:
        if info[1] is None:
            return super().formatException(info)
        return traceback_of(info[1]).rstrip("\n")


class TextFormatter(_Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        task_id, trace_id, _ = _ids()
        line += f" [task {task_id}]" if task_id else ""
        return f"{line} [trace {trace_id}]" if trace_id else line

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info:
            record.exc_text = None  # Another handler's text of the exception may quote a secret.
        # Callers' text ends up in messages: it must not drive a terminal or pass for a new record.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(super().format(record)))
        return text.replace("\n", "\n  ")


class JsonFormatter(_Formatter):
    """A record's `fields`, given through `extra`, become members of its line."""

    def format(self, record: logging.LogRecord) -> str:
        task_id, trace_id, span_id = _ids()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": redact(record.getMessage()),
            "task_id": task_id,
            "trace_id": trace_id,
            "span_id": span_id,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:
            line["exception"] = record.exc_text
        return json.dumps({key: value for key, value in line.items() if value != ""}, default=str)


def configure(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Neither format shows these, and finding them out is half of what a record costs.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
