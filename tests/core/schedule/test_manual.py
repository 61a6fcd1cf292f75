"""The examples of docs/scheduling.md."""

import asyncio
import re
import shlex
import tomllib
from pathlib import Path

from click.testing import CliRunner

from chatspan.core.cli import main
from chatspan.sdk import Address
from chatspan.testing.harness import Harness, MemoryChannel
from support.gateway import running, write_config

PAGE = (Path(__file__).parents[3] / "docs/scheduling.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


class NamedTelegram(MemoryChannel):
    name = "telegram"


async def test_the_settings_deliver_a_digest_and_a_heartbeat():
    config = tomllib.loads("\n".join(examples("toml")))
    async with Harness(config=config, channel=NamedTelegram(owners=["42"])) as bot:
        for _ in range(12):
            await bot.advance(7 * 3600)
        assert {to for to, _ in bot.channel.sent} == {Address("telegram", "42")}
        assert {text.split()[0] for text in bot.replies} == {"Sum", "Is"}


async def test_the_commands_work(tmp_path):
    async with running(tmp_path):
        pass
    config = ["--config", str(write_config(tmp_path))]
    for line in examples("sh")[0].splitlines():
        result = await asyncio.to_thread(CliRunner().invoke, main, shlex.split(line)[1:] + config)
        assert result.exit_code == 0 and "water" in result.output, result.output


async def test_the_plugin_repeats_and_reports(capsys):
    exec(examples("python")[0], names := {})
    async with Harness(names["plugin"]) as bot:
        await bot.say("/hourly Stretch")
        await bot.advance(3601)
        assert (bot.replies[1:], capsys.readouterr().out) == (["Stretch"], "ok delivered\n")
