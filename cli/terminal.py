"""Makes other people's text safe to print."""

import json
import re
from typing import Any

# C0 and C1 controls but tab and line ends, the marks that reorder text, and lone surrogates.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


def safe(text: str) -> str:
    """`text` with whatever could control a terminal spelled out, as in `\\x1b`.

    Rich reads markup in a plain string, so hand it the result as a `rich.text.Text`.
    """
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe_line(text: str) -> str:
    """The same on one line, for a table cell or an error message."""
    return safe(" ".join(text.split()))


def safe_json(value: Any) -> str:
    """Indented JSON that reads back as exactly `value`."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
