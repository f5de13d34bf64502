"""JSON text to and from Python values."""

import contextlib
import json
from typing import Any

import orjson

from ..errors import ParseError

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_PAST_64_BITS = b"0" * 19


def loads(text: bytes) -> Any:
    """Parse JSON in UTF-8 or UTF-16, with or without a BOM. Integers stay exact.

    NaN and lone surrogates pass, so that `from_json` can name the field that holds them.
    """
    # orjson reads an integer past 64 bits as a float, and reads only strict UTF-8.
    if _PAST_64_BITS not in text.translate(_DIGITS_TO_ZERO):
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    if not text:
        raise ParseError("the body is empty")
    try:
        return json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"the body is not JSON: {error}") from None
    except ValueError:
        raise ParseError("the body has a number with thousands of digits") from None
    except RecursionError:
        raise ParseError("the body is nested hundreds of levels deep") from None


def dumps(value: Any) -> bytes:
    """Compact UTF-8 on one line. Numbers must be finite, as `values` makes sure they are."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        # An integer past 64 bits or a lone surrogate, such as a JSON-RPC id may be.
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
