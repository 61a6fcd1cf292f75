import asyncio
import time
from datetime import datetime

import pytest

from chatspan.core import Gateway
from chatspan.core.admin import dead_letters
from chatspan.sdk import Address, Cancel, Chat, Job, NotSent, Plugin, Rejected, Schedule, SettingsError, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Failure, Held, ToolUse

HOURLY = Schedule(every_seconds=3600)
ANN = Address("test", "ann")
TO_ANN = {"account": "test", "chat": "ann"}


def cron_of(bot):
    return bot.gateway.runtime.scopes.new().context().cron


def changes(bot):
    return [fired.event.action for fired in bot.fired(hooks.cron_changed)]


def finished(bot):
    return [fired.event for fired in bot.fired(hooks.cron_changed) if fired.event.action == "finished"]


def in_settings(**job):
    return {"cron": {"jobs": {"digest": {"to": TO_ANN, **job}}}}


async def test_a_job_reports_all_six_actions_with_its_snapshot():
    async with Harness() as bot:
        job = await cron_of(bot).add(Job(schedule=HOURLY, prompt="The news", to=ANN))
        await cron_of(bot).update(job.id, name="news")
        await bot.advance(3590)
        assert bot.replies == []
        await bot.advance(11)
        assert bot.channel.sent[0].to == ANN and bot.replies == ["The news"]
        await cron_of(bot).remove(job.id)
        await bot.advance(3600)

        assert changes(bot) == ["added", "scheduled", "updated", "scheduled", "started", "finished", "removed"]
        (end,) = finished(bot)
        assert (end.delivery_status, end.job.state.last_run_status) == ("delivered", "ok")
        assert end.job.state.next_run_at_ms == job.state.next_run_at_ms + 3_600_000
        assert bot.fired(hooks.cron_changed)[-1].event.job.name == "news"
        ctx = bot.fired(hooks.before_agent_run)[0].ctx
        assert (ctx.trigger, ctx.job_id, ctx.sender, ctx.chat, ctx.is_owner) == ("cron", job.id, None, None, False)
        assert len(bot.replies) == 1


@pytest.mark.parametrize("eve", ["2090-03-25T12:00+01:00", "2090-10-28T12:00+02:00"])
async def test_a_daily_job_fires_once_on_the_day_that_the_clocks_change(eve):
    async with Harness() as bot:
        await bot.advance(datetime.fromisoformat(eve).timestamp() - time.time())
        schedule = Schedule(cron="30 2 * * *", timezone="Europe/Berlin")
        await cron_of(bot).add(Job(schedule=schedule, message="Night", to=ANN))
        await bot.advance(13 * 3600)
        for _ in range(16):
            await bot.advance(15 * 60)
        await bot.advance(12 * 3600)
        assert bot.replies == ["Night"]
        await bot.advance(12 * 3600)
        assert bot.replies == ["Night"] * 2


async def test_runs_missed_while_down_are_made_up_once(tmp_path):
    async with Harness(store=tmp_path / "db") as bot:
        await cron_of(bot).add(Job(schedule=HOURLY, message="Hourly", to=ANN))
        once = datetime.fromtimestamp(time.time() + 7200).astimezone().isoformat()
        await cron_of(bot).add(Job(schedule=Schedule(at=once), message="Once", to=ANN))
        await bot.gateway.__aexit__()
        await bot.advance(10 * 86400, settle=False)
        await bot.restart()
        assert sorted(bot.replies) == ["Hourly", "Once"]
        await bot.restart()
        assert len(bot.replies) == 2
        assert [job.message for job in await cron_of(bot).list()] == ["Hourly"]


async def test_a_slow_job_never_overlaps_itself():
    async with Harness(config=in_settings(every_seconds=10, prompt="Look")) as bot:
        bot.model.script(held := Held("slow"))
        await bot.advance(11, settle=False)
        await held.reached.wait()
        for _ in range(5):
            await bot.advance(10, settle=False)
        with pytest.raises(ValueError, match="is running"):
            await cron_of(bot).run("digest")
        held.release()
        await bot.settled()
        assert bot.replies == ["slow", "Look"]


async def test_a_run_cut_short_by_a_restart_does_not_repeat_its_tool(tmp_path):
    plugin, calls = Plugin("p"), []

    @plugin.tool
    async def pay() -> str:
        """Pay."""
        calls.append(1)
        return "paid"

    config = in_settings(every_seconds=3600, prompt="Pay")
    async with Harness(plugin, config=config, store=tmp_path / "db") as bot:
        bot.model.script(ToolUse("pay"), held := Held("never"))
        await cron_of(bot).run("digest")
        await held.reached.wait()
        await bot.restart()
        assert (bot.replies, calls, changes(bot).count("started")) == (["paid"], [1], 1)


class Flaky(MemoryChannel):
    error = None

    def __init__(self, **settings):
        super().__init__(**settings)
        self.tried = asyncio.Event()

    async def send(self, to, part):
        self.tried.set()
        if self.error:
            raise self.error
        return await super().send(to, part)


@pytest.mark.parametrize(("error", "status"), [(Rejected("kicked"), "not-delivered"), (OSError("cut"), "unknown")])
async def test_a_failed_delivery_is_reported_and_keeps_a_one_time_job(error, status):
    channel = Flaky(resend_unknown=False)
    channel.error = error
    async with Harness(channel=channel) as bot:
        now = datetime.now().astimezone().isoformat()
        await cron_of(bot).add(Job(schedule=Schedule(at=now), message="Hello", to=ANN))
        await channel.tried.wait()
        await bot.advance(1)
        assert [end.delivery_status for end in finished(bot)] == [status]
        assert (await cron_of(bot).list())[0].state.last_error


async def test_the_delivery_status_waits_through_a_restart(tmp_path):
    channel = Flaky()
    channel.error = NotSent("down", retry_after=3600)
    config = in_settings(every_seconds=3600, message="Hello")
    async with Harness(channel=channel, config=config, store=tmp_path / "db") as bot:
        await cron_of(bot).run("digest")
        await channel.tried.wait()
        assert finished(bot) == []
        channel.error = None
        await bot.restart()
        assert bot.replies == ["Hello"]
        assert [end.delivery_status for end in finished(bot)] == ["delivered"]


async def test_a_job_with_nothing_to_say_or_nowhere_to_say_it_requests_no_delivery():
    async with Harness() as bot:
        await cron_of(bot).add(Job(schedule=HOURLY, prompt="Tidy up"))
        await cron_of(bot).add(Job(schedule=HOURLY, prompt="**NO_REPLY**", to=ANN))
        await bot.advance(3601)
        assert (bot.replies, [end.delivery_status for end in finished(bot)]) == ([], ["not-requested"] * 2)


async def test_a_failing_job_tells_its_chat_once():
    async with Harness(config=in_settings(every_seconds=3600, prompt="Look")) as bot:
        bot.model.script(Failure(400, "broken"), Failure(400, "broken"))
        await bot.advance(3601)
        await bot.advance(3600)
        assert bot.replies == ["The scheduled job digest has failed."]
        assert [end.job.state.last_run_status for end in finished(bot)] == ["error", "error"]
        assert "broken" in finished(bot)[0].job.state.last_error


async def test_cancelling_all_sends_stops_jobs_heartbeats_and_subagents():
    plugin, origins = Plugin("mute"), []

    @plugin.on(hooks.message_sending)
    async def mute(event, ctx):
        origins.append((event.origin, ctx.sender))
        return Cancel("muted")

    config = in_settings(every_seconds=60, message="Hello") | {"heartbeat": {"default": {"to": TO_ANN}}}
    async with Harness(plugin, config=config) as bot:
        await cron_of(bot).add(Job(schedule=Schedule(every_seconds=60), prompt="Hello", to=ANN))
        await bot.gateway.runtime.scopes.new().context(address=ANN).spawn_subagent("Hello")
        await bot.settled()
        await bot.advance(1801)
        assert bot.replies == []
        assert sorted(origins) == [("cron", None), ("cron", None), ("heartbeat", None), ("subagent", None)]
        assert [end.delivery_status for end in finished(bot)] == ["not-delivered"] * 2
        await bot.say("What was that?", "ann")
        assert "Hello" not in str(bot.model.requests[-1])


async def test_the_chat_remembers_what_a_job_sent_as_the_hooks_left_it():
    plugin = Plugin("redact")

    @plugin.on(hooks.message_sending)
    async def redact(event, ctx):
        return event.replace(content=event.content.replace("1234", "****"))

    async with Harness(plugin, config=in_settings(every_seconds=60, message="PIN 1234")) as bot:
        await bot.advance(61)
        await bot.say("What was that?", "ann")
        assert bot.model.requests[-1]["messages"][1] == {"role": "assistant", "content": "PIN ****"}


async def test_what_a_job_sends_by_a_tool_is_remembered_too():
    config = in_settings(every_seconds=60, prompt="Go") | {"agents": {"default": {"tools": ["send_message"]}}}
    async with Harness(config=config) as bot:
        bot.model.script(ToolUse("send_message", {"text": "Rain today"}), "NO_REPLY")
        await bot.advance(61)
        await bot.say("Really?", "ann")
        assert bot.model.requests[-1]["messages"][1]["content"] == "Rain today"


async def test_a_linked_person_and_a_moved_group_remember_too():
    async with Harness(config={"sessions": {"links": {"ann": ["test:ann"]}}}) as bot:
        await bot.say("Hi", "ann", Chat("dm-7", "direct"))
        await bot.gateway.runtime.accounts["test"].inbox.chat_moved("old", "new")
        for chat in ("dm-7", "new"):
            await cron_of(bot).add(Job(schedule=HOURLY, message=f"For {chat}", to=Address("test", chat)))
        await bot.advance(3601)
        for chat in (Chat("dm-7", "direct"), Chat("new", "group")):
            await bot.say("And?", "ann", chat)
            assert bot.model.requests[-1]["messages"][-2]["content"].endswith(f"For {chat.id}")


async def test_jobs_follow_the_settings_and_keep_their_time(tmp_path):
    config = in_settings(every_seconds=3600, message="One")
    async with Harness(config=config, store=tmp_path / "db") as bot:
        (first,) = await cron_of(bot).list()
        with pytest.raises(ValueError, match=r"\[cron.jobs.digest\]"):
            await cron_of(bot).remove("digest")
        await bot.advance(1800)
        config["cron"]["jobs"]["digest"]["message"] = "Two"
        await bot.restart()
        await bot.restart()
        assert (await cron_of(bot).list())[0].state == first.state
        await bot.advance(1801)
        config["cron"]["jobs"].clear()
        await bot.restart()
        assert (bot.replies, await cron_of(bot).list()) == (["Two"], [])
        assert [each for each in changes(bot) if each != "scheduled"] == [
            "added",
            "updated",
            "started",
            "finished",
            "removed",
        ]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (in_settings(cron="at nine", message="x"), "cron.jobs.digest.*mon-fri"),
        (in_settings(cron="0 9 * * *", timezone="Berlin", message="x"), "Europe/Berlin"),
        (in_settings(cron="0 9 * * *"), "either a `prompt`"),
        (in_settings(cron="0 9 * * *", prompt="x", agent="defualt"), "default"),
        (in_settings(cron="0 9 * * *", prompt="x", to={"account": "tset", "chat": 1}), 'no account "tset"'),
        ({"heartbeat": {"nobody": {}}}, "agents.nobody"),
    ],
)
def test_bad_settings_stop_the_start(config, words):
    with pytest.raises(SettingsError, match=words):
        Gateway(channels=[MemoryChannel()], config=config)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"schedule": Schedule(at="2020-01-01T09:00")}, "has passed; it is now"),
        ({"schedule": "0 9 * * *"}, "job.schedule"),
        ({"to": Address("tset", "1")}, 'no account "tset"'),
        ({"to": None}, "needs a chat"),
        ({"message": "x" * 20_001}, "at most 20,000"),
        ({"agent_id": "nobody"}, 'no agent "nobody"'),
    ],
)
async def test_a_bad_job_is_neither_added_nor_made_by_an_edit(fields, words):
    async with Harness() as bot:
        job = await cron_of(bot).add(Job(schedule=HOURLY, message="Hello", to=ANN))
        with pytest.raises(ValueError, match=words):
            await cron_of(bot).add(job.replace(id="", **fields))
        with pytest.raises(ValueError, match=words):
            await cron_of(bot).update(job.id, **fields)
        assert await cron_of(bot).list() == [job]


async def test_more_jobs_than_one_reading_holds_all_run_once():
    async with Harness(channel={"rate_limit": False}) as bot:
        jobs = [Job(schedule=HOURLY, message=f"n{n}", to=Address("test", str(n))) for n in range(250)]
        await asyncio.gather(*map(cron_of(bot).add, jobs))
        await bot.advance(3601)
        assert sorted(bot.replies) == sorted(job.message for job in jobs)
        assert len(finished(bot)) == 250


async def test_a_reload_brings_jobs_and_heartbeats_in_line():
    config = {"cron": {"jobs": {}}, "heartbeat": {}}
    async with Harness(config=config) as bot:
        config["cron"] |= in_settings(every_seconds=3600, message="Hello")["cron"]
        config["heartbeat"]["default"] = {"every_minutes": 60, "to": TO_ANN}
        await bot.gateway.reload()
        await bot.settled()
        await bot.advance(3601)
        assert len(bot.replies) == 2
        config["cron"]["jobs"].clear()
        config["heartbeat"].clear()
        await bot.gateway.reload()
        await bot.advance(3600)
        assert len(bot.replies) == 2


async def test_the_status_goes_by_what_happened_and_not_by_the_errors_words():
    channel = Flaky()
    channel.error = OSError("cut")
    async with Harness(channel=channel, config=in_settings(every_seconds=3600, message="Hello")) as bot:
        await cron_of(bot).run("digest")
        await channel.tried.wait()
        channel.error = Rejected("kicked")
        await bot.advance(1)
        channel.error = Rejected("no: it may have arrived elsewhere")
        await cron_of(bot).run("digest")
        await bot.settled()
        assert [end.delivery_status for end in finished(bot)] == ["unknown", "not-delivered"]


async def test_a_run_that_becomes_a_dead_letter_finishes_and_does_so_again_when_retried(monkeypatch):
    async with Harness() as bot:
        with monkeypatch.context() as patch:
            patch.delattr("chatspan.core.agent.run.Run.conclude")
            now = datetime.now().astimezone().isoformat()
            await cron_of(bot).add(Job(schedule=Schedule(at=now), prompt="Hello", to=ANN))
            await bot.advance(1)
        (job,) = await cron_of(bot).list()
        assert (job.state.last_run_status, job.state.last_error) == ("error", "failed: AttributeError")
        await bot.advance(1)
        await dead_letters.retry(bot.gateway.runtime.store, "all")
        await bot.settled()
        assert [end.delivery_status for end in finished(bot)] == ["not-delivered", "delivered"]
        assert await cron_of(bot).list() == []


async def test_a_job_does_not_read_the_runs_of_an_earlier_one_with_its_id():
    async with Harness() as bot:
        for prompt in ("A secret", "Another"):
            now = datetime.fromtimestamp(time.time()).astimezone().isoformat()
            await cron_of(bot).add(Job(id="once", schedule=Schedule(at=now), prompt=prompt, to=ANN))
            await bot.advance(1)
        assert bot.model.requests[-1].prompt == "Another" and "secret" not in str(bot.model.requests[-1])


async def test_a_job_gets_neither_the_queued_run_nor_the_result_of_an_earlier_one_with_its_id():
    async with Harness() as bot:
        await cron_of(bot).add(Job(id="same", schedule=HOURLY, prompt="Old", to=ANN))
        bot.model.script(held := Held("The old answer"))
        await cron_of(bot).run("same")
        await held.reached.wait()
        await cron_of(bot).remove("same")
        await cron_of(bot).add(Job(id="same", schedule=HOURLY, message="Second", to=ANN))
        await cron_of(bot).run("same")  # which waits behind the held one
        await cron_of(bot).remove("same")
        new = await cron_of(bot).add(Job(id="same", schedule=HOURLY, message="Not yet", to=ANN))
        held.release()
        await bot.settled()
        assert (bot.replies, await cron_of(bot).list()) == (["The old answer"], [new])
        assert [end.job.prompt for end in finished(bot)] == ["Old"]
