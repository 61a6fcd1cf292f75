"""What was missed is found by Discord's clock, whatever this machine's says."""

import time
from email.utils import formatdate

import pytest


@pytest.mark.parametrize("wrong_at", ["the first start", "the restart"])
async def test_a_clock_that_is_days_ahead_skips_no_missed_message(dc, inbox, receiving, monkeypatch, wrong_at):
    chat, true_time = dc.add_channel(), time.time
    dc._unlimited["Date"] = formatdate(true_time(), usegmt=True)

    def set_clock(moment):
        monkeypatch.setattr(time, "time", lambda: true_time() + (3 * 86400 if moment == wrong_at else 0))

    set_clock("the first start")
    async with receiving():
        pass
    set_clock("while it is down")
    dc.disconnect(resume=False)
    await dc.say("missed", chat=chat, mention=True)
    set_clock("the restart")
    async with receiving():
        await dc.say("live", chat=chat, mention=True)
        await dc.until(lambda: "live" in inbox.texts(chat))
    assert inbox.texts(chat) == ["missed", "live"]
