"""How operators' commands name and open a store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from a2ad.core.errors import SetupError
from a2ad.service.store import store_at
from a2ad.service.store.contract import Store, StoreUnavailable

T = TypeVar("T")

DEFAULT_STORE = "a2ad.db"
StoreOption = Annotated[
    str, typer.Option("--store", envvar="A2AD_STORE", help="A SQLite file, or a postgresql:// URL.")
]


def with_store(location: str, work: Callable[[Store], Awaitable[T]]) -> T:
    async def session() -> T:
        store = store_at(location)
        await store.open(serving=False)
        try:
            return await work(store)
        finally:
            await store.close()

    try:
        return asyncio.run(session())
    except StoreUnavailable:
        raise SetupError("the store stopped answering; it is safe to run this again") from None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
