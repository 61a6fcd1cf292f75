"""Several nodes on one PostgreSQL: as processes under faults, and side by side in this one."""

import asyncio
import re
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
import pytest

from chatspan.core import Gateway
from chatspan.core.nodes.cluster import Cluster
from chatspan.sdk import Address, Attachment, NotSent, Plugin, SenderFields
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import write_config
from support.nodes import USERS, nodes
from support.plugins import bank
from support.postgres import PASSWORD, eventually, postgres, sql

OPEN = {"dm_policy": "open", "group_policy": "open", "owners": ["owner"], "messages_per_minute": 0}


@pytest.fixture
async def url():
    return await postgres().new_store()


async def test_nothing_is_lost_when_one_node_is_killed_and_another_frozen_past_its_lease(tmp_path, url):
    async with nodes(tmp_path, url, 3, lease_seconds=2) as cluster:
        async with cluster.under_load():
            await eventually(lambda: (tmp_path / "ledger").exists() and len({pid for _, pid in cluster.ledger()}) == 3)
            await cluster.kill_one_and_freeze_another()
        doubles = cluster.doubles()
    assert doubles["discord"] == 0
    assert doubles["telegram"] <= 2 * len(USERS)  # a chat has one part in flight at each of two faults


async def test_nothing_is_lost_when_postgresql_restarts_or_crashes(tmp_path, url):
    async with nodes(tmp_path, url, 2, lease_seconds=3) as cluster:
        async with cluster.under_load():
            for mode, seconds in (("fast", 0), ("immediate", 3)):  # the second outlasts every lease
                await cluster.caught_up()
                await asyncio.to_thread(postgres().stop, mode)
                await asyncio.sleep(seconds)
                await asyncio.to_thread(postgres().start)
            await cluster.caught_up()
        assert cluster.doubles().total() == 0
        for child in cluster.children:
            assert "The store works again" in child.log
            assert PASSWORD not in child.log
            assert "taken over" not in child.log
            assert await child.stop() == 0
    assert await sql(url, "SELECT 1 FROM nodes UNION SELECT 1 FROM leases") == []


class Pair:
    """`front` has the account. Turns run where `turns_on` says, as they would if the other node were busy."""

    def __init__(self, url, monkeypatch):
        self.url, self.worker = url, None
        claim = Cluster.claim_inbox

        async def claim_if_chosen(cluster):
            if self.worker is None or cluster is self.worker.gateway.runtime.placement:
                await claim(cluster)

        monkeypatch.setattr(Cluster, "claim_inbox", claim_if_chosen)

    async def turns_on(self, node):
        async def released():
            return not await sql(self.url, "SELECT 1 FROM leases WHERE kind = 'session'")

        await eventually(released)
        self.worker = node

    @asynccontextmanager
    async def __call__(self, *plugins, channel=MemoryChannel, settings=None, **options):
        self.front, self.back = (
            Harness(*plugins, channel=channel(**OPEN | (settings or {})), store=self.url, **options) for _ in range(2)
        )
        async with self.front, self.back:
            await self.turns_on(self.back)
            yield self.front, self.back


@pytest.fixture
def pair(url, monkeypatch):
    return Pair(url, monkeypatch)


def holding(began):
    """An agent whose first attempt at "wait" never ends."""

    async def agent(turn):
        if turn.prompt == "wait" and turn.ctx.attempt == 1:
            began.set()
            await asyncio.Event().wait()
        return f"{turn.prompt}, attempt {turn.ctx.attempt}"

    return agent


async def test_a_conversation_moves_between_nodes_with_all_its_history(pair):
    async def agent(turn):
        return "".join(each.content for each in turn.messages if each.role == "user") + turn.prompt

    async with pair(agent=agent) as (front, back):
        for node, text in zip((back, front, back, back, front, back), ("a", "b", "c", "d", "/new", "e"), strict=True):
            await pair.turns_on(node)
            await front.say(text)
    assert front.replies == ["a", "ab", "abc", "abcd", "Started a new conversation.", "e"]
    assert (len(back.fired("agent_end")), back.replies) == (4, [])


async def test_ids_keep_their_order_when_a_nodes_clock_is_ahead(pair):
    async with pair() as (front, back):
        ids = back.gateway.runtime.store.ids
        ids.follow(ids.next() + (3600 * 10**6 << 12))
        await front.say("/whoami")
        await pair.turns_on(front)
        await front.say("/help")
    first, second = await sql(pair.url, "SELECT receipts FROM outbox ORDER BY id")
    assert (first, second) == ((b'["sent-1"]',), (b'["sent-2"]',))


async def test_a_stop_reaches_a_turn_on_another_node(pair):
    async with pair(agent=holding(began := asyncio.Event())) as (front, _):
        await front.put("wait")
        await began.wait()
        assert await front.say("/stop") == ["Stopped."]


async def test_an_approval_given_on_one_node_frees_a_call_on_another(pair):
    async def agent(turn):
        return (await turn.call_tool("pay", {})).content

    async with pair(bank(), agent=agent) as (front, back):
        await front.put("pay", "member", "room")
        await eventually(lambda: front.replies)
        pair.worker = front
        assert sorted(await front.say(front.channel.sent[0].part.keys[0][0].token, "owner")) == ["Allowed.", "paid"]
    assert (len(back.fired("after_tool_call")), front.fired("after_tool_call")) == (1, [])


async def test_a_grant_made_on_one_node_admits_on_another(pair):
    async with pair(settings={"group_policy": "allowlist"}) as (front, _):
        assert await front.say("before", chat="room") == []
        await front.say("/allow", "owner", "room")
        assert "after" in (await front.say("after", chat="room"))[0]


async def test_attachments_and_previews_work_on_a_node_without_the_account(pair):
    calls, shown = [], asyncio.Event()

    class Rich(MemoryChannel):
        async def download(self, attachment, max_bytes):
            return f"{attachment.ref} ".encode()

        async def typing(self, to):
            calls.append((self, "typing"))

        async def send(self, to, part):
            calls.append((self, f"send {part.text}"))
            shown.set()
            return "7"

        async def edit(self, to, message_id, part):
            calls.append((self, f"edit {message_id} {part.text}"))

        async def delete(self, to, message_id):
            calls.append((self, "delete"))

    async def agent(turn):
        yield (await turn.attachments[0].read()).decode()
        await shown.wait()
        yield "read"

    async with pair(agent=agent, channel=Rich) as (front, back):
        await front.say("", attachments=(Attachment("video", "film"),))
    assert calls == [(back.channel, "typing"), (back.channel, "send film"), (front.channel, "edit 7 film read")]


async def test_a_senders_rate_is_counted_over_all_nodes(pair, monkeypatch):
    monkeypatch.setattr("chatspan.core.nodes.counter._minute", lambda: 1)
    async with pair(settings={"messages_per_minute": 2}) as (front, back):
        for node in (back, front, back):
            await pair.turns_on(node)
            await front.say("hi")
    assert [reply[:22] for reply in front.replies] == ["hi", "hi", "You are writing faster"]


class Billing(SenderFields, key="billing"):
    tier: str


async def test_forgetting_an_enrichment_on_one_node_clears_it_on_the_others(pair):
    plugin, crm = Plugin("billing"), {"tier": "free"}

    @plugin.enrich(ttl_ms=600_000)
    async def look_up(event, ctx) -> Billing:
        return Billing(**crm)

    async def agent(turn):
        if turn.prompt == "upgrade":
            crm["tier"] = "pro"
            turn.ctx.replace(plugin_id="billing").forget_enrichment(sender_id="user")
        return Billing.of(turn.ctx.sender).tier

    async with pair(plugin, agent=agent) as (front, back):
        for node, text in ((back, "hi"), (front, "upgrade"), (back, "hi")):
            await pair.turns_on(node)
            await front.say(text)
    assert front.replies == ["free", "free", "pro"]


async def test_receiving_waits_for_what_is_open_on_other_nodes(pair):
    began, go = asyncio.Event(), asyncio.Event()

    async def agent(turn):
        began.set()
        await go.wait()
        return turn.prompt

    async with pair(agent=agent, config={"limits": {"open_events": 1}}) as (front, _):
        await front.put("first")
        await began.wait()
        waiting = asyncio.create_task(front.put("second", "other"))
        assert await sql(pair.url, "SELECT count(*) FROM inbox") == [(1,)]
        assert not waiting.done()
        go.set()
        await waiting
        await front.settled()
    assert front.replies == ["first", "second"]


async def test_a_sender_waits_while_another_node_has_the_chats_outbox_full(pair):
    go, to = asyncio.Event(), Address("test", "user")

    class Slow(MemoryChannel):
        async def send(self, to, part):
            await go.wait()
            return await super().send(to, part)

    async with pair(channel=Slow, config={"limits": {"chat_outbox": 1, "lease_seconds": 2}}) as (front, back):
        await back.gateway.send(to, "first")
        await eventually(lambda: back.gateway.runtime.outbox.is_full(to))
        second = asyncio.create_task(back.gateway.send(to, "second"))
        assert await sql(pair.url, "SELECT count(*) FROM outbox") == [(1,)]
        go.set()
        await second
        await front.settled()
    assert front.replies == ["first", "second"]


async def test_a_job_fires_once_for_each_time_on_all_nodes(url):
    fired = []

    async def agent(turn):
        fired.append(turn.ctx.job_id)

    config = {"cron": {"jobs": {"hourly": {"every_seconds": 3600, "prompt": "go"}}}}
    first, second, third = (Harness(agent=agent, config=config, store=url) for _ in range(3))
    async with first, second, third:
        for _ in range(3):
            await first.advance(3601)
            for node in (second, third, first):
                await node.settled()
    assert fired == ["hourly"] * 3


async def test_an_orderly_stop_hands_over_without_waiting_for_the_lease(url):
    options = {"agent": holding(began := asyncio.Event()), "config": {"limits": {"lease_seconds": 3600}}}
    first = await Harness(store=url, **options).__aenter__()
    await first.put("wait")
    await began.wait()
    channel = MemoryChannel(**OPEN)
    async with Gateway(channels=[channel], store=url, **options):
        await first.__aexit__()
        assert (await eventually(lambda: channel.sent))[0].part.text == "wait, attempt 2"


async def test_a_fenced_node_drops_its_work_and_joins_again(url):
    began = asyncio.Event()
    async with Harness(agent=holding(began), store=url, config={"limits": {"lease_seconds": 1}}) as bot:
        await bot.put("wait")
        await began.wait()
        await sql(url, "UPDATE nodes SET commits = -1")
        assert await eventually(lambda: bot.replies) == ["wait, attempt 2"]
        assert bot.fired("session_end") == []
        life = [each.name for each in bot.hooks if each.name.startswith("gateway")]
        assert life == ["gateway_start", "gateway_stop", "gateway_start"]
        assert await bot.say("next") == ["next, attempt 1"]


async def test_a_node_that_cannot_renew_its_lease_sends_nothing_meanwhile(url):
    locked, stale, db = asyncio.Event(), [], await asyncpg.connect(url)

    class Watched(MemoryChannel):
        async def send(self, to, part):
            if not locked.is_set():
                await db.execute("BEGIN; LOCK TABLE nodes")
                locked.set()
                raise NotSent("later", retry_after=0.6)
            stale.append(db.is_in_transaction())
            return await super().send(to, part)

    async with Harness(channel=Watched(**OPEN), store=url, config={"limits": {"lease_seconds": 1}}) as bot:
        await bot.put("hi")
        await eventually(lambda: bot.gateway.runtime.store.problem)
        await db.execute("ROLLBACK")
        await bot.settled()
    await db.close()
    assert (stale, bot.replies) == ([False], ["hi"])


async def test_a_node_frozen_inside_a_transaction_is_cut_off_and_replaced(url):
    frozen = await asyncpg.connect(url, server_settings={"application_name": "chatspan frozen"})
    async with Harness(store=url) as bot:
        await bot.say("hi")
    await frozen.execute(
        "INSERT INTO nodes VALUES ('frozen', -1, now()); INSERT INTO leases VALUES ('account', 'test', 'frozen')"
    )
    await frozen.execute("BEGIN; UPDATE nodes SET expires_at = 'infinity'; UPDATE sessions SET updated_at = 0")
    async with Harness(store=url, config={"limits": {"lease_seconds": 1}}) as bot:
        assert await bot.say("again") == ["again"]
    assert frozen.is_closed()


async def test_the_settings_in_the_manual_run(url, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    (tmp_path / "chatspan.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("DATABASE_URL", url)
    async with Gateway(channels=[MemoryChannel(**OPEN)], config=tmp_path / "chatspan.toml"):
        assert await sql(url, "SELECT name FROM leases") == [("test",)]


async def test_an_account_that_one_node_drops_at_a_reload_goes_to_another(url, tmp_path):
    async with FakeTelegram() as telegram:
        channels = {"telegram": telegram.channel_settings() | {"owners": ["42"]}}
        config = write_config(tmp_path, store=url, channels=channels)
        first, second = (Gateway(channels=[MemoryChannel(**OPEN)], config=config) for _ in range(2))
        async with first, second:
            write_config(tmp_path, store=url)
            await first.reload()
            await telegram.say("hi")
            assert await telegram.replies(42) == ["hi"]
            await eventually(lambda: second.runtime.accounts["telegram"].state == "receiving")
