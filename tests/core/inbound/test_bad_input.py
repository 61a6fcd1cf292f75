"""One bad row, event or account harms only itself."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from chatspan.core import Gateway
from chatspan.core.admin import dead_letters, why
from chatspan.sdk import Chat, InboundEvent, NotSent, Plugin, Sender, hooks
from chatspan.testing.harness import OWNER, Harness, MemoryChannel
from chatspan.testing.model import Held
from support.gateway import rows, stored_text
from support.postgres import postgres, sql


def event(id, sender="user", **fields):
    return InboundEvent(message_id=id, sender=Sender(sender), chat=Chat(sender, "direct"), content=str(id), **fields)


class Scripted(MemoryChannel):
    """Hands its inbox to the test, and queues what it is sent."""

    def __init__(self, **settings):
        super().__init__(dm_policy="open", owners=[OWNER], **settings)
        self.inbox = asyncio.get_running_loop().create_future()
        self.shown = asyncio.Queue()

    async def receive(self, inbox):
        self.inbox.set_result(inbox)
        await super().receive(inbox)

    async def send(self, to, part):
        self.shown.put_nowait(part.text)
        return await super().send(to, part)


def change(path, statement, *params):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement, params)


async def leave_open(store, *messages):
    """Stop a gateway while these messages, each a text and a sender, are unanswered."""

    async def agent(turn):
        await asyncio.Event().wait()

    async with Harness(agent=agent, store=store) as bot:
        for text, sender in messages:
            await bot.put(text, sender, message_id=text)


@pytest.mark.parametrize("body", [b"\xff not JSON", b"[1]", b'{"kind": "poll", "unguarded": 3}', None])
async def test_a_row_that_cannot_be_decoded_is_a_dead_letter_and_the_rest_go_on(tmp_path, body):
    path = tmp_path / "db"
    await leave_open(path, ("bad", "a"), ("same chat", "a"), ("other chat", "b"))
    ((original,),) = rows(path, "SELECT body FROM inbox WHERE message_id = 'bad'")
    change(path, "UPDATE inbox SET body = ? WHERE message_id = 'bad'", body)

    async with Harness(store=path) as bot:
        store = bot.gateway.runtime.store
        assert sorted(bot.replies) == ["other chat", "same chat"]
        (letter,) = await dead_letters.listing(store)
        assert "cannot be read" in (await dead_letters.show(store, letter.id)).reason
        assert "dead letter" in (await why.why(store, message="bad"))[0].advice

        await store.write("UPDATE inbox SET body = ? WHERE message_id = 'bad'", original)
        await dead_letters.retry(store, letter.id)
        await bot.settled()
        assert bot.replies[-1] == "bad"


async def test_a_row_that_cannot_be_decoded_holds_up_no_node():
    url = await postgres().new_store()
    await leave_open(url, ("bad", "a"), ("same chat", "a"))
    await sql(url, "UPDATE inbox SET body = 'nonsense' WHERE message_id = 'bad'")
    async with Harness(store=url) as bot:
        assert bot.replies == ["same chat"]


async def test_a_task_of_an_unknown_kind_is_a_dead_letter_that_names_it(tmp_path):
    path = tmp_path / "db"
    await leave_open(path, ("bad", "a"), ("good", "a"))
    change(path, "UPDATE inbox SET account_id = '', body = ? WHERE message_id = 'bad'", b'{"kind": "broadcast"}')
    async with Harness(store=path) as bot:
        assert bot.replies == ["good"]
        (letter,) = await dead_letters.listing(bot.gateway.runtime.store)
        assert '"broadcast"' in letter.reason


@pytest.mark.parametrize("entry", ["members", "preview", "step1"])
async def test_a_journal_that_cannot_be_decoded_ends_its_own_turn_only(tmp_path, entry):
    path = tmp_path / "db"
    await leave_open(path, ("bad", "a"), ("/whoami", "a"), ("/new", "a"))
    change(path, "INSERT INTO journal SELECT id, ?, ? FROM inbox WHERE message_id = 'bad'", entry, b"nonsense")
    async with Harness(store=path) as bot:
        assert "kept for my operator" in bot.replies[-2]
        assert bot.replies[-1] == "Started a new conversation."
        (letter,) = await dead_letters.listing(bot.gateway.runtime.store)
        assert "its journal cannot be read" in letter.reason


async def test_a_session_that_cannot_be_decoded_makes_dead_letters_until_it_is_reset(tmp_path):
    path = tmp_path / "db"
    async with Harness(store=path) as bot:
        await bot.say("hello", "user", "room")
    change(path, "UPDATE sessions SET record = ?", b"nonsense")

    async with Harness(store=path) as bot:
        for text in ("/new", "again"):
            assert "kept for my operator" in (await bot.say(text, "user", "room"))[0]
        assert await bot.say("elsewhere") == ["elsewhere"]
        (story,) = await why.why(bot.gateway.runtime.store, "test:room")
        assert "its session cannot be read" in story.outcome

        assert await bot.say("/new", OWNER, "room") == ["Started a new conversation."]
        assert "mended" in (await bot.say("mended", "user", "room"))[0]


@pytest.mark.parametrize("hook", [hooks.message_received, hooks.message_sending])
async def test_a_stray_cancellation_of_a_sessions_loop_silences_no_chat(hook):
    plugin = Plugin("slow")
    reached = asyncio.Event()

    @plugin.on(hook)
    async def wait_once(event, ctx):
        if not reached.is_set():
            reached.set()
            await asyncio.Event().wait()

    async with Harness(plugin) as bot:
        await bot.put("first")
        await reached.wait()
        for task in asyncio.all_tasks():
            if task.get_coro().__qualname__.startswith("SessionLoops."):
                task.cancel()
        await bot.put("second")
        await bot.settled(5)
        assert bot.replies[-1] == "second"
        assert len(await dead_letters.listing(bot.gateway.runtime.store)) == 1


async def test_malformed_events_are_set_aside_and_the_rest_are_stored_with_the_cursor(caplog):
    async with Harness(channel=Scripted(), config={"agents": {"default": {"queue": "followup"}}}) as bot:
        inbox = await bot.channel.inbox
        bad = [event(id).replace(content=None) for id in ("2", "3")]
        errors = await inbox.put(event("1"), *bad, "no event", event("4"), cursor="5")
        await bot.settled()

        assert bot.replies == ["1", "4"]
        assert await inbox.cursor() == "5"
        assert ["event.content" in str(error) for error in errors] == [True, True, False]
        assert "event.content" in caplog.text
        for id in ("2", "3"):
            (story,) = await why.why(bot.gateway.runtime.store, message=id)
            assert story.outcome.startswith("set aside") and "event.content" in story.outcome


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("stuck_in", ["inbox", "outbox"])
async def test_one_accounts_backlog_stops_only_its_own_receiving(tmp_path, shared, stuck_in):
    class Banned(Scripted):
        async def send(self, to, part):
            self.shown.put_nowait(part.text)
            raise NotSent("flood", retry_after=3600)

    async def agent(turn):
        if stuck_in == "inbox" and turn.ctx.account_id == "stuck":
            stuck.shown.put_nowait(turn.prompt)
            await asyncio.Event().wait()
        return turn.prompt

    stuck = Banned(account_id="stuck")
    well = Scripted(account_id="well")
    store = await postgres().new_store() if shared else tmp_path / "db"
    config = {"limits": {"open_events": 3, "shutdown_seconds": 0}}
    async with Gateway(agent, [stuck, well], config=config, store=store), asyncio.timeout(10):
        await (await stuck.inbox).put(*(event("1", sender) for sender in "abc"))
        await stuck.shown.get()
        held_back = asyncio.create_task((await stuck.inbox).put(event("2")))

        await (await well.inbox).put(event("hello"))
        assert await well.shown.get() == "hello"
        assert not held_back.done()
        held_back.cancel()


async def test_an_adapter_that_leaves_its_task_cancelled_is_connected_again():
    class Careless(Scripted):
        calls = 0

        async def receive(self, inbox):
            self.calls += 1
            if self.calls == 1:
                asyncio.current_task().cancel()
                await asyncio.sleep(0)
            await super().receive(inbox)

    async with Harness(channel=Careless()) as bot, asyncio.timeout(5):
        await (await bot.channel.inbox).put(event("hello"))
        assert await bot.channel.shown.get() == "hello"


async def test_a_secret_that_a_user_pastes_is_not_stored(tmp_path):
    key = "sk-a-long-key-0123456789abcdef"
    async with Harness(config={"providers": {"default": {"api_key": key}}}, store=tmp_path / "db") as bot:
        bot.model.script(held := Held("slow"))
        await bot.put(f"is {key} yours?")
        await held.reached.wait()
        stored = stored_text(tmp_path / "db")
    assert "yours?" in stored and key not in stored
