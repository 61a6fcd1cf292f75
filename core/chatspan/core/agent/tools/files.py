"""The built-in tools that work on the workspace's files."""

import asyncio
import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from chatspan.core.config import AgentSettings
from chatspan.sdk import Context, Media, ReplyPayload, SettingsError

from .function import FunctionTool, declare
from .tool import Tool, ToolError, page_of
from .workspace import Workspace

MAX_TEXT_BYTES = 20_000_000
MAX_SENT_BYTES = 50_000_000
FilePath = Annotated[str, Field(min_length=1, max_length=4096, description="Relative to the workspace.")]


class _FileTool(FunctionTool):
    def __init__(self, function: Callable[..., Any], agent: AgentSettings, *, for_all: bool = False) -> None:
        if os.name != "posix":
            raise SettingsError(f'The tool "{function.__name__}" needs Linux or macOS; take it out of `tools`.')
        super().__init__(declare(function, owner_only=not (for_all or agent.share_workspace)), None, "builtin")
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


def read_tool(agent_id: str, agent: AgentSettings) -> Tool:
    def read_file(ctx: Context, path: FilePath, offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a text file, from the character at `offset`. A long file comes in pages."""
        text = _read_text(Workspace(ctx.workspace_dir), path).removeprefix("\ufeff").replace("\r\n", "\n")
        return page_of(text, offset, agent.max_tool_result_chars)

    return _FileTool(read_file, agent)


def write_tool(agent_id: str, agent: AgentSettings) -> Tool:
    def write_file(ctx: Context, path: FilePath, content: str) -> str:
        """Create or replace a text file, and any folders that it needs."""
        workspace = Workspace(ctx.workspace_dir)
        with workspace.editing():
            _write_text(workspace, path, content)
        return f"Wrote {path}."

    return _FileTool(write_file, agent)


def patch_tool(agent_id: str, agent: AgentSettings) -> Tool:
    def patch_file(
        ctx: Context, path: FilePath, old: Annotated[str, Field(min_length=1)], new: str, every: bool = False
    ) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `every` is set."""
        workspace = Workspace(ctx.workspace_dir)
        with workspace.editing():
            text = _read_text(workspace, path)
            if "\r\n" in text and ("\n" not in old or old not in text or old[0] == "\n"):
                old, new = (piece.replace("\r\n", "\n").replace("\n", "\r\n") for piece in (old, new))
            count = text.count(old)
            if count == 0:
                raise ToolError(f"`old` is not in {path}. Read the file, and copy the text exactly.")
            if count > 1 and not every:
                raise ToolError(f"`old` is in {path} {count} times. Give more of the text, or set `every`.")
            _check_size(len(text) + count * (len(new) - len(old)))
            _write_text(workspace, path, text.replace(old, new))
        return f"Patched {path} in {count} {'place' if count == 1 else 'places'}."

    return _FileTool(patch_file, agent)


def send_tool(agent_id: str, agent: AgentSettings) -> Tool:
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
            data = await asyncio.to_thread(lambda: Workspace(ctx.workspace_dir).read(path, MAX_SENT_BYTES))
            media = (Media(data=data, filename=os.path.basename(path)),)
        if not (await ctx.reply(ReplyPayload(text, media))).delivery_ids:
            raise ToolError("The message was withheld.")
        return "Sent."

    return _FileTool(send_message, agent, for_all=True)


def _read_text(workspace: Workspace, path: str) -> str:
    try:
        return workspace.read(path, MAX_TEXT_BYTES).decode()
    except UnicodeDecodeError:
        raise ToolError(f"{path} is not UTF-8 text.") from None


def _write_text(workspace: Workspace, path: str, text: str) -> None:
    data = text.encode()
    _check_size(len(data))
    workspace.write(path, data)


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ToolError(f"The file would be larger than the limit of {MAX_TEXT_BYTES:,} bytes.")
