"""The tools that come with chatspan. Each is off until an agent's `tools` lists it."""

import pkgutil
from types import MappingProxyType

from chatspan.core.config import AgentSettings
from chatspan.sdk import SettingsError, nearest

from .tool import Tool

FACTORIES = MappingProxyType(
    {
        "read_file": "chatspan.core.agent.tools.files:read_tool",
        "write_file": "chatspan.core.agent.tools.files:write_tool",
        "patch_file": "chatspan.core.agent.tools.files:patch_tool",
        "send_message": "chatspan.core.agent.tools.files:send_tool",
        "exec": "chatspan.core.agent.tools.exec.tool:ExecTool",
    }
)
"""Each is called with the agent's id and settings, and returns the `Tool`."""


def builtin_tools(agent_id: str, agent: AgentSettings) -> list[Tool]:
    tools = []
    for name in dict.fromkeys(agent.tools):
        if name not in FACTORIES:
            raise SettingsError(
                f'agents.{agent_id}.tools: "{name}" is no built-in tool. {nearest(name, FACTORIES)}'
            )
        tool: Tool = pkgutil.resolve_name(FACTORIES[name])(agent_id, agent)
        tool.agents = (agent_id,)
        tools.append(tool)
    return tools
