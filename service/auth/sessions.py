"""Logins to the console, kept in the store so that a logout holds on every replica.

The cookie is a random secret. The store has the operator's credential, encrypted with that secret,
and finds it by the secret's digest. So neither gives the credential away without the other.
"""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from a2ad.core.ids import now_ms

from ..store.contract import Store
from ..store.sealing.cipher import derive
from .sources import digest

SECONDS = 12 * 3600

_EXPIRY_BYTES = 8
# No agent can have this for its tenant.
_OWNER = "console sessions"


class Sessions:
    """Each is a note, whose value is when it expires and then the encrypted credential."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def begin(self, credential: str) -> str:
        """Returns the cookie."""
        for key, session in (await self._store.notes(_OWNER)).items():
            if _has_expired(session):
                await self._store.set_note(_OWNER, key, None)
        cookie = secrets.token_urlsafe(32)
        expiry = (now_ms() + SECONDS * 1000).to_bytes(_EXPIRY_BYTES)
        encrypted = _cipher_of(cookie).encrypt(credential.encode(), [expiry])
        await self._store.set_note(_OWNER, digest(cookie).hex(), expiry + encrypted)
        return cookie

    async def credential_of(self, cookie: str) -> str:
        """Empty unless the cookie is that of a session which has not ended."""
        session = cookie and (await self._store.notes(_OWNER)).get(digest(cookie).hex())
        if not session or _has_expired(session):
            return ""
        expiry, encrypted = session[:_EXPIRY_BYTES], session[_EXPIRY_BYTES:]
        try:
            return _cipher_of(cookie).decrypt(encrypted, [expiry]).decode()
        except (InvalidTag, ValueError):  # It is damaged, and its operator can log in again.
            return ""

    async def end(self, cookie: str) -> None:
        # Reads first, so that a stranger cannot cause a write.
        if await self.credential_of(cookie):
            await self._store.set_note(_OWNER, digest(cookie).hex(), None)


def _has_expired(session: bytes) -> bool:
    return int.from_bytes(session[:_EXPIRY_BYTES], signed=True) <= now_ms()


def _cipher_of(cookie: str) -> AESSIV:
    return AESSIV(derive(cookie.encode(), b"console session", 64))
