"""Rows that the gateway cannot decode. They must be the only dead letters at the end."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from support.postgres import sql

_PLANT = {
    "inbox": """INSERT INTO inbox (id, account_id, chat_id, event_id, session_key, holder, claims, stored_at, body)
        VALUES ({id}, '{account}', '{chat}', 'planted{id}', '{account}:{chat}', '', 0, {now}, {body})""",
    "outbox": """INSERT INTO outbox (id, account_id, chat_id, state, holder, claims, stored_at, body)
        VALUES ({id}, '{account}', '{chat}', 'open', '', 0, {now}, {body})""",
}


class Rows:
    def __init__(self, store):
        self._store = store
        self._planted = {table: set() for table in _PLANT}

    async def plant_undecodable(self, account, chat):
        """One in each table, while the gateway is down. Their low ids put them ahead of all that waits."""
        blob = "BLOB" if isinstance(self._store, Path) else "BYTEA"
        body = f"""CAST('{{"from": "a later version"}}' AS {blob})"""
        for table, statement in _PLANT.items():
            id = len(self._planted[table]) + 1
            await self._run(statement.format(id=id, account=account, chat=chat, now=time.time(), body=body))
            self._planted[table].add(id)
        return [f"undecodable row: {table}" for table in _PLANT]

    async def wrongs(self):
        found = []
        for table, reason in (("inbox", "outcome"), ("outbox", "error")):
            dead = dict(map(tuple, await self._run(f"SELECT id, {reason} FROM {table} WHERE state = 'dead'")))
            planted = self._planted[table]
            found += [f"{table} row {id} is a dead letter: {dead[id]}" for id in dead.keys() - planted]
            found += [f"the undecodable {table} row {id} is no dead letter" for id in planted - dead.keys()]
        return found

    async def _run(self, statement):
        if not isinstance(self._store, Path):
            return await sql(self._store, statement)
        with closing(sqlite3.connect(self._store, timeout=30)) as db, db:
            return db.execute(statement).fetchall()
