"""With `auto_thread`, a title holds only words that the hooks have passed."""

import pytest

from chatspan.bridges.discord import Discord
from chatspan.sdk import Block, Cancel, Plugin, hooks
from support.gateway import running


async def agent(turn):
    return "An answer."


def guard(how):
    plugin = Plugin("guard")

    @plugin.on(hooks.before_agent_run)
    async def inward(event, ctx):
        if how == "blocked" and "hunter2" in event.prompt:
            return Block("it holds a password", "Please leave passwords out.")
        if how == "redacted on the way in":
            return event.replace(prompt=event.prompt.replace("hunter2", "[hidden]"))
        return None

    @plugin.on(hooks.message_sending)
    async def outward(event, ctx):
        if how == "cancelled on the way out" and "hunter2" in event.content:
            return Cancel("it holds a password")
        if how == "redacted on the way out":
            return event.replace(content=event.content.replace("hunter2", "[hidden]"))
        return None

    return plugin


@pytest.mark.parametrize(
    ("how", "title"),
    [
        ("blocked", "Conversation"),
        ("cancelled on the way out", "Conversation"),
        ("redacted on the way in", "Is [hidden] strong?"),
        ("redacted on the way out", "Is [hidden] strong?"),
    ],
)
async def test_a_title_shows_only_what_the_hooks_pass(dc, tmp_path, how, title):
    chat = dc.add_channel()
    account = Discord(**dc.channel_settings(), owners=[42], allow_chats=[chat], auto_thread=True)
    async with running(tmp_path, account, agent=agent, plugins=[guard(how)]):
        await dc.connected()
        ordinary = await dc.say("Is 1 < 2 & why?", chat=chat, mention=True)
        guarded = await dc.say("Is hunter2 strong?", chat=chat, mention=True, user=8)
        for thread in (ordinary, guarded):
            await dc.replies(thread)
        await dc.say("A later message", chat=ordinary)
        await dc.replies(ordinary, 2)
    assert [dc.chat(thread).wire["name"] for thread in (ordinary, guarded)] == ["Is 1 < 2 & why?", title]
    assert not any("hunter2" in repr(request.body) for request in dc.requests)
