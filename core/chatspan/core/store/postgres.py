"""The store of several nodes: PostgreSQL. A serving store is one node, and writes only while it has its row.

Each write transaction of a node begins by updating that node's row in `nodes`. This one update does three jobs:

- It renews the node's lease.
- It fences the node. Others delete the row of a node whose lease has run out, and take over its work. The update
  then finds no row, so a node that was only frozen can never write again.
- It counts the node's commits. If the connection breaks during COMMIT, the node cannot know whether that took
  effect, and tries the transaction again. The count then tells it, so that nothing is ever written twice.
"""

import asyncio
import logging
import random
import re
import secrets
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any
from urllib.parse import urlsplit

import asyncpg  # type: ignore[import-untyped]

from chatspan.sdk import SettingsError

from . import schema
from .batch import Batch, Statement
from .database import Commit, Result, Store, StoreUnavailable
from .ids import TAGS
from .postgres_url import login_of

log = logging.getLogger("chatspan")

_STALLED_SECONDS = 30
_MIGRATION_LOCK = int.from_bytes(b"chatspan")
FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
# SQLSTATE classes: the connection, the login, a right, a timeout, a lock, a shutdown, the disk, damage.
_TRANSIENT_STATES = ("08", "25", "28", "3D", "42501", "53", "55", "57", "58", "XX")
_REQUIRED_SETTINGS = {"default_transaction_isolation": "read committed", "synchronous_commit": "on"}
# Plan as SQLite does, by index alone: a plan that suits the empty tables would be kept after they have grown.
_PLANNER_SETTINGS = {
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"),
    "plan_cache_mode": "force_generic_plan",
}

_INSTEAD_OF_BINDING = (
    "The driver has no channel binding, so for channel_binding=require it verifies the server's certificate and name."
)

_NOTIFY = Batch("NOTIFY {rows}", key_columns=1)
_SET_ALL = """SELECT pg_backend_pid(), count(set_config(name, value, false))
    FROM unnest($1::text[], $2::text[]) AS settings (name, value)"""
_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
_EXPIRY = "clock_timestamp() + interval '{seconds:f} seconds'"
_JOIN = "INSERT INTO nodes (id, tag, expires_at) VALUES ($1, $2, {expiry}) ON CONFLICT DO NOTHING RETURNING id"
_BEGIN = """BEGIN; UPDATE nodes SET commits = commits + 1, expires_at = {expiry}
    WHERE id = '{node}' AND commits = {commits}"""
# `idle_in_transaction_session_timeout` misses a node that froze halfway through sending or reading.
DISCONNECT_EXPIRED = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    JOIN nodes ON application_name = 'chatspan ' || nodes.id
    WHERE expires_at < clock_timestamp() AND wait_event_type = 'Client' AND usename = current_user"""

_DIALECT_TOKENS = re.compile(r"'[^']*'|\?|\bBLOB\b")
_GIVES_NO_ROWS = re.compile(r"\s*(INSERT|UPDATE|DELETE)\b(?!.*\bRETURNING\b)", re.DOTALL)


@lru_cache(maxsize=1024)
def _translate(sql: str) -> tuple[str, bool]:
    """The statement as PostgreSQL spells it, and whether it gives rows."""
    numbers = iter(range(1, len(sql)))

    def spelling(found: re.Match[str]) -> str:
        if found[0] == "?":
            return f"${next(numbers)}"
        return "BYTEA" if found[0] == "BLOB" else found[0]  # A string literal is matched only to be left as it is.

    return _DIALECT_TOKENS.sub(spelling, sql), not _GIVES_NO_ROWS.match(sql)


def _describe_server(url: str) -> str:
    """The server and database, without the login."""
    with suppress(ValueError):
        parts = urlsplit(url)
        server = parts.netloc.rpartition("@")[2]
        if url.count("@") == min(1, parts.netloc.count("@")) and re.fullmatch(r"[^:]*(:\d+(,[^:]*)?|.*\].*)*", server):
            return f"PostgreSQL at {server}{parts.path}"
    raise SettingsError(
        "store: that is not a URL such as postgresql://user:password@host:5432/database. "
        "In a name or password, write @ / ? # and % as %40 %2F %3F %23 and %25."
    )


class PostgresStore(Store):
    """`node` is this process's id among the nodes. `place` names the server for messages, without the login."""

    shared = True
    db: Any = None
    """The asyncpg connection."""

    def __init__(self, url: str, *, serving: bool, lease_seconds: float) -> None:
        super().__init__(serving=serving)
        self.place = _describe_server(url)
        self.lease_seconds = lease_seconds
        self._login = login_of(url)
        self._backend_pid = 0
        self.node = secrets.token_hex(8)
        self.reconnected_at = float("-inf")
        """When the last outage ended. It may have held up the other nodes too."""
        self._expiry = _EXPIRY.format(seconds=lease_seconds)
        self._commits = 0
        self._timeout_seconds = _STALLED_SECONDS
        self._in_doubt: list[Result] | None = None
        """The results of a transaction whose COMMIT was sent and has not been answered."""
        self._renewed_monotonic = 0.0
        self._renewed_time = 0.0

    def lease_age(self) -> float:
        """The seconds since the lease was renewed.

        It goes by two clocks, since one stands still while the machine sleeps and the other can be set back.
        """
        return max(time.monotonic() - self._renewed_monotonic, time.time() - self._renewed_time)

    def announce(self, commit: Commit, topic: str) -> None:
        super().announce(commit.add(_NOTIFY, topic), topic)

    async def connect(self) -> None:
        try:
            await self._open_connection()
            await self._migrate()
            while self.serving:  # Draw until the tag is one that no other node has, so that ids never collide.
                self.ids.tag = random.randrange(TAGS)
                if await self.db.fetch(_JOIN.format(expiry=self._expiry), self.node, self.ids.tag):
                    break
        except BaseException as error:
            await self.disconnect()
            if isinstance(error, asyncpg.DuplicateTableError):
                raise SettingsError(
                    f"store: {self.place} holds another program's tables ({error}). It was not changed. "
                    "Give chatspan a database or a schema of its own."
                ) from None
            if self._login.instead_of_binding and isinstance(error, ssl.SSLCertVerificationError):
                raise SettingsError(
                    f"store: {self.place} cannot be opened ({reason(error)}). {_INSTEAD_OF_BINDING} "
                    "Name the certificate of its authority in the URL, as sslrootcert=FILE."
                ) from None
            if isinstance(error, (*FAILURES, ValueError, OverflowError)):
                raise SettingsError(
                    f"store: {self.place} cannot be opened ({reason(error)}). It was not changed. Check that the "
                    "server runs, that the database exists, and that the URL's user may create tables in it."
                ) from None
            raise
        if self.serving and self._login.instead_of_binding:
            log.warning("store: %s", _INSTEAD_OF_BINDING)

    async def disconnect(self) -> None:
        if self.db:
            self.db.terminate()

    async def transact(self, statements: Sequence[Statement], *, writes: bool) -> list[Result]:
        connected = False
        try:
            async with asyncio.timeout(self._timeout_seconds if self.serving else None):
                if self.db.is_closed():
                    await self._open_connection()
                    if self.serving:  # A frozen node's locks may be what the last try waited for.
                        await self.db.execute(DISCONNECT_EXPIRED)
                    self.reconnected_at = time.monotonic()
                    self.wake()  # Notifications may have been missed meanwhile.
                connected = True
                results = await (self._write(statements) if writes else self._run_all(statements))
        except Exception as error:
            is_transient = isinstance(error, FAILURES) and getattr(error, "sqlstate", "08").startswith(
                _TRANSIENT_STATES
            )
            if self.db.is_closed() or (is_transient and not isinstance(error, asyncpg.InterfaceError)):
                self.db.terminate()
                if isinstance(error, TimeoutError) and connected:  # It may only have been slow.
                    self._timeout_seconds *= 2
                doubt = "; the change may have been made" if self._in_doubt and not self.serving else ""
                raise StoreUnavailable(f"{self.place}: {reason(error)}{doubt}") from None
            try:
                await self.db.execute("ROLLBACK")
            except FAILURES:
                self.db.terminate()
            self._in_doubt = None
            if isinstance(error, asyncpg.DeadlockDetectedError):  # The other transaction goes on, and then this.
                return await self.transact(statements, writes=writes)
            if isinstance(error, asyncpg.CharacterNotInRepertoireError) and _has_nul(statements):
                return await self.transact(_without_nul(statements), writes=writes)
            raise
        self._timeout_seconds = _STALLED_SECONDS
        while results is None:
            self.problem = "this node has lost its lease"
            self.fenced.set()
            if not self.supervised:
                raise SettingsError("store: this node stood still for longer than its lease while it started.")
            await asyncio.Event().wait()  # For ever: nothing may go on as if it had been stored, or had failed.
        return results

    async def _open_connection(self) -> None:
        settings = {"application_name": f"chatspan {self.node}", "lock_timeout": f"{self.lease_seconds:f}s"}
        if self.serving:
            settings |= _PLANNER_SETTINGS | {"idle_in_transaction_session_timeout": f"{self.lease_seconds / 2:f}s"}
        settings = self._login.settings | settings | _REQUIRED_SETTINGS
        self.db = await asyncpg.connect(
            self._login.url,
            timeout=self._login.connect_seconds,
            statement_cache_size=1024,
            max_cached_statement_lifetime=0,
            max_cacheable_statement_size=0,
            server_settings={"application_name": settings.pop("application_name")},
        )
        try:
            async with asyncio.timeout(self._login.connect_seconds):
                # After the login, since PgBouncer refuses settings in it. It also makes up the login's process id.
                self._backend_pid = await self.db.fetchval(_SET_ALL, list(settings), list(settings.values()))
                await self.db.set_type_codec("numeric", schema="pg_catalog", encoder=str, decoder=_number)
                if self.serving:
                    await self.db.add_listener("chatspan", self._notified)
        except BaseException:
            self.db.terminate()  # It must not be used without its settings.
            raise

    def _notified(self, db: Any, pid: int, channel: str, topic: str) -> None:
        if pid != self._backend_pid:
            self.wake(topic)

    async def _migrate(self) -> None:
        if (encoding := self.db.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
            raise SettingsError(f"store: {self.place} is in {encoding}. Create the database with ENCODING UTF8.")
        await self.db.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        tables = {name for (name,) in await self.db.fetch(_TABLES)}
        versions = await self.db.fetch(schema.VERSION) if "chatspan_schema" in tables else None
        upgrade = schema.upgrade(schema.version_of(versions, tables), shared=True)
        await self.db.execute(";".join([*(_translate(sql)[0] for sql in upgrade), "COMMIT"]))

    async def _write(self, statements: Sequence[Statement]) -> list[Result] | None:
        """Run a transaction that writes, as the module's docstring describes. Gives `None` if the node is fenced."""
        db = self.db
        # These are read before the server renews the lease, so the node never thinks it younger than it is.
        began_monotonic = time.monotonic()
        began_time = time.time()
        begin = _BEGIN.format(expiry=self._expiry, node=self.node, commits=self._commits)
        if await db.execute(begin if self.serving else "BEGIN") == "UPDATE 0":
            # Either the row is gone, or it counts one commit more: the one whose answer was lost.
            stored = await db.fetchval("SELECT commits FROM nodes WHERE id = $1", self.node)
            await db.execute("ROLLBACK")
            results = self._in_doubt if stored == self._commits + 1 else None
        else:
            results = await self._run_all(statements)
            self._in_doubt = results
            topics = (topic for sql, params in statements if sql.startswith("NOTIFY") for topic in params)
            # Within the transaction, NOTIFY would make all nodes wait in one line for the disk.
            notices = "".join("; NOTIFY chatspan, '{}'".format(topic.replace("'", "''")) for topic in topics)
            await db.execute(f"COMMIT{notices}")
            self._renewed_monotonic = began_monotonic
            self._renewed_time = began_time
        self._commits += 1
        self._in_doubt = None
        return results

    async def _run_all(self, statements: Sequence[Statement]) -> list[Result]:
        results: list[Result] = []
        for written, run in groupby(statements, itemgetter(0)):
            sql, gives_rows = _translate(written)
            each = [params for _, params in run]
            if sql.startswith("NOTIFY"):  # `_write` sends these after the commit.
                results += [([], 0)] * len(each)
            elif gives_rows:
                for params in each:
                    rows = list(map(tuple, await self.db.fetch(sql, *params)))
                    results.append((rows, len(rows)))
            elif len(each) == 1:
                status = await self.db.execute(sql, *each[0])  # Such as "UPDATE 3".
                results.append(([], int(status.rpartition(" ")[2])))
            else:
                await self.db.executemany(sql, each)  # One round trip, which tells no counts.
                results += [([], -1)] * len(each)
        return results


def _number(text: str) -> float:
    """A `sum` or an `avg`, as SQLite gives it."""
    return float(text) if "." in text else int(text)


def _has_nul(statements: Sequence[Statement]) -> bool:
    return any(isinstance(value, str) and "\0" in value for _, params in statements for value in params)


def _without_nul(statements: Sequence[Statement]) -> list[Statement]:
    """PostgreSQL's text cannot hold that character. Ids never do, but an error or a name may."""
    return [
        (sql, [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in params])
        for sql, params in statements
    ]


def reason(error: BaseException) -> str:
    """What went wrong, in one line."""
    if isinstance(error, asyncpg.InternalClientError):  # asyncpg raises this for a disconnect between two statements.
        return "the server closed the connection"
    return str(error).partition("\n")[0] or "it does not answer"
