"""The tables, as numbered migrations. A released migration never changes; a later one is added."""

from collections.abc import Sequence

from chatspan.sdk import SettingsError

# {ID} is the type that each database keys best by. A BLOB holds UTF-8, mostly JSON, but for `files.data`.
# `state` is open, done or dead. `holder` is the process that has the row in memory, or ''.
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
        retried_at DOUBLE PRECISION, body BLOB, receipts BLOB, error TEXT, trace BLOB);
    CREATE UNIQUE INDEX outbox_send_key ON outbox (send_key) WHERE send_key IS NOT NULL;
    CREATE INDEX outbox_unfinished ON outbox (state, id) WHERE state <> 'done';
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
    CREATE TABLE plugins (plugin_id TEXT PRIMARY KEY, cleanups BIGINT NOT NULL);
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
        run_id BIGINT, last BLOB);
    CREATE INDEX jobs_by_due ON jobs (due) WHERE due IS NOT NULL;
    CREATE INDEX jobs_by_holder ON jobs (holder);
    CREATE TABLE job_reports (run_id BIGINT PRIMARY KEY, report BLOB NOT NULL);
    CREATE TABLE subagents (id TEXT PRIMARY KEY, run_id BIGINT NOT NULL UNIQUE, session_key TEXT NOT NULL,
        parent TEXT NOT NULL, root TEXT NOT NULL, sender_id TEXT, ended_as TEXT);
    CREATE INDEX subagents_by_parent ON subagents (parent);
    CREATE INDEX subagents_by_root ON subagents (root);
    """,
)

VERSION = "SELECT version FROM chatspan_schema"


def upgrade(version: int, id_type: str, migrations: Sequence[str] = MIGRATIONS) -> list[str]:
    """The statements that bring a store from `version` (0 if empty) up to date, to run in one transaction."""
    if version > len(migrations):
        raise SettingsError(
            f"store: it was written by a newer chatspan (format {version}; this one reads up to "
            f"{len(migrations)}). Upgrade chatspan. The store was not changed."
        )
    if version == len(migrations):
        return []
    script = ";".join(migrations[version:]).format(ID=id_type)
    return [
        "CREATE TABLE IF NOT EXISTS chatspan_schema (version BIGINT NOT NULL)",
        *filter(str.strip, script.split(";")),
        "DELETE FROM chatspan_schema",
        f"INSERT INTO chatspan_schema VALUES ({len(migrations)})",
    ]
