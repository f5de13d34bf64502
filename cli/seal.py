"""`a2ad seal`."""

from functools import partial
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn

from a2ad.core.errors import SetupError
from a2ad.service.admin import upkeep
from a2ad.service.store.sealing.keys import Keys

from .shared_flags import with_flags
from .store_access import StoreOptions, run_on_store
from .terminal import safe_line


@with_flags
def seal(
    store: StoreOptions,
    rewrap: Annotated[
        bool,
        typer.Option("--rewrap", help="Only retire the other keys. Servers may be running."),
    ] = False,
) -> None:
    """Encrypt all of a store's content anew, so that only the first key opens it.

    Stop its servers first. If this is cut off, run it again.
    """
    location, files = store.locate()
    if not files:
        raise SetupError("name a key file, as in: a2ad seal --encryption-keys store.key")
    if rewrap:
        run_on_store(upkeep.rewrap(location, Keys(files)))
    else:
        columns = SpinnerColumn(), "Sealing: {task.completed:,.0f} rows so far"
        with Progress(*columns, console=Console(stderr=True), transient=True) as shown:
            advance = partial(shown.advance, shown.add_task(""))
            run_on_store(upkeep.seal(location, Keys(files), advance))
    typer.echo(f"The store is sealed, and only {safe_line(str(files[0]))} opens it.")
