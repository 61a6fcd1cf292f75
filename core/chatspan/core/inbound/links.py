"""Identity links: noticing that one was added, changed or removed, and queueing the moves that follow.

The table `links` holds the links as they were last applied, and changes in the same commit that queues the moves.
A move takes whatever its session holds at that moment, so two nodes that notice the same change do no harm.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from chatspan.core.accounts.access import grant
from chatspan.core.base.deadline import within
from chatspan.core.store import Commit, Store
from chatspan.sdk import InboundEvent

from .item import Task, add_task
from .moving import MOVE_IN, MOVE_OUT, STAGED, Move, await_arrival

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.app.setup import Setup

    from .session import Session

log = logging.getLogger("chatspan")

FORMER = "@former:"
"""Begins the key under which a link that was taken apart keeps what belongs to no single member."""
_OPEN_CHAT_SECONDS = 5

_ALL = "SELECT member, session_key, chat_key FROM links"
_PUT = """INSERT INTO links (member, session_key, chat_key) VALUES (?, ?, ?)
    ON CONFLICT (member) DO UPDATE SET session_key = excluded.session_key, chat_key = excluded.chat_key"""
_REMOVE = "DELETE FROM links WHERE member = ?"
_IS_APPLIED = """SELECT chat_key = ? AND NOT EXISTS (SELECT 1 FROM sessions WHERE sessions.session_key = ?)
    FROM links WHERE member = ? AND session_key = ?"""
_KEYS_IN_USE = """SELECT session_key FROM sessions UNION SELECT session_key FROM extensions
    UNION SELECT session_key FROM injections UNION SELECT session_key FROM inbox WHERE state <> 'done'"""


class Link(NamedTuple):
    session_key: str
    chat_key: str
    """The session of the member's direct chat without the link. It is empty if that chat is not theirs alone."""


async def follow_settings(runtime: "Runtime", setup: "Setup") -> list[int]:
    """At a start, or just before a reload takes effect. Gives the ids of the tasks that it has queued."""
    store = runtime.store
    before = await _stored(store)
    wanted = {member: f"@{name}" for member, name in setup.links.items()}
    if runtime.one_shot:  # a program may give its gateway links that the command's settings lack
        wanted |= {member: link.session_key for member, link in before.items()}
    if wanted == {member: link.session_key for member, link in before.items()}:
        return []

    commit = store.commit()
    new = [member for member in wanted if member not in before]
    chat_keys = {member: link.chat_key for member, link in before.items()}
    chat_keys.update(zip(new, await asyncio.gather(*(_chat_key(runtime, commit, each) for each in new)), strict=True))
    after = {member: Link(key, chat_keys[member]) for member, key in wanted.items()}
    for member in before.keys() - after.keys():
        commit.add(_REMOVE, member)
    for member, link in sorted(after.items()):
        if before.get(member) != link:
            commit.add(_PUT, member, *link)
    in_use = await _keys_in_use(store)
    ids = _queue(store, commit, [*_departures(before, after), *_arrivals(before, after, in_use)])
    await commit.apply()
    if setup is not runtime.setup:
        await runtime.placement.claim_inbox()  # so that the moves are in line before any message under the new links
    return ids


async def catch_up(session: "Session", account: "Account", event: InboundEvent) -> None:
    """Carry over a member's direct chat that only this event reveals, or that a node with older settings has used."""
    store, member = session.runtime.store, f"{account.id}:{event.sender.id}"
    chat_key = _key_of(account, event.chat.id)
    applied = await store.query(_IS_APPLIED, chat_key, chat_key, member, session.key)
    if not applied or applied[0][0]:
        return
    commit = store.commit().add(_PUT, member, session.key, chat_key)
    moves = _from_chat(member, Link(session.key, chat_key), await _keys_in_use(store))
    ids = [_queue_move(store, commit, key, move) for key, move in moves]
    await commit.apply()
    await await_arrival(session, ids)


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
    aside = "SELECT session_key FROM sessions WHERE session_key LIKE ? OR session_key LIKE ?"
    for (each,) in await store.query(aside, f"{FORMER}%", f"{STAGED}%"):
        if each.startswith(STAGED):
            belongs = each.partition(":")[2] == key
        else:
            belongs = any(f",{chat}," in f",{each.removeprefix(FORMER)}," for chat in (key, *chats))
        if belongs:
            found.add(each)
    return found - {key}


def _departures(before: Mapping[str, Link], after: Mapping[str, Link]) -> Iterable[tuple[str, Move]]:
    """Whoever leaves a link takes along what is theirs. Nothing that is partly another's goes with them."""
    for key, members in _by_session(before).items():
        former = _former_key(before[member] for member in members)
        going = {
            member: after[member].session_key if member in after else before[member].chat_key or former
            for member in members
            if member not in after or after[member].session_key != key
        }
        if len(going) == len(members):
            places = set(going.values())
            rest = places.pop() if len(places) == 1 else former  # one place: it was renamed, or had one member
            yield key, Move(members, going, rest, rest, former)
        elif going:
            # A summary may hold the words of the one who leaves, and others may join the link later.
            yield key, Move(members, going, former, None, former)


def _arrivals(before: Mapping[str, Link], after: Mapping[str, Link], in_use: set[str]) -> Iterable[tuple[str, Move]]:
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


async def _chat_key(runtime: "Runtime", commit: Commit, member: str) -> str:
    """On most platforms a direct chat has its sender's id. The others are asked, or else `catch_up` finds it."""
    account_id, _, sender_id = member.partition(":")
    account = runtime.accounts.get(account_id)
    if account is None:  # the same reload adds it
        return member
    chat_id = account.access.direct_chats.get(sender_id)
    if chat_id is None and account.direct_chats and not runtime.one_shot:
        try:
            chat_id = str(await within(_OPEN_CHAT_SECONDS, account.direct_chats.open_direct_chat(sender_id)))
        except Exception as error:
            problem = runtime.secrets.describe(error)
            log.info("The history of %s joins their link with their next message: %s", member, problem)
        else:
            account.access.add("direct", sender_id, chat_id)
            grant(runtime.store, commit, account.id, "direct", sender_id, chat_id)
    return _key_of(account, chat_id or sender_id)


def _key_of(account: "Account", chat_id: str) -> str:
    from .inbox import session_key

    return session_key(account.id, account.access.first_id.get(chat_id, chat_id))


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
    return {key for (key,) in await store.query(_KEYS_IN_USE)}
