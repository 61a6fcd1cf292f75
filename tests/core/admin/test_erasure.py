"""After `sessions delete`, a session's words are in no table and in none of SQLite's files."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from chatspan.core import admin
from chatspan.sdk import (
    Button,
    Job,
    Media,
    NotSent,
    Plugin,
    Presentation,
    Rejected,
    ReplyPayload,
    RequireApproval,
    Schedule,
    hooks,
)
from chatspan.testing.harness import MemoryChannel
from chatspan.testing.model import Held, ToolUse
from support.gateway import rows
from support.postgres import eventually, sql

BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
KINDS = ["said", "state", "injected", "button", "job", "child", "paid", "refused", "waiting", "file"]


class Note(BaseModel):
    text: str


class Stubborn(MemoryChannel):
    def __init__(self):
        super().__init__(dm_policy="open", group_policy="open", owners=["owner"], messages_per_minute=0)
        self.holds_back = True
        self.held_back = set()

    async def send(self, to, part):
        if part.text.endswith("-refused"):
            raise Rejected("the bot was blocked")
        if self.holds_back and (part.text.endswith("-waiting") or part.files):
            self.held_back.add(to.chat_id)
            raise NotSent(retry_after=0.2)
        return await super().send(to, part)


def keeper():
    plugin = Plugin("keeper")
    plugin.session_extension(Note)

    @plugin.command
    async def keep(word, ctx):
        await ctx.set_session_extension(Note(text=f"{word}-state"))
        await ctx.enqueue_next_turn_injection(f"{word}-injected")
        await ctx.cron.add(Job(schedule=Schedule(at="2090-01-01T09:00:00"), message=f"{word}-job"))
        await ctx.spawn_subagent(f"{word}-child")
        return ReplyPayload("Kept.", presentation=Presentation((Button("Yes", "agree", f"{word}-button"),)))

    @plugin.command
    async def report(word, ctx):
        return ReplyPayload(f"{word}-waiting", (Media(data=f"{word}-file".encode(), filename="a.bin"),))

    @plugin.action
    async def agree(value, ctx):
        return value

    @plugin.tool
    async def pay(to: str) -> str:
        return "paid"

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Pay?")

    return plugin


async def leave_words_everywhere(bot, sender, word):
    await bot.say(f"{word}-said", sender)
    await bot.say(f"{word}-refused", sender)
    bot.model.script(ToolUse("pay", {"to": f"{word}-paid"}))
    await bot.say("pay", sender)
    await bot.press("Allow once", "owner")
    await bot.say(f"/keep {word}", sender)


async def leave_a_waiting_reply(bot, sender, word):
    await bot.put(f"/report {word}", sender)
    await eventually(lambda: sender in bot.channel.held_back)


async def stored_bytes(store):
    if not isinstance(store, str):
        # In another process, since closing a file here would drop the locks that SQLite holds on it.
        files = [file for file in store.parent.glob(f"{store.name}*") if file.is_file()]
        reader = await asyncio.create_subprocess_exec("cat", *files, stdout=asyncio.subprocess.PIPE)
        return (await reader.communicate())[0]
    tables = await sql(store, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    return repr([await sql(store, f"SELECT * FROM {name}") for (name,) in tables]).encode()


async def kinds_stored(store, word):
    stored = await stored_bytes(store)
    return [kind for kind in KINDS if f"{word}-{kind}".encode() in stored]


@BOTH
@pytest.mark.parametrize("way", ["command", "api", "no gateway"])
async def test_the_words_are_gone_and_another_sessions_stay(operator, way):
    bot = await operator.start(keeper(), channel=Stubborn())
    await bot.say("/whoami", "owner")
    people = {"first": "apple", "second": "quince"}
    for sender, word in people.items():
        await leave_words_everywhere(bot, sender, word)
    for sender, word in people.items():
        await leave_a_waiting_reply(bot, sender, word)
    assert await kinds_stored(operator.store, "quince") == KINDS
    if way == "no gateway":
        await operator.stop()

    if way == "api":
        assert await operator.api("sessions.delete", key="test:second") == {"message": "Deleted test:second."}
    else:
        assert await operator.run("sessions", "delete", "test:second") == "Deleted test:second.\n"
    assert await kinds_stored(operator.store, "quince") == []
    assert await kinds_stored(operator.store, "apple") == KINDS

    if way != "no gateway":
        bot.channel.holds_back = False
        await bot.settled()
        assert "apple-waiting" in bot.replies and "quince-waiting" not in bot.replies
        assert await kinds_stored(operator.store, "quince") == []


@BOTH
async def test_with_no_gateway_a_turn_that_waits_for_an_approval_goes_too(operator):
    bot = await operator.start(keeper())
    await bot.say("/whoami", "owner")
    for sender, word in (("first", "apple"), ("second", "quince")):
        bot.model.script(ToolUse("pay", {"to": f"{word}-paid"}))
        await bot.say(f"{word}-said", sender)
        await bot.say(f"{word}-waiting", sender)
    await operator.stop()
    await operator.run("sessions", "delete", "test:second")
    assert await kinds_stored(operator.store, "quince") == []
    assert await kinds_stored(operator.store, "apple") == ["said", "paid", "waiting"]


async def test_a_running_subagent_is_stopped_and_erased(operator):
    bot = await operator.start(keeper())
    bot.model.script(held := Held("never"))
    await bot.put("/keep quince", "second")
    await held.reached.wait()
    assert await operator.run("sessions", "delete", "test:second") == "Deleted test:second.\n"
    assert await kinds_stored(operator.store, "quince") == []


async def test_a_group_that_was_only_overheard_can_be_deleted(operator):
    bot = await operator.start()
    await bot.say("apple-said", chat="first", addressed=False)
    await bot.say("quince-said", chat="second", addressed=False)
    await operator.run("sessions", "delete", "test:second")
    assert [await kinds_stored(operator.store, word) for word in ("apple", "quince")] == [["said"], []]


async def test_a_button_from_before_the_upgrade_goes_with_its_chat(operator):
    bot = await operator.start(keeper())
    await bot.say("/keep apple", "first")
    await bot.say("/keep quince", "second")
    await operator.stop()
    with closing(sqlite3.connect(operator.store)) as db, db:
        db.execute("UPDATE buttons SET session_key = NULL")
    await operator.run("sessions", "delete", "test:second")
    assert rows(operator.store, "SELECT chat_id FROM buttons") == [("first",)]


@BOTH
@pytest.mark.parametrize("running", [True, False])
async def test_a_linked_senders_key_names_the_shared_session(operator, running):
    bot = await operator.start()
    await bot.say("quince-state", "home")
    await bot.say("apple-said", "other")
    await operator.stop()
    bot = await operator.start(config={"sessions": {"links": {"me": ["test:home", "test:work"]}}})
    await bot.say("quince-said", "work")
    assert (await operator.json("sessions", "show", "test:home"))["key"] == "@me"
    if not running:
        await operator.stop()
    assert await operator.run("sessions", "delete", "test:home") == "Deleted @me.\n"
    assert [await kinds_stored(operator.store, word) for word in ("apple", "quince")] == [["said"], []]


async def test_no_copy_stays_in_the_unused_part_of_a_page(operator):
    """SQLite leaves such copies when it moves rows between pages. Which pages get one depends on timing."""
    bot = await operator.start()
    await bot.say("apple-said", "first")
    await bot.say("hello", "second")
    await operator.stop()
    ((size,),) = rows(operator.store, "PRAGMA page_size")
    ((page,),) = rows(operator.store, "SELECT rootpage FROM sqlite_master WHERE name = 'pairing'")
    with operator.store.open("r+b") as file:
        file.seek((page - 1) * size + size // 2)
        file.write(b"quince-said")
    await operator.run("sessions", "delete", "test:second")
    assert [await kinds_stored(operator.store, word) for word in ("apple", "quince")] == [["said"], []]


async def test_a_deletion_that_waits_behind_a_turn_clears_the_files_too(operator, monkeypatch):
    monkeypatch.setattr(admin, "WAIT_SECONDS", 0.05)
    bot = await operator.start()
    bot.model.script(held := Held("done"))
    await bot.put("quince-said", "second")
    await held.reached.wait()
    assert "is queued behind" in (await operator.api("sessions.delete", key="test:second"))["message"]
    held.release()
    await bot.settled()
    assert await kinds_stored(operator.store, "quince") == []


async def test_a_session_whose_record_cannot_be_read_is_listed_and_deleted(operator):
    bot = await operator.start()
    await bot.say("quince-said", "second")
    await operator.stop()
    with closing(sqlite3.connect(operator.store)) as db, db:
        db.execute("UPDATE sessions SET record = x'ff'")
    assert [each["key"] for each in await operator.json("sessions", "list")] == ["test:second"]
    await operator.run("sessions", "delete", "test:second")
    assert await kinds_stored(operator.store, "quince") == []


async def test_a_one_time_job_that_has_run_is_erased_with_the_session_that_made_it(operator):
    plugin, removed = Plugin("reminders"), asyncio.Queue()

    @plugin.command
    async def remind(word, ctx):
        soon = datetime.now(UTC) + timedelta(seconds=1)
        await ctx.cron.add(Job(schedule=Schedule(at=soon.isoformat()), prompt=f"{word}-job"))

    @plugin.on(hooks.cron_changed)
    async def changed(event, ctx):
        if event.action == "removed":
            removed.put_nowait(event)

    bot = await operator.start(plugin)
    for sender, word in (("first", "apple"), ("second", "quince")):
        await bot.say(f"/remind {word}", sender)
    for _ in range(2):
        await removed.get()
    await bot.settled()
    await operator.run("sessions", "delete", "test:second")
    assert await kinds_stored(operator.store, "quince") == []
    assert await kinds_stored(operator.store, "apple") == ["job"]
