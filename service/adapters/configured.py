"""The agents that settings name: by a flag such as `--mcp`, or in the tables of `a2ad.toml`."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from a2ad.core.errors import SetupError

from ..api.agent import Agent, check_tenant
from ..api.loader import load_agents
from ..settings import Settings
from ..settings.config_file import ConfigFile
from .agent import upstream_agent
from .mcp import mcp_agent


def load_targets(file: ConfigFile) -> dict[str, Agent]:
    """By tenant. It runs each target's module, unless that is loaded already."""
    agents = {}
    for tenant, table in file.agents.items():
        if table.target:
            with _blaming(file, tenant):
                [agents[tenant]] = load_agents([table.target], file.folder)
    return agents


async def open_agents(
    given: Sequence[Agent], settings: Settings, parts: AsyncExitStack
) -> list[Agent]:
    """`given`, and all that the settings add. What those need stays open with `parts`."""
    file, agents = settings.file, list(given)
    if settings.upstream:
        agents.append(upstream_agent(settings))
    if settings.mcp:
        folder = file.folder if "mcp" in file.settings else None
        agents.append(await parts.enter_async_context(mcp_agent(settings, folder)))
    tenants, targets = [agent.tenant for agent in agents], load_targets(file)
    for tenant, table in file.agents.items():
        if not table.kinds:
            if tenant not in tenants:
                raise file.unserved(tenant, tenants)
            continue
        with _blaming(file, tenant):
            if table.mcp:
                agent = await parts.enter_async_context(mcp_agent(table, file.folder))
            elif table.upstream:
                agent = upstream_agent(table, tenant)
            else:
                agent = targets[tenant]
                if agent in agents:  # It is served under another name too.
                    agent = copy.copy(agent)
            agent.tenant, agent.has_given_tenant = check_tenant(tenant), True
        agents.append(agent)
    return agents


def source_folders(file: ConfigFile) -> set[Path]:
    """Where the targets' code is, as far as their names tell."""
    targets = (table.target for table in file.agents.values() if table.target)
    return {(file.folder / target).parent for target in targets}


@contextmanager
def _blaming(file: ConfigFile, tenant: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, ValueError) as error:
        raise file.error(f"agents.{tenant}", str(error)) from None
