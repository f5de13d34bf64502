"""Reads a card's JSON, holding it to the caller's keys if there are any."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from a2ad.core import legacy
from a2ad.generated import a2a_pb2 as pb

from .errors import InvalidCard
from .tls import FilePath

KeySource: TypeAlias = FilePath | dict[str, Any]
TrustedKeys: TypeAlias = KeySource | Sequence[KeySource]


class CardReader:
    """Signing is imported only when it is needed, as its libraries are slow to load."""

    def __init__(self, trusted: TrustedKeys | None) -> None:
        self.verifies = trusted is not None
        if trusted is not None:
            from a2ad.core.keys import load_keys

            self._keys = load_keys(trusted)

    def read(self, document: Any) -> pb.AgentCard:
        """With keys, the card holds only what its signature covers."""
        if not self.verifies:
            return legacy.card_from_json(document)
        from a2ad.core.signing import UntrustedCard, verify_card

        try:
            return verify_card(document, self._keys).card
        except UntrustedCard as error:
            raise InvalidCard(error.message) from None
