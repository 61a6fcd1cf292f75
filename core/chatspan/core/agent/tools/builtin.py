"""The tools that come with chatspan. Each is off until an agent's `tools` lists it."""

import pkgutil
from pathlib import Path
from types import MappingProxyType

from chatspan.core.config import AgentSettings, Config
from chatspan.sdk import SettingsError, nearest

from .tool import Tool

FACTORIES = MappingProxyType(
    {
        "read_file": "chatspan.core.agent.tools.files:read_tool",
        "write_file": "chatspan.core.agent.tools.files:write_tool",
        "patch_file": "chatspan.core.agent.tools.files:patch_tool",
        "send_message": "chatspan.core.agent.tools.files:send_tool",
        "exec": "chatspan.core.agent.tools.exec.tool:ExecTool",
        "cron": "chatspan.core.schedule.tools:cron_tool",
        "spawn_subagent": "chatspan.core.schedule.tools:subagent_tool",
    }
)
"""Each is called with the agent's id and settings, and returns the `Tool`."""


def builtin_tools(agent_id: str, agent: AgentSettings) -> list[Tool]:
    tools = []
    for name in dict.fromkeys(agent.tools):
        if name not in FACTORIES:
            raise SettingsError(f'agents.{agent_id}.tools: "{name}" is no built-in tool. {nearest(name, FACTORIES)}')
        tool: Tool = pkgutil.resolve_name(FACTORIES[name])(agent_id, agent)
        tool.agents = (agent_id,)
        tools.append(tool)
    return tools


def check_workspace(config: Config, base_dir: Path, workspace: Path) -> None:
    """Tools that are confined to the workspace must not find the gateway's secrets and history in it."""
    confined = any(
        name in ("read_file", "write_file", "patch_file", "send_message")
        or (name == "exec" and agent.exec.host == "sandbox")
        for agent in config.agents.values()
        for name in agent.tools
    )
    private = (base_dir, base_dir / Path(config.store).expanduser())
    if confined and any(path.resolve().is_relative_to(workspace.resolve()) for path in private):
        raise SettingsError(
            "workspace: it holds the settings, the .env or the store, which the agent's tools could then read "
            'and change. Give it a folder of its own, such as "workspace".'
        )
