"""Cards that this process has fetched, kept as HTTP's caching rules allow."""

import re
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

_MAX_CARDS = 256
_MAX_AGE = re.compile(r"(?:^|[ ,])max-age=(\d{1,10})")
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


@dataclass(frozen=True, slots=True)
class Cached:
    body: bytes
    conditions: dict[str, str]
    """Request headers that ask whether the card has changed."""
    fresh_until: float

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.fresh_until


class CardCache:
    def __init__(self) -> None:
        self._cards: dict[Hashable, Cached] = {}

    def get(self, key: Hashable) -> Cached | None:
        return self._cards.get(key)

    def put(self, key: Hashable, body: bytes, headers: Mapping[str, str]) -> None:
        """`headers` are those of a 200 reply, or of a 304 that confirmed `body`."""
        old = self._cards.pop(key, None)
        control = headers.get("Cache-Control", "").lower()
        if "no-store" in control:
            return
        max_age, age = _MAX_AGE.search(control), headers.get("Age", "")
        life = int(max_age[1]) if max_age and "no-cache" not in control else 0
        life -= int(age[:10]) if age.isdecimal() else 0
        conditions = old.conditions if old and old.body == body else {}
        conditions |= {ask: headers[name] for name, ask in _VALIDATORS.items() if name in headers}
        self._cards[key] = Cached(body, conditions, time.monotonic() + life)
        for oldest in list(self._cards)[:-_MAX_CARDS]:
            self._cards.pop(oldest, None)
