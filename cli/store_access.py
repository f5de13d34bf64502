"""How operators' commands name and open a store, and what they print."""

import asyncio
import json
import os
import textwrap
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import TypeAdapter, ValidationError

from a2ad.core.errors import SetupError
from a2ad.core.ids import as_datetime
from a2ad.service.settings import Settings
from a2ad.service.settings.config_file import ConfigFile, read_config
from a2ad.service.settings.types import CommaList, first_problem
from a2ad.service.store import open_for_operator
from a2ad.service.store.contract import Store, StoreUnavailable

from .terminal import safe, safe_line

T = TypeVar("T")

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="A2AD_CONFIG",
        metavar="FILE",
        help="The server's a2ad.toml, which may name the store and its keys.",
        show_default=False,
    ),
]
KeysOption = Annotated[
    list[str] | None,
    typer.Option(
        "--encryption-keys",
        metavar="FILE",
        help="The key of a sealed store; others may follow. Also A2AD_ENCRYPTION_KEYS.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="One JSON object on each line.")]


@dataclass(frozen=True, repr=False)
class StoreOptions:
    """Each field is a flag. As for a server, flags and variables beat the file."""

    store: Annotated[
        str | None,
        typer.Option(
            envvar="A2AD_STORE",
            help="A SQLite file, or a postgresql:// URL. Default: that of --config, or a2ad.db.",
            show_default=False,
        ),
    ] = None
    keys: KeysOption = None
    config: ConfigOption = None

    def locate(self) -> tuple[str, list[Path]]:
        """The store and its key files."""
        # Typer would split the variable at spaces, which a path may have.
        keys = self.keys or os.environ.get("A2AD_ENCRYPTION_KEYS") or None
        flags, fields = {"store": self.store, "encryption_keys": keys}, Settings.model_fields
        given = {name: value for name, value in flags.items() if value is not None}
        file = read_config(self.config, fields, given) if self.config else ConfigFile()
        # Only these two are judged: the file's other settings may go with flags of the server's.
        values = {name: fields[name].default for name in flags} | {**file.settings, **given}
        try:
            location = TypeAdapter(str).validate_python(values["store"])
            return location, TypeAdapter(CommaList[Path]).validate_python(values["encryption_keys"])
        except ValidationError as error:
            raise file.error("store or encryption_keys", first_problem(error)[1]) from None

    def run(self, work: Callable[[Store], Awaitable[T]]) -> T:
        async def session() -> T:
            store = await open_for_operator(*self.locate())
            try:
                return await work(store)
            finally:
                await store.close()

        return run_on_store(session())


def run_on_store(session: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(session)
    except StoreUnavailable:
        raise SetupError("the store stopped answering; it is safe to run this again") from None


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def item(self, record: dict[str, Any], headline: str, detail: str = "") -> None:
        if self._as_json:
            typer.echo(json.dumps(record))
            return
        typer.echo(safe_line(headline))
        if detail:
            typer.echo(textwrap.indent(safe(detail).rstrip(), "    "))

    def note(self, text: str) -> None:
        if not self._as_json:
            typer.echo(text)


def as_time(milliseconds: int, *, exactly: bool = False) -> str:
    moment = as_datetime(milliseconds)
    return moment.isoformat(timespec="milliseconds" if exactly else "seconds").replace(
        "+00:00", "Z"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
