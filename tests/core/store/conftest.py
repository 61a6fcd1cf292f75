import sqlite3
from contextlib import closing

import pytest

from chatspan.core.store import store_at
from support import postgres


class Place:
    """Where a store is kept, and a way into it that does not go through chatspan."""

    def __init__(self, location, folder):
        self.location, self.folder, self.shared = location, folder, "://" in location

    def store(self, serving=True, **options):
        return store_at(self.location, self.folder, serving=serving, **options)

    async def sql(self, statement):
        if self.shared:
            return await postgres.sql(self.location, statement)
        with closing(sqlite3.connect(self.location, isolation_level=None)) as db:
            return db.execute(statement).fetchall()


@pytest.fixture
def file(tmp_path):
    return Place(str(tmp_path / "chatspan.db"), tmp_path)


@pytest.fixture
async def server(tmp_path):
    return Place(await postgres.postgres().new_store(), tmp_path)


@pytest.fixture(params=["file", "server"], ids=["sqlite", "postgresql"])
def place(request):
    return request.getfixturevalue(request.param)
