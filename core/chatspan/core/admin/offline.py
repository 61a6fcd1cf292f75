"""Resetting or deleting a session while no gateway runs: the plugins are loaded and told, and nothing else starts."""

from ..config_file import ConfigFile
from ..inbound.work import CLAIMED_COLUMNS
from ..placement import Placement
from ..redaction import Secrets
from ..runtime import Runtime
from ..setup import InCode, Setup
from ..store import Store


class _Nowhere(Placement):
    def sends_for(self, account_id: str) -> bool:
        return False  # what a plugin says waits in the outbox


def load(source: ConfigFile, store: Store, secrets: Secrets) -> Runtime:
    return runtime_of(Setup(source.read(secrets), source.base_dir, InCode(), secrets), store, secrets)


def runtime_of(setup: Setup, store: Store, secrets: Secrets) -> Runtime:
    runtime = Runtime(setup, store, secrets)
    runtime.one_shot, runtime.placement = True, _Nowhere(runtime)
    return runtime


async def do_task(runtime: Runtime, id: int) -> None:
    """That one row, and the background handlers that it starts. Cut short, it is left for the next gateway."""
    runtime.sessions.resume(
        await runtime.store.query(f"SELECT {CLAIMED_COLUMNS} FROM inbox WHERE id = ?", id)
    )
    await runtime.settled()
