"""An HTTP server on mcp 1.x, whose protocol has sessions that a restart forgets."""

import asyncio
import os
import sys

from mcp.server.fastmcp import Context, FastMCP

server = FastMCP("Old tools", host="127.0.0.1", port=int(sys.argv[1]), log_level="ERROR")


@server.tool(structured_output=False)
def pid() -> str:
    return str(os.getpid())


@server.tool(structured_output=False)
def token(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


@server.tool()
async def hang(label: str, context: Context) -> str:
    await context.report_progress(1, 4, "Waiting")
    await asyncio.Event().wait()


server.run("streamable-http")
