"""The policy that `--allow` and `a2ad.toml` give, at start-up and whenever the file changes."""

import logging
from collections.abc import Collection

from pydantic import TypeAdapter, ValidationError

from ..settings import Settings
from ..settings.callers import AllowList
from ..settings.config_file import ConfigFile, read_config
from ..settings.types import first_problem
from .policy import Policy

log = logging.getLogger("a2ad.auth")


def read_policy(settings: Settings, tenants: Collection[str], old: Policy | None) -> Policy:
    """Raises SetupError. `tenants` are those that are served."""
    first = file = settings.file
    # Also at start-up: the file may have changed while the agents were loaded. A pipe is spent.
    if first.path and not first.path.is_fifo():
        file = read_config(first.path, type(settings).model_fields, first.overridden)
        if changed := _needing_a_restart(first, file):
            log.warning("%s: a restart is needed for %s", file.path, ", ".join(changed))
    for tenant, table in file.agents.items():
        if not (table.kinds or tenant in tenants):
            raise file.unserved(tenant, tenants)
    # An agent that has left the file is served until the restart, and must not be open to all.
    before = old.allow_by_tenant if old else _lists_in(first)
    kept = {
        tenant: listed
        for tenant, listed in before.items()
        if tenant not in file.agents and tenant in first.agents
    }
    return Policy(_server_list(settings, file), kept | _lists_in(file), file.scopes)


def _lists_in(file: ConfigFile) -> dict[str, Collection[str]]:
    return {tenant: each.allow for tenant, each in file.agents.items() if each.allow is not None}


def _server_list(settings: Settings, file: ConfigFile) -> list[str] | None:
    if not file.path or "allow" in file.overridden:
        return settings.allow
    try:
        return TypeAdapter[list[str] | None](AllowList).validate_python(file.settings.get("allow"))
    except ValidationError as error:
        raise file.error("allow", first_problem(error)[1]) from None


def _needing_a_restart(first: ConfigFile, now: ConfigFile) -> list[str]:
    def fixed(file: ConfigFile) -> dict[str, object]:
        agents = {
            f"agents.{tenant}": table.model_dump(exclude={"allow"}, exclude_defaults=True)
            for tenant, table in file.agents.items()
        }
        return {**file.settings, "allow": None, **agents}

    before, after = fixed(first), fixed(now)
    return [name for name in before | after if before.get(name) != after.get(name)]
