"""An MCP server, on stdio or, given a port, on HTTP. It notes what it sees in events.log."""

import asyncio
import os
import sys
from pathlib import Path

from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("Sample tools", instructions="For tests.", version="3.1", log_level="ERROR")


class Sum(BaseModel):
    total: int


def note(event):
    with Path("events.log").open("a") as log:
        print(event, file=log)


@server.tool()
def add(a: int, b: int) -> Sum:
    """Add two numbers."""
    return Sum(total=a + b)


@server.tool(structured_output=False)
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool(structured_output=False)
def pid() -> str:
    return str(os.getpid())


@server.tool(structured_output=False)
def token(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


@server.tool(structured_output=False)
def everything() -> list:
    text = types.TextResourceContents(uri="file:///a.md", text="# A", mime_type="text/markdown")
    blob = types.BlobResourceContents(uri="file:///b.bin", blob="AAE=")
    return [
        types.ImageContent(data="iVBORw==", mime_type="image/png"),
        types.EmbeddedResource(resource=text),
        types.EmbeddedResource(resource=blob),
        types.ResourceLink(name="c.pdf", uri="https://example.com/c.pdf"),
    ]


@server.tool()
def refuse() -> str:
    raise ToolError("No such city")


@server.tool()
async def chatter(context: Context) -> str:
    for n in range(2000):
        await context.report_progress(n)
    await asyncio.Event().wait()


@server.tool()
async def hang(label: str, context: Context) -> str:
    await context.report_progress(1, 4, "Waiting")
    try:
        await asyncio.Event().wait()
    finally:
        note(f"stopped {label}")


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
