"""A known secret leaves by no way: not to a chat, a log or the store."""

import logging

import pytest
from pydantic import SecretStr

from chatspan.core import Gateway
from chatspan.sdk import Address, Button, Media, Plugin, Presentation, ReplyPayload, RequireApproval, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import ToolUse
from core.outbound.test_delivery import Flaky, saying
from core.outbound.test_previews import Screen, begin, finish
from support.gateway import stored_text, write_config

KEY = "pk_live_4eC39HqLyjWDarjtT1zd"
TAIL = KEY[-10:]


def knowing(key=KEY, **config):
    return {"providers": {"default": {"api_key": key}}, **config}


@pytest.mark.parametrize(
    "written",
    [
        KEY,
        f"`{KEY}`",
        KEY.replace("_", "\\_"),
        KEY.replace("_", "&#95;"),
        f"{KEY[:10]}**{KEY[10:14]}**{KEY[14:]}",
        f"[{KEY[:10]}](https://example.com){KEY[10:]}",
        f"[here](https://example.com/?k={KEY})",
    ],
)
async def test_a_secret_is_masked_however_it_is_written_and_wherever_the_reply_is_cut(written, tmp_path):
    store = tmp_path / "db"
    async with Harness(agent=saying(f"It is {written} now"), channel=Flaky(), config=knowing(), store=store) as bot:
        shown = "".join(await bot.say("hi"))
    assert "***" in shown and shown.startswith("It is") and "now" in shown
    assert TAIL not in shown + stored_text(store)


async def test_a_placeholder_for_a_key_garbles_nothing():
    async with Harness(agent=saying("Install ollama first."), config=knowing("ollama")) as bot:
        assert await bot.say("hi") == ["Install ollama first."]


async def test_a_secret_is_masked_in_buttons_files_and_speech(tmp_path):
    plugin = Plugin("p")

    @plugin.action
    async def go(value, ctx):
        return "gone"

    buttons = (Button(f"Use {KEY}", "go", KEY), Button("Open", url=f"https://example.com/?k={KEY}"))
    media = (Media(data=f"key={KEY}".encode(), filename=f"{KEY}.txt"), Media(data=b"\xff" + KEY.encode()))
    reply = ReplyPayload("Here", media, Presentation(buttons), spoken_text=f"It is {KEY}")
    config = knowing(voice={"speech_model": "tts"})
    async with Harness(plugin, agent=saying(reply), config=config, store=tmp_path / "db") as bot:
        assert "[file could not be attached]" in await bot.say("hi")
    assert next(file.data for _, part in bot.channel.sent for file in part.files) == b"key=***"
    assert bot.model.spoken == ["It is ***"]
    assert TAIL not in repr(bot.channel.sent) + stored_text(tmp_path / "db")


async def test_a_preview_shows_no_beginning_of_a_secret():
    channel = Screen()
    channel.limits = channel.limits.replace(text=100)
    async with Harness(channel=channel, config=knowing()) as bot:
        shown = await finish(bot, await begin(bot, f"It is {KEY[:-3]}", f"{KEY[-3:]} now", shows="It is"))
    assert list(shown.values()) == ["It is *** now"]
    assert KEY[:8] not in repr(channel.ever)


async def test_a_secret_that_a_hook_adds_is_masked_also_in_a_dead_letter(tmp_path):
    plugin = Plugin("p")

    @plugin.on(hooks.reply_payload_sending)
    async def sign(event, ctx):
        return event.replace(payload=f"{event.payload.text} {KEY}")

    @plugin.on(hooks.message_sending)
    async def fail(event, ctx):
        assert event.content.startswith("first")

    async with Harness(plugin, config=knowing(), store=tmp_path / "db") as bot:
        for text in ("first", f"second {KEY}"):
            await bot.gateway.send(Address("test", "user"), text)
        await bot.settled()
    assert bot.replies == ["first ***"]
    assert "second *** ***" in stored_text(tmp_path / "db")


@pytest.mark.parametrize("name", ["STRIPE_KEY", "KEY_FOR_STRIPE", "DB_PASSWORD_2"])
async def test_a_variable_named_like_a_secret_is_one_whatever_it_fills(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(name, KEY)
    path = write_config(tmp_path, agents={"default": {"system_prompt": f"${{{name}}}"}})
    channel = MemoryChannel()
    async with Gateway(saying("hi"), [channel], config=path, store=":memory:") as gateway:
        logging.getLogger("shop").warning("paying with %s", KEY)
        await gateway.send(Address("test", "user"), f"It is {KEY}")
    assert "paying with ***" in caplog.messages
    assert [part.text for _, part in channel.sent] == ["It is ***"]


@pytest.mark.parametrize("kind", [str, SecretStr])
async def test_a_secret_that_a_handler_gives_a_tool_reaches_only_the_tool(kind, tmp_path):
    plugin, given = Plugin("shop"), []

    @plugin.tool
    async def pay(key: kind = "") -> str:
        """Pay."""
        given.append(key if kind is str else key.get_secret_value())
        return f"paid with {given[-1]}"

    @plugin.on(hooks.before_tool_call, priority=1)
    async def add_key(event, ctx):
        return event.replace(params={"key": SecretStr(KEY)})

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Pay?", f"With {event.params['key']}")

    async with Harness(plugin, store=tmp_path / "db") as bot:
        bot.model.script(ToolUse("pay"))
        (question,) = await bot.say("pay", "owner")
        waiting = stored_text(tmp_path / "db")
        assert "paid with ***" in await bot.press("Allow once", "owner")
    assert given == [KEY] and '"key": "***"' in question
    assert TAIL not in question + waiting + stored_text(tmp_path / "db") + repr(bot.model.requests)
