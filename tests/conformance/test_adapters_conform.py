from support import drivers


async def test_discord(conformance):
    await conformance(drivers.DiscordDriver())


async def test_irc(conformance, tmp_path):
    await conformance(drivers.IrcDriver(tmp_path))


async def test_telegram(conformance):
    await conformance(drivers.TelegramDriver())


async def test_terminal(conformance, monkeypatch):
    await conformance(drivers.TerminalDriver(monkeypatch))


async def test_webhook(conformance):
    await conformance(drivers.WebhookDriver())
