import discord
import uvloop
from common import SETTINGS, ask, model_session, point_discord_at_the_fake


async def main():
    point_discord_at_the_fake()
    client, model = (discord.Client(intents=discord.Intents.default(), guild_ready_timeout=0.05), model_session())

    @client.event
    async def on_message(message):
        if not message.author.bot:
            await message.channel.send(await ask(model, message.content))

    await client.start(SETTINGS["token"])


uvloop.run(main())
