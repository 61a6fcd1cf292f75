from chatspan.bridges.discord import Discord
from chatspan.testing.conformance import Driver, Extras
from chatspan.testing.discord import FakeDiscord

USER, GROUP = 42, 500


class DiscordDriver(Driver):
    async def start(self):
        self.fake = await self.cleanup.enter_async_context(FakeDiscord())

    def channel(self):
        self.fake.disconnect(resume=False)  # so that `ready` does not see the last run's socket
        return Discord(**self.fake.channel_settings())

    async def ready(self):
        await self.fake.connected()

    async def say(self, text):
        await self.fake.say(text)

    async def say_in_group(self, text):
        await self.fake.say(text, chat=GROUP, mention=True)

    async def attach(self, data):
        await self.fake.say("", files={"file.bin": data})

    async def press(self, message_id, label):
        await self.fake.press(USER, message_id, label)

    async def shown(self):
        return self.fake.texts(USER)

    async def extras(self):
        chat = self.fake.chat(USER)
        return Extras(
            typing=any(call.status == 204 for call in self.fake.calls("typing")),
            reactions=[emoji for _, emoji in chat.reactions],
            pinned=chat.pinned,
            files=[data for message in self.fake.messages(USER) for data in message.files.values()],
            threads=[id for id, c in self.fake.api.channels.items() if c.wire.get("parent_id") == str(GROUP)],
            commands=[command["name"] for command in self.fake.api.slash_commands],
        )

    async def disconnect(self):
        self.fake.disconnect()

    async def refuse(self, how):
        self.fake.fail("send", {"busy": 429, "forbidden": 403, "lost": "drop"}[how], retry_after=7)
