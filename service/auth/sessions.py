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
# No agent can have this, or a session's name, for its tenant.
_INDEX = "console sessions"
_KEY = "session"


class Sessions:
    """Each is a note, whose value is when it expires and then the encrypted credential.

    An owner's notes are read all at once, so each session is an owner by itself. The index has
    their names, by which a login finds those that have expired.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    async def begin(self, credential: str) -> str:
        """Returns the cookie."""
        for name, expiry in (await self._store.notes(_INDEX)).items():
            if _has_expired(expiry):
                await self._delete(name)
        cookie = secrets.token_urlsafe(32)
        expiry = (now_ms() + SECONDS * 1000).to_bytes(_EXPIRY_BYTES)
        encrypted = _cipher_of(cookie).encrypt(credential.encode(), [expiry])
        await self._store.set_note(_INDEX, _name_of(cookie), expiry)
        await self._store.set_note(_name_of(cookie), _KEY, expiry + encrypted)
        return cookie

    async def credential_of(self, cookie: str) -> str:
        """Empty unless the cookie is that of a session which has not ended."""
        session = cookie and (await self._store.notes(_name_of(cookie))).get(_KEY)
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
            await self._delete(_name_of(cookie))

    async def _delete(self, name: str) -> None:
        # In this order, so that a crash leaves no session that is missing from the index.
        await self._store.set_note(name, _KEY, None)
        await self._store.set_note(_INDEX, name, None)


def _name_of(cookie: str) -> str:
    return f"console session {digest(cookie).hex()}"


def _has_expired(session: bytes) -> bool:
    return int.from_bytes(session[:_EXPIRY_BYTES], signed=True) <= now_ms()


def _cipher_of(cookie: str) -> AESSIV:
    return AESSIV(derive(cookie.encode(), b"console session", 64))
