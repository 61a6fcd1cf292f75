"""The password of a proxy that the environment names is masked like any secret."""

import base64

import pytest

from chatspan.sdk import Plugin, hooks
from chatspan.testing.harness import Harness

PASSWORD = "quince@4471"
IN_URL = "quince%404471"
IN_HEADER = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()


async def echo(turn):
    """With no model to call, the gateway makes no request at all."""
    return turn.prompt


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("HTTPS_PROXY", "http://"), ("HTTP_PROXY", ""), ("ALL_PROXY", "socks5://"), ("https_proxy", "http://")],
)
async def test_a_proxys_password_reaches_no_log(variable, scheme, monkeypatch, caplog):
    url = f"{scheme}alice:{IN_URL}@proxy.invalid:3128"
    monkeypatch.setenv(variable, url)
    plugin = Plugin("fetcher")

    @plugin.on(hooks.message_received)
    async def fail(event, ctx):
        raise OSError(f"{url} refused {PASSWORD} with Proxy-Authorization: Basic {IN_HEADER}")

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hello") == ["hello"]
    assert f"{scheme}alice:***@proxy.invalid:3128 refused *** with Proxy-Authorization: Basic ***" in caplog.text
    assert [form for form in (PASSWORD, IN_URL, IN_HEADER) if form in caplog.text] == []
