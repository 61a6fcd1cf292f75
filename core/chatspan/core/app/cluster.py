"""The parts that a node on PostgreSQL has in place of a lone gateway's. Importing it loads asyncpg."""

from chatspan.core.base.current import Current
from chatspan.core.base.progress import Progress
from chatspan.core.config import Config
from chatspan.core.nodes.backlog import SharedBacklog
from chatspan.core.nodes.counter import SharedCounter
from chatspan.core.nodes.lease import NodeLease
from chatspan.core.store import Store
from chatspan.core.store.postgres import PostgresStore


class SharedState:
    """The lower layers are built on these, before the `Cluster` that drives those layers can be."""

    def __init__(self, store: Store, config: Current[Config], progress: Progress) -> None:
        assert isinstance(store, PostgresStore)
        self.store = store
        self.lease = NodeLease(store)
        self.counter = SharedCounter(store)
        self.backlog = SharedBacklog(store, config, progress)
