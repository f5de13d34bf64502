"""Makes other people's text safe to print."""

import re

# C0 and C1 controls but tab and newline, the marks that reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """`text` with whatever could control a terminal spelled out, as in `\\x1b`.

    Rich reads markup in a plain string, so hand it the result as a `rich.text.Text`.
    """
    return _CONTROLS.sub(_spell, text)


def safe_line(text: str) -> str:
    """The same on one line, for a table cell or an error message."""
    return safe(" ".join(text.split()))


def _spell(match: re.Match[str]) -> str:
    # Dropping CR keeps Windows line ends readable, even when a chunk ends between CR and LF.
    return "" if match[0] == "\r" else match[0].encode("unicode_escape").decode()
