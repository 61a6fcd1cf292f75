"""nanobot's own gateway. It has no settings for a platform's address or for typing, so those are patched."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from common import SETTINGS, point_discord_at_the_fake
from nanobot.utils import token_encoding

# Its tokenizer needs a download. This one costs next to nothing, which is in its favour.
token_encoding._encoding = tokenizer = SimpleNamespace()
tokenizer.encode = tokenizer.encode_ordinary = lambda text, **options: range(len(text) // 4)

channel = {"enabled": True, "token": SETTINGS["token"], "allowFrom": ["*"], "streaming": False}
if SETTINGS["platform"] == "telegram":
    from nanobot.channels.telegram import runtime

    builder = runtime.Application.builder
    runtime.Application.builder = lambda: builder().base_url(SETTINGS["api_url"] + "/bot")
    runtime.TelegramChannel._start_typing = lambda *arguments: None
    runtime.TelegramChannel._add_reaction = runtime.TelegramChannel._remove_reaction = mock.AsyncMock()
else:
    import discord
    from nanobot.channels.discord import runtime

    point_discord_at_the_fake()
    runtime.DiscordChannel._start_typing = runtime.DiscordChannel._clear_reactions = mock.AsyncMock()
    discord.Message.add_reaction = mock.AsyncMock()

config = {
    "agents": {"defaults": {"model": "fake-model", "provider": "custom", "workspace": str(Path("work").absolute())}},
    "providers": {"custom": {"apiKey": "unused", "apiBase": SETTINGS["model_url"]}},
    "channels": {SETTINGS["platform"]: channel, "websocket": {"enabled": False}},
    "gateway": {"port": SETTINGS["free_port"], "heartbeat": {"enabled": False}},
}
Path("config.json").write_text(json.dumps(config))

from nanobot.cli.commands import app  # noqa: E402

app(["gateway", "--foreground", "--config", "config.json"])
