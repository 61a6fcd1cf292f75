"""A disabled plugin's state leaves SQLite's files, and not only its tables."""

import sqlite3

import pytest
from pydantic import BaseModel

from chatspan.sdk import Plugin
from chatspan.testing.harness import Harness
from support.gateway import rows


class Note(BaseModel):
    text: str


def keeper(name):
    plugin = Plugin(name)
    plugin.session_extension(Note)

    @plugin.command(f"{name}_note")
    async def note(text, ctx):
        await ctx.set_session_extension(Note(text=text))

    @plugin.command(f"{name}_inject")
    async def inject(text, ctx):
        await ctx.enqueue_next_turn_injection(text)

    return plugin


def bot_on(store, *, second_is_enabled):
    config = {"plugins": {"second": {"enabled": second_is_enabled}}}
    return Harness(keeper("first"), keeper("second"), store=store, config=config)


def leave_a_copy(store, text):
    """SQLite leaves copies in a page's unused part when it moves rows. Which pages get one depends on timing."""
    ((size,),) = rows(store, "PRAGMA page_size")
    ((page,),) = rows(store, "SELECT rootpage FROM sqlite_master WHERE name = 'pairing'")
    with store.open("r+b") as file:
        file.seek((page - 1) * size + size // 2)
        file.write(text)


def all_bytes(store):
    return b"".join(path.read_bytes() for path in store.parent.glob(f"{store.name}*"))


@pytest.mark.parametrize("command", ["note", "inject"])
async def test_no_copy_of_a_disabled_plugins_state_stays_in_the_files(tmp_path, command):
    store = tmp_path / "db"
    async with bot_on(store, second_is_enabled=True) as bot:
        await bot.say(f"/first_{command} apple-kept")
        await bot.say(f"/second_{command} quince-kept")
    leave_a_copy(store, b"quince-kept")
    async with bot_on(store, second_is_enabled=False):
        pass
    assert b"apple-kept" in all_bytes(store)
    assert b"quince-kept" not in all_bytes(store)


async def test_the_file_is_not_rebuilt_for_a_plugin_that_stored_nothing(tmp_path):
    store = tmp_path / "db"
    async with bot_on(store, second_is_enabled=True) as bot:
        await bot.say("/first_note apple-kept")
    leave_a_copy(store, b"only a rebuild clears this")
    async with bot_on(store, second_is_enabled=False):
        pass
    assert rows(store, "SELECT plugin_id FROM plugins WHERE plugin_id IN ('first', 'second')") == [("first",)]
    assert b"only a rebuild clears this" in all_bytes(store)


async def test_a_rebuild_that_fails_is_logged_and_the_gateway_starts(tmp_path, monkeypatch, caplog):
    def rebuild(path):
        raise sqlite3.OperationalError("database or disk is full")

    store = tmp_path / "db"
    async with bot_on(store, second_is_enabled=True) as bot:
        await bot.say("/first_note apple-kept")
        await bot.say("/second_note quince-kept")
    monkeypatch.setattr("chatspan.core.store.scrubbing._rebuild", rebuild)
    async with bot_on(store, second_is_enabled=False) as bot:
        assert await bot.say("hello") == ["hello"]
    assert 'The state of plugin "second" is not wholly erased.' in caplog.text
    assert "database or disk is full" in caplog.text
    assert rows(store, "SELECT plugin_id FROM extensions") == [("first",)]
