"""The schedule's part in erasing a session for good."""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Commit, Row, Store
from chatspan.core.store import sessions as sessions_table

from . import reports, subagents
from .job_table import JobTable

_REPORTS_AFTER = "SELECT run_id, report FROM job_reports WHERE run_id > ? ORDER BY run_id LIMIT 200"


class _Requester(msgspec.Struct):
    session_key: str | None = None


class _Job(msgspec.Struct):
    id: str = ""


class _Entry(msgspec.Struct):
    job: _Job = msgspec.field(default_factory=_Job)
    requester: _Requester | None = None


class _Report(msgspec.Struct):
    """Only what says whose report it is, so that one whose other fields cannot be read is erased as well."""

    entry: _Entry


class ScheduleEraser:
    """A job that was made in a session holds its words, and would bring them back at its next run."""

    def __init__(self, store: Store, table: JobTable) -> None:
        self._store = store
        self._table = table

    async def __call__(self, keys: set[str], commit: Commit) -> set[str]:
        """Remove these sessions' jobs and job reports. Return the sessions of those jobs and of their subagents."""
        more = await self._erase_jobs(keys, commit)
        more |= await self._erase_reports(keys, commit)
        more |= await self._sessions_of_past_jobs(keys)
        for key in keys:
            more.update(await subagents.descendants(self._store, key))
        return more

    async def _erase_jobs(self, keys: set[str], commit: Commit) -> set[str]:
        sessions = set()
        for entry in await self._table.entries(None):
            if entry.requester and entry.requester.session_key in keys:
                if entry.kind == "cron":
                    sessions.add(entry.session_key)
                # Without its words, since `cron_changed` is told by way of the store.
                self._table.drop(commit, entry.changed(name="", prompt=None, message=None))
        return sessions

    async def _sessions_of_past_jobs(self, keys: set[str]) -> set[str]:
        """A one-time job's row goes once it has run, while its session stays for a time."""
        sessions = set()
        for key in await sessions_table.keys(self._store, "@cron:"):
            with suppress(*MALFORMED):
                if (record := await sessions_table.load(self._store, key)) and record.made_in in keys:
                    sessions.add(key)
        return sessions

    async def _erase_reports(self, keys: set[str], commit: Commit) -> set[str]:
        sessions = set()
        async for run_id, stored in self._all_reports():
            try:
                entry = msgspec.json.decode(stored, type=_Report).entry
            except MALFORMED:
                continue  # it must not keep the others from being erased
            if entry.requester and entry.requester.session_key in keys:
                sessions.add(f"@cron:{entry.job.id}")
                commit.add(reports.DELETE, run_id)
        return sessions

    async def _all_reports(self) -> AsyncIterator[Row]:
        """A page at a time, so that chats get their turn at the store in between."""
        last_id = 0
        while rows := await self._store.query(_REPORTS_AFTER, last_id):
            last_id = rows[-1][0]
            for row in rows:
                yield row
