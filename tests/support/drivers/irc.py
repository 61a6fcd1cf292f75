from chatspan.testing.conformance import Driver, NotApplicable
from support import irc


class IrcDriver(Driver):
    redelivers = False

    def __init__(self, folder):
        self.folder = folder

    async def start(self):
        self.port = await self.cleanup.enter_async_context(irc.ngircd(self.folder))
        self.user = await self.cleanup.enter_async_context(irc.user(self.port))

    def channel(self):
        return irc.bot(self.port)

    async def ready(self):
        await self.user.wait_for_bot()

    async def say(self, text):
        await self.user.ask(f"PRIVMSG bot :{text}")

    async def say_in_group(self, text):
        await self.user.ask(f"PRIVMSG #room :bot: {text}")

    async def shown(self):
        await self.user.ask("")
        return self.user.heard

    async def disconnect(self):
        await self.user.ask("OPER op op\r\nKILL bot :a test")

    async def refuse(self, how):
        if how != "forbidden":
            raise NotApplicable("an IRC server delays a client rather than refusing it")
        await self.user.ask("MODE ada +b")
