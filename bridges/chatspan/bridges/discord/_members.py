"""What a person is in a channel, by Discord's rules for permissions."""

import asyncio
from datetime import UTC, datetime

from discord import Permissions

from chatspan.sdk import Chat, Membership, Rejected

from ._directory import THREAD_TYPES
from ._rest import UNKNOWN_MEMBER, UNKNOWN_USER, Json, Refused, Rest

_ADMINISTRATOR = Permissions.administrator.flag
_MANAGE_CHANNELS = Permissions.manage_channels.flag
_VIEW_CHANNEL = Permissions.view_channel.flag
_MANAGE_MESSAGES = Permissions.manage_messages.flag
_EVERYTHING = -1  # every bit is set


async def look_up(rest: Rest, chat: Chat, user_id: str) -> Membership | None:
    """Fetches everything afresh: only the receiving node has a directory, and it gets no events about members."""
    if not (chat.id.isdecimal() and user_id.isdecimal()):
        raise Rejected(f"{chat.id!r} and {user_id!r} should both be Discord ids; those are numbers")
    if chat.id == user_id:  # a user's id stands for the DM with them
        return Membership()
    channel = await rest.call("GET", f"/channels/{chat.id}")
    if not channel.get("guild_id"):
        is_recipient = any(user["id"] == user_id for user in channel.get("recipients", ()))
        return Membership() if is_recipient else None
    if channel["type"] in THREAD_TYPES:  # a thread has the permissions of its parent
        channel = await rest.call("GET", f"/channels/{channel['parent_id']}")
    path = f"/guilds/{channel['guild_id']}"
    try:
        guild, member = await asyncio.gather(rest.call("GET", path), rest.call("GET", f"{path}/members/{user_id}"))
    except Refused as refusal:
        if refusal.code in (UNKNOWN_MEMBER, UNKNOWN_USER):
            return None
        raise
    permissions = _permissions(guild, channel, member, user_id)
    if not permissions & _VIEW_CHANNEL:
        return None
    return Membership(roles=tuple(member["roles"]), is_admin=bool(permissions & (_MANAGE_CHANNELS | _MANAGE_MESSAGES)))


def _permissions(guild: Json, channel: Json, member: Json, user_id: str) -> int:
    everyone = guild["id"]  # the @everyone role has the server's id
    permissions = 0
    for role in guild["roles"]:
        if role["id"] == everyone or role["id"] in member["roles"]:
            permissions |= int(role["permissions"])
    if user_id == guild["owner_id"] or permissions & _ADMINISTRATOR:
        return _EVERYTHING
    # The channel's overwrites apply in three layers. Within a layer, an allow wins over a deny.
    for layer in ([everyone], member["roles"], [user_id]):
        overwrites = [overwrite for overwrite in channel.get("permission_overwrites") or () if overwrite["id"] in layer]
        for overwrite in overwrites:
            permissions &= ~int(overwrite["deny"])
        for overwrite in overwrites:
            permissions |= int(overwrite["allow"])
    timed_out_until = member.get("communication_disabled_until")
    if timed_out_until and datetime.fromisoformat(timed_out_until) > datetime.now(UTC):
        return permissions & _VIEW_CHANNEL
    return permissions
