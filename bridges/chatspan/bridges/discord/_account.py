"""What the bot's application allows, and what to tell the operator when it is not enough."""

from contextlib import suppress

import discord

from chatspan.sdk import Finding, NotSent

from ._rest import ME, NETWORK_ERRORS, BadToken, Json, Refused, Rest
from ._settings import DiscordSettings

APPLICATION = "/oauth2/applications/@me"

# The gateway's close codes.
BAD_TOKEN = 4004
BAD_SHARD = 4010
TOO_FEW_SHARDS = 4011
INTENT_REFUSED = 4014

_TOKEN_FIX = "Reset it on the developer portal's Bot page, and set `token` to the new one."
_INTENT_FIX = "Switch on Message Content Intent on the developer portal's Bot page"


async def intents(rest: Rest, settings: DiscordSettings) -> discord.Intents:
    """The events to ask for. Asking for an intent that the portal has not granted ends the connection."""
    content = bool(settings.content_needed_by)
    # Any channel may be admitted later by /allow, so the intent is of use whatever the settings list.
    if not content and settings.message_content is None:
        with suppress(Refused):  # a server that stands in for Discord may lack the route
            content = _content_allowed(await rest.call("GET", APPLICATION))
    return discord.Intents(guilds=True, messages=True, reactions=True, message_content=content)


def explain_close(code: int, settings: DiscordSettings) -> str:
    """What the operator should do about a close code that is final."""
    if code == BAD_TOKEN:
        return f"Discord rejected the token. {_TOKEN_FIX}"
    if code == INTENT_REFUSED:
        if not (setting := settings.content_needed_by):
            return f"Discord refused the Message Content intent. {_INTENT_FIX}, or set `message_content = false`."
        return (
            f"Discord refused the Message Content intent, which `{setting}` needs. "
            f"{_INTENT_FIX}, or set `message_content = false`."
        )
    if code in (BAD_SHARD, TOO_FEW_SHARDS):
        return "Discord does not accept this number of `shards`. Remove the setting."
    return f"Discord closed the connection for good, with code {code}. Check `gateway_url`."


async def check(rest: Rest, settings: DiscordSettings) -> list[Finding]:
    try:
        me = await rest.call("GET", ME)
        application = await rest.call("GET", APPLICATION)
    except BadToken:
        return [Finding("fault", "Discord rejected the token.", _TOKEN_FIX)]
    except (NotSent, Refused, ValueError, *NETWORK_ERRORS) as error:
        return [Finding("fault", f"Discord's API did not answer: {error}", "Check `api_url` and `proxy`.")]
    link = discord.utils.oauth_url(application["id"], permissions=_permissions(settings))
    findings = [Finding("ok", f"Logged in as {me['username']}.", link=link)]
    if not _content_allowed(application):
        if setting := settings.content_needed_by:
            findings.append(Finding("fault", f"`{setting}` needs the Message Content intent.", f"{_INTENT_FIX}."))
        elif settings.message_content is None:
            problem = (
                "Without the Message Content intent, the bot overhears nothing in servers, "
                "and cannot read a mention of its role or a reply with the ping off."
            )
            findings.append(Finding("warning", problem, f"{_INTENT_FIX}, or set `message_content = false`."))
    if application.get("interactions_endpoint_url"):
        problem = "Slash commands and button presses go to the application's Interactions Endpoint URL."
        findings.append(Finding("warning", problem, "Clear it on the portal's General Information page."))
    return findings


def _content_allowed(application: Json) -> bool:
    flags = discord.ApplicationFlags
    granted = flags.gateway_message_content.flag | flags.gateway_message_content_limited.flag  # with a review, or not
    return bool(application.get("flags", 0) & granted)


def _permissions(settings: DiscordSettings) -> discord.Permissions:
    return discord.Permissions(
        view_channel=True,
        send_messages=True,
        send_messages_in_threads=True,
        read_message_history=True,
        attach_files=True,
        embed_links=True,
        add_reactions=True,
        create_public_threads=settings.auto_thread,
    )
