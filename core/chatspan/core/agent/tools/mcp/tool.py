"""An MCP server's tools, as chatspan's."""

import hashlib
import logging
import re
from functools import partial
from typing import TYPE_CHECKING, Any

import jsonschema
from mcp import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from chatspan.core.agent.tools.function import as_result
from chatspan.core.agent.tools.tool import Plan, Tool, ToolError
from chatspan.sdk import Context, ToolResult, ToolSpec

if TYPE_CHECKING:
    from .connection import McpServer

log = logging.getLogger(__name__)


class McpTool(Tool):
    def __init__(self, server: "McpServer", name: str, listed: types.Tool) -> None:
        schema = {"type": "object", "properties": {}, **listed.input_schema}
        validator: Any = jsonschema.validators.validator_for(schema)
        validator.check_schema(schema, format_checker=None)  # or a pattern in JavaScript's dialect would fail it
        self.spec = ToolSpec(name, listed.description or "", schema, "mcp")
        self.owner_only = server.settings.is_for_owners
        self.roles = server.settings.roles
        self.agents = server.settings.agents
        self._server = server
        self._remote_name = listed.name
        self._validator = validator(schema, registry=Registry())  # empty, so no `$ref` is ever fetched

    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        try:
            fault = jsonschema.exceptions.best_match(self._validator.iter_errors(params))
        except (Unresolvable, re.error):
            return params  # the server judges them
        if fault:
            raise ToolError(f"Wrong parameters. {fault.json_path}: {fault.message[:300]}")
        return params

    async def plan(self, params: dict[str, Any], ctx: Context) -> Plan:
        return Plan(partial(self._run, params))

    async def _run(self, params: dict[str, Any]) -> ToolResult:
        result = await self._server.call(self._remote_name, params)
        content = "\n".join(map(_text, result.content)) or as_result(result.structured_content).content
        return ToolResult(content, result.structured_content, result.is_error)


def offer(server: "McpServer", listed: list[types.Tool]) -> list[McpTool]:
    """Each tool under a name that providers take. One whose name is valid as it is keeps it."""
    tools: dict[str, McpTool] = {}
    for tool in sorted(listed, key=lambda tool: (_valid(tool.name) != tool.name, tool.name)):
        name = f"{server.name}__{_valid(tool.name)}"
        if len(name) > 64 or name in tools:
            name = f"{name[:55]}_{hashlib.sha256(tool.name.encode()).hexdigest()[:8]}"
        try:
            tools[name] = McpTool(server, name, tool)
        except jsonschema.SchemaError as error:  # a provider would refuse every request that held it
            log.warning("mcp.%s: %s is left out, as its schema is invalid: %s", server.name, name, error.message)
    return list(tools.values())


def _valid(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
    return f"[{block.type} content, which cannot be shown]"
