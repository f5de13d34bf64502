"""The Agent that users import: the declaration, with constructors for agents written otherwise."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from a2ad.core import durations
from a2ad.core.errors import SetupError

from ..api import agent
from ..api.run import Run
from ..api.skill import ConversationMode, SkillOptions
from ..settings.upstream import UpstreamSettings
from . import upstream


class Agent(agent.Agent):
    __doc__ = agent.Agent.__doc__

    @classmethod
    def from_executor(
        cls,
        executor: Any,
        card: Any,
        *,
        tenant: str | None = None,
        timeout: durations.Duration | None = None,
        share_contexts: bool = False,
        conversation: ConversationMode | None = None,
        concurrency: int | None = None,
        headers: Sequence[str] = (),
        secret_headers: Sequence[str] = (),
        lifespan: agent.Lifespan | None = None,
    ) -> "Agent":
        """Host an `AgentExecutor` of a2a-sdk 1.x or 0.3, with its `AgentCard`.

        `card` may also be the card's JSON, or a coroutine that builds it. With `share_contexts`,
        callers who send the same context id share the executor's memory of it.
        `timeout`, `conversation` and `concurrency` are as for each of the card's skills.
        `headers`, `secret_headers` and `lifespan` are as for an Agent.
        """
        from .executor import agent_for

        options = {"timeout": timeout, "conversation": conversation, "concurrency": concurrency}
        own = {"headers": headers, "secret_headers": secret_headers, "lifespan": lifespan}
        return agent_for(cls, executor, card, own | {"tenant": tenant}, share_contexts, options)

    @classmethod
    def from_upstream(
        cls,
        url: str,
        *,
        tenant: str = "upstream",
        wait_for: durations.Duration = "1d",
        timeout: durations.Duration | None = None,
        share_contexts: bool = False,
        conversation: ConversationMode | None = None,
        concurrency: int | None = None,
        headers: Sequence[str] = (),
        own_headers: Mapping[str, str] | None = None,
        lifespan: agent.Lifespan | None = None,
        **connect_options: Any,
    ) -> "Agent":
        """Serve the A2A agent at `url`, 1.0 or 0.3. It need not be up yet.

        A task waits `wait_for` each time that the upstream is down. `headers` names those of the
        caller's to pass on, and `own_headers` go with every request. The other options are those of
        `from_executor`, and those of `connect`, such as `token`.
        """
        if isinstance(headers, Mapping):
            raise TypeError("headers names the caller's to pass on; give values as own_headers")
        own = {"tenant": tenant, "headers": headers, "lifespan": lifespan}
        connect_options["headers"] = own_headers
        options = {"timeout": timeout, "conversation": conversation, "concurrency": concurrency}
        seconds = durations.seconds(wait_for, "wait_for")
        return upstream.agent_for(cls, url, own, share_contexts, seconds, options, connect_options)

    @classmethod
    def from_pydantic_ai(
        cls,
        agent: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        deps: Callable[[Run], Any] = lambda run: run,
        stream: bool = True,
        run_options: Mapping[str, Any] | None = None,
        skill: SkillOptions | None = None,
        **agent_options: Any,
    ) -> "Agent":
        """Serve a pydantic-ai `Agent` as one durable conversation skill.

        `deps` makes its dependencies from the Run. `run_options` go to `agent.run`, and `skill`
        has the options of `@agent.skill`. Other keywords are those of `Agent`.
        """
        _require("pydantic_ai", "pydantic-ai")
        from .dependencies import MadeBy
        from .llm import add_skill
        from .pydantic_ai import describe, run_pydantic_ai

        own_name, own_description = describe(agent)
        served = cls(name or own_name, description or own_description, **agent_options)
        options = {"stream": stream, **(run_options or {})}

        async def call(run: Run, **output: Any) -> None:
            await run_pydantic_ai(run, agent, deps=MadeBy(lambda: deps(run)), **options, **output)

        add_skill(served, call, _caller(), skill)
        return served

    @classmethod
    def from_openai_agents(
        cls,
        agent: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        context: Callable[[Run], Any] = lambda run: run,
        stream: bool = True,
        run_options: Mapping[str, Any] | None = None,
        skill: SkillOptions | None = None,
        **agent_options: Any,
    ) -> "Agent":
        """Serve an `Agent` of the OpenAI Agents SDK as one durable conversation skill.

        `context` makes its context from the Run. `run_options` go to `Runner.run`, and `skill` has
        the options of `@agent.skill`. Other keywords are those of `Agent`.
        """
        _require("agents", "openai-agents")
        from .dependencies import MadeBy
        from .llm import add_skill
        from .openai_agents import describe, run_openai_agents

        own_name, own_description = describe(agent)
        served = cls(name or own_name, description or own_description, **agent_options)
        options = {"stream": stream, **(run_options or {})}

        async def call(run: Run, **output: Any) -> None:
            made = MadeBy(lambda: context(run))
            await run_openai_agents(run, agent, context=made, **options, **output)

        add_skill(served, call, _caller(), skill)
        return served


def upstream_agent(settings: UpstreamSettings, tenant: str = "upstream") -> Agent:
    """The one that `--upstream` names, or a table of the config file."""
    assert settings.upstream
    secrets = {"token": settings.upstream_token, "api_key": settings.upstream_api_key}
    options: dict[str, Any] = {name: s.get_secret_value() for name, s in secrets.items() if s}
    options |= {
        "allow_cleartext": settings.upstream_cleartext,
        "timeout": settings.upstream_timeout,
    }
    return Agent.from_upstream(settings.upstream, tenant=tenant, **options)


def _require(module: str, extra: str) -> None:
    if not find_spec(module):
        raise SetupError(f"this agent needs the {extra} package: install a2ad[{extra}]")


def _caller() -> str:
    """The name of the module that called the calling constructor."""
    return str(sys._getframe(2).f_globals.get("__name__"))
