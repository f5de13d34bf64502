"""The store for one server process: a SQLite file, synced on every commit."""

from .store import SqliteStore

__all__ = ["SqliteStore"]
