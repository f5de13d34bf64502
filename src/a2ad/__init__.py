"""Serve and call agents on the Agent2Agent protocol.

Names load on first use, so that a client never imports the server.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from a2ad.client import connect as connect
    from a2ad.client import connect_blocking as connect_blocking
    from a2ad.core.errors import A2AError as A2AError
    from a2ad.core.parts import File as File
    from a2ad.service.adapters.agent import Agent as Agent
    from a2ad.service.adapters.llm import Approval as Approval
    from a2ad.service.adapters.openai_agents import run_openai_agents as run_openai_agents
    from a2ad.service.adapters.pydantic_ai import run_pydantic_ai as run_pydantic_ai
    from a2ad.service.api.agent import Extension as Extension
    from a2ad.service.api.call import Call as Call
    from a2ad.service.api.call import Caller as Caller
    from a2ad.service.api.outcomes import AuthRequired as AuthRequired
    from a2ad.service.api.outcomes import Failed as Failed
    from a2ad.service.api.outcomes import InputRequired as InputRequired
    from a2ad.service.api.outcomes import Rejected as Rejected
    from a2ad.service.api.run import Run as Run
    from a2ad.service.api.step import Limit as Limit
    from a2ad.service.api.step import outside_step as outside_step
    from a2ad.service.api.step import step as step
    from a2ad.service.api.step import step_key as step_key
    from a2ad.service.asgi import ASGIApp as ASGIApp
    from a2ad.service.server import Server as Server
    from a2ad.service.settings import Settings as Settings
else:
    _HOMES = {
        "A2AError": "core.errors",
        "ASGIApp": "service.asgi",
        "Agent": "service.adapters.agent",
        "Approval": "service.adapters.llm",
        "AuthRequired": "service.api.outcomes",
        "Call": "service.api.call",
        "Caller": "service.api.call",
        "Extension": "service.api.agent",
        "Failed": "service.api.outcomes",
        "File": "core.parts",
        "InputRequired": "service.api.outcomes",
        "Limit": "service.api.step",
        "Rejected": "service.api.outcomes",
        "Run": "service.api.run",
        "Server": "service.server",
        "Settings": "service.settings",
        "connect": "client",
        "connect_blocking": "client",
        "outside_step": "service.api.step",
        "step": "service.api.step",
        "step_key": "service.api.step",
    }
    __all__ = list(_HOMES)
    # These need an extra, so `import *` leaves them out.
    _HOMES["run_openai_agents"] = "service.adapters.openai_agents"
    _HOMES["run_pydantic_ai"] = "service.adapters.pydantic_ai"

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'a2ad' has no attribute {name!r}")
        return getattr(import_module(f"a2ad.{_HOMES[name]}"), name)
