"""`a2ad copy-store`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from a2ad.core.errors import SetupError
from a2ad.service.store import is_postgres, store_at
from a2ad.service.store.sealing.keys import Keys

from .store_access import ConfigOption, KeysOption, StoreOptions, counted, run_on_store


def copy_store(
    source: Annotated[str, typer.Argument(help="The SQLite file. Stop its server first.")],
    target: Annotated[str, typer.Argument(envvar="A2AD_STORE", help="A postgresql:// URL.")],
    keys: KeysOption = None,
    config: ConfigOption = None,
) -> None:
    """Copy a SQLite store into PostgreSQL: all of it, or nothing. The file is kept."""
    if "://" in source or not is_postgres(target):
        raise SetupError("copy-store takes a SQLite file, and then a postgresql:// URL")
    store_at(target)  # Says what to install if the driver is missing.
    from a2ad.service.store.postgres.from_sqlite import copy_from_sqlite

    _, files = StoreOptions(source, keys, config).locate()
    sealing = Keys(files) if files else None
    with Progress(console=Console(stderr=True)) as bar:
        copying = bar.add_task("Copying", visible=False)

        def show(done: int, total: int) -> None:
            bar.update(copying, completed=done, total=total, visible=True)

        tasks = run_on_store(copy_from_sqlite(Path(source), target, show, sealing))
    typer.echo(f"Copied {counted(tasks, 'task')}.")
