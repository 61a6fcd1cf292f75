"""The two fakes behind one face: users who write, faults to inject, and what the chats show."""

from collections import Counter, defaultdict
from functools import partial

from chatspan.testing.discord import FakeDiscord
from chatspan.testing.telegram import FakeTelegram

from .script import KINDS

_OPEN = {
    "dm_policy": "open",
    "group_policy": "open",
    "owners": ["1"],
    "require_mention": False,
    "messages_per_minute": 0,
    "rate_limit": False,
}


class Platform:
    """Every third chat is a group of two people."""

    def __init__(self, random, chats):
        self.random, self.chats = random, range(chats)
        self.written = defaultdict(list)
        self.faults = Counter()
        self.in_doubt = {}
        """Why the gateway could not know that a message had arrived, by chat and message id."""
        self.stormy = True

    async def write(self, chat=None, kind=None):
        chat = self.random.choice(self.chats) if chat is None else chat
        kind = kind or self.random.choices(list(KINDS), KINDS.values())[0]
        tag = f"{self.name[0]}{chat}-{len(self.written[chat])}-{kind}"
        self.written[chat].append(tag)
        if chat % 3:
            await self.fake.say(tag, user=self.id_of(chat))
        else:
            await self.fake.say(tag, user=self.random.choice((5, 6)), chat=self.id_of(chat))

    def messages(self, chat):
        return self.fake.messages(self.id_of(chat))

    def kill_on_send(self, kill):
        """The next send arrives, and the gateway dies before it hears so."""
        self.fake.fail(self.send, "hang", when=lambda _: kill())

    def killed(self):
        pass

    def spoil(self, call, fault, **options):
        def strike(request):
            if self.stormy:
                self.faults[f"{call}: {fault}"] += 1
                self.spoilt(call, fault, request)
            return self.stormy

        self.fake.fail(call, fault, when=strike, **options)

    def spoilt(self, call, fault, request):
        pass


class Telegram(Platform):
    name, send = "telegram", "sendMessage"

    def __init__(self, random, chats):
        super().__init__(random, chats)
        self.fake = FakeTelegram()

    def id_of(self, chat):
        return 1000 + chat if chat % 3 else -1000 - chat

    def settings(self):
        return self.fake.channel_settings() | _OPEN | {"poll_seconds": 1, "timeout_seconds": 5}

    async def ready(self):
        await self.fake.until(lambda: self.fake.calls("getUpdates"), 60)

    def troubles(self):
        sends = [(call, fault) for call in (self.send, "editMessageText") for fault in (429, 502, "drop")]
        others = [(self.send, "hang"), ("getUpdates", 502), ("getUpdates", "drop"), ("getUpdates", "stall")]
        return [partial(self.spoil, *each) for each in sends + others]

    def spoilt(self, call, fault, params):
        if call == self.send and fault in ("drop", "hang"):
            chat_id = int(params["chat_id"])
            self.in_doubt[chat_id, str(self.fake.chat(chat_id).last_id + 1)] = "its answer was withheld"

    def killed(self):
        """A chat has one send in flight at most, so only its last message can lack a receipt."""
        for chat in self.chats:
            if shown := self.fake.chat(self.id_of(chat)).shown:
                self.in_doubt.setdefault((self.id_of(chat), str(max(shown))), "in flight at a kill")


class Discord(Platform):
    name, send = "discord", "send"

    def __init__(self, random, chats):
        super().__init__(random, chats)
        self.fake = FakeDiscord()

    def id_of(self, chat):
        return 1000 + chat

    def settings(self):
        return self.fake.channel_settings() | _OPEN | {"login_interval": 0}

    async def ready(self):
        await self.fake.until(lambda: self.fake.sockets.connected, 60)

    def troubles(self):
        calls = [(call, fault) for call in (self.send, "edit") for fault in (429, 502, "drop")]
        spoilers = [partial(self.spoil, *each, retry_after=0.2) for each in [*calls, ("history", 502)]]
        return [*spoilers, partial(self._disconnect, True), partial(self._disconnect, False)]

    def _disconnect(self, resume):
        self.faults[f"socket dropped, {'with' if resume else 'without'} resume"] += 1
        self.fake.disconnect(resume=resume)
