"""Two gateways on one PostgreSQL."""

import asyncio
import time
from datetime import UTC, datetime

from chatspan.core.admin import retention
from chatspan.sdk import Address, Job, Schedule, Sender, hooks
from chatspan.testing.harness import Harness
from support.postgres import eventually, postgres


async def test_a_due_job_runs_on_one_node_and_is_reported_once():
    url = await (await asyncio.to_thread(postgres)).new_store()
    async with Harness(store=url) as one, Harness(store=url) as two:
        cron = one.gateway.runtime.scopes.new().context().cron
        soon = Schedule(at=datetime.fromtimestamp(time.time() + 0.5, UTC).isoformat())
        jobs = [Job(schedule=soon, prompt=f"n{n}", to=Address("test", str(n))) for n in range(20)]
        await asyncio.gather(*map(cron.add, jobs))

        def told(action):
            events = [fired.event for bot in (one, two) for fired in bot.fired(hooks.cron_changed)]
            return [event for event in events if event.action == action]

        await eventually(lambda: len(told("removed")) >= 20)
    assert sorted(one.replies + two.replies) == sorted(job.prompt for job in jobs)
    assert len(one.model.requests + two.model.requests) == 20
    assert [event.delivery_status for event in told("finished")] == ["delivered"] * 20


async def test_a_child_is_stopped_from_the_other_node(ended):
    url, began = await (await asyncio.to_thread(postgres)).new_store(), asyncio.Queue()

    def node(name):
        async def agent(turn):
            began.put_nowait(name)
            await asyncio.Event().wait()

        return Harness(ended.plugin, agent=agent, store=url)

    async with node("one") as one, node("two") as two:
        await one.gateway.runtime.scopes.new().context(session_key="test:ann").spawn_subagent("Wait")
        other = two if await began.get() == "one" else one
        assert await other.gateway.runtime.schedule.end_children("test:ann", "killed") == 1
        await ended.reach()
    assert [end.outcome for end in ended] == ["killed"]


async def test_a_role_seen_lost_on_one_node_is_lost_on_all_and_the_jobs_session_is_pruned():
    url, roles = await (await asyncio.to_thread(postgres)).new_store(), []

    async def agent(turn):
        if turn.prompt == "Add":
            await turn.ctx.cron.add(Job(id="work", schedule=Schedule(every_seconds=3600), prompt="InboxItem"))
        elif turn.ctx.job_id:
            roles.append(turn.ctx.on_behalf_of.roles)

    async with Harness(agent=agent, store=url) as bot:
        await bot.say("Add", Sender("ann", roles=("staff", "member")))
        await bot.say("Hi", Sender("ann", roles=("member",)))
    async with Harness(agent=agent, store=url) as bot:
        runtime = bot.gateway.runtime
        await runtime.scopes.new().context().cron.run("work")
        await bot.settled()
        assert roles == [("member",)]
        await runtime.store.write("DELETE FROM jobs")
        await runtime.store.write("UPDATE sessions SET updated_at = 1")
        await retention.sweep(runtime.store, runtime.setup.config)
        await bot.settled()
        assert await runtime.store.query("SELECT session_key FROM sessions") == [("test:ann",)]
