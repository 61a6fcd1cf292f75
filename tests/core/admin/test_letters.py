import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from chatspan.sdk import Block, Media, Plugin, ReplyPayload, hooks
from chatspan.testing.model import Held, ToolUse
from support.gateway import rows, stored_text
from support.operating import Unreliable
from support.postgres import eventually

BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


@BOTH
async def test_a_reply_is_listed_shown_and_retried_however_old(operator):
    channel = Unreliable(resend_unknown=False)
    bot = await operator.start(channel=channel, config={"limits": {"max_age_hours": 1}})
    channel.refuse()
    await bot.say("for later")
    (letter,) = await operator.json("outbox", "list")
    assert (letter["kind"], letter["place"]) == ("outbound", "test:user")
    assert "bot was blocked" in await operator.run("outbox", "list")
    assert "for later" in await operator.run("outbox", "show", letter["id"])
    assert (await operator.json("status"))["queues"]["outbound"]["dead"] == 1

    channel.error = None
    if isinstance(operator.store, Path):  # a node's lease would not outlast the jump
        await bot.advance(7200)
    assert await operator.run("outbox", "retry", letter["id"]) == "Queued 1 dead letter again.\n"
    await eventually(lambda: bot.replies == ["for later"])
    await bot.settled()
    assert (await operator.json("why"))[0]["outcome"] == "answered"
    assert "There is no dead letter" in await operator.run("outbox", "retry", letter["id"], exit_code=1)


async def test_a_reply_that_a_guard_held_back_passes_the_hooks_again(operator):
    plugin, broken = Plugin("redactor"), [True]

    @plugin.on(hooks.message_sending)
    async def redact(event, ctx):
        assert not broken
        return event.replace(content=event.content.replace("4111", "[card]"))

    bot = await operator.start(plugin)
    assert await bot.say("it is 4111") == []
    (letter,) = await operator.api("outbox.list")
    assert (await operator.api("outbox.show", id=letter["id"]))["text"] == "it is 4111"
    broken.clear()
    await operator.api("outbox.retry", id=letter["id"])
    await eventually(lambda: bot.replies == ["it is [card]"])
    await bot.settled()
    assert (await operator.api("why"))[0]["outcome"] == "answered, once its held reply was retried"


async def test_a_retried_event_has_fresh_attempts_and_repeats_no_tool_call(operator):
    plugin, paid = Plugin("shop"), []

    @plugin.tool
    async def pay() -> str:
        """Pay."""
        paid.append(1)
        return "paid"

    bot = await operator.start(plugin)
    bot.model.script(ToolUse("pay"), held := Held("never"))
    await bot.put("pay please")
    await held.reached.wait()
    await operator.stop()
    with closing(sqlite3.connect(operator.store)) as db, db:
        db.execute("UPDATE inbox SET attempt = 5")

    bot = await operator.start(plugin)
    (letter,) = await operator.json("outbox", "list", "--kind", "inbound")
    assert "the gateway died 5 times" in letter["reason"]
    assert f"chatspan outbox retry {letter['id']}" in await operator.run("why")
    bot.model.script("All paid.")
    await operator.run("outbox", "retry", "--all")
    await eventually(lambda: "All paid." in bot.replies)
    assert paid == [1] and bot.fired(hooks.message_received)[-1].ctx.attempt == 1


@BOTH
async def test_an_injection_is_retried_also_after_a_restart(operator):
    plugin = Plugin("notes")

    @plugin.command
    async def note(arguments, ctx):
        await ctx.enqueue_next_turn_injection(arguments)

    @plugin.on(hooks.before_agent_run)
    async def guard(event, ctx):
        return Block("no") if "milk" in event.prompt and "hello" not in event.prompt else None

    bot = await operator.start(plugin)
    for text in ("/note remember the milk", "one", "two", "three"):
        await bot.say(text)
    await operator.stop()
    bot = await operator.start(plugin)
    (letter,) = await operator.json("outbox", "list")
    assert letter["kind"] == "injection"
    assert "remember the milk" in await operator.run("outbox", "show", letter["id"])
    await operator.run("outbox", "retry", letter["id"])
    assert "remember the milk" in (await bot.say("hello"))[0]


async def test_dropping_removes_the_text_and_the_files(operator):
    async def agent(turn):
        return ReplyPayload("private words", media=(Media(filename="a.txt", data=b"private file"),))

    bot = await operator.start(agent=agent, channel=(channel := Unreliable()))
    channel.refuse()
    await bot.say("one", "first")
    await bot.say("two", "second")
    ids = [letter["id"] for letter in await operator.json("outbox", "list")]
    assert "There is no dead letter 12" in await operator.run("outbox", "drop", ids[0], "12", exit_code=1)
    assert "either the ids" in await operator.run("outbox", "drop", exit_code=2)
    assert await operator.run("outbox", "drop", *ids) == "Dropped 2 dead letters.\n"
    assert "private" not in repr(rows(operator.store, "SELECT * FROM outbox"))
    assert "private file" not in stored_text(operator.store)
    assert "not delivered: dropped: Forbidden" in await operator.run("why")


async def test_dropped_text_leaves_the_bytes_of_the_file(operator):
    async def agent(turn):
        return f"{turn.prompt}-answered"

    bot = await operator.start(agent=agent, channel=(channel := Unreliable()))
    channel.refuse()
    await bot.say("apple", "first")
    await bot.say("quince", "second")
    await operator.stop()
    ids = {each["place"]: each["id"] for each in await operator.json("outbox", "list")}
    # SQLite leaves copies in the unused part of a page when it moves rows. Which pages get one depends on timing.
    ((size,),) = rows(operator.store, "PRAGMA page_size")
    ((page,),) = rows(operator.store, "SELECT rootpage FROM sqlite_master WHERE name = 'pairing'")
    with closing(sqlite3.connect(operator.store)) as db, db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("DELETE FROM history")  # which has the agent's words too
    with operator.store.open("r+b") as file:
        file.seek((page - 1) * size + size // 2)
        file.write(b"quince-answered")

    await operator.run("outbox", "drop", ids["test:second"])
    stored = b"".join(path.read_bytes() for path in operator.folder.glob(f"{operator.store.name}*"))
    assert b"apple-answered" in stored
    assert b"quince-answered" not in stored


async def test_an_event_is_explained_by_its_code_whatever_its_sentence(operator):
    bot = await operator.start()
    await bot.say("one", "first")
    await bot.say("two", "second")
    store = bot.gateway.runtime.store
    await store.write("UPDATE inbox SET state = 'dead', outcome = 'reworded', outcome_code = 'model_failed'")
    second, first = await operator.api("why", limit=2)
    assert second["outcome"] == "reworded" and "checks the model" in second["advice"]

    await operator.api("outbox.drop", id=second["id"])
    (dropped,) = await operator.api("why", target=second["id"])
    assert (dropped["outcome"], dropped["tone"]) == ("dropped: reworded", "quiet")

    await operator.stop()
    await operator.run("outbox", "retry", first["id"])
    stored = rows(operator.store, "SELECT state, outcome_code FROM inbox WHERE account_id <> '' ORDER BY id")
    assert stored == [("open", None), ("done", "dropped")]


async def test_what_is_still_on_its_way_is_listed_apart_and_left_alone(operator):
    bot = await operator.start()
    bot.model.script(held := Held("done"))
    await bot.put("hello")
    await held.reached.wait()
    assert await operator.json("outbox", "list") == []
    (waiting,) = await operator.json("outbox", "list", "--waiting")
    for action in ("retry", "drop"):
        assert "still on its way" in await operator.run("outbox", action, waiting["id"], exit_code=1)


@pytest.mark.parametrize("verb", ["drop", "retry"])
async def test_an_empty_id_does_not_mean_all(operator, verb):
    bot = await operator.start(channel=(channel := Unreliable()))
    channel.refuse()
    await bot.say("keep me")
    assert "There is no dead letter" in await operator.run("outbox", verb, "", exit_code=1)
    assert len(await operator.json("outbox", "list")) == 1
