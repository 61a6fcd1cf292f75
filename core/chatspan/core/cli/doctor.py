"""`chatspan doctor`. It builds what the settings name, and `admin.doctor` examines that."""

from collections.abc import Callable
from typing import TypeVar

import click

from chatspan.core.admin.doctor import Built, examine, faults_of, scrubbed
from chatspan.core.app.adapters import build_channel
from chatspan.core.app.providers import load_provider
from chatspan.core.app.setup import InCode, Setup
from chatspan.core.app.tool_sources import load_tool_sources
from chatspan.core.base.readable import as_text
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.plugins.registry import Registry
from chatspan.core.telemetry import exporters
from chatspan.sdk import Finding, SettingsError

from .options import config_option
from .output import json_option, print_findings, print_json, say, with_progress

T = TypeVar("T")


@click.command()
@config_option
@json_option
def doctor(source: ConfigFile, as_json: bool) -> None:
    """Check the settings, store, plugins, models and accounts. It exits with 1 if it finds a fault.

    It makes one short call to each model. It sends no chat message and consumes no update, so it is safe
    beside a running gateway.
    """
    found = with_progress("Checking", _findings(source))
    levels = [finding.level for findings in found.values() for finding in findings]
    if as_json:
        print_json(found)
    else:
        for part, findings in found.items():
            click.secho(as_text(part), bold=True)
            print_findings(findings, links=True)
        say(f"\nFaults: {levels.count('fault')}. Warnings: {levels.count('warning')}.")
    raise SystemExit(int("fault" in levels))


async def _findings(source: ConfigFile) -> dict[str, list[Finding]]:
    secrets = Secrets()
    try:
        config = source.read(secrets)
    except SettingsError as error:
        return {"settings": scrubbed(faults_of(error), secrets)}
    secrets.learn(config)
    with secrets.kept_from_logs():
        found, built = _build(source, config, secrets)
        examined = await examine(config, source.base_dir, built, load_provider, secrets)
    for part, findings in examined.items():
        found.setdefault(part, []).extend(findings)
    return {part: scrubbed(findings, secrets) for part, findings in found.items() if findings}


def _build(source: ConfigFile, config: Config, secrets: Secrets) -> tuple[dict[str, list[Finding]], Built]:
    """Build it all as `run` would. If that fails, build each account and plugin alone to find every fault."""
    of_settings: list[Finding] = []
    found = {"settings": of_settings}

    def try_to(build: Callable[..., T], *arguments: object) -> T | None:
        try:
            return build(*arguments)
        except SettingsError as error:
            of_settings.extend(each for each in faults_of(source.blame(str(error))) if each not in of_settings)
            return None

    setup = try_to(Setup, config, source.base_dir, InCode(), secrets)
    channels = {}
    for id, table in config.channels.items():
        channel = setup.channels[id] if setup else try_to(build_channel, id, table, source.base_dir)
        if channel:
            channels[id] = channel
    secrets.learn([channel.settings for channel in channels.values()])
    for id, plugin in config.plugins.items():
        if plugin.enabled and (setup or try_to(Registry.of_one, id, config, source.base_dir)):
            found[f"plugins.{id}"] = [Finding("ok", "It loads.")]
    tool_sources = setup.tool_sources if setup else try_to(load_tool_sources, config, source.base_dir, (), secrets)
    try_to(exporters.check_installed, config.telemetry)

    if not of_settings:
        of_settings.append(Finding("ok", f"Read from {source.path or 'the environment'}."))
    if not config.channels:
        fix = "Add a table under [channels]." if source.path else "Run `chatspan init`."
        of_settings.append(Finding("warning", "With no account, it chats in the terminal.", fix))
    if "default" not in config.agents:
        fix = "Add a `model` or an `entry` to [agents.default]."
        found["agents.default"] = [Finding("warning", "There is no model, so the bot only echoes.", fix)]
    return found, Built(channels, tool_sources or [])
