"""A wrong reading of the clock, and a row that cannot be read."""

import asyncio
import sqlite3
import sys
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from unittest import mock

import pytest

from chatspan.sdk import Address, Job, Schedule, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse
from support.gateway import write_config

THREE_DAYS = 3 * 86400
ANN = Address("test", "ann")
BEAT = {"heartbeat": {"default": {"every_minutes": 60, "prompt": "Beat", "to": {"account": "test", "chat": "ann"}}}}
both_ways = pytest.mark.parametrize("error", [THREE_DAYS, -THREE_DAYS], ids=["ahead", "behind"])

COMMAND_WITH_WRONG_CLOCK = """
import sys, time
right = time.time
time.time = lambda: right() + float(sys.argv[1])
from chatspan.core.cli import main
main(sys.argv[2:])
"""


@contextmanager
def wrong_clock(error):
    right = time.time
    with mock.patch.object(time, "time", lambda: right() + error):
        yield


def cron_of(bot):
    return bot.fired(hooks.gateway_start)[-1].ctx.cron


def in_seconds(seconds):
    return Schedule(at=datetime.fromtimestamp(time.time() + seconds, UTC).isoformat())


def first_words(bot):
    return sorted(reply.split()[0] for reply in bot.replies)


@both_ways
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_wrong_reading_starts_nothing_and_postpones_nothing(tmp_path, error, restarts):
    async with Harness(config=BEAT, store=tmp_path / "db") as bot:
        await cron_of(bot).add(Job(schedule=Schedule(every_seconds=3600), message="Hourly", to=ANN))
        await cron_of(bot).add(Job(schedule=in_seconds(7200), message="Reminder", to=ANN))
        await bot.advance(61)
        with wrong_clock(error):
            await (bot.restart() if restarts else bot.advance(61))
        await bot.advance(61)
        assert bot.replies == []
        await bot.advance(3500)
        assert first_words(bot) == ["Beat", "Hourly"]
        await bot.advance(3600)
        assert first_words(bot) == ["Beat", "Beat", "Hourly", "Hourly", "Reminder"]


@both_ways
async def test_what_is_added_during_a_wrong_reading_comes_on_time(error):
    async with Harness(config={"agents": {"default": {"tools": ["cron"]}}}) as bot:
        await bot.advance(61)
        once = ToolUse("cron", {"action": "add", "in_seconds": 3600, "message": "Reminder"})
        hourly = ToolUse("cron", {"action": "add", "every_seconds": 3600, "message": "Hourly"})
        bot.model.script([once, hourly], "Added.")
        with wrong_clock(error):
            await bot.say("Remind me")
        await bot.advance(3500)
        assert bot.replies == ["Added."]
        await bot.advance(102)
        assert first_words(bot) == ["Added.", "Hourly", "Reminder"]


@both_ways
@pytest.mark.parametrize("is_the_first", [True, False])
async def test_a_job_from_a_command_with_a_wrong_clock_comes_on_time(tmp_path, error, is_the_first):
    config = write_config(tmp_path, store=str(tmp_path / "db"))
    async with Harness(store=tmp_path / "db") as bot:
        if not is_the_first:
            await cron_of(bot).add(Job(id="first", schedule=in_seconds(86400), message="Tomorrow", to=ANN))
        await bot.advance(5)
        arguments = ["cron", "add", "--every", "1h", "--message", "Hourly", "--to", "test:ann"]
        command = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", COMMAND_WITH_WRONG_CLOCK, str(error), *arguments), cwd=config.parent
        )
        assert await command.wait() == 0
        await bot.advance(61)
        assert bot.replies == []
        await bot.advance(3601)
        assert bot.replies == ["Hourly"]


async def test_jobs_come_back_after_a_wrong_time_that_lasted_long_enough_to_be_believed():
    async with Harness(config=BEAT) as bot:
        await bot.advance(61)
        with wrong_clock(THREE_DAYS):
            for _ in range(3):
                await bot.advance(400)
        assert first_words(bot) == ["Beat"]
        await bot.advance(61)
        await bot.advance(3601)
        assert first_words(bot) == ["Beat", "Beat"]


def damage(path, column, id):
    with closing(sqlite3.connect(path)) as db, db:
        (stored,) = db.execute("SELECT spec FROM jobs WHERE id = ?", (id,)).fetchone()
        db.execute(f"UPDATE jobs SET {column} = ? WHERE id = ?", (b'{"job": 7', id))
    return stored


async def test_a_row_that_cannot_be_read_harms_only_itself(tmp_path):
    async with Harness(config=BEAT, store=(path := tmp_path / "db")) as bot:
        for id in ("damaged", "mended", "stateless", "whole"):
            await cron_of(bot).add(Job(id=id, schedule=Schedule(every_seconds=3600), message=id, to=ANN))
        for id in ("damaged", "heartbeat:default"):
            damage(path, "spec", id)
        spec = damage(path, "spec", "mended")
        damage(path, "last", "stateless")
        await bot.restart()
        await bot.advance(3601)
        assert first_words(bot) == ["Beat", "stateless", "whole"]

        errors = {job.id: job.state.last_error for job in await cron_of(bot).list()}
        assert "cannot be read" in errors["damaged"] and errors["whole"] is None
        with pytest.raises(ValueError, match="cannot be read"):
            await cron_of(bot).run("damaged")
        await cron_of(bot).remove("damaged")
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE jobs SET spec = ? WHERE id = 'mended'", (spec,))
        await bot.advance(3601)
        assert bot.replies.count("mended") == 1
        assert sorted(job.id for job in await cron_of(bot).list()) == ["mended", "stateless", "whole"]


GATEWAY_THAT_STARTS_AHEAD = """
import asyncio, sys, time
right, monotonic, began = time.time, time.monotonic, time.monotonic()
time.time = lambda: right() + (3 * 86400 if monotonic() - began < 2 else 0)
from chatspan.testing.harness import Harness

async def main():
    async with Harness(store=sys.argv[1]) as bot:
        print(bot.replies)
        await bot.advance(3601)
        print(bot.replies)

asyncio.run(main())
"""


async def test_a_process_that_starts_while_the_clock_is_ahead_sends_no_reminder_early(tmp_path):
    async with Harness(store=tmp_path / "db") as bot:
        await cron_of(bot).add(Job(schedule=in_seconds(3600), message="Reminder", to=ANN))
    gateway = await asyncio.create_subprocess_exec(
        sys.executable, "-c", GATEWAY_THAT_STARTS_AHEAD, tmp_path / "db", stdout=asyncio.subprocess.PIPE
    )
    output, _ = await gateway.communicate()
    assert output.decode().splitlines() == ["[]", "['Reminder']"]
