"""The configured MCP servers, as one source of tools."""

import asyncio
import importlib.util
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import anyio

from chatspan.sdk import Finding, SettingsError, nearest
from chatspan.sdk.tools import SourceContext, Tool, ToolSource

from .settings import McpSettings

if TYPE_CHECKING:
    from .connection import McpServer

START_SECONDS = 10


class McpServers(ToolSource):
    """MCP servers, by name."""

    settings: dict[str, McpSettings]
    label = "MCP server"

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._servers: list[McpServer] = []
        self._tasks: list[asyncio.Task[None]] = []
        for name, settings in self.settings.items():
            self._check_settings(name, settings)
            from . import connection  # it needs the extra, which was checked just above

            self._servers.append(connection.McpServer(name, settings, context))

    def tools(self, agent_id: str) -> list[Tool]:
        """The tools of the servers that are connected now."""
        return [tool for server in self._servers for tool in server.tools]

    async def open(self) -> None:
        """Wait a while for each server's first try. One that is slower joins when it is ready."""
        self._tasks = [asyncio.create_task(server.keep_connected()) for server in self._servers]
        with anyio.move_on_after(START_SECONDS):
            for server in self._servers:
                await server.tried.wait()

    async def close(self) -> None:
        tasks = self._tasks
        self._tasks = []
        for server, task in zip(self._servers, tasks, strict=False):
            server.stop(task)
        await asyncio.gather(*tasks, return_exceptions=True)

    def health(self) -> dict[str, str | None]:
        return {server.name: server.problem for server in self._servers}

    async def check(self) -> list[Finding]:
        return [
            Finding("fault", f"{name}: {problem}", f"Check `command` or `url` in [mcp.{name}].")
            if problem
            else Finding("ok", f"{name} is connected.")
            for name, problem in self.health().items()
        ]

    def risks(self, agent_id: str, open_accounts: Sequence[str]) -> Iterator[Finding]:
        for_anyone = [
            f"mcp.{name}"
            for name, server in self.settings.items()
            if not (server.is_for_owners or server.roles) and (not server.agents or agent_id in server.agents)
        ]
        if open_accounts and for_anyone:
            problem = f"Anyone may write to {', '.join(open_accounts)}, and use {', '.join(for_anyone)}."
            fix = f"Close `dm_policy` and `group_policy`, or route strangers to another agent than {agent_id}."
            yield Finding("warning", problem, fix)

    def _check_settings(self, name: str, settings: McpSettings) -> None:
        # With no "__" in a prefix, two servers' tools never share a name.
        if len(name) > 32 or not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", name):
            raise SettingsError(
                f"mcp.{name}: the name begins its tools' names; use up to 32 letters, digits, "
                '"-" and single "_" between them.'
            )
        known = self.context.agents
        for agent_id in settings.agents:
            if agent_id not in known:
                raise SettingsError(
                    f"mcp.{name}.agents: there is no [agents.{agent_id}]; add it. {nearest(agent_id, known)}"
                )
        if importlib.util.find_spec("mcp") is None:
            raise SettingsError(f'mcp.{name}: needs an extra; run: pip install "chatspan[mcp]"')
