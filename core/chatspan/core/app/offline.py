"""Plugins for a command, while no gateway runs: they are loaded and told, and nothing else starts."""

from collections.abc import Awaitable, Callable

from chatspan.core.agent.history import lifecycle
from chatspan.core.base.redaction import Secrets
from chatspan.core.config.file import ConfigFile
from chatspan.core.inbound.item import CLAIMED_COLUMNS
from chatspan.core.nodes.placement import Placement
from chatspan.core.store import Store

from .runtime import Runtime
from .setup import InCode, Setup


class _Nowhere(Placement):
    def sends_for(self, account_id: str) -> bool:
        return False  # what a plugin says waits in the outbox


def runtime_of(setup: Setup, store: Store, secrets: Secrets) -> Runtime:
    runtime = Runtime(setup, store, secrets)
    runtime.one_shot, runtime.placement = True, _Nowhere(runtime)
    return runtime


async def task_doer(source: ConfigFile, store: Store, secrets: Secrets) -> Callable[[int], Awaitable[None]]:
    """It does one row, and the background handlers that it starts. Cut short, that is left for the next gateway."""
    runtime = runtime_of(Setup(source.read(secrets), source.base_dir, InCode(), secrets), store, secrets)

    async def do_task(id: int) -> None:
        runtime.sessions.resume(await store.query(f"SELECT {CLAIMED_COLUMNS} FROM inbox WHERE id = ?", id))
        await runtime.settled()

    # The gateway may not have run since a link was added, or since the store was upgraded.
    await runtime.load_grants()
    for id in await lifecycle.follow_links(runtime, runtime.setup):
        await do_task(id)
    return do_task
