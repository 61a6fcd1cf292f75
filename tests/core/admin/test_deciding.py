"""Pairing and approvals from the command line."""

import asyncio

import pytest

from chatspan.core import admin
from chatspan.testing.model import ToolUse
from support.operating import billing
from support.postgres import eventually

pytestmark = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


async def test_a_stranger_is_paired_once_and_shut_out_again(operator):
    bot = await operator.start(channel={"dm_policy": "pairing"})
    (notice,) = await bot.say("hello", "stranger")
    (request,) = (await operator.json("pairing", "list"))["requests"]
    assert request["code"] in notice

    assert "Paired test:stranger" in await operator.run("pairing", "approve", f" `{request['code'].lower()}`")
    assert "A code works once" in await operator.run("pairing", "approve", request["code"], exit_code=1)
    assert await bot.say("hello again", "stranger") == ["hello again"]
    assert "test:stranger  sender" in await operator.run("pairing", "list")

    await operator.run("pairing", "revoke", "stranger", "--account", "other", exit_code=1)
    assert "Revoked test:stranger" in await operator.run("pairing", "revoke", "test:stranger")
    assert "and again" not in await bot.say("and again", "stranger")
    assert "is not paired" in await operator.run("pairing", "revoke", "stranger", exit_code=1)


async def test_pairing_waits_for_a_slow_gateway_and_says_if_it_gives_up(operator, monkeypatch):
    bot = await operator.start(channel={"dm_policy": "pairing"})
    runtime, may_load = bot.gateway.runtime, asyncio.Event()
    await bot.say("hello", "stranger")
    (request,) = (await operator.json("pairing", "list"))["requests"]

    async def query(sql, *params, real=runtime.store.query):
        if "FROM grants" in str(sql):
            await may_load.wait()
        return await real(sql, *params)

    with monkeypatch.context() as patched:
        patched.setattr(runtime.store, "query", query)
        patched.setattr(admin, "WAIT_SECONDS", 0.1)
        assert "has not confirmed" in await operator.run("pairing", "approve", request["code"])
    may_load.set()
    assert "has not confirmed" not in (await operator.api("pairing.revoke", id="stranger"))["message"]
    assert not runtime.accounts["test"].access.senders


async def test_a_group_is_revoked_and_a_request_turned_down(operator):
    bot = await operator.start(channel={"dm_policy": "pairing", "group_policy": "allowlist"})
    await bot.say("/allow", "owner", "-100")
    await bot.say("hello", "stranger")
    (request,) = (await operator.json("pairing", "list"))["requests"]
    await operator.run("pairing", "revoke", "-100")
    assert "Turned down" in await operator.run("pairing", "revoke", request["code"])
    assert await operator.json("pairing", "list") == {"requests": [], "grants": []}


async def test_approvals_are_decided_remembered_revoked_and_on_record(operator):
    bot = await operator.start(billing(refunded := []))

    async def ask():
        bot.model.script(ToolUse("refund", {"order": "7\u200b"}), "Done.")
        await bot.say("refund it")
        return [each["id"] for each in await operator.json("approvals", "list") if not each["decision"]]

    async def answered(count):
        await eventually(lambda: bot.replies.count("Done.") == count)
        await bot.settled()

    (denied,) = await ask()
    assert '{"order":"7\\u200b"}' in await operator.run("approvals", "list")
    await operator.run("approvals", "deny", denied)
    await answered(1)
    assert "already been decided" in await operator.run("approvals", "approve", denied, exit_code=1)
    assert refunded == []

    (allowed,) = await ask()
    await operator.run("approvals", "approve", allowed.upper(), "--always")
    await answered(2)
    assert await ask() == [] and len(refunded) == 2
    await operator.run("approvals", "revoke", allowed)
    await operator.run("approvals", "revoke", allowed, exit_code=1)
    assert len(await ask()) == 1 and len(refunded) == 2

    record = await operator.json("approvals", "list", "--all")
    assert [each["decision"] for each in record] == [None, "allow-once", "allow-always", "deny"]
    assert record[-1]["decided_by"] == "command line" and record[-2]["revoked_at"]
