"""The bundled `scripts` plugin: it runs the operator's programs on observe hooks."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict
from pydantic import Field, field_validator

from chatspan.sdk import MAX_BUDGET_MS, Context, Plugin, Secret, Settings, SettingsError, hooks, validate_settings
from chatspan.sdk.programs import ProgramFailed, locate, minimal_environment, run_program

log = logging.getLogger("chatspan")


class Script(Settings):
    """A program to run on a hook. It reads `{"hook", "event", "context"}` as JSON on its standard input."""

    on: str = Field(description='An observe hook, such as "session_end".')
    command: tuple[str, ...] = Field(min_length=1, description="The program and its arguments.")
    env: dict[str, Secret] = Field(default={}, description="Its environment, beyond a minimal one.")
    timeout_seconds: float = Field(default=30, gt=0, le=600, description="After this long it is killed.")
    at_once: int = Field(default=4, ge=1, le=64, description="How many may run at once; 1 keeps their order.")

    @field_validator("on")
    @classmethod
    def _known_hook(cls, name: str) -> str:
        try:
            return hooks.find(name).name
        except SettingsError as error:
            raise ValueError(str(error)) from None


class ScriptsSettings(Settings):
    run: tuple[Script, ...] = Field(default=(), description="The scripts.")


def build(config: Mapping[str, Any], base_dir: Path) -> Plugin[ScriptsSettings]:
    """Built from its settings, so that a hook without a script has no handler and costs nothing."""
    plugin = Plugin("scripts", config=ScriptsSettings)
    for index, script in enumerate(validate_settings(ScriptsSettings, config, "plugins.scripts.config").run):
        key = f"plugins.scripts.config.run.{index}"
        command = locate(script.command, base_dir)
        if hooks.find(script.on).kind != "observe":
            raise SettingsError(f"{key}.on: {script.on} awaits a result, and a script can only observe.")
        if shutil.which(command[0]) is None:
            raise SettingsError(
                f"{key}.command: {command[0]} is missing or not executable. Write the program and each "
                'argument apart, as ["./notify.sh", "--quiet"].'
            )
        plugin.on(script.on, timeout_ms=MAX_BUDGET_MS, background=True)(_handler(script, command, base_dir))
    return plugin


def _handler(script: Script, command: list[str], base_dir: Path) -> Callable[..., Awaitable[None]]:
    slots = asyncio.Semaphore(script.at_once)
    env = minimal_environment() | {name: value.get_secret_value() for name, value in script.env.items()}

    async def run_script(event: msgspec.Struct, ctx: Context) -> None:
        facts = {name: value for name, value in asdict(ctx).items() if name not in ("host", "plugin_id")}
        request = {"hook": script.on, "event": asdict(event), "context": facts}
        stdin = msgspec.json.encode(request, enc_hook=str) + b"\n"
        async with slots:
            try:
                await run_program(command, seconds=script.timeout_seconds, stdin=stdin, env=env, cwd=base_dir)
            except ProgramFailed as error:
                log.error("The %s script %s %s", script.on, script.command[0], error)

    return run_script
