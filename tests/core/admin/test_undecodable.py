"""What the operator sees of rows that the gateway cannot decode."""

import sqlite3
import time
from contextlib import closing

import pytest

from support.gateway import rows

INBOX = """INSERT INTO inbox (id, account_id, chat_id, event_id, session_key, holder, claims, stored_at, body)
    VALUES (1, 'test', 'user', 'e', 'test:user', '', 0, ?, ?)"""
OUTBOX = """INSERT INTO outbox (id, account_id, chat_id, state, holder, claims, stored_at, body)
    VALUES (2, 'test', 'user', 'open', '', 0, ?, ?)"""


@pytest.mark.parametrize("body", [b"\xff leftover", b'["leftover"]', b'{"unguarded": {"payloads": ["leftover"]}}'])
async def test_such_rows_are_listed_shown_explained_and_dropped(operator, body):
    await operator.start()
    await operator.stop()
    with closing(sqlite3.connect(operator.store)) as db, db:
        for statement in (INBOX, OUTBOX):
            db.execute(statement, (time.time(), body))
    bot = await operator.start()
    assert await bot.say("hello") == ["hello"]

    listed = {letter["id"]: letter["kind"] for letter in await operator.json("outbox", "list")}
    assert listed == {"1": "inbound", "2": "outbound"}
    for path in ("/", "/letters", "/events"):
        await operator.page(path)
    for id in listed:
        await operator.run("outbox", "show", id)
        assert "leftover" in await operator.run("outbox", "show", id, "--json")
        assert "leftover" in await operator.page(f"/letter?id={id}")
        assert "dead letter" in await operator.run("why", id)
        assert "dead letter" in await operator.page(f"/trace?id={id}")

    await operator.run("outbox", "drop", "2")
    assert rows(operator.store, "SELECT id FROM inbox WHERE state = 'dead'") == [(1,)]
    assert rows(operator.store, "SELECT id FROM outbox WHERE state = 'dead'") == []


async def test_a_damaged_turn_is_named_and_the_others_are_exported(operator):
    bot = await operator.start()
    for text in ("first", "second", "third"):
        await bot.say(text)
    await operator.stop()
    (damaged,) = rows(operator.store, "SELECT id FROM history ORDER BY id")[1]
    with closing(sqlite3.connect(operator.store)) as db, db:
        db.execute("UPDATE history SET messages = ? WHERE id = ?", (b"{{", damaged))
    for command in ("export", "show"):
        shown = await operator.run("sessions", command, "test:user")
        assert "first" in shown and "third" in shown and f"Row {damaged} of the history table" in shown
