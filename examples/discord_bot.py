"""A Discord bot around your own agent. Run it with DISCORD_BOT_TOKEN set.

On the first start it prints a code. Send that to the bot to become its owner.
"""

import os

from chatspan.bridges.discord import Discord, DiscordChat
from chatspan.core import Gateway
from chatspan.sdk import Turn


async def agent(turn: Turn) -> str:
    place = DiscordChat.of(turn.ctx.chat)
    where = place.guild_name if place and place.guild_name else "a DM"
    return f"In {where}, you said: {turn.prompt}"


if __name__ == "__main__":
    discord = Discord(
        token=os.environ.get("DISCORD_BOT_TOKEN", ""),
        api_url=os.environ.get("DISCORD_API_URL", "https://discord.com/api/v10"),
        gateway_url=os.environ.get("DISCORD_GATEWAY_URL", "wss://gateway.discord.gg"),
    )
    Gateway(agent=agent, channels=[discord]).run()
