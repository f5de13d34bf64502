"""An MCP server as an agent: each tool is a skill."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema_rs
from mcp import Client, MCPError, types

from a2ad.core import codec
from a2ad.core.errors import InvalidParams, ParseError, SetupError, invalid, quoted
from a2ad.core.lifecycle import WORKING
from a2ad.core.parts import BINARY, JSON, TEXT, Content, File, to_exact_part, to_parts
from a2ad.core.validation import check_part
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Agent
from ..api.outcomes import Failed
from ..api.run import Run, handle_of
from ..api.skill import Skill, json_path
from ..settings.mcp import MCPSettings
from .mcp_link import MCPLink, describe

log = logging.getLogger("a2ad.adapters")


@asynccontextmanager
async def agent_of(settings: MCPSettings, folder: Path | None) -> AsyncIterator[Agent]:
    link = MCPLink(settings, folder)
    async with link.running() as client:
        info = client.server_info or types.Implementation(name="", version="")
        name = (info.title or info.name).strip() or "MCP tools"
        agent = Agent(
            name,
            info.description or client.instructions or f"The tools of {name}.",
            version=info.version or "1.0.0",
        )
        for tool in _allowed(await _all_tools(client), settings.mcp_tools):
            try:
                agent.add(_skill_for(tool, link, settings.mcp_timeout))
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                problem = f"the schema of tool {quoted(tool.name)} is unusable"
                problem += f" ({str(error).splitlines()[0]})"
                if settings.mcp_tools:
                    raise SetupError(f"--mcp-tools: {problem}") from None
                log.warning("A tool is not served, as %s", problem)
        if not agent.skills:
            raise SetupError("--mcp: the server has no tool with a usable schema")
        yield agent


async def _all_tools(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    seen: set[str | None] = set()
    cursor = None
    while cursor not in seen:
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except (MCPError, ValueError) as error:
            cause = describe(error)
            raise SetupError(f"--mcp: the server does not list its tools: {cause}") from None
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor or None
    return tools


def _allowed(tools: dict[str, types.Tool], names: list[str]) -> list[types.Tool]:
    if not tools:
        raise SetupError("--mcp: the server has no tools")
    for name in names:
        if name not in tools:
            raise SetupError(f"--mcp-tools: there is no tool {name}; there are {', '.join(tools)}")
    return [tool for name, tool in tools.items() if name in names or not names]


@dataclass(frozen=True, kw_only=True)
class ToolSkill(Skill):
    validator: Any

    def read_arguments(self, message: pb.Message) -> tuple[Any, ...]:
        for index, part in enumerate(message.parts):
            if part.HasField("data"):
                return (self._checked(Content([part]).data, f"message.parts[{index}].data"),)
        return (self._checked(self._from_text(Content(message.parts).text), "message.parts"),)

    def _from_text(self, text: str) -> Any:
        """For callers that send only text: the sole string argument, or all of them as JSON."""
        schema = self.input_schema or {}
        properties = schema.get("properties", {})
        with suppress(ParseError):
            parsed = codec.loads(text.encode())
            if isinstance(parsed, dict) and (not properties or parsed.keys() <= properties.keys()):
                return parsed
        match schema.get("required") or list(properties):
            case []:
                return {}
            case [name] if _is_string(properties.get(name)):
                return {name: text}
        names = ", ".join(properties)
        raise invalid("message.parts", f"needs a data part for skill {self.id!r}, with: {names}")

    def _checked(self, arguments: Any, field: str) -> Any:
        if not isinstance(arguments, dict):
            raise invalid(field, "must be an object that holds the arguments")
        for fault in self.validator.iter_errors(arguments):
            raise invalid(field + json_path(fault.instance_path), f"is not valid: {fault.message}")
        return arguments


def _is_string(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def _skill_for(tool: types.Tool, link: MCPLink, timeout: float | None) -> Skill:
    validator = jsonschema_rs.validator_for(tool.input_schema, offline=True, mask="the value")
    return ToolSkill(
        function=partial(_call_tool, link, tool.name),
        id=tool.name,
        name=tool.title or tool.name,
        description=tool.description or tool.name,
        tags=[tool.name],
        input_modes=[JSON, TEXT],
        output_modes=[JSON, TEXT] if tool.output_schema else [TEXT, "*/*"],
        input_schema=tool.input_schema,
        output_schema=tool.output_schema,
        validator=validator,
        timeout=timeout,
    )


async def _call_tool(
    link: MCPLink, name: str, run: Run, arguments: dict[str, Any]
) -> list[pb.Part] | None:
    handle = handle_of(run)

    async def report(progress: float, total: float | None, message: str | None) -> None:
        count = f"{progress:.15g} of {total:.15g}" if total else f"{progress:.15g}"
        # Not run.status: its CancelledError would end the session that all calls share.
        if not handle.closed:
            handle.set_status(WORKING, to_parts(f"{message} ({count})" if message else count))

    try:
        result = await link.call(name, arguments, report)
        parts = [part for block in result.content for part in to_parts(_content_of(block))]
        for part in parts:
            check_part(part, "content")
    except MCPError as error:
        # A parse error is the SDK's own, for a reply that it could not read.
        if error.code in (types.PARSE_ERROR, types.INTERNAL_ERROR):
            raise _unusable_reply(error) from error
        raise Failed(f"The tool refused the call: {error.message}") from error
    except (ValueError, RuntimeError, InvalidParams) as error:
        raise _unusable_reply(error) from error
    if result.is_error:
        raise Failed(parts or "The tool failed")
    if result.structured_content is not None:
        _add_structured(parts, result.structured_content)
    return parts or None


def _unusable_reply(error: Exception) -> Failed:
    """So that the caller does not take it for a call that is safe to repeat."""
    return Failed(f"The tool may have done its work, but gave no usable result: {describe(error)}")


def _add_structured(parts: list[pb.Part], content: Any) -> None:
    exact = to_exact_part(content)
    if not exact.HasField("data"):
        # Most tools have sent the same JSON as text already.
        for part in parts:
            with suppress(ValueError, RecursionError):
                if json.loads(part.text) == content:
                    part.media_type = JSON
                    return
    parts.append(exact)


def _content_of(block: types.ContentBlock) -> str | File | pb.Part:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return File(_decoded(block.data), media_type=block.mime_type)
    if isinstance(block, types.ResourceLink):
        return File(name=block.name, media_type=block.mime_type or "", url=str(block.uri))
    resource = block.resource
    name = str(resource.uri).rpartition("/")[2]
    if isinstance(resource, types.TextResourceContents):
        return pb.Part(text=resource.text, filename=name, media_type=resource.mime_type or TEXT)
    return File(_decoded(resource.blob), name, resource.mime_type or BINARY)


def _decoded(text: str) -> bytes:
    """As in A2A's own JSON: in either alphabet, padded or not, and with nothing else in it."""
    return codec.from_json({"raw": text}, pb.Part).raw
