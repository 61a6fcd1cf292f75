"""The `exec` tool."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from chatspan.core.config import AgentSettings
from chatspan.core.scope import Scope
from chatspan.sdk import Context, ExecEnv, RequireApproval, ToolResult, hooks
from chatspan.sdk._declarations import ToolDeclaration

from ..function import FunctionTool
from ..tool import Plan, ToolError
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
        super().__init__(ToolDeclaration(self._prepare, "exec", about, settings.owner_only), None, "builtin")
        self.timeout_seconds = settings.timeout_seconds + GRACE_SECONDS  # its own timeout keeps the output

    async def plan(self, params: dict[str, Any], ctx: Context) -> Plan:
        return await self._prepare(**self.arguments(params, ctx))

    async def _prepare(
        self, ctx: Context, command: Command, timeout_seconds: Annotated[float, Field(gt=0)] | None = None
    ) -> Plan:
        settings = self._settings
        seconds = min(timeout_seconds or settings.timeout_seconds, settings.timeout_seconds)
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

        approval = RequireApproval("Run a command", f"It runs {self._place}.") if settings.approval else None
        return Plan(run, approval, f"Environment: {', '.join(sorted(variables))}" if variables else "")

    def _shell(self, ctx: Context) -> Shell:
        workspace = ctx.workspace_dir.resolve()
        workspace.mkdir(parents=True, exist_ok=True)
        setup = Scope.of(ctx).setup
        store = setup.base_dir / Path(setup.config.store).expanduser()
        private = {folder.resolve() for folder in (Path.home(), setup.base_dir, store.parent)}
        return shell_for(self._settings, workspace, sorted(private))
