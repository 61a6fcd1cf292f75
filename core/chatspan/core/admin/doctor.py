"""What `chatspan doctor` examines. It starts no account, sends no chat message and consumes no update.

The command builds the accounts, providers and tool sources, as `run` would, and hands them to these checks.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chatspan.core.accounts.access import ALL_GRANTS, Access
from chatspan.core.agent.models.client import ModelClient
from chatspan.core.agent.tools.toolbox import LoadedSource
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import AgentSettings, Config
from chatspan.core.store import Store, store_at
from chatspan.sdk import Channel, Checks, Connects, Finding, Message, SettingsError, nearest
from chatspan.sdk.models import ModelError, ModelRequest, ProviderSettings

from . import risks, status

CHECK_SECONDS = 90
Check = Callable[[], Awaitable[Sequence[Finding]]]
LoadProvider = Callable[[str, ProviderSettings], ModelClient]


class Built(NamedTuple):
    """As much as could be built from the settings."""

    channels: Mapping[str, Channel]
    tool_sources: Sequence[LoadedSource]


async def examine(
    config: Config, base_dir: Path, built: Built, load_provider: LoadProvider, secrets: Secrets
) -> dict[str, list[Finding]]:
    """Findings by the part of the settings that they concern. One broken part hides no other."""
    channels, tool_sources = built
    checks: dict[str, Check] = {"store": partial(_check_store, config, base_dir, channels)}
    for id, channel in channels.items():
        checks[f"channels.{id}"] = partial(check_account, channel)
    for id, agent in config.agents.items():
        checks[f"agents.{id}"] = partial(_check_agent, load_provider, config, agent)
    for key in dict.fromkeys(each.key for each in tool_sources):
        checks[key] = partial(_check_tool_sources, [each for each in tool_sources if each.key == key])
    checks["risks"] = partial(_check_risks, config, base_dir, channels, tool_sources)
    results = await asyncio.gather(*(attempt(check, secrets) for check in checks.values()))
    return dict(zip(checks, results, strict=True))


async def attempt(check: Check, secrets: Secrets) -> list[Finding]:
    """Whatever a check raises, an adapter's too, is a fault."""
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            findings = await check()
    except SettingsError as error:
        findings = faults_of(error)
    except Exception as error:
        problem = f"The check did not finish: {secrets.describe(error)}"
        findings = [Finding("fault", problem, "Check the network, and any URL or proxy in these settings.")]
    return scrubbed(findings, secrets)


def scrubbed(findings: Sequence[Finding], secrets: Secrets) -> list[Finding]:
    return [
        each.replace(message=secrets.scrub(each.message), fix=each.fix and secrets.scrub(each.fix)) for each in findings
    ]


async def check_account(channel: Channel) -> Sequence[Finding]:
    if not isinstance(channel, Checks):
        return [Finding("ok", "Its settings are valid. This adapter has no check of its own.")]
    if isinstance(channel, Connects):
        await channel.open()
    try:
        return await channel.check()
    finally:
        if isinstance(channel, Connects):
            await channel.close()


async def check_model(
    load_provider: LoadProvider, name: str, settings: ProviderSettings, request: ModelRequest
) -> list[Finding]:
    """One short call: a list of models proves neither the key nor the name."""
    provider = load_provider(name, settings.model_copy(update={"retries": 0}))
    try:
        await provider.complete(request.replace(turn=[Message("user", "Reply with one word: ok")]))
    except ModelError as error:
        fix = f"Check `base_url` and `api_key` in [providers.{name}], and that the server is running."
        with suppress(ModelError):
            if (models := await provider.list_models()) and request.model not in models:
                fix = f"The server lists no such model. {nearest(request.model, models)}"
        return [Finding("fault", f"{request.model} does not answer: {error}", fix)]
    finally:
        await provider.close()
    return [Finding("ok", f"{request.model} answers.")]


async def without_owner(store: Store, channels: Iterable[Channel]) -> list[str]:
    grants = await store.query(ALL_GRANTS)
    accesses = {each.account_id: Access(each.account_id, each.settings) for each in channels}
    for access in accesses.values():
        access.load(grants)
    return [id for id, access in accesses.items() if not access.owners]


def faults_of(error: SettingsError) -> list[Finding]:
    """Each of its lines holds its own fix."""
    return [Finding("fault", line) for line in str(error).splitlines()]


async def _check_store(config: Config, base_dir: Path, channels: Mapping[str, Channel]) -> list[Finding]:
    if config.store == ":memory:":
        return [Finding("warning", "It is in memory, so a stop loses everything.", "Name a file as `store`.")]
    store = store_at(config.store, base_dir, serving=False)
    if (path := store.path) and not path.exists():
        folder = next(parent for parent in path.parents if parent.exists())
        if folder.is_dir() and os.access(folder, os.W_OK):
            return [Finding("ok", f"`chatspan run` will create {path}.")]
        return [Finding("fault", f"{path} cannot be created.", "Set `store` to a file in a writable folder.")]
    async with store:
        await store.write(status.TRY_TO_WRITE)
        state = await status.status(store)
        unowned = await without_owner(store, channels.values())
    findings = [Finding("ok", f"It can be written, and {'a' if state.running else 'no'} gateway is running.")]
    # A running gateway may have met a second poller, which no check may provoke.
    fix = "See `chatspan status` and its log."
    findings += [Finding("fault", f"The gateway reports: {each}", fix) for each in status.faults(state.nodes)]
    findings += [Finding("warning", each, f"Wait a moment. {fix}") for each in status.delays(state.nodes)]
    if dead := sum(queue.dead for queue in state.queues.values()):
        findings.append(Finding("warning", f"Dead letters: {dead}.", "See `chatspan outbox list`."))
    fix = "Send the bot the code that `chatspan run` shows, or set `owners`."
    findings += [Finding("warning", f"{id} has no owner yet.", fix) for id in unowned]
    return [*findings, *(risks.readable_by_others(path) if path else ())]


async def _check_agent(load_provider: LoadProvider, config: Config, agent: AgentSettings) -> list[Finding]:
    if not agent.model:
        return []
    fallback = (agent.fallback_provider or agent.provider, agent.fallback_model or agent.model)
    findings = []
    for name, model in dict.fromkeys([(agent.provider, agent.model), fallback]):
        request = ModelRequest(model, "", (), (), options=agent.options)
        findings += await check_model(load_provider, name, config.providers[name], request)
    return findings


async def _check_tool_sources(sources: Iterable[LoadedSource]) -> list[Finding]:
    findings: list[Finding] = []
    for loaded in sources:
        try:
            await loaded.open()
            findings += await loaded.source.check()
        finally:
            await loaded.close()
    return findings


async def _check_risks(
    config: Config, base_dir: Path, channels: Mapping[str, Channel], sources: Iterable[LoadedSource]
) -> list[Finding]:
    findings = [*risks.open_access(config, channels, sources), *risks.exposed_secrets(config, base_dir)]
    return list(dict.fromkeys(findings))
