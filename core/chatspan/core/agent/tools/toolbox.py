"""The tools that one agent has: built in, from plugins, and from MCP servers that are up."""

from collections.abc import Callable, Iterable, Sequence

from chatspan.sdk import Context, SettingsError, ToolSpec

from .tool import Tool


class Toolbox:
    def __init__(self, fixed: Iterable[Tool], live: Callable[[], Sequence[Tool]] | None) -> None:
        self._live = live
        self._fixed: dict[str, Tool] = {}
        for tool in fixed:
            first = self._fixed.setdefault(tool.spec.name, tool)
            if first is not tool:
                owners = " and ".join(
                    f'plugin "{each.plugin_id}"' if each.plugin_id else "chatspan" for each in (first, tool)
                )
                raise SettingsError(
                    f'Two tools are named "{tool.spec.name}", from {owners}. Use @plugin.tool(name=...).'
                )

    def offered(self, ctx: Context) -> dict[str, Tool]:
        tools = self._fixed
        if self._live:
            tools = {tool.spec.name: tool for tool in self._live()} | tools
        return {name: tool for name, tool in tools.items() if tool.is_offered(ctx)}

    def specs(self, ctx: Context) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self.offered(ctx).values()) if self._fixed or self._live else ()
