"""Settings that work, but are risky. `chatspan doctor` shows them."""

import ipaddress
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from chatspan.core.agent.tools.toolbox import LoadedSource
from chatspan.core.config import Config
from chatspan.sdk import Channel, Finding


def open_access(config: Config, channels: Mapping[str, Channel], sources: Iterable[LoadedSource]) -> Iterator[Finding]:
    """What strangers can do."""
    open_ids = [id for id, each in channels.items() if "open" in (each.settings.dm_policy, each.settings.group_policy)]
    for loaded in sources:
        for agent_id in loaded.agent_ids:
            yield from loaded.source.risks(agent_id, [id for id in open_ids if _leads_to(config, id, agent_id)])
    for id in open_ids:
        if config.providers and not channels[id].settings.tokens_per_day:
            fix = f"Set `tokens_per_day` in [channels.{id}]."
            yield Finding("warning", f"Anyone may write to {id}, and spend the model's tokens.", fix)


def exposed_secrets(config: Config, base_dir: Path) -> Iterator[Finding]:
    yield from readable_by_others(base_dir / ".env")
    for name, provider in config.providers.items():
        url = urlsplit(provider.base_url or "")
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
