"""What a chat shows while a reply is being written, and what is left of that afterwards."""

import asyncio
import itertools

import pytest

from chatspan.sdk import Address, Cancel, Handled, Limits, Plugin, Rejected, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Cut, Held, ToolUse


@pytest.fixture(autouse=True)
def begin_at_once(monkeypatch):
    monkeypatch.setattr("chatspan.core.outbound.preview._QUIET_SECONDS", 0.01)


class Screen(MemoryChannel):
    """`shown` is the chat as it is now, and `ever` all that it has shown."""

    limits = Limits(text=20, preview_seconds=0.01)

    def __init__(self):
        super().__init__(dm_policy="open", group_policy="open", owners=["owner"])
        self.shown, self.ever, self._ids, self._changed = {}, [], itertools.count(1), asyncio.Event()

    async def send(self, to, part):
        self.shown[id := str(next(self._ids))] = ""
        await self.edit(to, id, part)
        return id

    async def edit(self, to, message_id, part):
        if message_id not in self.shown:
            raise Rejected("it is gone")
        self.shown[message_id] = part.text
        self.note(part.text)

    async def delete(self, to, message_id):
        self.shown.pop(message_id, None)

    def note(self, text):
        self.ever.append(text)
        self._changed.set()

    async def showing(self, text):
        async with asyncio.timeout(10):
            while text not in self.ever:
                self._changed.clear()
                await self._changed.wait()


class Drafting(Screen):
    refuses = False

    async def draft(self, to, draft_id, part):
        if self.refuses:
            raise Rejected("no drafts")
        self.note(part.text)


async def begin(bot, first, *rest, shows=None, chat=None):
    bot.model.script([first, held := Held(*rest)])
    await bot.put("hi", chat=chat)
    await bot.channel.showing(shows or first.strip())
    return held


async def finish(bot, held):
    held.release()
    await bot.settled()
    return bot.channel.shown


def on_sending(judge, **options):
    plugin = Plugin("judge")

    @plugin.on(hooks.message_sending, **options)
    async def handler(event, ctx):
        return judge(event)

    return plugin


async def test_previews_roll_over_and_become_exactly_the_final_text():
    async with Harness(channel=Screen()) as bot:
        held = await begin(bot, "first part of it\n\nsecond part ", "of it\n\nthe end of it", shows="second part")
        assert await finish(bot, held) == {"1": "first part of it", "2": "second part of it", "3": "the end of it"}
    (sent,) = bot.fired("message_sent")
    assert sent.event.message_ids == ("1", "2", "3")


async def test_a_stop_deletes_the_preview():
    async with Harness(channel=Screen()) as bot:
        await begin(bot, "half ", "never")
        await bot.say("/stop")
    assert list(bot.channel.shown.values()) == ["Stopped."]


async def test_a_stream_that_is_cut_off_leaves_only_a_notice():
    async with Harness(channel=Screen()) as bot:
        shown = await finish(bot, await begin(bot, "half ", Cut()))
    assert shown["1"].startswith("Sorry") and "half" not in shown.values()


async def test_a_preview_that_a_user_deleted_is_sent_anew():
    async with Harness(channel=Screen()) as bot:
        held = await begin(bot, "half ", "and half")
        bot.channel.shown.clear()
        assert list((await finish(bot, held)).values()) == ["half and half"]


@pytest.mark.parametrize(
    ("verdict", "left"),
    [(lambda e: Cancel("no"), {}), (lambda e: 1 / 0, {}), (lambda e: e.replace(content="ok"), {"1": "ok"})],
)
async def test_what_the_final_hooks_leave_no_text_for_is_deleted(verdict, left):
    plugin = on_sending(lambda event: None if event.partial else verdict(event), streaming=True)
    async with Harness(plugin, channel=Screen()) as bot:
        held = await begin(bot, "first part of it\n\nsecond part ", "of it", shows="second part")
        assert await finish(bot, held) == left


@pytest.mark.parametrize("hook", ["before_dispatch", "reply_dispatch"])
async def test_a_reply_that_goes_elsewhere_takes_its_preview_away(hook):
    plugin = Plugin("elsewhere")

    @plugin.on(hook, streaming=True)
    async def divert(event, ctx):
        if not event.partial:
            return Handled() if hook == "reply_dispatch" else event.replace(to=Address("test", "review"))

    async with Harness(plugin, channel=Screen()) as bot:
        assert "1" not in await finish(bot, await begin(bot, "half ", "and half"))


async def test_a_guarded_preview_ends_at_a_word_so_that_half_a_secret_never_shows():
    plugin = on_sending(lambda e: e.replace(content=e.content.replace("hunter2", "[x]")), streaming=True)
    async with Harness(plugin, channel=Screen()) as bot:
        assert await finish(bot, await begin(bot, "it is hunt", "er2 ok", shows="it is")) == {"1": "it is [x] ok"}
    assert "hunt" not in str(bot.channel.ever)


@pytest.mark.parametrize(
    "plugin",
    [on_sending(lambda event: None), on_sending(lambda event: 1 / 0 if event.partial else None, streaming=True)],
)
async def test_nothing_shows_that_a_hook_has_not_passed(plugin):
    async def agent(turn):
        yield "half "
        await asyncio.sleep(0.15)
        yield "and half"

    async with Harness(plugin, agent=agent, channel=Screen()) as bot:
        await bot.say("hi")
    assert bot.channel.ever == ["half and half"]


@pytest.mark.parametrize(("chat", "refuses", "messages"), [(None, False, 0), (None, True, 1), ("room", False, 1)])
async def test_drafts_are_for_direct_chats_and_give_way_to_edits(chat, refuses, messages):
    async with Harness(channel=Drafting()) as bot:
        bot.channel.refuses = refuses
        held = await begin(bot, "half ", "and half", chat=chat)
        assert len(bot.channel.shown) == messages
        assert await finish(bot, held) == {"1": "half and half"}


async def test_after_a_restart_the_reply_finishes_the_same_message(tmp_path):
    async with Harness(channel=Screen(), store=tmp_path / "db") as bot:
        await begin(bot, "half ", "never")
        bot.model.script("whole")
        await bot.restart()
    assert bot.channel.shown == {"1": "whole"}


async def test_a_turn_that_is_stopped_before_it_runs_again_takes_its_preview_away(tmp_path):
    plugin = Plugin("slow-start")

    @plugin.on(hooks.message_received)
    async def stop_the_rerun(event, ctx):
        if ctx.attempt > 1:
            await bot.put("/stop")

    async with Harness(plugin, channel=Screen(), store=tmp_path / "db") as bot:
        await begin(bot, "half ", "never")
        await bot.restart()
    assert list(bot.channel.shown.values()) == ["Stopped."]


async def test_an_answer_is_not_edited_into_a_preview_that_later_messages_have_buried():
    plugin = Plugin("p")

    @plugin.tool
    async def look(ctx) -> str:
        """Look."""
        await ctx.reply("Looking.")
        return "seen"

    async with Harness(plugin, channel=Screen()) as bot:
        shown = await finish(bot, await begin(bot, "One moment. ", ToolUse("look")))
    assert list(shown.values()) == ["Looking.", "One moment.\n\nseen"]


async def test_half_a_reply_is_withdrawn_when_its_turn_is_given_up_after_a_restart(tmp_path):
    async with Harness(channel=Screen(), store=tmp_path / "db") as bot:
        await begin(bot, "half ", "of it")
        await bot.gateway.runtime.store.commit().apply()
        bot.channel.settings = bot.channel.settings.model_copy(update={"dm_policy": "allowlist"})
        await bot.restart()
    assert bot.channel.shown == {}
