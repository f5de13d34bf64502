"""The store that any number of replicas share. PostgreSQL does all the coordination."""

from .store import PostgresStore

__all__ = ["PostgresStore"]
