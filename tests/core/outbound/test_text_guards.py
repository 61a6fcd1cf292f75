"""What `message_sending` is shown, and how a reply that a failed guard held back goes on."""

import runpy
from collections import Counter
from pathlib import Path

import pytest

from chatspan.sdk import Button, Delivery, Media, Plugin, Presentation, ReplyPayload, hooks
from chatspan.testing.harness import Harness
from core.outbound.test_delivery import saying
from support.gateway import chatspan, write_config

KEY = "ghp_" + "a1B2c3" * 6


@pytest.fixture
def redactor():
    return runpy.run_path(Path(__file__).parents[3] / "examples/plugins/redactor.py")["plugin"]


def with_buttons(*buttons):
    return ReplyPayload("Here", presentation=Presentation((Button("Home", url="https://example.com"), *buttons)))


@pytest.mark.parametrize(
    "reply",
    [
        with_buttons(Button(f"Use {KEY}", url="https://example.com/a")),
        with_buttons(Button("Open", url=f"https://example.com/?k={KEY}")),
        ReplyPayload("Here", (Media(data=b"a", filename="a.txt"), Media(data=b"b", filename=f"{KEY}.txt"))),
        ReplyPayload("Here", (Media(url=f"https://example.com/{KEY}.png"),)),
        ReplyPayload(delivery=Delivery(react=KEY)),
        KEY.replace("_", "\\_"),
        KEY.replace("_", "&#95;"),
        f"_{KEY}_",
        f"{KEY[:9]}**{KEY[9:12]}**{KEY[12:]}",
        f"[{KEY[:9]}](https://example.com){KEY[9:]}",
        "[here](https://example.com/?k={})".format(KEY.replace("_", "\\_")),
    ],
)
async def test_the_example_redactor_sees_all_that_the_chat_will(reply, redactor):
    async with Harness(redactor, agent=saying(reply)) as bot:
        await bot.say("hi")
    shown = repr(bot.channel.sent)
    assert "(redacted)" in shown and KEY[-12:] not in shown


async def test_a_reply_whose_markup_cuts_no_word_or_phrase_is_judged_once():
    text = (
        "# Title\n\n**Note**: `my_var`, *this*, _that_. [The docs](https://example.com/a_b?c=1&d=2).\n\n"
        "1. one\n1. two\n\n> quoted\n\n| a | b |\n|---|---|\n| 10 | 20 |\n\n```python\nprint(a[0] * 2)\n```"
    )
    async with Harness(agent=saying(text)) as bot:
        await bot.say("hi")
    assert [fired.event.content for fired in bot.fired("message_sending")] == [text]


async def test_a_footer_is_added_once_and_not_to_labels_or_urls():
    plugin = Plugin("p")

    @plugin.on(hooks.message_sending)
    async def footer(event, ctx):
        return event.replace(content=f"{event.content} -- bot")

    async with Harness(plugin, agent=saying(with_buttons().replace(text="un**believ**able"))) as bot:
        assert await bot.say("hi") == ["unbelievable -- bot"]
    ((key,),) = bot.channel.sent[0].part.keys
    assert (key.label, key.url) == ("Home", "https://example.com")


@pytest.mark.parametrize("failing", ["before_dispatch", "reply_payload_sending", "message_sending", "reply_dispatch"])
async def test_a_retried_reply_goes_on_from_the_handler_that_failed(failing, tmp_path):
    plugin, passes, broken = Plugin("p"), Counter(), [True]

    def handler(hook, mark):
        async def add_mark(event, ctx):
            assert not (broken and (hook, mark) == (failing, "b"))
            passes[hook, mark] += 1
            if hook == "before_dispatch":
                return event.replace(payloads=[f"{event.payloads[0].text} 1{mark}"])
            if hook == "reply_payload_sending":
                return event.replace(payload=f"{event.payload.text} 2{mark}")
            return event.replace(content=f"{event.content} 3{mark}") if hook == "message_sending" else None

        return add_mark

    for hook in ("before_dispatch", "reply_payload_sending", "message_sending", "reply_dispatch"):
        for mark in "abc":
            plugin.on(hook, on_error="block")(handler(hook, mark))

    write_config(tmp_path, store="db")
    async with Harness(plugin, agent=saying("hi"), store=tmp_path / "db") as bot:
        assert await bot.say("hi") == []
        broken.clear()
        assert (await chatspan(tmp_path, "outbox", "retry", "all"))[0] == 0
        await bot.restart()
    assert bot.replies == ["hi 1a 1b 1c 2a 2b 2c 3a 3b 3c"]
    assert list(passes.values()) == [1] * 12


@pytest.mark.parametrize("text", ["Project **Falcon**", "*Project* Falcon", "[Project](https://example.com) `Falcon`"])
async def test_a_guard_sees_a_phrase_that_markup_splits(text):
    plugin = Plugin("p")

    @plugin.on(hooks.message_sending)
    async def mask(event, ctx):
        return event.replace(content=event.content.replace("Project Falcon", "it"))

    async with Harness(plugin, agent=saying(f"We all like Project Falcon, so {text} goes on")) as bot:
        (reply,) = await bot.say("hi")
    assert reply.startswith("We all like it, so it goes on")


async def test_a_handler_that_translates_is_given_a_formatted_reply_once():
    plugin, given = Plugin("p"), []

    @plugin.on(hooks.message_sending)
    async def translate(event, ctx):
        given.append(event.content)
        return event.replace(content="ein **fettes** Wort")

    async with Harness(plugin, agent=saying("a **bold** word")) as bot:
        await bot.say("hi")
    assert given == ["a **bold** word"]
