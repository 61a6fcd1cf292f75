"""From a reply to the adapter: hooks, parts, retries, buttons and files."""

import asyncio

import pytest

from chatspan.core.admin import dead_letters
from chatspan.sdk import (
    Address,
    Attachment,
    Button,
    Handled,
    Limits,
    MarkupRejected,
    Media,
    NotSent,
    Plugin,
    Presentation,
    Rate,
    Rejected,
    ReplyPayload,
    hooks,
)
from chatspan.testing.harness import Harness, MemoryChannel
from support.gateway import rows
from support.postgres import eventually


class Flaky(MemoryChannel):
    """Raises the given errors, one for each attempt; `None` lets an attempt through."""

    limits = Limits(text=20, markup="markdown")

    def __init__(self, *errors, **settings):
        super().__init__(dm_policy="open", owners=["owner"], **settings)
        self.errors, self.attempts = list(errors), []

    async def send(self, to, part):
        self.attempts.append(part)
        if self.errors and (error := self.errors.pop(0)):
            raise error
        return await super().send(to, part)


def saying(reply):
    async def agent(turn):
        return reply

    return agent


THREE_PARTS = "first part of it\n\nsecond part of it\n\nthird part of it"


async def test_hooks_run_once_before_splitting_and_not_again_on_a_retry():
    channel = Flaky(None, NotSent(retry_after=0.01), TimeoutError())
    async with Harness(agent=saying(THREE_PARTS), channel=channel) as bot:
        assert await bot.say("hi") == THREE_PARTS.split("\n\n")
    assert [fired.event.content for fired in bot.fired("message_sending")] == [THREE_PARTS]
    (sent,) = bot.fired("message_sent")
    assert sent.event.success and len(sent.event.message_ids) == 3
    assert [part.nonce == channel.attempts[1].nonce for part in channel.attempts] == [False, True, True, True, False]
    assert [bool(part.maybe_sent_since) for part in channel.attempts] == [False, False, False, True, False]


async def test_a_restart_resumes_after_the_last_receipt(tmp_path):
    channel = Flaky(None, None, NotSent(retry_after=1000))
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        await bot.put(THREE_PARTS)
        await bot.gateway.runtime.until(lambda: len(channel.sent) == 2)
        await bot.restart()
    assert bot.replies == THREE_PARTS.split("\n\n")
    assert len(bot.model.requests) == 1
    assert bot.fired("message_sent")[0].ctx.sender_id == "user"


@pytest.mark.parametrize(
    ("channel", "reason"),
    [
        (Flaky(Rejected("bot was blocked")), "bot was blocked"),
        (Flaky(OSError(), resend_unknown=False), "may have arrived"),
    ],
)
async def test_a_dead_letter_names_its_reason_and_is_not_tried_at_each_start(channel, reason, tmp_path):
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        await bot.say("hi")
        await bot.restart()
        await bot.restart()
        assert len(channel.attempts) == 1
        bot.model.script("next")
        assert await bot.say("next") == ["next"]
    ((error,),) = rows(tmp_path / "db", "SELECT error FROM outbox WHERE state = 'dead'")
    failed = bot.fired("message_sent")[0].event
    assert reason in error and (failed.success, failed.error) == (False, error)


async def test_a_reply_that_waits_past_the_age_limit_is_given_up(tmp_path):
    channel = Flaky(NotSent(retry_after=1000))
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        await bot.put("hi")
        await bot.gateway.runtime.until(lambda: bot.fired("agent_end"))
        await bot.advance(49 * 3600)
    assert "max_age_hours" in rows(tmp_path / "db", "SELECT error FROM outbox")[0][0]


async def test_a_throttled_chat_delays_no_other():
    channel = Flaky(NotSent(retry_after=1000))
    async with Harness(channel=channel) as bot:
        await bot.put("held", "a")
        await bot.gateway.runtime.until(lambda: bot.fired("agent_end"))
        await bot.put("free", "b")
        await bot.gateway.runtime.until(lambda: bot.replies)
        await bot.advance(1000)
    assert bot.replies == ["free", "held"]


async def test_sends_are_paced_by_chat_and_by_account():
    channel = Flaky()
    channel.limits = Limits(text=20, per_chat=Rate(2, 100), per_account=Rate(3, 100))
    async with Harness(agent=saying(THREE_PARTS), channel=channel) as bot:
        for sender, total in (("a", 2), ("b", 3)):
            await bot.put("hi", sender)
            await bot.gateway.runtime.until(lambda total=total: len(channel.sent) >= total)
        await bot.advance(50, settle=False)
        assert [sent.to.chat_id for sent in channel.sent] == ["a", "a", "b"]
        await bot.advance(51)
    assert len(channel.sent) == 6


async def test_rejected_markup_is_sent_again_plain_and_whole():
    channel = Flaky(MarkupRejected("bad entity"))
    async with Harness(agent=saying("**bold** words"), channel=channel) as bot:
        assert await bot.say("hi") == ["bold words"]
    assert channel.attempts[0].tree != channel.attempts[1].tree


async def test_a_dispatch_can_be_readdressed_and_history_keeps_what_the_hooks_left():
    plugin = Plugin("p")

    @plugin.on(hooks.before_dispatch)
    async def divert(event, ctx):
        return event.replace(to=Address("test", "audit"), payloads=[ReplyPayload("note"), *event.payloads])

    @plugin.on(hooks.message_sending)
    async def redact(event, ctx):
        return event.replace(content=event.content.replace("1234", "####"))

    async with Harness(plugin) as bot:
        bot.model.script("pin 1234")
        assert await bot.say("hi", chat="room") == ["note", "pin ####"]
        await bot.say("again", chat="room")
    assert {(to.chat_id, part.quote_id) for to, part in bot.channel.sent} == {("audit", None)}
    assert bot.model.requests[1]["messages"][2]["content"] == "note\n\npin ####"


async def test_a_plugin_can_deliver_by_its_own_means():
    plugin = Plugin("p")

    @plugin.on(hooks.reply_dispatch)
    async def deliver(event, ctx):
        return Handled()

    async with Harness(plugin) as bot:
        assert await bot.say("hi") == []
    assert [(each.event.success, each.event.content) for each in bot.fired("message_sent")] == [(True, "hi")]


async def test_a_rerun_does_not_repeat_sends_made_through_the_context(tmp_path):
    waiting = asyncio.Event()

    async def agent(turn):
        await turn.ctx.reply("working on it")
        if turn.ctx.attempt == 1:
            waiting.set()
            await asyncio.Event().wait()
        return f"done on attempt {turn.ctx.attempt}"

    async with Harness(agent=agent, store=tmp_path / "db") as bot:
        await bot.put("hi")
        await waiting.wait()
        await bot.restart()
    assert bot.replies == ["working on it", "done on attempt 2"]


async def test_a_press_reaches_its_action_after_a_restart_and_cannot_be_forged(tmp_path):
    plugin = Plugin("poll")

    @plugin.command
    async def poll(arguments, ctx):
        return ReplyPayload("Tea?", presentation=Presentation((Button("Yes", "vote", "y"),)))

    @plugin.action
    async def vote(value, ctx):
        return f"{ctx.sender_id} voted {value}"

    async with Harness(plugin, store=tmp_path / "db") as bot:
        await bot.say("/poll", chat="room")
        await bot.restart()
        assert await bot.press("Yes", "other", "room") == ["other voted y"]
        assert await bot.press("Yes", "other", "another room") == ["That button no longer works."]
        assert await bot.say("poll:vote", chat="room", kind="action", event_id="x") == ["That button no longer works."]


async def test_a_path_is_attached_only_from_inside_a_media_folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (allowed / "chart.png").write_bytes(b"png")
    (tmp_path / "secret.txt").write_text("secret")
    (allowed / "link.txt").symlink_to(tmp_path / "secret.txt")
    media = [Media(str(path)) for path in (allowed / "chart.png", allowed / "../secret.txt", allowed / "link.txt")]
    config = {"security": {"media_dirs": [allowed]}}
    async with Harness(agent=saying(ReplyPayload("See", media)), config=config, store=tmp_path / "db") as bot:
        await bot.say("hi")
    assert [(file.kind, file.data) for _, part in bot.channel.sent for file in part.files] == [("image", b"png")]
    assert "[secret.txt could not be attached]\n[link.txt could not be attached]" in bot.replies
    assert rows(tmp_path / "db", "SELECT * FROM files") == []


VOICE = {"voice": {"speech_model": "tts", "transcribe_model": "stt"}}


@pytest.mark.parametrize(
    ("reply", "written"),
    [(ReplyPayload(spoken_text="pin 1234"), [""]), (ReplyPayload("hello", spoken_text="pin 1234"), ["hello", ""])],
)
async def test_speech_passes_the_redactor_and_never_becomes_a_caption(reply, written):
    plugin = Plugin("p")

    @plugin.on(hooks.message_sending)
    async def redact(event, ctx):
        return event.replace(content=event.content.replace("1234", "hidden"))

    async with Harness(plugin, agent=saying(reply), config=VOICE) as bot:
        assert await bot.say("hi") == written
    assert bot.model.spoken == ["pin hidden"]
    assert bot.channel.sent[-1].part.files[0].kind == "voice"


async def test_a_voice_message_is_transcribed_and_answered_aloud():
    async with Harness(config=VOICE) as bot:
        bot.model.script("Heard you.")
        await bot.say("", attachments=(Attachment("voice", data=b"ogg"),))
    assert bot.model.transcript in bot.model.requests[0].prompt
    assert bot.model.spoken == ["Heard you."] and bot.replies[0] == "Heard you."


async def test_spoken_text_is_written_where_there_is_no_speech():
    async with Harness(agent=saying(ReplyPayload(spoken_text="hello"))) as bot:
        assert await bot.say("hi") == ["hello"]


async def test_a_throttled_thread_delays_no_other_thread():
    channel = Flaky(NotSent(retry_after=1000))
    async with Harness(channel=channel) as bot:
        await bot.put("held", thread_id="a")
        await bot.gateway.runtime.until(lambda: channel.attempts)
        await bot.put("free", thread_id="b")
        await bot.gateway.runtime.until(lambda: bot.replies)
        await bot.advance(1000)
    assert bot.replies == ["free", "held"]


async def test_of_two_identical_replies_the_second_knows_the_first_after_a_restart(tmp_path):
    channel = Flaky(NotSent(retry_after=100), None, TimeoutError(), NotSent(retry_after=1000))
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        for _ in range(2):
            await bot.gateway.send(Address("test", "user"), "ok")
        await bot.gateway.runtime.until(lambda: channel.attempts)
        await bot.advance(101, settle=False)
        await bot.gateway.runtime.until(lambda: len(channel.attempts) == 4)
        await bot.restart()
    assert bot.replies == ["ok", "ok"]
    assert channel.attempts[-1].maybe_sent_since and channel.attempts[-1].follows == "sent-1"


async def test_more_held_back_replies_than_a_chats_outbox_takes_can_be_retried_at_once():
    plugin, broken = Plugin("guard"), [True]

    @plugin.on(hooks.message_sending)
    async def guard(event, ctx):
        assert not broken

    async with Harness(plugin, config={"limits": {"chat_outbox": 2}}) as bot:
        for text in "abc":
            await bot.gateway.send(Address("test", "user"), text)
        broken.clear()
        await dead_letters.retry(bot.gateway.runtime.store, "all")
        await bot.settled()
    assert bot.replies == ["a", "b", "c"]


async def test_a_dead_letter_keeps_the_receipts_of_the_parts_that_arrived(tmp_path):
    async with Harness(channel=Flaky(None, Rejected("no")), store=tmp_path / "db") as bot:
        await bot.say(THREE_PARTS)
        await bot.say(THREE_PARTS)
    outcomes = rows(tmp_path / "db", "SELECT state, receipts FROM outbox ORDER BY id")
    assert outcomes == [("dead", b'["sent-1"]'), ("done", b'["sent-2","sent-3","sent-4"]')]
    assert rows(tmp_path / "db", "SELECT * FROM receipts") == []


@pytest.mark.parametrize("is_outage", [True, False])
async def test_unclear_answers_end_a_delivery_unless_the_whole_platform_is_down(is_outage, monkeypatch):
    monkeypatch.setattr("chatspan.core.outbound.retries.back_off", lambda *_: 0)
    channel = Flaky(*[ConnectionError("502")] * 30)
    async with Harness(channel=channel) as bot:
        await bot.put("hi")
        if is_outage:
            bot.gateway.runtime.accounts["test"].inbox.trouble("Polling failed: 502")
        await bot.gateway.runtime.settled()
    assert (bot.replies, len(channel.attempts)) == ((["hi"], 31) if is_outage else ([], 12))


async def test_unclear_tries_thin_out_while_the_trouble_lasts_and_resume_when_it_ends():
    channel = Flaky(*[ConnectionError("no answer")] * 1000)
    async with Harness(channel=channel) as bot:
        inbox = bot.gateway.runtime.accounts["test"].inbox
        await bot.put("hi")
        await eventually(lambda: channel.attempts)
        inbox.trouble("Another program polls with this bot's token")
        for _ in range(200):
            await bot.advance(60, settle=False)
        assert len(channel.attempts) < 20
        channel.errors.clear()
        inbox.alive()
        for _ in range(3):
            await bot.advance(60, settle=False)
        await bot.settled()
    assert bot.replies == ["hi"]


async def test_a_refusal_in_words_that_cannot_be_stored_still_makes_a_dead_letter(tmp_path):
    async with Harness(channel=Flaky(Rejected("half \ud83d an emoji\0")), store=tmp_path / "db") as bot:
        await bot.say("hi")
    assert rows(tmp_path / "db", "SELECT state, error FROM outbox") == [("dead", "half ? an emoji")]


async def test_a_failure_to_store_a_deliverys_end_is_logged_and_repeats_no_send(tmp_path, caplog):
    async with Harness(store=tmp_path / "db") as bot:
        write = bot.gateway.runtime.store.write
        await write("CREATE TRIGGER broken BEFORE UPDATE OF state ON outbox BEGIN SELECT RAISE(ABORT, 'torn'); END")
        await bot.say("hi")
        assert "The store has refused a write: torn" in caplog.messages
        await write("DROP TRIGGER broken")
        await bot.restart()
    assert bot.replies == ["hi"]
    assert rows(tmp_path / "db", "SELECT state FROM outbox") == [("done",)]


async def test_a_reply_that_cannot_be_sent_is_not_remembered_as_said():
    seen, plugin = [], Plugin("p")

    @plugin.on(hooks.before_dispatch)
    async def misdirect(event, ctx):
        return event.replace(to=Address("missing", "chat"))

    async def agent(turn):
        seen.append([message.content for message in turn.messages])
        return "hello"

    async with Harness(plugin, agent=agent) as bot:
        assert await bot.say("hi") == []
        await bot.say("again")
    assert seen[1] == ["hi"]


async def test_a_send_that_a_stop_cuts_short_is_in_doubt_after_the_restart(tmp_path):
    class Hanging(Flaky):
        async def send(self, to, part):
            if not self.attempts:
                self.attempts.append(part)
                await asyncio.Event().wait()
            return await super().send(to, part)

    channel = Hanging()
    async with Harness(channel=channel, store=tmp_path / "db", config={"limits": {"shutdown_seconds": 0}}) as bot:
        for text in ("first", "second"):
            await bot.gateway.send(Address("test", "user"), text)
        await eventually(lambda: channel.attempts)
        await bot.restart()
    tries = [(part.text, bool(part.maybe_sent_since)) for part in channel.attempts]
    assert tries == [("first", False), ("first", True), ("second", False)]
