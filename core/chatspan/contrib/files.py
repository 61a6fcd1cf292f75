"""The built-in tools that work on the workspace's files."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from chatspan.sdk import Context, Finding, Media, ReplyPayload, SettingsError
from chatspan.sdk.tools import (
    AgentInfo,
    FunctionTool,
    SourceContext,
    ThreadLimiter,
    Tool,
    ToolError,
    ToolSource,
    page_of,
)

from .workspace import Workspace, check_workspace

MAX_TEXT_BYTES = 20_000_000
MAX_SENT_BYTES = 50_000_000
FilePath = Annotated[str, Field(min_length=1, max_length=4096, description="Relative to the workspace.")]


class Files(ToolSource):
    """One of the file tools: the one that its entry point is named after."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        if os.name != "posix":
            raise SettingsError(f'The tool "{context.name}" needs Linux or macOS; take it out of `tools`.')
        check_workspace(context)
        [self._agent] = context.agents.values()
        self._tools = [_BUILDERS[context.name](self._agent)]

    def tools(self, agent_id: str) -> list[Tool]:
        return self._tools

    def risks(self, agent_id: str, open_accounts: Sequence[str]) -> Iterator[Finding]:
        """Each of the agent's file tools gives the same finding, which is shown once."""
        if open_accounts and self._agent.share_workspace:
            names = ", ".join(name for name in self._agent.tools if name in _BUILDERS)
            fix = f"Close `dm_policy` and `group_policy`, or route strangers to another agent than {agent_id}."
            yield Finding("warning", f"Anyone may write to {', '.join(open_accounts)}, and use {names}.", fix)


class _FileTool(FunctionTool):
    def __init__(self, function: Callable[..., Any], agent: AgentInfo, *, for_all: bool = False) -> None:
        super().__init__(function, kind="builtin", owner_only=not (for_all or agent.share_workspace))
        self.personal = for_all and not agent.share_workspace  # only an owner's calls may name a file
        self.read_only = function.__name__ == "read_file"
        self._is_shared = agent.share_workspace

    def writes_as_owner(self, params: dict[str, Any]) -> bool:
        return bool(params.get("path")) and not (self.read_only or self._is_shared)

    def paths(self, params: dict[str, Any], ctx: Context) -> tuple[str, ...]:
        path = params.get("path")
        if not isinstance(path, str) or "\0" in path:
            return ()
        return (str(Workspace(ctx.workspace_dir).locate(path)),)


def _read_tool(agent: AgentInfo) -> Tool:
    def read_file(ctx: Context, path: FilePath, offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a text file, from the character at `offset`. A long file comes in pages."""
        text = _read_text(Workspace(ctx.workspace_dir), path).removeprefix("\ufeff").replace("\r\n", "\n")
        return page_of(text, offset, agent.max_tool_result_chars)

    return _FileTool(read_file, agent)


def _write_tool(agent: AgentInfo) -> Tool:
    def write_file(ctx: Context, path: FilePath, content: str) -> str:
        """Create or replace a text file, and any folders that it needs."""
        workspace = Workspace(ctx.workspace_dir)
        with workspace.editing():
            _write_text(workspace, path, content)
        return f"Wrote {path}."

    return _FileTool(write_file, agent)


def _patch_tool(agent: AgentInfo) -> Tool:
    def patch_file(
        ctx: Context, path: FilePath, old: Annotated[str, Field(min_length=1)], new: str, every: bool = False
    ) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `every` is set."""
        workspace = Workspace(ctx.workspace_dir)
        with workspace.editing():
            text = _read_text(workspace, path)
            # `read_file` shows every line end as \n, so in a Windows file the model's text is converted back.
            if "\r\n" in text and ("\n" not in old or old not in text or old[0] == "\n"):
                old = _with_windows_line_ends(old)
                new = _with_windows_line_ends(new)
            count = text.count(old)
            if count == 0:
                raise ToolError(f"`old` is not in {path}. Read the file, and copy the text exactly.")
            if count > 1 and not every:
                raise ToolError(f"`old` is in {path} {count} times. Give more of the text, or set `every`.")
            _check_size(len(text) + count * (len(new) - len(old)))
            _write_text(workspace, path, text.replace(old, new))
        return f"Patched {path} in {count} {'place' if count == 1 else 'places'}."

    return _FileTool(patch_file, agent)


def _send_tool(agent: AgentInfo) -> Tool:
    threads = ThreadLimiter()

    async def send_message(ctx: Context, text: str = "", path: FilePath | None = None) -> str:
        """Send a message, a file from the workspace, or both to this chat now, ahead of your answer."""
        if not (text.strip() or path):
            raise ToolError("Give `text`, `path` or both.")
        if ctx.address is None:
            raise ToolError("This run has no chat to send to.")
        media: tuple[Media, ...] = ()
        if path:
            if not (ctx.is_owner or agent.share_workspace):
                raise ToolError("Only an owner may be sent files from the workspace.")
            data = await threads.run(lambda: Workspace(ctx.workspace_dir).read(path, MAX_SENT_BYTES))
            media = (Media(data=data, filename=os.path.basename(path)),)
        if not (await ctx.reply(ReplyPayload(text, media))).delivery_ids:
            raise ToolError("The message was withheld.")
        return "Sent."

    return _FileTool(send_message, agent, for_all=True)


_BUILDERS = {"read_file": _read_tool, "write_file": _write_tool, "patch_file": _patch_tool, "send_message": _send_tool}


def _read_text(workspace: Workspace, path: str) -> str:
    try:
        return workspace.read(path, MAX_TEXT_BYTES).decode()
    except UnicodeDecodeError:
        raise ToolError(f"{path} is not UTF-8 text.") from None


def _write_text(workspace: Workspace, path: str, text: str) -> None:
    data = text.encode()
    _check_size(len(data))
    workspace.write(path, data)


def _with_windows_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ToolError(f"The file would be larger than the limit of {MAX_TEXT_BYTES:,} bytes.")
