"""The whole gateway on Discord."""

import asyncio
import re
import signal
import sys
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from chatspan.bridges.discord import Discord, DiscordChat, DiscordSender
from chatspan.sdk import AttachmentUnavailable, Button, Cancel, Media, Plugin, Presentation, Rate, ReplyPayload, hooks
from chatspan.testing.discord import FakeDiscord
from support.gateway import Child, clean_environment, rows, running, stored_text, write_config

ROOT = Path(__file__).parents[3]
CODE = [f"value_{n} = compute({n}, '😀')  # *not* emphasis" for n in range(100)]
PROSE = [f"Paragraph {n} 🎉 has **bold** and [a link](https://example.com/a_b/{n})." for n in range(110)]
LONG = "\n\n".join([*PROSE[:50], "```python\n" + "\n".join(CODE) + "\n```", *PROSE[50:]])


async def echo(turn):
    return f"re: {turn.prompt}"


def account(dc, **settings):
    channel = Discord(**dc.channel_settings() | {"owners": [42], "rate_limit": False} | settings)
    channel.limits = channel.limits.replace(preview_seconds=0.01)
    return channel


@pytest.fixture
def bot(dc, tmp_path):
    @asynccontextmanager
    async def bot(agent=echo, *plugins, config=(), **settings):
        async with running(tmp_path, account(dc, **settings), agent=agent, plugins=plugins, **dict(config)) as it:
            await dc.connected()
            yield it

    return bot


async def showing(dc, chat, words):
    await dc.until(lambda: any(words in text for text in dc.texts(chat)))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_long_reply_arrives_whole(dc, bot, streamed):
    async def stream(turn):
        yield LONG[:500]
        await dc.replies(42)
        yield LONG[500:7000]
        await dc.replies(42, 4)
        yield LONG[7000:]

    async def whole(turn):
        return LONG

    async with bot(stream if streamed else whole) as gateway:
        await dc.say("go")
        await showing(dc, 42, PROSE[-1])
        await gateway.runtime.settled()
    texts = dc.texts(42)
    lines = [line for text in texts for line in text.splitlines() if line and not line.startswith("```")]
    assert len(LONG) > 12_000 and lines == [*PROSE[:50], *CODE, *PROSE[50:]]
    assert all(text.count("```") % 2 == 0 for text in texts)
    assert bool(dc.calls("edit")) == streamed and {request.status for request in dc.requests} <= {200, 204}


async def test_a_throttled_last_edit_finishes_the_same_message_and_reports_it(dc, bot):
    plugin, sent = Plugin("watch"), []

    @plugin.on(hooks.message_sent)
    async def watch(event, ctx):
        sent.append((event.content, event.message_ids))
        dc.changed()

    async def agent(turn):
        await turn.ctx.reply("One moment.")
        yield "Half "
        await dc.replies(42, 2)
        dc.fail("edit", 429, retry_after=0.05)
        yield "and whole."

    async with bot(agent, plugin):
        await dc.say("go")
        await dc.until(lambda: len(sent) == 2)
    assert dc.texts(42) == ["One moment.", "Half and whole."]
    assert sent == [(message.text, (message.id,)) for message in dc.messages(42)]
    assert [request.status for request in dc.calls("edit")] == [429, 200]


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_redacted_secret_is_in_no_request(dc, bot, streaming):
    plugin = Plugin("redact")

    @plugin.on(hooks.message_sending, streaming=streaming)
    async def redact(event, ctx):
        return event.replace(content=re.sub(r"\d{8}", "[number]", event.content))

    async def agent(turn):
        yield "Sure, it is 1234"
        await dc.until(lambda: dc.texts(42) if streaming else dc.calls("typing"))
        yield "5678 today."

    async with bot(agent, plugin):
        await dc.say("go")
        await showing(dc, 42, "today")
    assert dc.texts(42) == ["Sure, it is [number] today."]
    assert not any("1234" in request.body["content"] for request in dc.calls("send") + dc.calls("edit"))


async def test_hooks_know_the_place_and_the_member(dc, bot):
    plugin, seen = Plugin("one_channel"), []
    category = dc.add_category()
    loud, muted = (dc.add_channel(parent_id=category) for _ in range(2))
    thread, user = dc.add_thread(loud), 1234567890123456789

    @plugin.on(hooks.message_sending)
    async def mute(event, ctx):
        seen.append(ctx)
        return Cancel("muted") if ctx.chat_id == muted else None

    async with bot(echo, plugin, allow_chats=[int(category)], rules={category: {"allow_senders": [user]}}) as it:
        await dc.say("outside", chat=dc.add_channel(), mention=True, user=user)
        await dc.say("rounded id", chat=thread, mention=True, user=int(float(user)))
        await dc.say("hush", chat=muted, mention=True, user=user)
        asked = await dc.say("hello", chat=thread, mention=True, user=user, nick="Ada")
        await dc.replies(thread)
        await it.runtime.settled()
    [ctx] = [ctx for ctx in seen if ctx.thread_id]
    assert (ctx.channel, ctx.account_id, ctx.chat_id, ctx.thread_id) == ("discord", "discord", loud, thread)
    assert (ctx.sender_id, DiscordSender.of(ctx.sender).nickname) == (str(user), "Ada")
    assert DiscordChat.of(ctx.chat).category_id == category and ctx.session_key and ctx.run_id
    assert len(seen) == 2 and len(dc.calls("send")) == 1 and dc.messages(thread)[0].reply_to == asked


async def test_commands_and_buttons_pass_the_access_check_and_survive_a_restart(dc, bot):
    plugin, ran = Plugin("vote"), []
    chat = dc.add_channel()

    @plugin.command
    async def poll(arguments, ctx):
        """Start a poll."""
        ran.append(ctx.sender_id)
        return ReplyPayload(arguments, presentation=Presentation((Button("Yes", "vote", "yes"),)))

    @plugin.action
    async def vote(value, ctx):
        ran.append(ctx.sender_id)
        return f"Counted {value}"

    settings = {"rules": {chat: {"allow": True, "allow_senders": [42]}}}
    async with bot(echo, plugin, **settings) as gateway:
        await dc.until(lambda: dc.api.slash_commands)
        await dc.slash("poll", "Intrude?", chat=chat, user=666)
        await dc.slash("poll", "Lunch?", chat=chat)
        await dc.replies(chat)
        await gateway.runtime.settled()
    async with bot(echo, plugin, **settings):
        for user in (666, 42):
            await dc.press(chat, dc.messages(chat)[0].id, "Yes", user=user)
        assert await dc.replies(chat, 2) == ["Lunch?", "Counted yes"]
    assert ran == ["42", "42"] and len(dc.calls("set_commands")) == 1
    assert {"help", "new", "stop", "poll"} <= {command["name"] for command in dc.api.slash_commands}


async def test_model_text_pings_nobody_and_a_table_is_readable(dc, bot):
    async def agent(turn):
        return "@everyone <@&5>\n\n| a | b |\n|---|---|\n| 1 | 2 |"

    async with bot(agent, group_policy="open"):
        await dc.say("go", chat=7, mention=True)
        [text] = await dc.replies(7)
    assert not dc.messages(7)[0].pings and text.count("```") == 2 and "|---" not in text


async def test_a_missing_intent_stops_only_that_account(dc, tmp_path, caplog):
    async with FakeDiscord(bot_id=5) as other:
        other.sockets.message_content = False
        accounts = account(dc), account(other, account_id="second", require_mention=False)
        async with running(tmp_path, *accounts, agent=echo) as gateway:
            await dc.connected()
            await gateway.runtime.until(lambda: gateway.runtime.accounts["second"].state == "failed")
            await dc.say("hi")
            assert await dc.replies(42) == ["re: hi"]
        assert len(other.sockets.identifies) == 1
    assert "require_mention = false" in caplog.text and "Traceback" not in caplog.text


async def test_a_thread_whose_creation_was_cut_off_gives_one_thread_and_one_answer(dc, bot):
    dc.fail("thread", "drop")
    async with bot(group_policy="open", auto_thread=True):
        thread = await dc.say("first", chat=7, mention=True)
        await dc.replies(thread)
        await dc.say("no mention needed", chat=thread)
        first, second = await dc.replies(thread, 2)
    assert "first" in first and "no mention needed" in second and not dc.texts(7)
    assert [request.status for request in dc.calls("thread")] == [None, 400]


async def test_a_send_that_was_cut_off_shows_once_and_a_refused_one_is_a_dead_letter(dc, bot, tmp_path):
    closed = dc.add_channel()
    dc.deny(closed, "send")
    dc.fail("send", "drop", when=lambda request: request.ids["channel"] != closed)
    async with bot(group_policy="open") as gateway:
        await dc.say("refused", chat=closed, mention=True)
        await dc.say("hi")
        await dc.until(lambda: len(dc.calls("send")) == 3)
        await gateway.runtime.settled()
    [(error,)] = rows(tmp_path / "chatspan.db", "SELECT error FROM outbox WHERE state = 'dead'")
    assert dc.texts(42) == ["re: hi"] and "Send Messages" in error
    assert dc.token not in stored_text(tmp_path / "chatspan.db")


async def test_a_split_paste_is_one_turn(dc, bot):
    async def agent(turn):
        return f"{turn.prompt.count('x')} and {turn.prompt.count('y')}"

    async with bot(agent):
        await dc.say("x" * 1990)
        await asyncio.sleep(0.3)  # the gap between the pieces is what is being tested
        await dc.say("y" * 10)
        assert await dc.replies(42) == ["1990 and 10"]


async def test_files_go_both_ways_and_a_large_one_is_marked(dc, bot, tmp_path):
    async def agent(turn):
        small, large = turn.attachments
        with pytest.raises(AttachmentUnavailable) as why:
            await large.read()
        return ReplyPayload(str(why.value), media=(Media(data=await small.read() * 2, filename="twice.txt"),))

    async with bot(agent, max_download_mb=0.001):
        await dc.say("look", files={"note.txt": b"ab", "film.mp4": b"0" * 2000})
        [text] = await dc.replies(42)
    assert "larger than the limit" in text and dc.messages(42)[0].files == {"twice.txt": b"abab"}


@pytest.mark.parametrize(("allow_bots", "answers"), [(False, 0), (True, 2)])
async def test_another_bot_cannot_start_a_loop(dc, bot, allow_bots, answers):
    plugin, heard = Plugin("count"), []

    @plugin.on(hooks.message_received)
    async def count(event, ctx):
        heard.append(event)
        dc.changed()

    async with bot(echo, plugin, group_policy="open", allow_bots=allow_bots, max_bot_turns=2) as gateway:
        for turn in range(4):
            await dc.say("ping", chat=7, mention=True, user={"id": 9, "bot": True})
            await dc.until(lambda turn=turn: not allow_bots or len(heard) > turn)
            await gateway.runtime.settled()
        await dc.say("a person")
        await dc.replies(42)
    assert len(dc.texts(7)) == answers


async def test_typing_ends_with_a_failed_turn(dc, bot):
    async def agent(turn):
        await dc.until(lambda: dc.calls("typing"))
        raise RuntimeError("internal detail")

    async with bot(agent) as gateway:
        await dc.say("go")
        [notice] = await dc.replies(42)
        await gateway.runtime.settled()
        assert not [task for task in asyncio.all_tasks() if task.get_coro().__name__.endswith("_typing")]
    assert "internal detail" not in notice


async def test_many_chats_at_once_draw_no_429(tmp_path):
    async with FakeDiscord(flood_control=True) as dc:
        async with running(tmp_path, account(dc, rate_limit=True, dm_policy="open"), agent=echo):
            await dc.connected()
            for user in range(100, 250):
                await dc.say("hi", user=user)
            for user in range(100, 250):
                assert await dc.replies(user) == ["re: hi"]
        assert 429 not in {request.status for request in dc.requests}


async def test_threads_do_not_use_up_each_others_pace(dc, tmp_path):
    channel, chat = account(dc, rate_limit=True, group_policy="open"), dc.add_channel()
    channel.limits = channel.limits.replace(per_chat=Rate(1, 600))
    async with running(tmp_path, channel, agent=echo):
        await dc.connected()
        for thread in (dc.add_thread(chat), dc.add_thread(chat)):
            await dc.say("hi", chat=thread, mention=True)
            assert len(await dc.replies(thread)) == 1


AGENT = """
import asyncio, os, re

async def agent(turn):
    if turn.prompt.endswith("slow") and os.environ.get("STALL"):
        await asyncio.Event().wait()
    return "re: " + " ".join(re.findall("slow|unconfirmed|before|down|after", turn.prompt))
"""


@pytest.mark.parametrize("resume", [True, False])
async def test_after_a_kill_everything_is_answered_once_and_in_order(dc, tmp_path, resume):
    (tmp_path / "agent.py").write_text(AGENT)
    chat, unheard = dc.add_channel(), dc.add_channel()
    settings = {"allow_senders": [42, 43], "allow_chats": [dc.guild_id]}
    agents = {"default": {"entry": "agent.py:agent", "queue": "followup"}}
    write_config(tmp_path, channels={"discord": dc.channel_settings() | settings}, agents=agents)
    async with Child(tmp_path, STALL="1") as child:
        await dc.connected()
        dc.fail("send", "hang", when=lambda request: request.body["content"] == "re: unconfirmed")
        await dc.say("slow")
        await dc.say("unconfirmed", user=43)
        await dc.say("before", chat=chat, mention=True)
        await dc.until(lambda: dc.texts(43) and dc.texts(chat))
        await child.stop(signal.SIGKILL)
    dc.disconnect(resume=resume)
    for where in ({}, {"user": 43}, {"chat": chat}, {"chat": unheard}):
        await dc.say("down", mention=True, **where)
    async with Child(tmp_path) as child:
        await dc.connected()
        for where in ({}, {"user": 43}, {"chat": chat}, {"chat": unheard}):
            await dc.say("after", mention=True, **where)
        for where in (42, 43, chat, unheard):
            await showing(dc, where, "after")
        assert await child.stop() == 0
    for where, earlier in {42: ["slow"], 43: ["unconfirmed"], chat: ["before"], unheard: []}.items():
        assert dc.texts(where) == [f"re: {word}" for word in (*earlier, "down", "after")]
    assert dc.token not in child.log and "Traceback" not in child.log


async def test_the_example_answers_whoever_claims_it(dc, tmp_path):
    names = {"token": "BOT_TOKEN", "api_url": "API_URL", "gateway_url": "GATEWAY_URL"}
    env = clean_environment(**{f"DISCORD_{name}": dc.channel_settings()[key] for key, name in names.items()})
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    script = ROOT / "examples/discord_bot.py"
    process = await asyncio.create_subprocess_exec(sys.executable, script, cwd=tmp_path, env=env, **pipes)
    try:
        log = await asyncio.wait_for(process.stdout.readuntil(b"connected"), 30)
        await dc.say(re.search(r"\b[A-Z0-9]{4,}(-[A-Z0-9]{4,})+\b|\b[A-Z0-9]{8,}\b", log.decode())[0])
        await dc.replies(42)
        await dc.say("hello")
        assert (await dc.replies(42, 2))[1] == "In a DM, you said: hello"
    finally:
        process.kill()
        await process.communicate()


def test_the_manuals_example_loads():
    page = (ROOT / "docs/discord.md").read_text()
    table = tomllib.loads(page.split("```toml")[1].split("```")[0])["channels"]["discord"]
    assert Discord(**table).settings.auto_thread


@pytest.mark.parametrize("is_outage", [True, False])
async def test_an_outage_of_the_api_is_waited_out_but_not_a_reply_that_alone_fails(
    dc, bot, tmp_path, monkeypatch, is_outage
):
    monkeypatch.setattr("chatspan.core.outbound.retries.back_off", lambda *_: 0)

    async def agent(turn):
        for route in ("send", "me") if is_outage else ("send",):
            dc.fail(route, 502, times=30, when=lambda _: not is_outage or len(dc.requests) < ends)
        return "hello"

    async with bot(agent) as gateway:
        ends = len(dc.requests) + 30
        await dc.say("hi")
        await dc.until(lambda: dc.calls("send"))
        await gateway.runtime.settled()
    assert rows(tmp_path / "chatspan.db", "SELECT state FROM outbox") == [("done" if is_outage else "dead",)]
    assert (dc.texts(42), len(dc.calls("send"))) == ((["hello"], 2) if is_outage else ([], 12))
