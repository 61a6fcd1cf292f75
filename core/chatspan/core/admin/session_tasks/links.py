"""Identity links: noticing that one was added, changed or removed, and queueing the moves that follow.

The table `links` holds the links as they were last applied, and changes in the same commit that queues the moves.
A move takes whatever its session holds at that moment, so two nodes that notice the same change do no harm.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.base.deadline import within
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.inbound.session import Session
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import InboundEvent

from .moving import MOVE_IN, MOVE_OUT, STAGED, Move, Moves

log = logging.getLogger("chatspan")

FORMER = "@former:"
"""Begins the key under which a link that was taken apart keeps what belongs to no single member."""
_OPEN_CHAT_SECONDS = 5

_ALL = "SELECT member, session_key, chat_key FROM links"
_PUT = """INSERT INTO links (member, session_key, chat_key) VALUES (?, ?, ?)
    ON CONFLICT (member) DO UPDATE SET session_key = excluded.session_key, chat_key = excluded.chat_key"""
_REMOVE = "DELETE FROM links WHERE member = ?"
_IS_APPLIED = f"""SELECT chat_key = ? AND {sessions_table.record_of("?")} IS NULL
    FROM links WHERE member = ? AND session_key = ?"""
_KEYS_WITH_PLUGIN_STATE = "SELECT session_key FROM extensions UNION SELECT session_key FROM injections"


class Link(NamedTuple):
    session_key: str
    chat_key: str
    """The session of the member's direct chat without the link. It is empty if that chat is not theirs alone."""


class Links:
    """A member is written "account:sender", and the session of a link is "@" and its name."""

    def __init__(
        self, store: Store, accounts: Accounts, session_keys: SessionKeys, secrets: Secrets, moves: Moves
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._session_keys = session_keys
        self._secrets = secrets
        self._moves = moves

    async def follow_settings(self, settings: Config) -> list[int]:
        """At a start, or just before a reload takes effect. Gives the ids of the tasks that it has queued.

        A reload must claim those tasks first, so that the moves are in line before any message under the new links.
        """
        return await self._apply(await _stored(self._store), _wanted(settings), ask_platforms=True)

    async def follow_offline(self, settings: Config) -> list[int]:
        """The same for a command, which asks no platform and only adds links.

        A program may give its gateway links that the command's settings lack, so those that are stored stay.
        """
        before = await _stored(self._store)
        return await self._apply(before, _wanted(settings) | _session_of_each(before), ask_platforms=False)

    async def catch_up(self, session: Session, account: Account, event: InboundEvent) -> None:
        """Carry over a member's direct chat that only this event reveals, or that a node with older settings used."""
        member = f"{account.id}:{event.sender.id}"
        chat_key = self._session_keys.of_chat(account, event.chat.id)
        applied = await self._store.query(_IS_APPLIED, chat_key, chat_key, member, session.key)
        if not applied or applied[0][0]:
            return
        commit = self._store.commit().add(_PUT, member, session.key, chat_key)
        moves = _from_chat(member, Link(session.key, chat_key), await _keys_in_use(self._store))
        ids = [_queue_move(self._store, commit, key, move) for key, move in moves]
        await commit.apply()
        await self._moves.await_arrival(session, ids)

    async def _apply(self, before: dict[str, Link], wanted: dict[str, str], *, ask_platforms: bool) -> list[int]:
        if wanted == _session_of_each(before):
            return []
        commit = self._store.commit()
        new = [member for member in wanted if member not in before]
        found = await asyncio.gather(*(self._chat_key(commit, member, ask_platforms) for member in new))
        chat_keys = {member: link.chat_key for member, link in before.items()}
        chat_keys.update(zip(new, found, strict=True))
        after = {member: Link(key, chat_keys[member]) for member, key in wanted.items()}
        for member in before.keys() - after.keys():
            commit.add(_REMOVE, member)
        for member, link in sorted(after.items()):
            if before.get(member) != link:
                commit.add(_PUT, member, *link)
        in_use = await _keys_in_use(self._store)
        ids = _queue(self._store, commit, [*_departures(before, after), *_arrivals(before, after, in_use)])
        await commit.apply()
        return ids

    async def _chat_key(self, commit: Commit, member: str, ask_platform: bool) -> str:
        """On most platforms a direct chat has its sender's id. The others are asked, or else `catch_up` finds it."""
        account_id, _, sender_id = member.partition(":")
        account = self._accounts.get(account_id)
        if account is None:  # the same reload adds it
            return member
        chat_id = account.access.direct_chats.get(sender_id)
        if chat_id is None and account.direct_chats and ask_platform:
            try:
                chat_id = str(await within(_OPEN_CHAT_SECONDS, account.direct_chats.open_direct_chat(sender_id)))
            except Exception as error:
                problem = self._secrets.describe(error)
                log.info("The history of %s joins their link with their next message: %s", member, problem)
            else:
                account.access.add("direct", sender_id, chat_id)
                grant(self._store, commit, account.id, "direct", sender_id, chat_id)
        return self._session_keys.of_chat(account, chat_id or sender_id)


async def live_key(store: Store, key: str) -> str:
    """The session that the messages of this chat join."""
    links = (await _stored(store)).values()
    return next((link.session_key for link in links if _is_in_chat(key, link.chat_key)), key)


async def keys_behind(store: Store, key: str) -> set[str]:
    """The other keys under which something of this session may be stored, because of a present or former link."""
    chats = [link.chat_key for link in (await _stored(store)).values() if link.session_key == key and link.chat_key]
    found = set(chats)
    if chats:
        found.update(each for each in await _keys_in_use(store) if any(_is_in_chat(each, chat) for chat in chats))
    for staging_key in await sessions_table.keys(store, STAGED):
        if staging_key.partition(":")[2] == key:
            found.add(staging_key)
    for former_key in await sessions_table.keys(store, FORMER):
        former_chats = f",{former_key.removeprefix(FORMER)},"
        if any(f",{chat}," in former_chats for chat in (key, *chats)):
            found.add(former_key)
    return found - {key}


def _wanted(settings: Config) -> dict[str, str]:
    return {member: f"@{name}" for member, name in settings.sessions.linked.items()}


def _session_of_each(links: Mapping[str, Link]) -> dict[str, str]:
    return {member: link.session_key for member, link in links.items()}


def _departures(before: Mapping[str, Link], after: Mapping[str, Link]) -> Iterable[tuple[str, Move]]:
    """Whoever leaves a link takes along what is theirs. Nothing that is partly another's goes with them."""
    for key, members in _by_session(before).items():
        former = _former_key(before[member] for member in members)
        going = {}
        for member in members:
            if member not in after:
                going[member] = before[member].chat_key or former
            elif after[member].session_key != key:
                going[member] = after[member].session_key
        if len(going) == len(members):
            # If all go to one session, the link was renamed or had one member, and the rest can go there too.
            destinations = set(going.values())
            rest = destinations.pop() if len(destinations) == 1 else former
            yield key, Move(members, going, rest, rest, former)
        elif going:
            # A summary may hold the words of the one who leaves, and others may join the link later.
            yield key, Move(members, going, former, None, former)


def _arrivals(before: Mapping[str, Link], after: Mapping[str, Link], in_use: set[str]) -> Iterable[tuple[str, Move]]:
    """Whoever joins a link brings their chat along. Members who were linked before get back what they shared."""
    earlier = _by_session(before)
    for key, members in _by_session(after).items():
        if members == earlier.get(key):
            continue
        for member in members:
            yield from _from_chat(member, after[member], in_use)
        if (former := _former_key(after[member] for member in members)) in in_use:
            yield former, Move((), {}, key, key, former)


def _from_chat(member: str, link: Link, in_use: set[str]) -> list[tuple[str, Move]]:
    """A linked session takes in the threads of its chats too."""
    to = link.session_key
    keys = sorted(key for key in in_use if _is_in_chat(key, link.chat_key))
    return [(key, Move((member,), {member: to}, to, to, key)) for key in keys]


def _queue(store: Store, commit: Commit, moves: Iterable[tuple[str, Move]]) -> list[int]:
    """Each session that is to get something waits for it. Those tasks come last, so that none waits in a circle."""
    ids = []
    awaited: dict[str, list[int]] = defaultdict(list)
    for key, move in moves:
        ids.append(_queue_move(store, commit, key, move))
        for destination in move.destinations():
            awaited[destination].append(ids[-1])
    return ids + [add_task(store, commit, key, Task(MOVE_IN, data={"moves": each})) for key, each in awaited.items()]


def _queue_move(store: Store, commit: Commit, key: str, move: Move) -> int:
    return add_task(store, commit, key, Task(MOVE_OUT, data={"move": move}))


def _is_in_chat(key: str, chat_key: str) -> bool:
    return bool(chat_key) and (key == chat_key or key.startswith(f"{chat_key}:"))


def _former_key(links: Iterable[Link]) -> str:
    return FORMER + ",".join(sorted(link.chat_key for link in links))


def _by_session(links: Mapping[str, Link]) -> dict[str, tuple[str, ...]]:
    members: dict[str, tuple[str, ...]] = {}
    for member, link in sorted(links.items()):
        members[link.session_key] = (*members.get(link.session_key, ()), member)
    return members


async def _stored(store: Store) -> dict[str, Link]:
    return {member: Link(*rest) for member, *rest in await store.query(_ALL)}


async def _keys_in_use(store: Store) -> set[str]:
    """Every session of which something is stored.

    They are read in the order in which something moves between the tables, so that none slips through meanwhile.
    """
    keys = await inbox_table.unfinished_sessions(store)
    keys.update(await sessions_table.keys(store))
    keys.update(key for (key,) in await store.query(_KEYS_WITH_PLUGIN_STATE))
    return keys
