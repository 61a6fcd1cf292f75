"""The configured MCP servers, as one source of tools."""

import asyncio
import importlib.util
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from chatspan.core.agent.tools.tool import Tool
from chatspan.core.config import McpSettings
from chatspan.sdk import SettingsError

if TYPE_CHECKING:
    from .connection import McpServer

START_SECONDS = 10


class McpServers:
    def __init__(self, servers: Mapping[str, McpSettings], base_dir: Path) -> None:
        self._servers: list[McpServer] = []
        self._tasks: list[asyncio.Task[None]] = []
        for name, settings in servers.items():
            # With no "__" in a prefix, two servers' tools never share a name.
            if len(name) > 32 or not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", name):
                raise SettingsError(
                    f"mcp.{name}: the name begins its tools' names; use up to 32 letters, digits, "
                    '"-" and single "_" between them.'
                )
            if importlib.util.find_spec("mcp") is None:
                raise SettingsError(f'mcp.{name}: needs an extra; run: pip install "chatspan[mcp]"')
            from . import connection

            self._servers.append(connection.McpServer(name, settings, base_dir))

    async def start(self) -> None:
        """Wait a while for each server's first try. One that is slower joins when it is ready."""
        self._tasks = [asyncio.create_task(server.keep_connected()) for server in self._servers]
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                for server in self._servers:
                    await server.tried.wait()

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        for server, task in zip(self._servers, tasks, strict=False):
            server.stop(task)
        await asyncio.gather(*tasks, return_exceptions=True)

    def tools(self) -> list[Tool]:
        """The tools of the servers that are connected now."""
        return [tool for server in self._servers for tool in server.tools]

    def health(self) -> dict[str, str | None]:
        """What is wrong with each server, or `None`."""
        return {server.name: server.problem for server in self._servers}
