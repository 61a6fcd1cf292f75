"""Who asks to be admitted, and who has been."""

import time
from typing import Literal

import msgspec

from chatspan.core.accounts.access import grant
from chatspan.core.store import Commit, Store

from . import MAX_LIMIT, Done, Limit, NotFound
from .health import apply_to_grants

_ADMITTING = "kind IN ('owner', 'sender', 'chat')"
_REQUESTS = """SELECT code, account_id, sender_id, sender_name, expires_at FROM pairing
    WHERE expires_at > ? ORDER BY expires_at DESC"""
_GRANTS = f"SELECT account_id, kind, subject FROM grants WHERE {_ADMITTING} ORDER BY 1, 2, 3 LIMIT ?"
_HOLDERS = f"SELECT DISTINCT account_id, subject FROM grants WHERE {_ADMITTING} AND subject IN (?, ?)"
_REVOKE = "DELETE FROM grants WHERE account_id = ? AND kind IN ('owner', 'sender', 'chat', 'direct') AND subject = ?"
_REVOKE_ONE = "DELETE FROM grants WHERE account_id = ? AND subject = ? AND kind = ?"
_KINDS_HELD = f"SELECT kind FROM grants WHERE account_id = ? AND subject = ? AND {_ADMITTING}"
_END_REQUEST = "DELETE FROM pairing WHERE code = ?"


class Request(msgspec.Struct):
    code: str
    account_id: str
    sender_id: str
    sender_name: str | None
    expires_at: float


class Grant(msgspec.Struct):
    account_id: str
    kind: str
    id: str


class Pairings(msgspec.Struct):
    requests: list[Request]
    grants: list[Grant]
    """Made by pairing, by an owner's code or by /allow. What the settings admit is not among them."""


async def listing(store: Store, limit: Limit = MAX_LIMIT) -> Pairings:
    requests = await store.query(_REQUESTS, time.time())
    grants = await store.query(_GRANTS, limit)
    return Pairings([Request(*row) for row in requests], [Grant(*row) for row in grants])


async def approve(store: Store, code: str) -> Done:
    request = await _request(store, code)
    if request is None:
        raise NotFound(
            f"No request has the code {code}. A code works once, for an hour; `chatspan pairing list` shows them."
        )
    commit = store.commit().add(_END_REQUEST, request.code)
    grant(store, commit, request.account_id, "sender", request.sender_id)
    return await _apply(store, commit, f"Paired {request.account_id}:{request.sender_id}.")


async def revoke(
    store: Store, id: str, account: str | None = None, kind: Literal["owner", "sender", "chat"] | None = None
) -> Done:
    """`id` is a sender's or a chat's, bare or as "account:id", or the code of a request to turn down.

    One id may be admitted in several ways, and loses them all. `account`, a bare `id` and `kind` name just one.
    """
    if kind:
        return await _revoke_one(store, account, id, kind)
    id = id.strip()
    if request := await _request(store, id):
        await store.write(_END_REQUEST, request.code)
        return Done(f"Turned down {request.account_id}:{request.sender_id}.")
    rows = await store.query(_HOLDERS, id, id.partition(":")[2])
    found = sorted(row for row in rows if account in (None, row[0]) and id in (row[1], ":".join(row)))
    if not found:
        raise NotFound(f"{id} is not paired. Whoever the settings admit is removed there.")
    if len(found) > 1:
        raise ValueError(f"Name one of these: {', '.join(map(':'.join, found))}.")
    commit = store.commit().add(_REVOKE, *found[0])
    return await _apply(store, commit, f"Revoked {':'.join(found[0])}. Whatever the settings admit still holds.")


async def _revoke_one(store: Store, account: str | None, id: str, kind: str) -> Done:
    if not account:
        raise ValueError("With a `kind`, name the `account` too.")
    held = {each for (each,) in await store.query(_KINDS_HELD, account, id)}
    if kind not in held:
        raise NotFound(f"{account}:{id} is not admitted as {kind}. Whoever the settings admit is removed there.")
    others = sorted(held - {kind})
    if others:
        commit = store.commit().add(_REVOKE_ONE, account, id, kind)
        rest = f"It is still admitted as {' and '.join(others)}."
    else:
        commit = store.commit().add(_REVOKE, account, id)  # which also forgets their direct chat
        rest = "Whatever the settings admit still holds."
    return await _apply(store, commit, f"Revoked {account}:{id} as {kind}. {rest}")


async def _apply(store: Store, commit: Commit, message: str) -> Done:
    if await apply_to_grants(store, commit):
        return Done(message)
    return Done(f"{message} It is stored, but a gateway has not confirmed it yet: see `chatspan status`.")


async def _request(store: Store, code: str) -> Request | None:
    code = code.strip(" `\r\n").upper()  # as it is copied from a chat
    return next((Request(*row) for row in await store.query(_REQUESTS, time.time()) if row[0] == code), None)
