"""What a node gives the lower layers in place of their defaults. It is built before them, and the `Cluster` after."""

from chatspan.core.base.current import Current
from chatspan.core.base.progress import Progress
from chatspan.core.config import Config
from chatspan.core.store import Store
from chatspan.core.store.postgres import PostgresStore

from .backlog import SharedBacklog
from .counter import SharedCounter
from .lease import NodeLease


class SharedState:
    def __init__(self, store: Store, config: Current[Config], progress: Progress) -> None:
        assert isinstance(store, PostgresStore)
        self.store = store
        self.lease = NodeLease(store)
        self.backlog = SharedBacklog(store, config, progress)
        self.counter = SharedCounter(store)
