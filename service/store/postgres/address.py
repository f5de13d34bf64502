"""A database's URL, kept apart from the text that may be shown of it."""

from urllib.parse import urlsplit

from a2ad.core.errors import SetupError

MALFORMED = (
    "the PostgreSQL URL is malformed: write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with / ? # [ ] and % in the password percent-encoded"
)


class Address:
    """Prints without the user, the password or the parameters."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url)
        except ValueError:
            raise SetupError(MALFORMED) from None
        if "@" in parts.path or parts.fragment:
            raise SetupError(MALFORMED)
        credentials, _, hosts = parts.netloc.rpartition("@")
        self.url = url.replace(credentials, credentials.replace("@", "%40"), 1)
        self._shown = f"PostgreSQL at {hosts}{parts.path}"

    def __repr__(self) -> str:
        return self._shown
