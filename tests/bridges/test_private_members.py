"""The private members of discord.py and python-telegram-bot that the bridges rely on. An upgrade may break them."""

import ast
import asyncio
import json
import logging
import warnings
import zlib
from pathlib import Path

import discord.gateway
import pytest
import telegram
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from chatspan import bridges
from chatspan.bridges.discord._socket import GatewaySocket
from chatspan.bridges.telegram import Telegram
from chatspan.sdk import Address, Part, markdown, net
from chatspan.testing.telegram import FakeTelegram

PRIVATE = {
    "discord/_socket.py": {"_ActiveDecompressionContext", "_discord_parsers", "_max_heartbeat_timeout"},
    "telegram/_api.py": {"_LOGGER", "_do_post"},
}


def private_names(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names.add(getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", None) or "")
    return {name for name in names if name.startswith("_") and not name.startswith("__") and name != "_"}


def test_no_other_private_member_is_used():
    discord_files = [discord.gateway.__file__, discord.utils.__file__]
    telegram_files = [Path(telegram.__file__).with_name("_bot.py"), *Path(*telegram.request.__path__).glob("*.py")]
    root = Path(bridges.__file__).parent
    found = {}
    for name, files in (("discord", discord_files), ("telegram", telegram_files)):
        theirs = set().union(*(private_names(Path(file)) for file in files))
        for path in (root / name).glob("*.py"):
            if shared := reachable_private_names(path) & theirs:
                found[f"{name}/{path.name}"] = shared
    assert found == PRIVATE


def reachable_private_names(path):
    """Those that could be a library's: on another object than `self`, or within a subclass of a library's class."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef) and {"Bot", "BaseRequest", "DiscordWebSocket"} & {
            *map(ast.unparse, node.bases)
        }:
            names |= {getattr(inner, "attr", None) or getattr(inner, "id", None) for inner in ast.walk(node)}
    return names


def compressor(kind):
    if kind == "zlib-stream":
        stream = zlib.compressobj()
        return lambda data: stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH)
    assert kind == "zstd-stream"
    try:
        from compression import zstd
    except ImportError:
        import zstandard

        stream = zstandard.ZstdCompressor().compressobj()
        return lambda data: stream.compress(data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    stream = zstd.ZstdCompressor()
    return lambda data: stream.compress(data, stream.FLUSH_BLOCK)


async def test_discord_py_unpacks_what_was_asked_for_and_hands_over_raw_events():
    """`_ActiveDecompressionContext` and `_discord_parsers`."""

    async def gateway(request):
        compress = compressor(request.query["compress"])
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        hello = {"op": 10, "d": {"heartbeat_interval": 40_000}}
        events = [{"op": 0, "s": seq, "t": name, "d": {"id": name}} for seq, name in ((1, "OTHER"), (2, "WANTED"))]
        for message in (hello, *events):
            await socket.send_bytes(compress(json.dumps(message).encode()))
        async for _ in socket:
            pass
        return socket

    async with RawTestServer(gateway) as server, net.session() as http:
        socket = await GatewaySocket.connect(http, str(server.make_url("/")), "token", ["WANTED"])
        await socket.wait_for_hello(60)
        assert [await socket.read_event(), await socket.read_event()] == [None, ("WANTED", {"id": "WANTED"})]
        await socket.close()


async def test_discord_py_gives_up_on_a_gateway_that_never_greets():
    """`_max_heartbeat_timeout`."""

    async def gateway(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for _ in socket:
            pass
        return socket

    async with RawTestServer(gateway) as server, net.session() as http, asyncio.timeout(30):
        socket = await GatewaySocket.connect(http, str(server.make_url("/")), "token", [])
        with pytest.raises(discord.gateway.ReconnectWebSocket):
            await socket.wait_for_hello(0.01)


async def test_python_telegram_bot_sends_a_dict_with_no_warning_and_no_debug_line(caplog):
    """`_do_post` and `_LOGGER`."""
    caplog.set_level(logging.DEBUG, "telegram.Bot")
    async with FakeTelegram() as fake:
        fake.chat(42)
        bridge = Telegram(**fake.channel_settings())
        await bridge.open()
        with warnings.catch_warnings():
            warnings.simplefilter("error", telegram.warnings.PTBUserWarning)
            await bridge.send(Address("telegram", "42"), Part(text="hello", tree=markdown.literal("hello")))
        await bridge.close()
    assert fake.texts(42) == ["hello"]
    assert not [record for record in caplog.records if record.name.startswith("telegram")]
