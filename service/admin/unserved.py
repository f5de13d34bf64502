"""Unfinished tasks of an agent that no server serves, as after a rename. Nothing runs them.

They are never given to another agent on a guess, and they may be left on purpose: a folder's store
is used for one agent after another, and on PostgreSQL their own server may be about to start.
"""

import logging
from collections import Counter
from collections.abc import Mapping

from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import STATES, TERMINAL

from ..api.agent import Agent
from ..store.contract import Store
from ..store.retry import repeat
from .tasks import replicas

log = logging.getLogger("a2ad")

_SECONDS_BETWEEN_LOOKS = 60
_TASKS_TO_COMPARE = 100


class UnservedTasks:
    def __init__(self, store: Store, agents: Mapping[str, Agent], *, is_shared: bool) -> None:
        self._store = store
        self._agents = agents
        self._is_shared = is_shared
        self._reported: set[str] = set()

    async def refuse_rename(self) -> None:
        """Raises SetupError if an agent that is new to the store has a skill that they wait for."""
        tally = await self._store.upkeep.tally()
        known = {tenant for tenant, _ in tally}
        newcomers = [
            agent
            for tenant, agent in self._agents.items()
            if tenant not in known and not (self._is_shared and agent.has_given_tenant)
        ]
        if not newcomers:
            return
        for old, tasks in (await self._count(tally)).items():
            groups = [(old, state) for state in STATES - TERMINAL]
            rows = await self._store.upkeep.latest(groups, None, _TASKS_TO_COMPARE)
            for agent in newcomers:
                if any(row.skill in agent.skills for row in rows):
                    raise SetupError(self._seems_renamed(agent, old, tasks))

    def _seems_renamed(self, agent: Agent, old: str, tasks: int) -> str:
        otherwise = f"give it tenant={agent.tenant!r}" if self._is_shared else "use another --store"
        return (
            f"{agent.name} seems to have been renamed: {_describe(old, tasks)}. "
            f"To keep them, give it Agent(..., tenant={old!r}), or [agents.{old}] in the config "
            f"file. If it is another agent, {otherwise}. {_how_to_leave(old)}"
        )

    async def run(self) -> None:
        """On a shared store, an agent's last server may stop at any time."""
        await repeat(self._report, lambda: _SECONDS_BETWEEN_LOOKS)

    async def _report(self) -> None:
        unserved = await self._count(await self._store.upkeep.tally())
        for tenant in unserved.keys() - self._reported:
            what = _describe(tenant, unserved[tenant])
            log.warning(
                "Tasks wait until their agent is served: %s. %s", what, _how_to_leave(tenant)
            )
        self._reported = set(unserved)

    async def _count(self, tally: Mapping[tuple[str, int], int]) -> dict[str, int]:
        """By tenant. A paused agent's tasks are meant to wait."""
        unfinished = Counter[str]()
        for (tenant, state), tasks in tally.items():
            if state not in TERMINAL and tenant not in self._agents:
                unfinished[tenant] += tasks
        if not unfinished:
            return {}
        others = await replicas(self._store) if self._is_shared else []
        served = {name for each in others if each.lease_left_ms > 0 for name in each.report.agents}
        left_out = served | await self._store.paused()
        return {tenant: tasks for tenant, tasks in unfinished.items() if tenant not in left_out}


def _describe(tenant: str, tasks: int) -> str:
    counted = f"{tasks} unfinished task{'s' * (tasks != 1)}"
    return f"the store has {counted} of the tenant {tenant!r}, which no server serves"


def _how_to_leave(tenant: str) -> str:
    return (
        f"To leave them for later, run `a2ad pause {tenant}`; "
        f"to end them, `a2ad abort` those that `a2ad tasks --agent {tenant}` lists"
    )
