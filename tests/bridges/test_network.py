"""Each network bridge in a gateway, behind the environment's proxy and a private certificate authority."""

import asyncio
from base64 import b64encode
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from chatspan.bridges.discord import Discord
from chatspan.bridges.telegram import Telegram
from chatspan.bridges.webhook import Webhook
from chatspan.sdk import Address, Attachment, NotSent, Part, SettingsError, markdown
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.telegram import FakeTelegram
from support.gateway import running
from support.network import REMOTE, authority, environment
from support.proxy import proxy_to, tls_before
from support.webhook import SECRET, Peer

__all__ = ["authority", "environment"]

PART = Part(text="hello", tree=markdown.literal("hello"), nonce="n1")


@pytest.fixture(params=["telegram", "discord", "webhook"])
async def platform(request, environment, authority):
    """A fake behind TLS at `front`. `bridge(base)` makes an adapter that looks for it at `base`."""
    async with AsyncExitStack() as stack:
        fake = await stack.enter_async_context(
            {"telegram": FakeTelegram, "discord": FakeDiscord, "webhook": Peer}[request.param]()
        )
        seen = bytearray()
        front = await stack.enter_async_context(tls_before(fake.url, authority.server, seen))

        def bridge(base, **settings):
            if request.param == "telegram":
                return Telegram(token=fake.token, api_url=base, **settings)
            if request.param == "webhook":
                return Webhook(secret=SECRET, reply_url=f"{base}/replies", **settings)
            urls = {"api_url": f"{base}/api/v10", "gateway_url": f"{base.replace('http', 'ws')}/gateway"}
            return Discord(token=fake.token, cdn_url=base, **urls, **settings)

        if request.param == "telegram":
            fake.chat(42)
        to = Address(request.param, fake.dm() if request.param == "discord" else "42")
        yield SimpleNamespace(name=request.param, fake=fake, front=front, seen=seen, bridge=bridge, to=to)


async def send(bridge, to):
    await bridge.open()
    try:
        await bridge.send(to, PART)
    finally:
        await bridge.close()


async def test_a_private_ca_is_refused_until_it_is_named(platform, environment, authority):
    environment.setenv("HTTPS_PROXY", "http://127.0.0.1:1")  # loopback must not use it
    with pytest.raises(NotSent, match="SSL_CERT_FILE"):
        await send(platform.bridge(platform.front), platform.to)
    assert not platform.seen
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    await send(platform.bridge(platform.front), platform.to)
    assert b"hello" in platform.seen


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
@pytest.mark.parametrize("source", ["setting", "variable"])
async def test_a_send_goes_through_the_proxy(platform, environment, authority, scheme, source):
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    greetings = []
    proxy_tls = authority.server if scheme == "https" else None
    async with proxy_to(platform.front, scheme, greetings=greetings, tls=proxy_tls) as proxy:
        environment.setenv("HTTPS_PROXY", proxy if source == "variable" else "http://127.0.0.1:1")
        settings = {"proxy": proxy} if source == "setting" else {}
        await send(platform.bridge(f"https://{REMOTE}", **settings), platform.to)
    assert b"hello" in platform.seen and REMOTE.encode() in greetings[0]


async def test_a_malformed_proxy_setting_has_one_message(platform):
    with pytest.raises(SettingsError, match="proxy: should be a URL such as") as raised:
        platform.bridge(platform.front, proxy="me:hunter2@host")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("platform", ["telegram", "discord"], indirect=True)
async def test_receiving_and_downloads_use_the_environments_proxy(platform, environment, authority, tmp_path):
    fake = platform.fake
    if platform.name == "telegram":
        attachment = Attachment("document", fake.file(b"pixels")["file_id"])
    else:
        fake.cdn["1.png"] = b"pixels"
        attachment = Attachment("sticker", "stickers/1.png")
    answered = asyncio.Event()
    downloaded = []

    async def agent(turn):
        downloaded.append(await bridge.download(attachment, 100))
        answered.set()

    environment.setenv("SSL_CERT_FILE", str(authority.file))
    async with proxy_to(platform.front, "http") as proxy:
        environment.setenv("https_proxy", proxy)
        bridge = platform.bridge(f"https://{REMOTE}", owners=[42], typing=False)
        async with running(tmp_path, bridge, agent=agent), asyncio.timeout(30):
            if platform.name == "discord":
                await fake.connected()
            await fake.say("a question")
            await answered.wait()
    assert downloaded == [b"pixels"]
    assert (b"GET /gateway" if platform.name == "discord" else b"getUpdates") in platform.seen


@pytest.mark.parametrize("platform", ["webhook"], indirect=True)
async def test_a_reply_url_is_sent_as_typed(platform, environment, authority):
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    url = platform.front.replace("://", "://me:pass%40word@") + "/a%2Fb?sig=%2Fx%3D~"
    await send(Webhook(secret=SECRET, reply_url=url), platform.to)
    assert platform.seen.startswith(b"POST /a%2Fb?sig=%2Fx%3D~ ")
    assert b64encode(b"me:pass@word") in platform.seen
