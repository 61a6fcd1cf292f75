"""An MCP server's tools, as chatspan's."""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

import jsonschema
from mcp import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from chatspan.sdk import Context, ToolResult, ToolSpec
from chatspan.sdk.tools import Tool, ToolError, as_result

from .settings import McpSettings

log = logging.getLogger(__name__)

CallServer = Callable[[str, dict[str, Any]], Awaitable[types.CallToolResult]]


class McpTool(Tool):
    def __init__(self, name: str, settings: McpSettings, call: CallServer, listed: types.Tool) -> None:
        schema = {"type": "object", "properties": {}, **listed.input_schema}
        validator: Any = jsonschema.validators.validator_for(schema)
        validator.check_schema(schema, format_checker=None)  # or a pattern in JavaScript's dialect would fail it
        self.spec = ToolSpec(name, listed.description or "", schema, "mcp")
        self.owner_only = settings.is_for_owners
        self.roles = settings.roles
        self.agents = settings.agents
        self._call = call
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

    async def run(self, params: dict[str, Any], ctx: Context) -> ToolResult:
        result = await self._call(self._remote_name, params)
        content = "\n".join(map(_text, result.content)) or as_result(result.structured_content).content
        return ToolResult(content, result.structured_content, result.is_error)


def offer(server_name: str, settings: McpSettings, call: CallServer, listed: list[types.Tool]) -> list[McpTool]:
    """Each tool under a name that providers take. One whose name is valid as it is keeps it."""
    tools: dict[str, McpTool] = {}
    for tool in sorted(listed, key=lambda tool: (_valid(tool.name) != tool.name, tool.name)):
        name = f"{server_name}__{_valid(tool.name)}"
        if len(name) > 64 or name in tools:
            name = f"{name[:55]}_{hashlib.sha256(tool.name.encode()).hexdigest()[:8]}"
        try:
            tools[name] = McpTool(name, settings, call, tool)
        except jsonschema.SchemaError as error:  # a provider would refuse every request that held it
            log.warning("mcp.%s: %s is left out, as its schema is invalid: %s", server_name, name, error.message)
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
