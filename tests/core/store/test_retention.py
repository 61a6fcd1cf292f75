import asyncio
import gc
import time
from datetime import datetime

import pytest

from chatspan.core.admin import dead_letters, retention
from chatspan.core.agent.history.recent import History
from chatspan.sdk import (
    Chat,
    File,
    InboundEvent,
    Job,
    Plugin,
    Rejected,
    ReplyPayload,
    RequireApproval,
    Schedule,
    Sender,
    hooks,
)
from chatspan.testing.harness import OWNER, Harness, MemoryChannel
from chatspan.testing.model import ToolUse
from support.gateway import running
from support.postgres import postgres

DAY = 86400


async def sweep(bot, days):
    await bot.advance(days * DAY)
    await retention.sweep(bot.gateway.runtime.store, bot.gateway.setup.config)


async def counts(bot, *tables):
    store = bot.gateway.runtime.store
    return [(await store.query(f"SELECT count(*) FROM {table}"))[0][0] for table in tables]


async def test_finished_rows_go_by_themselves_in_batches_and_the_conversation_stays(monkeypatch):
    monkeypatch.setattr("chatspan.core.store.paging.BATCH_ROWS", 3)
    async with Harness() as bot:
        for number in range(10):
            await bot.say(f"message {number}")
        await sweep(bot, 6)
        await bot.say("recent")
        assert await counts(bot, "inbox", "outbox") == [11, 11]

        await bot.advance(2 * DAY)
        while await counts(bot, "inbox", "outbox") != [1, 1]:
            await bot.advance(3600)
        await bot.say("last")

        assert bot.model.requests[-1]["messages"][1]["content"] == "message 0"


@pytest.mark.parametrize("shared", [False, True])
async def test_a_repeated_event_is_never_answered_again_however_short_the_retention(shared):
    store = await postgres().new_store() if shared else ":memory:"
    async with Harness(config={"limits": {"retention_days": 0.01}}, store=store) as bot:
        repeat = {"message_id": "1", "sent_at": time.time()}
        assert await bot.say("hello", **repeat) == ["hello"]
        for tombstones in (1, 0):
            await sweep(bot, 1.5)
            assert await counts(bot, "inbox") == [tombstones]
            assert await bot.say("hello", **repeat) == []


async def test_a_dead_letter_that_is_retried_late_repeats_no_send(monkeypatch):
    greeter = Plugin("greeter")

    @greeter.on(hooks.message_received)
    async def greet(event, ctx):
        if event.content == "doomed":
            await ctx.reply("Noted.")

    async with Harness(greeter) as bot:
        with monkeypatch.context() as patch:
            patch.setattr("chatspan.core.agent.run.Run.conclude", None)
            assert "Noted." in await bot.say("doomed")
        await sweep(bot, 30)
        store = bot.gateway.runtime.store
        await store.write("UPDATE inbox SET claims = 2")
        await dead_letters.retry(store, "all")
        await bot.settled()

        assert bot.replies.count("Noted.") == 1
        assert bot.replies[-1] == "doomed"
        await sweep(bot, 1)
        assert await counts(bot, "inbox") == [1]  # its age counts from the retry
        await sweep(bot, 7)
        assert await counts(bot, "inbox", "outbox") == [0, 0]


async def test_a_dead_letter_keeps_its_files_until_it_expires():
    class Refusing(MemoryChannel):
        async def send(self, to, part):
            raise Rejected("no")

    async def agent(turn):
        return ReplyPayload(
            "Here.", media=(File(kind="document", data=b"bytes", filename="a.txt", mime_type="text/plain"),)
        )

    async with Harness(agent=agent, channel=Refusing(dm_policy="open", owners=[OWNER])) as bot:
        await bot.say("hello")
        await sweep(bot, 89)
        assert await counts(bot, "outbox", "files") == [1, 1]
        await sweep(bot, 2)
        assert await counts(bot, "outbox", "files") == [0, 0]


async def test_only_remembered_approvals_outlive_the_audit_period():
    guard = Plugin("guard")

    @guard.tool
    async def act(what: str) -> str:
        """Act."""
        return "done"

    @guard.on(hooks.before_tool_call)
    async def ask(call, ctx):
        return RequireApproval(title="Act", description="May it?")

    async with Harness(guard) as bot:
        for what, label in (("daily", "Always allow"), ("rare", "Allow once")):
            bot.model.script(ToolUse("act", {"what": what}))
            await bot.say("act", OWNER)
            await bot.press(label, OWNER)
        await sweep(bot, 89)
        assert await counts(bot, "approvals") == [2]
        await sweep(bot, 2)
        assert await counts(bot, "approvals") == [1]

        bot.model.script(ToolUse("act", {"what": "daily"}))
        assert await bot.say("act", OWNER) == ["done"]


@pytest.mark.parametrize(("limits", "turns"), [({}, 3), ({"ended_history_days": 30}, 2)])
async def test_ended_conversations_go_only_if_asked_and_current_ones_never(limits, turns):
    async with Harness(config={"limits": limits}) as bot:
        for text in ("ended", "/new", "current"):
            await bot.say(text)
        await bot.say("untouched", "another")
        await sweep(bot, 29)
        assert await counts(bot, "history") == [3]
        await sweep(bot, 400)
        assert await counts(bot, "history") == [turns]


async def test_each_small_table_loses_its_stale_row_and_keeps_its_live_one():
    async with Harness() as bot:
        store, now = bot.gateway.runtime.store, time.time()
        overheard = "INSERT INTO overheard (session_key, id, line, stored_at) VALUES ('s', ?, ?, ?)"
        refusal = "INSERT INTO refusals (slot, at, account_id, reason) VALUES (?, ?, 'a', ?)"
        for name, at in (("stale", now - 100 * DAY), ("live", now + 60)):
            id = store.ids.next()
            await asyncio.gather(
                store.write("INSERT INTO buttons VALUES (?, 'a', 'c', 'x', ?, ?, NULL)", name, b"", at),
                store.write(overheard, id, name.encode(), at),
                store.write("INSERT INTO token_use VALUES (?, ?, 1)", name, int(at // DAY)),
                store.write("INSERT INTO pairing VALUES (?, 'a', ?, NULL, ?)", name, name, at),
                store.write(refusal, len(name), at, name),
            )
        injection = """INSERT INTO injections (id, session_key, plugin_id, state, expires_at, stored_at)
            VALUES (?, 's', ?, ?, ?, ?)"""
        old = store.ids.next()
        kinds = [("live", "open", None), ("stale", "open", now - DAY), ("stale", "done", None), ("stale", "dead", None)]
        for offset, row in enumerate(kinds):
            await store.write(injection, old + offset, *row, now - 100 * DAY)
        await store.write("INSERT INTO journal VALUES (?, 'orphan', ?)", old, b"")

        await sweep(bot, 0)

        for table in ("buttons", "overheard", "token_use", "pairing", "refusals", "injections"):
            (row,) = await store.query(f"SELECT * FROM {table}")
            assert "live" in repr(row), table
        assert await counts(bot, "journal") == [0]


async def test_ten_thousand_chats_and_repeated_resets_leave_only_the_cache_in_memory(tmp_path):
    async def agent(turn):
        return f"{len(turn.messages)} earlier"

    async def say(chats, text, number):
        await inbox.put(
            *(InboundEvent(message_id=number, sender=Sender(id), chat=Chat(id, "direct"), content=text) for id in chats)
        )
        await gateway.runtime.settled()

    def histories():
        gc.collect()
        return sum(type(each) is History for each in gc.get_objects())

    channel, before = MemoryChannel(dm_policy="open", owners=[OWNER], messages_per_minute=0), histories()
    async with running(tmp_path, channel, agent=agent, limits={"cached_sessions": 100}) as gateway:
        inbox = gateway.runtime.accounts["test"].inbox
        for first in range(0, 10_000, 1000):
            await say(map(str, range(first, first + 1000)), "hello", "1")
        for number in range(2, 22):
            await say(map(str, range(1, 21)), "/new" if number % 2 else "hello", str(number))

        assert histories() - before <= 100
        await say(["0"], "again", "2")
        assert channel.sent[-1].part.text == "2 earlier"  # read back from the store


async def test_the_history_cache_counts_the_cost_of_many_small_turns():
    async def agent(turn):
        return "ok"

    async with Harness(agent=agent, config={"limits": {"cached_history_mb": 0.01}}) as bot:
        for number in range(50):
            await bot.say("hi", str(number % 10))

        assert sum(len(session.history.turns) for session in bot.gateway.runtime.sessions) <= 20


async def test_the_sessions_of_finished_subagents_and_one_time_jobs_go():
    async with Harness() as bot:
        ctx, now = bot.gateway.runtime.scopes.new().context(), datetime.now().astimezone().isoformat()
        await ctx.spawn_subagent("Look")
        await ctx.cron.add(Job(schedule=Schedule(at=now), prompt="Once"))
        await ctx.cron.add(Job(id="paused", schedule=Schedule(every_seconds=60), prompt="Hi", enabled=False))
        await ctx.cron.run("paused")
        await bot.say("Hello")
        for days, left in ((6, [4, 4, 1]), (2, [2, 2, 0])):
            await sweep(bot, days)
            await bot.settled()
            assert await counts(bot, "sessions", "history", "subagents") == left
        assert [fired.event.reason for fired in bot.fired(hooks.session_end)] == ["deleted"] * 2
