"""Logins to the console, kept in the store so that a logout holds on every replica.

The cookie is a random secret. The store has the operator's credential, encrypted with that secret,
and finds it by the secret's digest. So neither gives the credential away without the other.
"""

import re
import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from a2ad.core.ids import now_ms

from ..store.contract import SessionId, Upkeep
from ..store.sealing.cipher import derive
from .sources import digest

SECONDS = 12 * 3600

_COOKIE = re.compile(r"([0-9]{1,15})\.[\w-]{43}", re.ASCII)


class Sessions:
    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep

    async def begin(self, credential: str) -> str:
        """Returns the cookie."""
        expires_at = now_ms() + SECONDS * 1000
        cookie = f"{expires_at}.{secrets.token_urlsafe(32)}"
        encrypted = _cipher_of(cookie).encrypt(credential.encode(), None)
        await self._upkeep.add_session(SessionId(expires_at, digest(cookie).hex()), encrypted)
        return cookie

    async def credential_of(self, cookie: str) -> str:
        """Empty unless the cookie is that of a session which has not ended."""
        session = _id_of(cookie)
        if not session or session.expires_at <= now_ms():
            return ""
        encrypted = await self._upkeep.session(session)
        return _cipher_of(cookie).decrypt(encrypted, None).decode() if encrypted else ""

    async def end(self, cookie: str) -> None:
        # Reads first, so that a stranger cannot cause a write.
        if (session := _id_of(cookie)) and await self._upkeep.session(session):
            await self._upkeep.delete_session(session)


def _id_of(cookie: str) -> SessionId | None:
    found = _COOKIE.fullmatch(cookie)
    return SessionId(int(found[1]), digest(cookie).hex()) if found else None


def _cipher_of(cookie: str) -> AESSIV:
    return AESSIV(derive(cookie.encode(), b"console session", 64))
