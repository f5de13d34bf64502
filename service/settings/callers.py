"""Patterns that name callers, as access lists and grants of scopes write them."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator
from pydantic_settings import NoDecode

from a2ad.core.errors import quoted

from .types import did_you_mean, split_commas

EVERYONE = "*"
"""Every caller that has credentials."""
ANONYMOUS = "anonymous"
SCOPE = "scope:"
_PREFIXES = ["key:", "jwt:", "cert:", "mesh:", "custom:", SCOPE]
# A certificate's subject has commas of its own: cert:CN=billing,O=Example\, Inc.
_SEPARATOR = r"(?<!\\),(?![\w.]+=)"


def check_pattern(pattern: str) -> str:
    kind, colon, name = pattern.partition(":")
    if kind + colon == SCOPE and (EVERYONE in name or " " in name):
        raise ValueError(f"{quoted(pattern)} must name one scope, in full")
    if pattern in (EVERYONE, ANONYMOUS) or (kind + colon in _PREFIXES and name[:1].strip()):
        return pattern
    near = [ANONYMOUS, *(prefix + name.strip() for prefix in _PREFIXES if name.strip())]
    hint = did_you_mean(pattern, near) or (
        f": write {EVERYONE}, {ANONYMOUS}, or a name after one of {' '.join(_PREFIXES)}"
    )
    raise ValueError(f"{quoted(pattern)} names no caller{hint}")


def _patterns(value: object) -> object:
    return split_commas(value, comma=_SEPARATOR)


Pattern = Annotated[str, AfterValidator(check_pattern)]

AllowList = Annotated[list[Pattern] | None, NoDecode, BeforeValidator(_patterns)]
"""None is no list, which leaves everyone in. An empty list lets nobody in."""
