"""`a2ad purge` and `a2ad backup`."""

from pathlib import Path
from typing import Annotated

import typer

from a2ad.core.errors import SetupError, quoted
from a2ad.service.admin import upkeep
from a2ad.service.store import store_at
from a2ad.service.telemetry.faults import storable

from .shared_flags import with_flags
from .store_access import StoreOptions, counted
from .terminal import safe_line

_OWED = {"step": "pending undo", "delegate": "pending child cancellation", "cancel": "abort notice"}


@with_flags
def purge(
    store: StoreOptions,
    caller: Annotated[str, typer.Argument(help="As in the audit log, such as key:alice.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete every task of one caller, running ones too, with its messages and webhooks."""
    name, caller = quoted(caller, 200), storable(caller)
    owed = store.run(lambda opened: opened.upkeep.owed(caller))
    dropped = " and ".join(counted(count, _OWED[kind]) for kind, count in sorted(owed.items()))
    if not yes:
        if dropped:
            typer.echo(f"This drops {dropped}, which then never run.")
        typer.confirm(f"Delete every task of {name} for good?", abort=True)
    if not (removed := store.run(lambda opened: upkeep.purge(opened, caller))):
        raise SetupError(f"{name} has no task; name a caller as the audit log does, like key:alice")
    typer.echo(f"Deleted {counted(removed, 'task')} of {name}.")
    if dropped:
        typer.echo(f"Dropped {dropped}.")


@with_flags
def backup(
    store: StoreOptions,
    target: Annotated[Path, typer.Argument(help="The copy. It must not exist yet.")],
) -> None:
    """Copy a SQLite store as of one moment, even while it is served."""
    target = target.expanduser()
    location, _ = store.locate()
    upkeep.backup(store_at(location), target)
    typer.echo(f"Wrote {safe_line(str(target))} ({counted(target.stat().st_size, 'byte')}).")
