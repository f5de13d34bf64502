"""What sealing needs from a store, besides what the engine does."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from a2ad.core.errors import SetupError

from ..contract import Store

PORTION_BYTES = 4 * 2**20
"""A transaction rewrites rows until it has passed this many."""

Row = dict[str, Any]


class Keyring(NamedTuple):
    key_id: str
    """Of the data key that seals. Only nodes that have this as a tag may join."""
    is_complete: bool
    """Whether all content is sealed with that key. Until then no node may join."""
    wraps: str
    """Opaque: the data keys, encrypted with each key of the operator's that opens the store."""


class Table(NamedTuple):
    name: str
    """As in PostgreSQL."""
    columns: Sequence[str]
    """Those that hold content."""
    scope: str
    """The column that says whose content it is."""


class Rewriter(Protocol):
    async def replace_keyring(self, old: Keyring | None, new: Keyring) -> None:
        """Raises SetupError unless the store has `old`, or if `new` would shut a live node out."""

    def rewrite(self, table: Table, change: Callable[[Row], Row]) -> AsyncIterator[int]:
        """Replace the content of each row, committing as it goes. Yields how many have changed."""

    async def erase_old_data(self, tables: Sequence[str]) -> None:
        """Leave no earlier version of these tables' rows in the store's files."""


class SealableStore(Store, Protocol):
    async def check_exists(self) -> None:
        """Before it is opened. Raises SetupError."""

    async def keyring(self) -> Keyring | None:
        """None if the store is not sealed."""

    def rewriter(self) -> AbstractAsyncContextManager[Rewriter]:
        """One process at a time has it. Raises SetupError."""


def keys_are_needed() -> SetupError:
    return SetupError(
        "the store is sealed: name its key file with --encryption-keys or A2AD_ENCRYPTION_KEYS"
    )


def sealing_failed(cause: object) -> SetupError:
    return SetupError(f"sealing failed, and can be run again: {cause}")


def keyring_has_changed() -> SetupError:
    return SetupError("another process has changed the store's keys meanwhile: try again")
