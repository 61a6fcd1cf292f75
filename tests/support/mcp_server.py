"""A real MCP server: over stdio, or over HTTP on the listening socket whose descriptor is the argument."""

import os
import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sample", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="about.me")
def about(ctx: Context) -> dict[str, object]:
    request = ctx.request_context.request
    return {"pid": os.getpid(), "env": dict(os.environ), "key": request and request.headers.get("x-key")}


@server.tool(name="about_me")
def fail() -> str:
    raise ValueError("no")


@server.tool(name="long" * 20)
def crash() -> str:
    os._exit(1)


if sys.argv[1:]:
    import socket

    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
