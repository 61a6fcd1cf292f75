"""The `exec` tool."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from chatspan.core.agent.tools.function import FunctionTool
from chatspan.core.agent.tools.tool import Plan, ToolError, refusals_to_model
from chatspan.core.config import AgentSettings
from chatspan.core.scope import Scope
from chatspan.sdk import Context, ExecEnv, RequireApproval, ToolResult, hooks
from chatspan.sdk._declarations import ToolDeclaration

from .environment import merge_contributions
from .hosts import check_host, shell_for
from .process import Shell, run_command

GRACE_SECONDS = 5
Command = Annotated[str, Field(min_length=1, max_length=30_000, pattern=r"^[^\x00]*$")]


class ExecTool(FunctionTool):
    input_kind = "shell"

    def __init__(self, agent_id: str, agent: AgentSettings) -> None:
        self._settings = settings = agent.exec
        check_host(settings, f"agents.{agent_id}.exec")
        self._place = {
            "gateway": "in the workspace, on the gateway's machine",
            "sandbox": "in the workspace, in a sandbox with no network",
            "node": f"on the machine {settings.node}",
        }[settings.host]
        about = (
            f"Run a POSIX shell command {self._place}, and get its output. It has no input, and it ends "
            f"after at most {settings.timeout_seconds:g} seconds, with all that it started."
        )
        if settings.background_seconds:
            about += (
                f" With `background`, it may take {settings.background_seconds:g} seconds: the call returns at "
                "once, and you are woken with the output when it ends."
            )
        super().__init__(ToolDeclaration(self._prepare, "exec", about, settings.owner_only), None, "builtin")
        self.personal = False
        self.timeout_seconds = settings.timeout_seconds + GRACE_SECONDS  # its own timeout keeps the output

    async def plan(self, params: dict[str, Any], ctx: Context) -> Plan:
        return await self._prepare(**self.arguments(params, ctx))

    async def _prepare(
        self,
        ctx: Context,
        command: Command,
        timeout_seconds: Annotated[float, Field(gt=0)] | None = None,
        background: bool = False,
    ) -> Plan:
        settings = self._settings
        longest = settings.background_seconds if background else settings.timeout_seconds
        if not longest:
            raise ToolError("Commands cannot run in the background here.")
        seconds = min(timeout_seconds or longest, longest)
        event = ExecEnv(tool_name="exec", host=settings.host)
        variables = merge_contributions(await Scope.of(ctx).collect(hooks.resolve_exec_env, event, ctx))

        async def run() -> ToolResult:
            try:
                shell = await asyncio.to_thread(self._shell, ctx)
                outcome = await run_command(
                    shell, command, variables, seconds=seconds, max_output_bytes=settings.max_output_bytes
                )
            except OSError as error:
                raise ToolError(f"The command could not be started: {error}") from None
            code = outcome.exit_code
            ending = f"[Killed after {seconds:g} seconds.]" if code is None else f"[Exit code {code}.]"
            details = {"host": settings.host, "exit_code": code, "timed_out": code is None}
            return ToolResult(f"{outcome.output.rstrip()}\n{ending}".lstrip("\n"), details, code != 0)

        async def start() -> ToolResult:
            with refusals_to_model():
                id = await Scope.of(ctx).runtime.schedule.commands.start(ctx, run, seconds)
            return ToolResult(f"Started as {id}. You are woken when it ends, so do not wait for it.")

        approval = RequireApproval("Run a command", f"It runs {self._place}.") if settings.approval else None
        note = f"Environment: {', '.join(sorted(variables))}" if variables else ""
        return Plan(start if background else run, approval, note)

    def _shell(self, ctx: Context) -> Shell:
        workspace = ctx.workspace_dir.resolve()
        workspace.mkdir(parents=True, exist_ok=True)
        setup = Scope.of(ctx).setup
        store = setup.base_dir / Path(setup.config.store).expanduser()
        private = {folder.resolve() for folder in (Path.home(), setup.base_dir, store.parent)}
        return shell_for(self._settings, workspace, sorted(private))
