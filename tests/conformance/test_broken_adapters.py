"""The kit passes a sound adapter, and tells the author of a broken one what to change."""

import asyncio
from contextlib import suppress
from itertools import count
from uuid import uuid4

import pytest

from chatspan.sdk import Channel, ChannelSettings, Chat, InboundEvent, Limits, NotSent, Rejected, Secret, Sender
from chatspan.testing.conformance import Driver, run_check


class Platform(Driver):
    """Echoes the bot's messages, counts in bytes, and repeats an update until it is acknowledged."""

    def __init__(self, adapter, patience=20):
        self.adapter, self.patience = adapter, patience

    async def start(self):
        self.ids, self.updates, self.screen, self.refusal = count(1), [], [], None

    def channel(self):
        adapter = self.adapter(token="hunter2-hunter2")
        adapter.platform = self
        return adapter

    async def say(self, text, author="user"):
        self.updates.append((str(next(self.ids)), author, text))

    async def shown(self):
        return self.screen

    async def refuse(self, how):
        self.refusal = how

    async def poll(self):
        while not self.updates:
            await asyncio.sleep(0.001)
        return self.updates[0]

    async def post(self, text):
        self.screen.append(text.encode()[:100].decode(errors="ignore"))
        await self.say(text, "bot")
        return self.updates[-1][0]


class TokenSettings(ChannelSettings):
    token: Secret


class Sound(Channel):
    name = "toy"
    limits = Limits(text=100, unit="bytes")
    settings: TokenSettings
    own_id = "bot"

    def event(self, id, author, text):
        return InboundEvent(message_id=id, sender=Sender(author), chat=Chat("chat", "direct"), content=text)

    async def receive(self, inbox):
        while update := await self.platform.poll():
            if update[1] != self.own_id:
                await inbox.put(self.event(*update))
            self.platform.updates.remove(update)

    async def send(self, to, part):
        errors = {"busy": NotSent(retry_after=7), "forbidden": Rejected(), "lost": ConnectionError()}
        if self.platform.refusal:
            raise errors[self.platform.refusal]
        return await self.platform.post(part.text)


class AcknowledgesEarly(Sound):
    async def receive(self, inbox):
        while update := await self.platform.poll():
            self.platform.updates.remove(update)
            await inbox.put(self.event(*update))


class HearsItself(Sound):
    own_id = None


class LeaksItsToken(Sound):
    def event(self, *update):
        url = f"https://files.example/{self.settings.token.get_secret_value()}/1"
        return super().event(*update).replace(metadata={"url": url})


class KeepsItsTokenPlain(Sound):
    class Plain(ChannelSettings):
        token: str

    settings: Plain


class InventsIds(Sound):
    def event(self, id, author, text):
        return super().event(uuid4().hex, author, text)


class CountsFromOneInEachRun(Sound):
    seen = 0

    def event(self, id, author, text):
        self.seen += 1
        return super().event(str(self.seen), author, text)


class UsesNumbersAsIds(Sound):
    def event(self, id, author, text):
        return super().event(id, 42, text)


class CountsCharacters(Sound):
    limits = Limits(text=100)


class ManglesText(Sound):
    def event(self, id, author, text):
        return super().event(id, author, text.encode().decode("latin-1"))


class CallsEveryFailureNotSent(Sound):
    async def send(self, to, part):
        raise NotSent


class IgnoresCancellation(Sound):
    async def receive(self, inbox):
        with suppress(asyncio.CancelledError):
            await super().receive(inbox)


class EditsButCannotDelete(Sound):
    async def edit(self, to, message_id, part):
        raise Rejected


class TypesUnobserved(Sound):
    async def typing(self, to):
        return None


async def test_a_sound_adapter_conforms(conformance):
    await conformance(Platform(Sound))


@pytest.mark.parametrize(
    ("adapter", "check", "advice"),
    [
        (AcknowledgesEarly, "acknowledges_only_after_put", "only after `await inbox.put"),
        (HearsItself, "own_messages_are_left_out", "it would answer itself"),
        (LeaksItsToken, "events_hold_no_secrets", "`settings.token` is in an event"),
        (KeepsItsTokenPlain, "events_hold_no_secrets", "Annotate `settings.token` as `Secret`"),
        (InventsIds, "redelivery_keeps_its_ids", "would be answered twice"),
        (CountsFromOneInEachRun, "ids_are_stable_and_distinct", "also across restarts"),
        (UsesNumbersAsIds, "ids_are_stable_and_distinct", r"malformed event.*sender\.id"),
        (CountsCharacters, "a_full_part_arrives_whole", "set `unit`"),
        (ManglesText, "unicode_survives", "exactly that `content`"),
        (CallsEveryFailureNotSent, "a_rate_limit_is_not_sent", "retry_after=7"),
        (CallsEveryFailureNotSent, "a_refusal_is_rejected", "must raise Rejected"),
        (CallsEveryFailureNotSent, "a_lost_answer_is_unknown", "may have arrived"),
        (IgnoresCancellation, "stops_when_cancelled", "Let CancelledError pass"),
        (EditsButCannotDelete, "edits", r"also has \['delete'\]"),
        (TypesUnobserved, "typing", "claims Typing, but the driver has no `extras`"),
    ],
)
async def test_a_broken_adapter_fails_with_advice(adapter, check, advice):
    with pytest.raises(AssertionError, match=advice) as failure:
        await run_check(check, Platform(adapter, patience=0.5))
    assert "hunter2" not in str(failure.value)
