"""Settings that work, but are risky. `chatspan doctor` shows them."""

import ipaddress
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from chatspan.core.config import Config, ExecSettings
from chatspan.sdk import Channel, Finding

_CLOSE = "Close `dm_policy` and `group_policy`"


def open_access(config: Config, channels: Mapping[str, Channel]) -> Iterator[Finding]:
    """What strangers can do."""
    open_ids = [id for id, each in channels.items() if "open" in (each.settings.dm_policy, each.settings.group_policy)]
    for name, agent in config.agents.items():
        reached = ", ".join(id for id in open_ids if _leads_to(config, id, name))
        if "exec" in agent.tools:
            yield from _exec(name, agent.exec, reached)
        if reached and (tools := _tools_for_anyone(config, name)):
            fix = f"{_CLOSE}, or route strangers to another agent than {name}."
            yield Finding("warning", f"Anyone may write to {reached}, and use {', '.join(tools)}.", fix)
    for id in open_ids:
        if config.providers and not channels[id].settings.tokens_per_day:
            fix = f"Set `tokens_per_day` in [channels.{id}]."
            yield Finding("warning", f"Anyone may write to {id}, and spend the model's tokens.", fix)


def exposed_secrets(config: Config, base_dir: Path) -> Iterator[Finding]:
    yield from readable_by_others(base_dir / ".env")
    for name, provider in config.providers.items():
        url = urlsplit(provider.base_url)
        if provider.api_key and url.scheme == "http" and not _is_loopback(url.hostname or ""):
            yield Finding("warning", f"providers.{name} sends its key unencrypted.", "Use an https:// URL.")
    if config.admin and not _is_loopback(config.admin.host):
        fix = "Put a proxy with TLS in front of it, or remove `admin.host`."
        yield Finding("warning", "The control page listens beyond this machine, without encryption.", fix)


def readable_by_others(path: Path) -> Iterator[Finding]:
    if os.name == "posix" and path.is_file() and path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
        yield Finding("warning", f"Any user of this machine can open {path.name}.", f"Run: chmod 600 {path}")


def _leads_to(config: Config, account_id: str, agent: str) -> bool:
    routes = (route for route in config.routes if route.agent == agent and not route.sender)
    return agent == "default" or any(route.account in (None, account_id) for route in routes)


def _exec(agent: str, shell: ExecSettings, open_accounts: str) -> Iterator[Finding]:
    fix = f'Keep `owner_only` and `approval` on in [agents.{agent}.exec], and set host = "sandbox" there.'
    unguarded = not (shell.owner_only or shell.approval or shell.host == "sandbox")
    if open_accounts and unguarded:
        yield Finding("fault", f"Anyone may write to {open_accounts}, and run commands unasked through `exec`.", fix)
    elif open_accounts:
        problem = f"Anyone may write to {open_accounts}, and a stranger's text can steer the `exec` of agent {agent}."
        yield Finding("warning", problem, f"{_CLOSE}, or else: {fix}")
    elif unguarded:
        yield Finding("warning", "Any admitted sender can run commands unasked with `exec`.", fix)


def _tools_for_anyone(config: Config, name: str) -> list[str]:
    agent = config.agents[name]
    built_in = agent.tools if agent.share_workspace else ()
    tools: list[str] = [tool for tool in built_in if tool.endswith("_file") or tool == "send_message"]
    for id, server in config.mcp.items():
        if not (server.is_for_owners or server.roles) and (not server.agents or name in server.agents):
            tools.append(f"mcp.{id}")
    return tools


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
