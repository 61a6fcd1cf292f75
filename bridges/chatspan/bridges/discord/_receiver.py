"""Logging in, and running the shards and the intake together."""

import asyncio
from copy import copy

import discord
import msgspec

from chatspan.sdk import ChannelFatal, Inbox

from . import _account, _logins
from ._catch_up import CatchUp
from ._directory import Directory
from ._inbound import Reader, snowflake
from ._intake import Cursor, Intake, Position
from ._rest import ME, BadToken, Refused, Rest
from ._settings import DiscordSettings
from ._shard import Login, Shard

_NOT_FINAL = (-1, 1000)  # close codes that discord.py gives up on, though a new start may work


async def receive(inbox: Inbox, settings: DiscordSettings, rest: Rest, directory: Directory, reader: Reader) -> None:
    """Run until cancelled. If Discord wants more shards and the setting leaves it open, start again with those."""
    shards = settings.shards
    while True:
        try:
            await _connect(inbox, settings, rest, directory, reader, shards)
        except BadToken:
            raise ChannelFatal(_account.explain_close(_account.BAD_TOKEN, settings)) from None
        except Refused as error:
            raise ConnectionError(f"{error}. Check `api_url`.") from None
        except discord.ConnectionClosed as closed:
            if closed.code in _NOT_FINAL:
                raise
            if closed.code != _account.TOO_FEW_SHARDS or settings.shards:
                raise ChannelFatal(_account.explain_close(closed.code, settings)) from None
            recommended = (await rest.call("GET", "/gateway/bot"))["shards"]
            if recommended == shards:  # raised, so that the next try comes after a back-off
                raise ConnectionError(f"Discord refuses the {shards} shards that it recommends") from None
            shards = recommended


async def _connect(
    inbox: Inbox, settings: DiscordSettings, rest: Rest, directory: Directory, reader: Reader, shards: int | None
) -> None:
    bot_id = directory.bot_id = (await rest.call("GET", ME))["id"]
    intents = await _account.intents(rest, settings)
    session_terms = f"{intents.value} {settings.gateway_url}"
    cursor = await _load_cursor(inbox, bot_id, session_terms, shards, rest.now())

    shards = len(cursor.shards)
    buckets = 1
    if shards > 1:
        buckets = (await rest.call("GET", "/gateway/bot"))["session_start_limit"]["max_concurrency"]
    counted_until = float((await inbox.recall()).get(_logins.KEY, 0))
    limiter = _logins.LoginLimiter(inbox, rest.now, counted_until, settings.login_interval, shards, buckets)
    login = Login(bot_id, settings.token.get_secret_value(), settings.gateway_url, intents, shards, limiter)

    catch_up = CatchUp(inbox, rest, settings, bot_id)
    intake = Intake(inbox, rest, directory, reader, catch_up, cursor)
    reader.sees_all_content = intents.message_content
    rest.on_outage_change = intake.report_health
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(intake.run(tasks))
            for number, position in enumerate(cursor.shards):
                # The shard reads ahead of what is stored, so it counts in a copy.
                shard = Shard(number, login, rest, intake.frames, copy(position.session))
                tasks.create_task(shard.run())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        rest.on_outage_change = None


async def _load_cursor(inbox: Inbox, bot_id: str, login: str, shards: int | None, now: float) -> Cursor:
    """The stored cursor, without its sessions if they were opened on other terms."""
    stored = await inbox.cursor()
    cursor = msgspec.json.decode(stored, type=Cursor) if stored else None
    if cursor is None or cursor.bot_id != bot_id:
        cursor = Cursor(bot_id, login, [Position(snowflake(now)) for _ in range(shards or 1)])
        await inbox.put(cursor=msgspec.json.encode(cursor).decode())  # from now on, nothing is missed
    count = shards or len(cursor.shards)
    if (login, count) != (cursor.login, len(cursor.shards)):
        # Servers move between shards when their number changes, so each starts from the earliest position.
        seen = min(seen for position in cursor.shards for seen in (position.seen, *position.away.values()))
        cursor = Cursor(bot_id, login, [Position(seen) for _ in range(count)])
    return cursor
