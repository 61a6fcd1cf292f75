"""`chatspan run` as a child process, under real SIGKILLs and a store that cannot be written."""

import asyncio
import resource
import signal
import socket
import sqlite3
import sys
from contextlib import closing

import pytest

from chatspan.bridges.telegram import Telegram
from chatspan.sdk import Address
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.model import FakeModel, Held, ToolUse
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, chatspan, model_tables, rows, running, write_config

PLUGIN = """
import asyncio, os, signal
from chatspan.sdk import Context, Plugin, RequireApproval, hooks

plugin = Plugin("probe")
running = set()

@plugin.tool
async def act(what: str) -> str:
    '''Have an effect.'''
    print("effect:", what, flush=True)
    return "done"

@plugin.on(hooks.before_tool_call)
async def ask_first(call, ctx):
    if call.params["what"] == "risky":
        return RequireApproval(title="Risky", description="Is it safe?")

@plugin.on(hooks.message_received)
async def inject(event, ctx):
    if event.content == "remind me":
        await ctx.enqueue_next_turn_injection("REMINDER")

async def agent(turn):
    running.add(turn.prompt)
    await asyncio.sleep(0.1 if "poison" in turn.prompt else 0.3)
    if "poison" in turn.prompt:
        print(f"dying at attempt {turn.ctx.attempt}, {len(running)} running", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    running.remove(turn.prompt)
    return f"re: {turn.prompt}"
"""
THREE_PARTS = "\n\n".join(f"{name} {'word ' * 700}".strip() for name in ("one", "two", "three"))


@pytest.fixture
async def telegram():
    async with FakeTelegram() as fake:
        yield fake


@pytest.fixture
async def model():
    async with FakeModel() as fake:
        yield fake


@pytest.fixture
def folder(tmp_path, telegram, model):
    configure(tmp_path, telegram, **model_tables(model))
    return tmp_path


def configure(folder, fake, channel=None, **tables):
    (folder / "probe.py").write_text(PLUGIN)
    name = "telegram" if isinstance(fake, FakeTelegram) else "discord"
    settings = fake.channel_settings() | {"owners": ["42"], "dm_policy": "open", "rate_limit": False}
    plugins = {"probe": {"path": "probe.py"}}
    write_config(folder, channels={name: settings | (channel or {})}, plugins=plugins, **tables)


def effects(*children):
    lines = [line for child in children for line in child.log.splitlines()]
    return [line.removeprefix("effect: ") for line in lines if line.startswith("effect: ")]


def change(folder, sql):
    with closing(sqlite3.connect(folder / "chatspan.db")) as db, db:
        db.execute(sql)


async def stored(folder, sql):
    """Wait until the query finds a row."""
    async with asyncio.timeout(30):
        while not rows(folder / "chatspan.db", sql):
            await asyncio.sleep(0.02)


async def test_a_poisonous_message_gets_five_attempts_and_harms_no_other(tmp_path, telegram):
    configure(tmp_path, telegram, agents={"default": {"entry": "probe.py:agent"}})
    await telegram.say("bystander", user=7)
    await telegram.say("poison")
    await telegram.say("behind it")
    deaths = []
    for _ in range(5):
        async with Child(tmp_path) as child:
            await child.logged("dying")
            await child.process.wait()
        deaths += [line for line in child.log.splitlines() if line.startswith("dying")]
    async with Child(tmp_path):
        notice, answer = await telegram.replies(42, 2)
        await telegram.replies(7)

    assert [line.split()[3] for line in deaths] == ["1,", "2,", "3,", "4,", "5,"]
    assert deaths[-1].endswith("1 running")
    assert "could not handle that message" in notice
    assert (answer, set(telegram.texts(7))) == ("re: behind it", {"re: bystander"})
    ((body,),) = rows(tmp_path / "chatspan.db", "SELECT body FROM inbox WHERE state = 'dead'")
    assert b"poison" in body


@pytest.mark.parametrize(("attempts", "says"), [(4, "both done"), (5, "could not handle")])
async def test_messages_that_shared_a_tool_turn_stay_together_to_the_end(folder, telegram, model, attempts, says):
    model.script(ToolUse("act", {"what": "for the second"}), held := Held())
    await telegram.say("first")
    await telegram.say("second")
    async with Child(folder) as first:
        await held.reached.wait()
    assert model.requests[0]["messages"][-1]["content"] == "first\n\nsecond"
    change(folder, f"UPDATE inbox SET attempt = {attempts} WHERE message_id = '1'")
    model.answer = lambda request: "both done" if request.prompt == "done" else ToolUse("act", {"what": "again"})

    async with Child(folder) as second:
        await telegram.replies(42)
        await stored(folder, "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM inbox WHERE state = 'open')")

    (reply,) = telegram.texts(42)
    assert says in reply
    assert effects(first, second) == ["for the second"]


async def test_an_approval_outlives_a_kill_and_its_tool_runs_once(folder, telegram, model):
    model.script(ToolUse("act", {"what": "risky"}), "It is done.")
    await telegram.say("go on")
    async with Child(folder) as first:
        await telegram.replies(42)
        await stored(folder, "SELECT 1 FROM outbox WHERE state = 'done'")
    (question,) = telegram.messages(42)

    async with Child(folder) as second:
        await telegram.press(42, question.id, "Allow once", user=7)
        await telegram.until(lambda: "Only an approver can decide that." in telegram.texts(42))
        assert effects(first, second) == []
        await telegram.press(42, question.id, "Allow once")
        await telegram.until(lambda: "It is done." in telegram.texts(42))

    assert effects(first, second) == ["risky"]
    assert sum("Approval needed" in text for text in telegram.texts(42)) == 1


async def test_an_injection_made_before_a_kill_enters_exactly_one_turn(folder, telegram, model):
    model.script(held := Held())
    await telegram.say("remind me")
    async with Child(folder):
        await held.reached.wait()
    async with Child(folder):
        await telegram.replies(42)
        await telegram.say("and now?")
        await telegram.replies(42, 2)

    # The first two requests are one turn, before and after the kill.
    assert [request.prompt.count("REMINDER") for request in model.requests] == [1, 1, 0]


async def test_delivery_resumes_at_the_first_part_without_a_receipt(folder, telegram, model):
    model.script(ToolUse("act", {"what": "once"}), THREE_PARTS)
    telegram.fail("sendMessage", "stall", when=lambda params: params["text"].startswith("three"))
    await telegram.say("write at length")
    async with Child(folder) as first:
        await telegram.until(lambda: len(telegram.calls("sendMessage")) == 3)
    async with Child(folder) as second:
        parts = await telegram.replies(42, 3)

    assert "\n\n".join(parts) == THREE_PARTS
    assert (effects(first, second), len(model.requests)) == (["once"], 2)


async def test_a_refused_reply_is_a_dead_letter_that_no_restart_sends_again(folder, telegram):
    telegram.fail("sendMessage", 400, description="Bad Request: chat not found")
    await telegram.say("refused")
    async with Child(folder) as child:
        await child.logged("is a dead letter")
        await stored(folder, "SELECT 1 FROM outbox WHERE state = 'dead'")
    for count in (1, 2):
        await telegram.say(f"after restart {count}")
        async with Child(folder) as child:
            await telegram.replies(42, count)
            await child.stop()

    # The model echoes its prompt, which begins with the message whose answer never arrived.
    assert telegram.texts(42) == ["refused\n\nafter restart 1", "after restart 2"]
    assert len(telegram.calls("sendMessage")) == 3
    ((error,),) = rows(folder / "chatspan.db", "SELECT error FROM outbox WHERE state = 'dead'")
    assert "chat not found" in error.lower()


@pytest.mark.parametrize(("resend", "copies", "state"), [(True, 2, "done"), (False, 1, "dead")])
async def test_a_send_with_no_answer_follows_the_stated_policy(tmp_path, telegram, resend, copies, state):
    settings = {"owners": ["42"], "timeout_seconds": 0.5, "resend_unknown": resend, "rate_limit": False}
    telegram.fail("sendMessage", "hang")
    await telegram.say("hello")
    async with running(tmp_path, Telegram(**telegram.channel_settings(), **settings)):
        await stored(tmp_path, f"SELECT 1 FROM outbox WHERE state = '{state}'")

    assert len(telegram.texts(42)) == copies


async def test_a_send_that_never_left_is_repeated_whatever_the_policy(tmp_path, telegram):
    telegram.chat(42)
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        away = {"api_url": f"http://127.0.0.1:{unreachable.getsockname()[1]}"}
        settings = telegram.channel_settings() | {"owners": ["42"], "resend_unknown": False}
        async with running(tmp_path, Telegram(**settings | away)) as gateway:
            await gateway.send(Address("telegram", "42"), "hello")
            await stored(tmp_path, "SELECT 1 FROM outbox WHERE state = 'open' AND error LIKE 'not sent%'")
    async with running(tmp_path, Telegram(**settings)):
        await stored(tmp_path, "SELECT 1 FROM outbox WHERE state <> 'open'")

    assert telegram.texts(42) == ["hello"]


async def test_a_preview_that_arrived_at_a_kill_is_finished_although_sends_then_fail(tmp_path, model):
    async with FakeDiscord() as discord:
        configure(tmp_path, discord, **model_tables(model))
        model.script(["The beginning ", Held()], "The whole answer.")
        discord.fail("send", "hang")
        async with Child(tmp_path):
            await discord.connected()
            await discord.say("hello")
            await discord.replies(42)
        discord.fail("send", 502)
        async with Child(tmp_path):
            await stored(tmp_path, "SELECT 1 FROM outbox WHERE state = 'done'")

        assert discord.texts(42) == ["The whole answer."]


@pytest.mark.parametrize(("fault", "reason"), [("full", "disk"), ("locked", "locked")])
async def test_an_unwritable_store_acknowledges_nothing_says_why_and_resumes(folder, telegram, fault, reason):
    if fault == "full" and sys.platform != "linux":
        pytest.skip("it limits another process's files, which takes Linux")

    def limit_files(size):
        resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    await telegram.say("before")
    async with Child(folder) as child:
        await telegram.replies(42)
        await stored(folder, "SELECT 1 FROM outbox WHERE state = 'done'")
        with closing(sqlite3.connect(folder / "chatspan.db", timeout=30)) as rival:
            limit_files(1024) if fault == "full" else rival.execute("BEGIN IMMEDIATE")
            await telegram.say("during")
            await child.logged("The store cannot be written")
            async with asyncio.timeout(30):
                while "cannot be written" not in (status := await chatspan(folder, "status", "--check"))[1]:
                    pass  # the gateway looks at its health four times a second

            assert status[0] == 1 and reason in status[1]
            assert len(telegram.updates.pending) == 1
            assert telegram.texts(42) == ["before"]
        if fault == "full":
            limit_files(resource.RLIM_INFINITY)

        assert await telegram.replies(42, 2) == ["before", "during"]
        await child.logged("The store works again")
        assert await child.stop(signal.SIGTERM) == 0
