"""The tables, as numbered migrations. A released migration never changes; a later one is added."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from chatspan.sdk import SettingsError

# {ID} is the type that each database keys best by. A BLOB holds UTF-8, mostly JSON, but for `files.data`.
# `state` is open, done or dead. `holder` is the process that has the row in memory, or ''.
# A statement marked /* shared */ is for several nodes, and is left out of SQLite; inbox/shared.py says why
# the predicates of those indexes are spelt as they are.
MIGRATIONS: tuple[str, ...] = (
    """
    CREATE TABLE inbox (
        id {ID} PRIMARY KEY, account_id TEXT NOT NULL, chat_id TEXT NOT NULL, event_id TEXT NOT NULL,
        message_id TEXT, session_key TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'open',
        holder TEXT NOT NULL, claims BIGINT NOT NULL, attempt BIGINT NOT NULL DEFAULT 1,
        retried_at DOUBLE PRECISION, body BLOB, outcome TEXT, trace BLOB,
        UNIQUE (account_id, chat_id, event_id));
    CREATE INDEX inbox_unfinished ON inbox (state, id) WHERE state <> 'done';

    CREATE TABLE outbox (
        id {ID} PRIMARY KEY, account_id TEXT NOT NULL, chat_id TEXT NOT NULL, send_key TEXT,
        state TEXT NOT NULL, holder TEXT NOT NULL, claims BIGINT NOT NULL,
        retried_at DOUBLE PRECISION, body BLOB, receipts BLOB, error TEXT, trace BLOB,
        doubt_since DOUBLE PRECISION);
    CREATE UNIQUE INDEX outbox_send_key ON outbox (send_key) WHERE send_key IS NOT NULL;
    CREATE INDEX outbox_unfinished ON outbox (state, id) WHERE state <> 'done';
    CREATE TABLE receipts (outbox_id {ID} PRIMARY KEY, so_far BLOB NOT NULL);
    CREATE TABLE files (outbox_id BIGINT NOT NULL, ordinal BIGINT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (outbox_id, ordinal));
    CREATE TABLE buttons (token TEXT PRIMARY KEY, account_id TEXT NOT NULL, chat_id TEXT NOT NULL,
        action TEXT NOT NULL, value BLOB NOT NULL, created_at DOUBLE PRECISION NOT NULL);

    CREATE TABLE sessions (session_key TEXT PRIMARY KEY, updated_at DOUBLE PRECISION NOT NULL,
        record BLOB NOT NULL);
    CREATE TABLE history (id {ID} PRIMARY KEY, session_key TEXT NOT NULL, session_id TEXT NOT NULL,
        messages BLOB NOT NULL);
    CREATE INDEX history_by_session ON history (session_key, id);
    CREATE TABLE overheard (session_key TEXT NOT NULL, id BIGINT NOT NULL, line BLOB NOT NULL,
        PRIMARY KEY (session_key, id));
    CREATE TABLE blocked (message_key TEXT PRIMARY KEY);
    CREATE TABLE journal (run_id BIGINT NOT NULL, name TEXT NOT NULL, entry BLOB NOT NULL,
        PRIMARY KEY (run_id, name));
    CREATE TABLE plugins (plugin_id TEXT PRIMARY KEY, cleanups BIGINT NOT NULL, removed BIGINT NOT NULL);
    CREATE TABLE extensions (session_key TEXT NOT NULL, plugin_id TEXT NOT NULL, name TEXT NOT NULL,
        value BLOB NOT NULL, PRIMARY KEY (session_key, plugin_id, name));
    CREATE TABLE injections (
        id {ID} PRIMARY KEY, session_key TEXT NOT NULL, plugin_id TEXT NOT NULL, idempotency_key TEXT,
        state TEXT NOT NULL DEFAULT 'open', blocked_turns BIGINT NOT NULL DEFAULT 0,
        expires_at DOUBLE PRECISION, text BLOB,
        UNIQUE (session_key, plugin_id, idempotency_key));
    CREATE INDEX injections_unfinished ON injections (state, id) WHERE state <> 'done';
    CREATE TABLE approvals (id TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, request BLOB NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
        decision TEXT, decided_by TEXT, decided_at DOUBLE PRECISION, revoked_at DOUBLE PRECISION);
    CREATE INDEX approvals_by_fingerprint ON approvals (fingerprint);
    CREATE INDEX approvals_by_decision ON approvals (decision, expires_at);
    CREATE INDEX approvals_by_time ON approvals (created_at);

    CREATE TABLE account_state (account_id TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (account_id, name));
    CREATE TABLE grants (account_id TEXT NOT NULL, kind TEXT NOT NULL, subject TEXT NOT NULL,
        value TEXT NOT NULL, PRIMARY KEY (account_id, kind, subject));
    CREATE TABLE pairing (code TEXT PRIMARY KEY, account_id TEXT NOT NULL, sender_id TEXT NOT NULL,
        sender_name TEXT, expires_at DOUBLE PRECISION NOT NULL, UNIQUE (account_id, sender_id));
    CREATE TABLE refusals (slot BIGINT PRIMARY KEY, at DOUBLE PRECISION NOT NULL, account_id TEXT NOT NULL,
        chat_id TEXT, sender_id TEXT, message_id TEXT, reason TEXT NOT NULL);
    CREATE TABLE health (node TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL, report BLOB NOT NULL);
    CREATE TABLE token_use (sender_key TEXT NOT NULL, day BIGINT NOT NULL, tokens BIGINT NOT NULL,
        PRIMARY KEY (sender_key, day));

    CREATE TABLE jobs (id TEXT PRIMARY KEY, holder TEXT NOT NULL, spec BLOB NOT NULL, due BIGINT,
        run_id BIGINT, last BLOB, maker TEXT, roles BLOB);
    CREATE INDEX jobs_by_due ON jobs (due) WHERE due IS NOT NULL;
    CREATE INDEX jobs_by_holder ON jobs (holder);
    CREATE INDEX jobs_by_maker ON jobs (maker) WHERE maker IS NOT NULL;
    CREATE TABLE job_reports (run_id BIGINT PRIMARY KEY, awaits BIGINT, report BLOB NOT NULL);
    CREATE TABLE subagents (id TEXT PRIMARY KEY, run_id BIGINT NOT NULL UNIQUE, session_key TEXT NOT NULL,
        parent TEXT NOT NULL, root TEXT NOT NULL, sender_id TEXT, ended_as TEXT);
    CREATE INDEX subagents_by_parent ON subagents (parent) WHERE ended_as IS NULL;
    CREATE INDEX subagents_by_root ON subagents (root) WHERE ended_as IS NULL;

    /* shared */ CREATE TABLE nodes (id TEXT PRIMARY KEY, tag BIGINT NOT NULL UNIQUE, expires_at TIMESTAMPTZ NOT NULL,
        commits BIGINT NOT NULL DEFAULT 0, forgets BIGINT NOT NULL DEFAULT 0);
    /* shared */ CREATE TABLE leases (kind TEXT, name TEXT, holder TEXT NOT NULL, PRIMARY KEY (kind, name));
    /* shared */ CREATE TABLE message_counts (minute BIGINT, sender_key TEXT, holder TEXT, messages BIGINT NOT NULL,
        PRIMARY KEY (minute, sender_key, holder));
    /* shared */ CREATE INDEX leases_by_holder ON leases (holder);
    /* shared */ CREATE INDEX inbox_unheld ON inbox (id) WHERE holder || state = 'open';
    /* shared */ CREATE INDEX inbox_open_by_session ON inbox (session_key, holder) WHERE state LIKE 'open';
    /* shared */ CREATE INDEX outbox_unheld ON outbox (id) WHERE holder || state = 'open';
    /* shared */ CREATE INDEX outbox_open_by_chat ON outbox (account_id, chat_id) WHERE state LIKE 'open';
    """,
    # `stored_at` is the clock's reading when a row was written. Ids only order rows: they never go back, so after one
    # wrong reading of the clock they tell no time. Rows of format 1 have nothing better than their id to go by.
    # `jobs.scheduled_at` is the clock's reading when `due` was worked out, which shows a job that a wrong clock set.
    # `links` holds the identity links as they were last applied. `member` names the linked sender who brought a row
    # into a shared session, so that it can go back with them.
    # `inbox.outcome_code` and `refusals.code` hold the `Code` of the sentence beside them.
    """
    ALTER TABLE inbox ADD COLUMN stored_at DOUBLE PRECISION;
    ALTER TABLE outbox ADD COLUMN stored_at DOUBLE PRECISION;
    ALTER TABLE history ADD COLUMN stored_at DOUBLE PRECISION;
    ALTER TABLE overheard ADD COLUMN stored_at DOUBLE PRECISION;
    ALTER TABLE injections ADD COLUMN stored_at DOUBLE PRECISION;
    UPDATE inbox SET stored_at = {TIME_OF_ID};
    UPDATE outbox SET stored_at = {TIME_OF_ID};
    UPDATE history SET stored_at = {TIME_OF_ID};
    UPDATE overheard SET stored_at = {TIME_OF_ID};
    UPDATE injections SET stored_at = {TIME_OF_ID};
    CREATE INDEX inbox_by_time ON inbox (stored_at);
    CREATE INDEX outbox_by_time ON outbox (stored_at);
    ALTER TABLE jobs ADD COLUMN scheduled_at BIGINT;
    CREATE INDEX jobs_by_scheduled_at ON jobs (scheduled_at) WHERE scheduled_at IS NOT NULL;

    CREATE TABLE links (member TEXT PRIMARY KEY, session_key TEXT NOT NULL, chat_key TEXT NOT NULL);
    ALTER TABLE history ADD COLUMN member TEXT;
    ALTER TABLE extensions ADD COLUMN member TEXT;
    ALTER TABLE injections ADD COLUMN member TEXT;

    ALTER TABLE inbox ADD COLUMN outcome_code TEXT;
    UPDATE inbox SET outcome_code = {CODE_OF_OUTCOME} WHERE outcome IS NOT NULL;
    ALTER TABLE refusals ADD COLUMN code TEXT;
    UPDATE refusals SET code = CASE WHEN reason = 'not paired' THEN 'not_paired'
        WHEN reason LIKE 'set aside%' THEN 'set_aside' ELSE 'not_admitted' END;

    ALTER TABLE buttons ADD COLUMN session_key TEXT;
    CREATE TABLE model_traits (provider TEXT NOT NULL, model TEXT NOT NULL, trait TEXT NOT NULL,
        PRIMARY KEY (provider, model, trait));
    """,
)
_TIME_OF_ID = "CAST(id / 4096 AS DOUBLE PRECISION) / 1000000 + 1735689600"
# Format 1 has only the sentence of an outcome. This is how each began; the first that matches counts.
_CODES_OF_FORMAT_1 = {
    **{code: code for code in ("answered", "silent", "stopped", "interrupted", "timeout", "command", "action", "sent")},
    **{code: code for code in ("withheld", "observed", "claimed", "blocked", "cancelled", "dropped")},
    "no mention": "no_mention",
    "skipped: too old": "too_old",
    "skipped": "skipped",
    "over the sender": "over_limit",
    "over the limit": "bot_loop",
    "refused: no longer": "access_lost",
    "refused: the backlog": "backlog_full",
    "refused: inbound_claim": "claim_failed",
    "refused_by_call_depth": "reply_refused",
    "refused_by": "guard_failed",
    "refused": "reply_refused",
    "failed: the model": "model_failed",
    "failed: the agent": "agent_failed",
    "failed": "failed",
}
_CODE_OF_OUTCOME = "CASE {} ELSE 'task' END".format(
    " ".join(f"WHEN outcome LIKE '{start}%' THEN '{code}'" for start, code in _CODES_OF_FORMAT_1.items())
)

VERSION = "SELECT version FROM chatspan_schema"


def tables(version: int | None = None) -> list[str]:
    """The tables that both databases have, in this format or else the latest."""
    return re.findall(r"^\s*CREATE TABLE (\w+)", ";\n".join(MIGRATIONS[:version]), re.MULTILINE)


def version_of(rows: Sequence[Sequence[Any]] | None, present: Collection[str]) -> int:
    """The store's format, from the rows of `VERSION` (`None` in an empty store) and the names of its tables."""
    if rows is None:
        return 0
    version = rows[0][0] if len(rows) == 1 else None
    if not isinstance(version, int) or version < 1:
        damage = "it does not say which format it has"
    elif version <= len(MIGRATIONS) and (missing := [name for name in tables(version) if name not in present]):
        damage = f"it lacks the table {missing[0]}"
    else:
        return version
    raise SettingsError(f"store: it is damaged: {damage}. It was not changed. Restore a backup.")


def upgrade(version: int, *, shared: bool) -> list[str]:
    """The statements that bring a store from `version` (0 if empty) up to date, to run in one transaction."""
    if version > len(MIGRATIONS):
        raise SettingsError(
            f"store: it was written by a newer chatspan (format {version}; this one reads up to "
            f"{len(MIGRATIONS)}). Upgrade chatspan. The store was not changed."
        )
    if version == len(MIGRATIONS):
        return []
    script = ";".join(MIGRATIONS[version:]).format(
        ID="BIGINT" if shared else "INTEGER", TIME_OF_ID=_TIME_OF_ID, CODE_OF_OUTCOME=_CODE_OF_OUTCOME
    )
    return [
        "CREATE TABLE IF NOT EXISTS chatspan_schema (version BIGINT NOT NULL)",
        *(sql for sql in script.split(";") if sql.strip() and (shared or "/* shared */" not in sql)),
        "DELETE FROM chatspan_schema",
        f"INSERT INTO chatspan_schema (version) VALUES ({len(MIGRATIONS)})",
    ]
