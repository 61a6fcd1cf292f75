"""The tools that one agent has, from all its sources."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence

from chatspan.core.base.deadline import isolated
from chatspan.sdk import Context, SettingsError, ToolSpec
from chatspan.sdk.tools import SourceContext, Tool, ToolSource

log = logging.getLogger("chatspan")

OPEN_SECONDS = 120
_SLOW_SECONDS = 5
CLOSE_SECONDS = 30


class LoadedSource:
    """A tool source, which is other people's code: once the gateway runs, its failures cost only its own tools."""

    def __init__(self, source: ToolSource, context: SourceContext, plugin_id: str | None = None) -> None:
        self.source = source
        self.key = context.key
        self.agent_ids = context.agents.keys()
        self.plugin_id = plugin_id
        self.system_prompts = {agent_id: source.system_prompt(agent_id) for agent_id in self.agent_ids}
        self._problem: str | None = None
        """Why its tools could not be listed the last time."""

    def tools(self, agent_id: str) -> Sequence[Tool]:
        try:
            tools = list(self.source.tools(agent_id))
            for tool in tools:
                if not isinstance(tool.spec, ToolSpec):
                    raise TypeError("a tool's `spec` is a ToolSpec")
                tool.plugin_id = self.plugin_id
        except Exception as error:
            if self._problem is None:
                log.exception("%s: its tools cannot be listed, so they are left out", self.key)
            self._problem = f"its tools cannot be listed: {type(error).__name__}: {error}"
            return ()
        self._problem = None
        return tools

    def health(self) -> Mapping[str, str | None]:
        """What is wrong with each of its parts, under the name that an operator is shown."""
        try:
            parts = {self.key: self._problem} if self._problem else self.source.health()
            return {f"{self.source.label} {part}": problem and str(problem) for part, problem in parts.items()}
        except Exception as error:
            return {f"{self.source.label} {self.key}": f"its health is unknown: {type(error).__name__}: {error}"}

    async def open(self) -> None:
        slow = "%s: it is still being opened, and has up to %d s for that"
        warning = asyncio.get_running_loop().call_later(_SLOW_SECONDS, log.warning, slow, self.key, OPEN_SECONDS)
        try:
            await isolated(OPEN_SECONDS, self.source.open())
        except SettingsError:
            raise
        except Exception as error:
            raise SettingsError(f"{self.key}: it cannot be opened: {type(error).__name__}: {error}") from None
        finally:
            warning.cancel()

    async def close(self) -> None:
        try:
            await isolated(CLOSE_SECONDS, self.source.close())
        except Exception:
            log.exception("%s: it did not close cleanly", self.key)


class Toolbox:
    def __init__(self, agent_id: str, sources: Iterable[LoadedSource]) -> None:
        self._agent_id = agent_id
        self._sources = [source for source in sources if agent_id in source.agent_ids]
        self._owners: dict[str, LoadedSource] = {}
        """The source of each tool that was there at the start. A tool that turns up later cannot take its name."""
        for source in self._sources:
            for tool in source.tools(agent_id):
                name = tool.spec.name
                if first := self._owners.get(name):
                    raise SettingsError(
                        f'Two tools are named "{name}", from {_origin(first)} and {_origin(source)}. '
                        "Use @plugin.tool(name=...)."
                    )
                self._owners[name] = source

    def system_prompt(self, base: str) -> str:
        """The agent's own system prompt, followed by what the sources add."""
        additions = [text for each in self._sources if (text := each.system_prompts[self._agent_id])]
        return "\n\n".join([base, *additions])

    def offered(self, ctx: Context) -> dict[str, Tool]:
        """The tools that this run may call, by name."""
        if not self._sources:
            return {}
        tools: dict[str, Tool] = {}
        for source in self._sources:
            for tool in source.tools(self._agent_id):
                if self._owners.get(tool.spec.name, source) is source:
                    tools.setdefault(tool.spec.name, tool)
        return {name: tool for name, tool in tools.items() if tool.is_offered(ctx)}

    def specs(self, ctx: Context) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self.offered(ctx).values()) if self._sources else ()


def _origin(source: LoadedSource) -> str:
    return f'plugin "{source.plugin_id}"' if source.plugin_id else source.key
