"""A clock that is wrong for a moment, and messages that really are old."""

import asyncio
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from chatspan.core.admin import dead_letters, retention, status, why
from chatspan.testing.harness import Harness
from chatspan.testing.model import Held
from support.gateway import rows
from support.postgres import postgres

DAY = 86400


@contextmanager
def clock_off_by(seconds):
    real = time.time
    with mock.patch.object(time, "time", lambda: real() + seconds):
        yield


async def past_the_start(bot):
    """In its first seconds a process waits before it calls anything old."""
    await bot.advance(5)
    await bot.say("hello", "early")


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("days", [3, -3, 365 * 100])
async def test_messages_are_answered_during_a_jump_after_it_and_after_a_restart(tmp_path, shared, days):
    async with Harness(store=await postgres().new_store() if shared else tmp_path / "db") as bot:
        now = time.time()
        with clock_off_by(days * DAY):
            await bot.put("during", sent_at=now)
            if not shared:
                await bot.settled()
        await bot.settled()
        await bot.say("after", sent_at=time.time())
        await bot.restart()
        await bot.say("restarted", sent_at=time.time())
        await bot.say("another chat", "other", sent_at=time.time())

        assert bot.replies == ["during", "after", "restarted", "another chat"]
        (story,) = await why.why(bot.gateway.runtime.store)
        assert story.chat_id == "other"
        assert now <= story.at <= time.time()
        assert sum(bucket.events for bucket in await status.traffic(bot.gateway.runtime.store)) >= 3


@pytest.mark.parametrize(("stored", "recovered"), [(0, 3 * DAY), (-3 * DAY, 0)])
async def test_a_message_that_is_stored_or_recovered_during_a_jump_is_answered(tmp_path, stored, recovered):
    async with Harness(store=tmp_path / "db") as bot:
        await past_the_start(bot)
        bot.model.script(held := Held("never"))
        with clock_off_by(stored):
            await bot.put("waiting")
        await held.reached.wait()
        with clock_off_by(recovered):
            await bot.restart()
    assert bot.replies == ["hello", "waiting"]


async def test_a_process_that_starts_during_a_jump_waits_before_it_calls_a_message_old(monkeypatch):
    from chatspan.core.base import clock

    monkeypatch.setattr(clock, "SETTLE_SECONDS", 60)
    now = time.time()
    async with Harness() as bot:
        with clock_off_by(3 * DAY):
            monkeypatch.setattr(clock, "_watch", clock._Watch())
            await bot.put("hello", sent_at=now)
            assert await dead_letters.listing(bot.gateway.runtime.store) == []
        await bot.advance(60)
    assert bot.replies == ["hello"]


async def test_a_clock_that_stays_ahead_is_believed_and_its_return_at_once(monkeypatch):
    from chatspan.core.base import clock

    monkeypatch.setattr(clock, "_watch", clock._Watch())
    async with Harness() as bot:
        await past_the_start(bot)
        now = time.time()
        with clock_off_by(3 * DAY):
            assert await bot.say("in doubt", sent_at=now) == ["in doubt"]
            await bot.advance(clock.DOUBT_SECONDS)
            assert await bot.say("old", sent_at=now) == []
        assert await bot.say("back", sent_at=now) == ["back"]
        (story,) = await why.why(bot.gateway.runtime.store)
        assert story.at <= time.time()


async def test_a_sweep_during_a_jump_removes_nothing(tmp_path):
    async with Harness(store=tmp_path / "db") as bot:
        await bot.say("once", message_id="1")
        await bot.say("chatter", "other", "room", addressed=False)
        with clock_off_by(400 * DAY):
            await retention.sweep(bot.gateway.runtime.store, bot.gateway.setup.config)

        assert await bot.say("once", message_id="1") == []
        assert "chatter" in (await bot.say("well?", "user", "room"))[0]


async def test_rows_that_were_stored_after_a_jump_go_on_time(tmp_path):
    async with Harness(store=tmp_path / "db") as bot:
        with clock_off_by(400 * DAY):
            await bot.say("during", message_id="during")
        await bot.say("after", message_id="after")
        await bot.advance(8 * DAY)
        await retention.sweep(bot.gateway.runtime.store, bot.gateway.setup.config)
    assert rows(tmp_path / "db", "SELECT message_id FROM inbox") == [("during",)]


async def test_a_message_that_is_too_old_is_a_dead_letter_and_a_retry_answers_it():
    async with Harness() as bot:
        await past_the_start(bot)
        store = bot.gateway.runtime.store
        await asyncio.gather(*(bot.put(name, name, sent_at=time.time() - 3 * DAY) for name in ("first", "second")))
        await bot.settled()
        dead = {letter.place: letter for letter in await dead_letters.listing(store)}
        assert [letter.reason for letter in dead.values()] == ["skipped: too old"] * 2

        with clock_off_by(-3 * DAY):
            await dead_letters.retry(store, dead["test:second"].id)
        await bot.settled()
    assert bot.replies == ["hello", "second"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("apart", "answered"), [(300, 40), (0.1, 30)])
async def test_the_rate_goes_by_when_messages_were_written(shared, apart, answered):
    turns = []

    async def agent(turn):
        turns.append(turn.prompt)

    store = await postgres().new_store() if shared else ":memory:"
    config = {"agents": {"default": {"queue": "followup"}}}
    async with Harness(agent=agent, channel={"messages_per_minute": None}, config=config, store=store) as bot:
        first = (time.time() - DAY) // 60 * 60
        await asyncio.gather(*(bot.put(f"m{number}", sent_at=first + number * apart) for number in range(40)))
        await bot.settled()
    assert len(turns) == answered


async def test_a_step_back_that_begins_in_the_first_seconds_costs_no_reply(tmp_path, monkeypatch):
    from chatspan.core.base import clock

    monkeypatch.setattr(clock, "SETTLE_SECONDS", 60)
    monkeypatch.setattr(clock, "_watch", clock._Watch())
    async with Harness(store=tmp_path / "db") as bot:
        await bot.advance(1)
        now = time.time()
        with clock_off_by(-3 * DAY):
            await bot.advance(60)
            assert await bot.say("hello", sent_at=now) == ["hello"]
    assert min(stored_at for (stored_at,) in rows(tmp_path / "db", "SELECT stored_at FROM outbox")) >= now
