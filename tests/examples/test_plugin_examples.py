import sys

import pytest

from chatspan.bridges.discord import Discord
from chatspan.bridges.telegram import Telegram
from chatspan.core import Gateway
from chatspan.sdk import Attachment
from chatspan.testing import FakeDiscord, FakeTelegram, ToolUse
from support.installs import ROOT, run


def example(name, file, **config):
    return {"plugins": {name: {"path": ROOT / "examples" / file, "config": config}}}


async def test_sender_fields_decide_who_may_open_a_ticket(harness):
    bot = await harness(config=example("billing", "sender_fields.py", pro_senders=["test:ada"]))
    assert await bot.say("/plan", "ada") == ["You are on the pro plan."]
    bot.model.script(ToolUse("open_ticket", {"subject": "Help"}))
    assert await bot.say("help", "ada") == ["Opened 'Help' for C-ada."]
    bot.model.script(ToolUse("open_ticket", {"subject": "Help"}))
    assert "need the pro plan" in (await bot.say("help", "bob"))[0]


async def test_a_person_takes_over_a_chat_and_hands_it_back(harness):
    bot = await harness(config=example("handover", "handover.py", desk_account="test", desk_chat="desk"))

    def last():
        return bot.channel.sent[-1].to.chat_id, bot.replies[-1]

    await bot.say("/human", "ada")
    await bot.restart()
    await bot.say("my *parcel* is lost", "ada", attachments=(Attachment("image", data=b""),))
    assert last() == ("desk", "From test ada: my *parcel* is lost [image]")
    assert not bot.model.requests

    assert "Found it." not in await bot.say("/answer test ada Found it.", "bob", "desk")
    await bot.say("/answer test ada Found it.", "owner", "desk")
    assert ("ada", "Found it.") in [(to.chat_id, part.text) for to, part in bot.channel.sent]

    assert await bot.say("hello", "bob") == ["hello"]
    await bot.say("/bot", "ada")
    assert await bot.say("thanks", "ada") == ["thanks"]


@pytest.mark.parametrize("allow_bots", [False, True])
async def test_the_relay_mirrors_both_ways_without_echo(tmp_path, allow_bots):
    async with FakeTelegram() as telegram, FakeDiscord() as discord:
        room, group = discord.add_channel(), -1001
        accounts = (
            Telegram(**telegram.channel_settings(), allow_chats=[group], allow_bots=allow_bots),
            Discord(**discord.channel_settings(), allow_chats=[room], allow_bots=allow_bots),
        )
        config = example("relay", "relay.py", chats={"discord": room, "telegram": group})
        async with Gateway(channels=accounts, config=config, store=tmp_path / "chatspan.db") as gateway:
            await discord.connected()
            await telegram.say("hi @everyone", chat=group, user={"id": 1, "first_name": "Ada"})
            await discord.replies(room)
            await discord.say("2 * 3 * 4", chat=room, nick="Bob", files={"sum.txt": b"24"})
            await telegram.replies(group)
            await gateway.runtime.settled()
    assert telegram.texts(group) == ["Bob: 2 * 3 * 4"]
    assert telegram.messages(group)[0].file.data == b"24"
    assert [(shown.text, shown.pings) for shown in discord.messages(room)] == [("**Ada**: hi @everyone", [])]


def test_two_gateways_run_inside_another_program(tmp_path):
    done = run(sys.executable, ROOT / "examples" / "embedded.py", cwd=tmp_path)
    assert done.stdout.splitlines() == ["GOOD MORNING", "good morning", "We close at six."]
    assert not done.stderr and not list(tmp_path.iterdir())
