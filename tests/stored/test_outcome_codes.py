"""Format 1 has only the sentence of each outcome and refusal. The upgrade gives each its code, on either database."""

import sqlite3
from contextlib import closing

import asyncpg
import pytest

from chatspan.core.base.outcomes import Code
from chatspan.core.store import schema, store_at
from support.postgres import postgres

# One of each kind of sentence that a gateway of format 1 wrote.
OUTCOMES = {
    None: None,
    "answered": Code.ANSWERED,
    "silent": Code.SILENT,
    "stopped": Code.STOPPED,
    "interrupted": Code.INTERRUPTED,
    "timeout": Code.TIMEOUT,
    "command allow: for owners only": Code.COMMAND,
    "action shop:buy": Code.ACTION,
    "sent": Code.SENT,
    "withheld": Code.WITHHELD,
    "withheld: not paired": Code.WITHHELD,
    "no mention": Code.NO_MENTION,
    "observed: reaction": Code.OBSERVED,
    "claimed by shop": Code.CLAIMED,
    "blocked by shop": Code.BLOCKED,
    "cancelled_by_message_sending_hook": Code.CANCELLED,
    "skipped: ended before it began": Code.SKIPPED,
    "skipped: too old": Code.TOO_OLD,
    "dropped: failed: KeyError": Code.DROPPED,
    "over the sender's limit: tokens_per_day": Code.OVER_LIMIT,
    "over the limit: max_bot_turns": Code.BOT_LOOP,
    "refused: no longer admitted (not paired)": Code.ACCESS_LOST,
    "refused: the backlog is full": Code.BACKLOG_FULL,
    "refused: inbound_claim failed by shop": Code.CLAIM_FAILED,
    "refused_by_message_sending_hook": Code.GUARD_FAILED,
    "refused_by_call_depth": Code.REPLY_REFUSED,
    "refused_file": Code.REPLY_REFUSED,
    "failed: the model failed (ModelError)": Code.MODEL_FAILED,
    "failed: the agent failed (KeyError)": Code.AGENT_FAILED,
    "failed: command buy": Code.FAILED,
    "failed: the gateway died 3 times while handling it": Code.FAILED,
    **dict.fromkeys(("reset", "delete", "note", "stop", "cron_changed", "subagent_ended"), Code.TASK),
}
REFUSALS = {
    "not paired": Code.NOT_PAIRED,
    "set aside: not paired": Code.SET_ASIDE,
    "the sender is not in allow_senders": Code.NOT_ADMITTED,
    "group not allowed: a rule shuts it": Code.NOT_ADMITTED,
}


def quoted(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def format_1(monkeypatch, *, shared):
    """The statements that make a store of format 1 with a row for each sentence."""
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        statements = schema.upgrade(0, shared=shared)
    for id, outcome in enumerate(OUTCOMES):
        statements.append(
            "INSERT INTO inbox (id, account_id, chat_id, event_id, session_key, holder, claims, outcome) "
            f"VALUES ({id}, 'test', 'chat', '{id}', 'test:chat', '', 1, {quoted(outcome)})"
        )
    for slot, reason in enumerate(REFUSALS):
        values = f"{slot}, 0, 'test', {quoted(reason)}"
        statements.append(f"INSERT INTO refusals (slot, at, account_id, reason) VALUES ({values})")
    return statements


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_each_sentence_of_format_1_gets_its_code(database, tmp_path, monkeypatch):
    if database == "postgres":
        location = await postgres().new_store()
        db = await asyncpg.connect(location)
        try:
            await db.execute(";".join(format_1(monkeypatch, shared=True)).replace("BLOB", "BYTEA"))
        finally:
            await db.close()
    else:
        location = str(tmp_path / "db")
        with closing(sqlite3.connect(location)) as db:
            db.executescript(";".join(format_1(monkeypatch, shared=False)))

    async with store_at(location, tmp_path, serving=False) as store:
        assert dict(await store.query("SELECT outcome, outcome_code FROM inbox")) == OUTCOMES
        assert dict(await store.query("SELECT reason, code FROM refusals")) == REFUSALS
