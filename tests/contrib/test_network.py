"""The model client and MCP over HTTP follow the same proxy and trust rules as the bridges."""

import socket
import subprocess
import sys
from pathlib import Path

import support
from chatspan.contrib.mcp import source as mcp
from chatspan.testing.harness import Harness
from chatspan.testing.model import FakeModel, ToolUse
from support.network import REMOTE, authority, environment
from support.proxy import proxy_to, tls_before

__all__ = ["authority", "environment"]


async def test_a_model_is_reached_through_the_environments_proxy_under_a_private_ca(authority, environment):
    async with FakeModel() as model, tls_before(model.base_url, authority.server) as secure:
        async with proxy_to(secure, "http") as proxy:
            environment.setenv("HTTPS_PROXY", proxy)
            environment.setenv("SSL_CERT_FILE", str(authority.file))
            async with Harness(config={"providers": {"default": {"base_url": f"https://{REMOTE}/v1"}}}) as bot:
                assert await bot.say("hello") == ["hello"]
        assert len(model.requests) == 1


async def test_an_mcp_server_is_reached_under_a_private_ca_and_loopback_skips_the_proxy(authority, environment):
    environment.setattr(mcp, "START_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, Path(support.__file__).with_name("mcp_server.py"), str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        greetings = []
        async with tls_before(url, authority.server) as secure, proxy_to(secure, "http", greetings=greetings) as proxy:
            environment.setenv("HTTPS_PROXY", proxy)
            environment.setenv("SSL_CERT_FILE", str(authority.file))
            async with Harness(config={"mcp": {"calc": {"url": f"{secure}/mcp"}}}) as bot:
                bot.model.script(ToolUse("calc__add", {"a": 1, "b": 2}), "Done.")
                await bot.say("add", "owner")
                assert bot.model.requests[-1]["messages"][-1]["content"] == "3"
        assert greetings == []
    finally:
        process.kill()
        process.wait()
