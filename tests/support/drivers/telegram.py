from chatspan.bridges.telegram import Telegram
from chatspan.testing.conformance import Driver, Extras
from chatspan.testing.telegram import FakeTelegram

USER, GROUP = 42, -1001


class TelegramDriver(Driver):
    async def start(self):
        self.fake = await self.cleanup.enter_async_context(FakeTelegram())

    def channel(self):
        return Telegram(**self.fake.channel_settings())

    async def say(self, text):
        await self.fake.say(text)

    async def say_in_group(self, text):
        await self.fake.say(f"@{self.fake.username} {text}", chat=GROUP, thread=5)

    async def attach(self, data):
        await self.fake.say("", document=self.fake.file(data))

    async def press(self, message_id, label):
        await self.fake.press(USER, message_id, label)

    async def shown(self):
        return self.fake.texts(USER)

    async def extras(self):
        chat = self.fake.chat(USER)
        menus = self.fake.calls("setMyCommands")
        return Extras(
            draft=chat.draft,
            typing=any(call.status == 200 for call in self.fake.calls("sendChatAction")),
            reactions=[emoji for emojis in chat.reactions.values() for emoji in emojis],
            pinned=list(map(str, chat.pinned)),
            files=[message.file.data for message in self.fake.messages(USER) if message.file],
            threads=list(map(str, self.fake.chat(GROUP).topics)),
            commands=[entry["command"] for call in menus[-1:] for entry in call.params["commands"]],
        )

    async def disconnect(self):
        self.fake.fail("getUpdates", "drop")
        await self.say("this ends the poll that is open")
        await self.fake.until(lambda: not self.fake.updates.pending)

    async def refuse(self, how):
        self.fake.fail("sendMessage", {"busy": 429, "forbidden": 403, "lost": "drop"}[how], retry_after=7)
