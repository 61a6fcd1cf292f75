"""What the peer bots share: where the fakes are, and one streamed model call."""

import json
import os
import socket

SETTINGS = json.loads(os.environ["BENCHMARK"])
MODEL_URL = SETTINGS["model_url"] + "/chat/completions"

_resolve = socket.getaddrinfo


def _loopback_only(host, *rest, **options):
    """Some peers look for updates or download a tokenizer."""
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise socket.gaierror(f"the benchmark stays on loopback, so {host} is not looked up")
    return _resolve(host, *rest, **options)


socket.getaddrinfo = _loopback_only


def request(text):
    messages = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": text}]
    return {"model": "fake-model", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}


def text_in(line):
    if not line.startswith("data: {"):
        return ""
    choices = json.loads(line[6:])["choices"]
    return (choices and choices[0]["delta"].get("content")) or ""


def model_session():
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def ask(session, text):
    async with session.post(MODEL_URL, json=request(text)) as response:
        return "".join([text_in(line.decode()) async for line in response.content])


def point_discord_at_the_fake():
    import discord
    import yarl

    discord.http.Route.BASE = SETTINGS["api_url"]
    discord.gateway.DiscordWebSocket.DEFAULT_GATEWAY = yarl.URL(SETTINGS["gateway_url"])
