"""Where tasks are kept."""

from a2ad.core.errors import SetupError

from .contract import Store


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def store_at(location: str, *, lease: float = 10) -> Store:
    """The store, not yet open, at a file path or a `postgresql://` URL."""
    if is_postgres(location):
        try:
            from .postgres import PostgresStore
        except ModuleNotFoundError as error:
            raise SetupError(f"PostgreSQL needs {error.name}: install a2ad[postgres]") from None
        return PostgresStore(location, lease=lease)
    scheme, is_url, _ = location.partition("://")
    if is_url or location in ("", ":memory:"):
        given = f"{scheme}://..." if is_url else repr(location)
        raise SetupError(f"the store must be a file path or a postgresql:// URL, not {given}")
    from .sqlite import SqliteStore

    return SqliteStore(location)
