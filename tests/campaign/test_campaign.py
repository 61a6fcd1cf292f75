import sys
from random import Random

import pytest

from campaign.judge import judge
from campaign.platforms import Telegram
from campaign.run import Campaign


@pytest.mark.skipif(sys.platform != "linux", reason="a full disk is made with prlimit")
async def test_a_short_campaign_loses_reorders_and_repeats_nothing(tmp_path):
    campaign = Campaign(tmp_path, seed=3, kills=4, messages=400)
    results, wrongs = await campaign.run()

    assert wrongs == []
    assert campaign.kills.total() == 4
    assert {"handler: taskgroup", "handler: anyio", "undecodable row: inbox", "undecodable row: outbox"} <= {
        *campaign.faults
    }
    assert all(counts["messages"] >= 400 and counts["tool calls run once"] for counts in results.values())


@pytest.mark.parametrize(
    ("shown", "wrong"),
    [
        ([0], "lost"),
        ([1, 0], "out of order"),
        ([0, 0, 1], "shown twice without cause"),
        ([0, None, 1], "stray messages"),
    ],
)
async def test_the_judge_sees_each_kind_of_wrong(shown, wrong):
    platform = Telegram(Random(0), 2)
    for _ in range(2):
        await platform.write(1, "plain")
    for number in shown:
        text = "…" if number is None else f"t1-{number}-plain/0;"
        platform.fake.api.methods["sendmessage"]({"chat_id": platform.id_of(1), "text": text})

    counts, details = judge(platform)

    assert (counts[wrong], len(details)) == (1, 1)
