"""Keeps secrets out of log lines that a2ad's own formatters never see, as in a host app."""

import logging
import re
from contextlib import suppress
from functools import cache
from typing import Any

from .secrets import ANY_SECRET, current_secrets, redact, traceback_of

_ACCESS_LOGS = ("uvicorn.access", "hypercorn.access", "granian.access")
_CONSOLE_TOKEN = r"(?<=\btoken=)[\w-]{43}"


@cache
def filter_access_logs(key_parameter: str | None) -> None:
    """ASGI servers log whole URLs. `key_parameter` is the one that may carry an API key."""
    api_key = rf"|(?<=(?<![^?&]){re.escape(key_parameter)}=)[^&\s]+" if key_parameter else ""
    secret = re.compile(_CONSOLE_TOKEN + api_key)

    def blank(value: Any) -> Any:
        return secret.sub("[secret]", redact(value)) if isinstance(value, str) else value

    def blank_arguments(record: logging.LogRecord) -> bool:
        # They keep their shape, since the servers' formatters take them apart.
        if isinstance(record.args, dict):
            record.args.update({name: blank(value) for name, value in record.args.items()})
        elif record.args:
            record.args = tuple(map(blank, record.args))
        return True

    for name in _ACCESS_LOGS:
        logging.getLogger(name).addFilter(blank_arguments)


@cache
def blank_skills_records() -> None:
    """Whatever their logger or handler. Only records made under a task with a secret change."""
    make = logging.getLogRecordFactory()

    def make_blanked(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make(*arguments, **keywords)
        if current_secrets.get():
            _blank(record)
        return record

    logging.setLogRecordFactory(make_blanked)


def _blank(record: logging.LogRecord) -> None:
    # Arguments that do not fit their message are for the handler to report.
    with suppress(Exception):
        if (blanked := redact(message := record.getMessage())) != message:
            record.msg, record.args = blanked, ()
    if record.exc_info and (error := record.exc_info[1]):
        text = traceback_of(error).rstrip("\n")
        if ANY_SECRET in current_secrets.get() or "[secret]" in text:
            record.exc_info, record.exc_text = None, text
