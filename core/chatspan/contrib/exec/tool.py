"""The `exec` tool."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from chatspan.contrib.workspace import check_workspace
from chatspan.sdk import Context, Finding, RequireApproval, ToolResult
from chatspan.sdk.tools import (
    FunctionTool,
    PreparedCall,
    SourceContext,
    ThreadLimiter,
    Tool,
    ToolError,
    ToolSource,
    refusals_to_model,
)

from .hosts import check_host, shell_for
from .settings import ExecSettings
from .shell import Shell, run_command

GRACE_SECONDS = 5
Command = Annotated[str, Field(min_length=1, max_length=30_000, pattern=r"^[^\x00]*$")]


class Exec(ToolSource):
    """The `exec` tool."""

    settings: ExecSettings

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        check_host(self.settings, context.key)
        if self.settings.host == "sandbox":
            check_workspace(context)
        self._tools: list[Tool] = [_ExecTool(self.settings, context)]

    def tools(self, agent_id: str) -> list[Tool]:
        return self._tools

    def risks(self, agent_id: str, open_accounts: Sequence[str]) -> Iterator[Finding]:
        settings = self.settings
        is_unguarded = not (settings.owner_only or settings.approval or settings.host == "sandbox")
        anyone = f"Anyone may write to {', '.join(open_accounts)}"
        fix = f'Keep `owner_only` and `approval` on in [{self.context.key}], and set host = "sandbox" there.'
        if open_accounts and is_unguarded:
            yield Finding("fault", f"{anyone}, and run commands unasked through `exec`.", fix)
        elif open_accounts:
            problem = f"{anyone}, and a stranger's text can steer the `exec` of agent {agent_id}."
            yield Finding("warning", problem, f"Close `dm_policy` and `group_policy`, or else: {fix}")
        elif is_unguarded:
            yield Finding("warning", "Any admitted sender can run commands unasked with `exec`.", fix)


class _ExecTool(FunctionTool):
    input_kind = "shell"

    def __init__(self, settings: ExecSettings, context: SourceContext) -> None:
        self._settings = settings
        self._context = context
        self._file_threads = ThreadLimiter()
        self._place = {
            "gateway": "in the workspace, on the gateway's machine",
            "sandbox": "in the workspace, in a sandbox with no network",
            "node": f"on the machine {settings.node}",
        }[settings.host]
        description = (
            f"Run a POSIX shell command {self._place}, and get its output. It has no input, and it ends "
            f"after at most {settings.timeout_seconds:g} seconds, with all that it started."
        )
        if settings.background_seconds:
            description += (
                f" With `background`, it may take {settings.background_seconds:g} seconds: the call returns at "
                "once, and you are woken with the output when it ends."
            )
        super().__init__(
            self._prepare_command,
            name="exec",
            description=description,
            kind="builtin",
            owner_only=settings.owner_only,
            # The command's own timeout must come first, since that one keeps the output.
            timeout_seconds=settings.timeout_seconds + GRACE_SECONDS,
        )
        self.personal = False

    async def prepare(self, params: dict[str, Any], ctx: Context) -> PreparedCall:
        return await self._prepare_command(**self.arguments(params, ctx))

    async def _prepare_command(
        self,
        ctx: Context,
        command: Command,
        timeout_seconds: Annotated[float, Field(gt=0)] | None = None,
        background: bool = False,
    ) -> PreparedCall:
        """Its signature is the tool's schema. The variables are resolved now, so that the approver sees their names."""
        settings = self._settings
        longest = settings.background_seconds if background else settings.timeout_seconds
        if not longest:
            raise ToolError("Commands cannot run in the background here.")
        seconds = min(timeout_seconds or longest, longest)
        variables = await ctx.resolve_exec_env("exec", settings.host)

        async def run() -> ToolResult:
            return await self._execute(command, variables, seconds)

        async def start_in_background() -> ToolResult:
            with refusals_to_model():
                command_id = await ctx.run_in_background(run, seconds)
            return ToolResult(f"Started as {command_id}. You are woken when it ends, so do not wait for it.")

        approval = RequireApproval("Run a command", f"It runs {self._place}.") if settings.approval else None
        note = f"Environment: {', '.join(sorted(variables))}" if variables else ""
        return PreparedCall(start_in_background if background else run, approval, note)

    async def _execute(self, command: str, variables: dict[str, str], seconds: float) -> ToolResult:
        settings = self._settings
        try:
            shell = await self._file_threads.run(self._shell)
            result = await run_command(
                shell, command, variables, seconds=seconds, max_output_bytes=settings.max_output_bytes
            )
        except OSError as error:
            raise ToolError(f"The command could not be started: {error}") from None
        code = result.exit_code
        ending = f"[Killed after {seconds:g} seconds.]" if code is None else f"[Exit code {code}.]"
        details = {"host": settings.host, "exit_code": code, "timed_out": code is None}
        return ToolResult(f"{result.output.rstrip()}\n{ending}".lstrip("\n"), details, is_error=code != 0)

    def _shell(self) -> Shell:
        workspace = self._context.workspace_dir.resolve()
        workspace.mkdir(parents=True, exist_ok=True)
        # A store has other files beside it, so its whole folder is hidden.
        folders = [path if path.is_dir() else path.parent for path in self._context.private_paths]
        hidden = {folder.resolve() for folder in (Path.home(), *folders)}
        return shell_for(self._settings, workspace, sorted(hidden))
