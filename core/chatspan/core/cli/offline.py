"""The kernel for a command: plugins are loaded and told, while nothing listens and nothing scheduled runs."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from chatspan.core.app.runtime import Runtime
from chatspan.core.app.scheduling import add_schedule, add_session_tasks
from chatspan.core.app.setup import InCode, Setup
from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.inbound.item import InboxItem
from chatspan.core.store import Store, store_at
from chatspan.core.store import inbox as inbox_table
from chatspan.sdk import Channel, InboundEvent


class Offline:
    """The plugins over a store that is already open. What they send waits in the outbox for the next gateway."""

    def __init__(self, config: Config, base_dir: Path, store: Store, secrets: Secrets) -> None:
        self._runtime = Runtime(Setup(config, base_dir, InCode(), secrets), store, secrets, sends=False)
        add_schedule(self._runtime)
        self._links = add_session_tasks(self._runtime).links
        self.scopes = self._runtime.scopes
        self.plugin_records = self._runtime.plugin_records

    async def settled(self) -> None:
        await self._runtime.settled()

    async def close(self) -> None:
        await self._runtime.setup.close()

    async def follow_links(self) -> None:
        """The gateway may not have run since a link was added, or since the store was upgraded."""
        await self._runtime.load_grants()
        for id in await self._links.follow_offline(self._runtime.setup.config):
            await self.do_task(id)

    async def do_task(self, id: int) -> None:
        """Do one row, and the background handlers that it starts. Cut short, that is left for the next gateway."""
        self._runtime.sessions.resume(await inbox_table.read(self._runtime.store, id))
        await self.settled()


async def task_doer(source: ConfigFile, store: Store, secrets: Secrets) -> Callable[[int], Awaitable[None]]:
    offline = Offline(source.read(secrets), source.base_dir, store, secrets)
    await offline.follow_links()
    return offline.do_task


async def ask_once(
    source: ConfigFile, secrets: Secrets, agent: str | None, channel: Channel, event: InboundEvent
) -> Outcome:
    """One turn, on a store of its own in memory, so that a running gateway is not disturbed."""
    config = source.read(secrets).for_one_turn(agent)
    setup = Setup(config, source.base_dir, InCode(channels=[channel]), secrets, source)
    runtime = Runtime(setup, store_at(":memory:", setup.base_dir, serving=True), secrets)
    add_schedule(runtime)
    outcomes: list[Outcome] = []

    def note_outcome(item: InboxItem, outcome: Outcome) -> None:
        if item.account_id:
            outcomes.append(outcome)

    runtime.sessions.on_finished.append(note_outcome)
    async with runtime.running():
        await runtime.accounts[channel.account_id].inbox.put(event)
        await runtime.settled()
    return outcomes[0]
