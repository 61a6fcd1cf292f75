import asyncio
import json

import pytest
from click.testing import CliRunner

from chatspan.core import Gateway
from chatspan.core.admin.health import nodes
from chatspan.core.cli import main
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.harness import MemoryChannel
from chatspan.testing.model import Failure, FakeModel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import model_tables, write_config
from support.postgres import PASSWORD, eventually, postgres


@pytest.fixture
def doctor(tmp_path):
    """Its exit code, and each finding as "level part: message fix"."""

    async def doctor(**tables):
        arguments = ["doctor", "--json", "--config", str(write_config(tmp_path, **tables))]
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)
        return result.exit_code, [
            f"{each['level']} {part}: {each['message']} {each.get('fix', '')}"
            for part, findings in json.loads(result.stdout).items()
            for each in findings
        ]

    return doctor


def said(findings, start, *words):
    return any(line.startswith(start) and all(word in line for word in words) for line in findings)


async def test_a_healthy_bot_passes_and_is_left_as_it_was(doctor, tmp_path):
    (tmp_path / "notes.py").write_text("from chatspan.sdk import Plugin\nplugin = Plugin('notes')")
    async with FakeTelegram() as tg, FakeDiscord() as discord, FakeModel() as model:
        await tg.say("waiting")
        channels = {"telegram": tg.channel_settings(), "discord": discord.channel_settings()}
        code, findings = await doctor(channels=channels, plugins={"notes": {"path": "notes.py"}}, **model_tables(model))
        assert tg.updates.pending and {each.method.lower() for each in tg.requests} == {"getme", "getwebhookinfo"}
        assert len(discord.requests) == 2
    parts = {line.partition(":")[0] for line in findings}
    names = ("settings", "plugins.notes", "store", "channels.telegram", "channels.discord", "agents.default")
    assert (code, parts) == (0, {f"ok {name}" for name in names})
    assert not (tmp_path / "chatspan.db").exists()


async def test_it_names_privacy_mode_a_leftover_webhook_and_a_missing_intent(doctor):
    async with FakeTelegram(privacy_mode=True) as tg, FakeDiscord() as discord:
        tg.updates.webhook = "https://old.example/hook"
        discord.sockets.message_content = False
        channels = {
            "telegram": tg.channel_settings(),
            "discord": discord.channel_settings() | {"require_mention": False},
        }
        code, findings = await doctor(channels=channels)
    assert code == 1
    assert said(findings, "warning channels.telegram", "Privacy mode", "/setprivacy")
    assert said(findings, "fault channels.telegram", "webhook", "delete_webhook")
    assert said(findings, "fault channels.discord", "Message Content intent", "developer portal")


async def test_one_broken_part_hides_no_other_and_no_secret_shows(doctor, tmp_path):
    (tmp_path / "chatspan.db").write_text("not a database, but long enough to be read as one")
    (tmp_path / "broken.py").write_text("import no_such_module")
    async with FakeTelegram() as tg, FakeModel(api_key="sk-the-right-one") as model:
        code, findings = await doctor(
            channels={"telegram": tg.channel_settings() | {"token": "1:revoked-token"}, "discord": {}},
            plugins={"broken": {"path": "broken.py"}, "gone": {"path": "gone.py"}},
            providers={"default": {"base_url": model.base_url, "api_key": "sk-a-wrong-one"}},
            agents={"default": {"model": "fake-model"}},
        )
    assert code == 1 and "revoked-token" not in str(findings) and "sk-a-wrong-one" not in str(findings)
    for start, word in (
        ("settings", "channels.discord.token: is missing"),
        ("settings", "no_such_module"),
        ("settings", "gone.py"),
        ("store", "restore a backup"),
        ("channels.telegram", "@BotFather"),
        ("agents.default", "api_key"),
    ):
        assert said(findings, f"fault {start}", word), (word, findings)


async def test_a_wrong_model_name_gets_the_nearest_and_the_fallback_is_tried_too(doctor):
    async with FakeModel(models=["small", "large"]) as model:
        model.script(Failure(404, "No such model."))
        agents = {"default": {"model": "smal", "fallback_model": "large"}}
        code, findings = await doctor(**model_tables(model) | {"agents": agents})
    assert code == 1 and said(findings, "fault agents.default", 'Did you mean "small"?')
    assert said(findings, "ok agents.default", "large answers")


async def test_postgresql_is_reached_with_the_password_of_the_environment(doctor, monkeypatch):
    url = await postgres().new_store()
    code, findings = await doctor(store=url.replace(PASSWORD, "a-wrong-password"))
    assert code == 1 and said(findings, "fault store") and "a-wrong-password" not in str(findings)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    code, findings = await doctor(store=url.replace(f":{PASSWORD}", ""))
    assert code == 0 and said(findings, "ok store", "can be written")


async def test_settings_that_cannot_be_read_are_a_fault(doctor):
    assert await doctor(stroe="x") == (1, ['fault settings: chatspan.toml: stroe: unknown key. Did you mean "store"? '])


@pytest.mark.parametrize(
    ("policy", "exec", "level"),
    [
        ("open", {"owner_only": False, "approval": False}, "fault"),
        ("open", {}, "warning"),
        ("pairing", {"owner_only": False, "approval": False}, "warning"),
        ("pairing", {}, None),
    ],
)
async def test_exec_is_judged_by_who_can_reach_it(doctor, policy, exec, level):
    async with FakeModel() as model:
        tables = model_tables(model, tools=["exec"], exec=exec)
        code, findings = await doctor(channels={"terminal": {"dm_policy": policy}}, **tables)
    assert [line.split()[0] for line in findings if "`exec`" in line] == [level] * bool(level)
    assert code == (level == "fault")


async def test_other_risks_are_warnings(doctor, tmp_path):
    (tmp_path / ".env").touch()
    (tmp_path / ".env").chmod(0o644)
    async with FakeModel() as model:
        tables = model_tables(model, tools=["read_file"], share_workspace=True)
        tables["providers"]["unused"] = {"base_url": "http://models.example/v1", "api_key": "sk-123456"}
        admin = {"token": "0123456789abcdef", "host": "0.0.0.0"}
        code, findings = await doctor(channels={"terminal": {"dm_policy": "open"}}, admin=admin, **tables)
    assert code == 0
    for word in ("read_file", "tokens_per_day", "chmod 600", "unencrypted", "TLS"):
        assert said(findings, "warning risks", word), word


async def test_beside_a_running_gateway_it_names_a_second_poller(doctor, tmp_path):
    async with FakeTelegram() as tg:
        channels = {"telegram": tg.channel_settings()}
        tg.fail("getUpdates", 409, times=1000, description="Conflict: terminated by other getUpdates request")
        async with Gateway(config=write_config(tmp_path, channels=channels)) as gateway, asyncio.timeout(20):
            while not any(node.problems() for node in await nodes(gateway.runtime.store)):
                await asyncio.sleep(0.05)
            code, findings = await doctor(channels=channels)
    assert code == 1 and said(findings, "fault store", "telegram", "poll")
    assert said(findings, "warning store", "no owner")


async def test_an_adapter_whose_check_crashes_is_a_fault_shown_as_text(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from chatspan.sdk import Channel\n"
        "class Odd(Channel):\n"
        "    name = 'odd'\n"
        "    async def receive(self, inbox): ...\n"
        "    async def send(self, to, part): ...\n"
        "    async def check(self): raise OSError('\\x1b[2J[red]')\n"
    )
    arguments = ["doctor", "-c", str(write_config(tmp_path, channels={"odd": {"path": "odd.py"}}))]
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
    assert result.exit_code == 1 and r"OSError: \x1b[2J[red]" in result.output and "Fix: " in result.output


async def test_an_account_that_is_still_connecting_is_no_fault(doctor, tmp_path):
    class Slow(MemoryChannel):
        async def receive(self, inbox):
            await asyncio.Event().wait()

    async with Gateway(channels=[Slow()], store=tmp_path / "chatspan.db") as gateway:

        async def has_reported():
            return [node.state for node in await nodes(gateway.runtime.store)] == ["running"]

        await eventually(has_reported)
        code, findings = await doctor()
    assert code == 0 and said(findings, "warning store", "not connected yet")


async def test_a_gateway_that_is_still_starting_is_no_fault(doctor, tmp_path):
    seen = []

    class Slow(MemoryChannel):
        async def open(self):
            await eventually(lambda: nodes(gateway.runtime.store))
            seen.extend(await doctor())

        async def close(self): ...

    async with (gateway := Gateway(channels=[Slow()], store=tmp_path / "chatspan.db")):
        code, findings = seen
    assert code == 0 and said(findings, "warning store", "is starting")


async def test_a_malformed_url_is_a_fault(doctor):
    code, findings = await doctor(providers={"default": {"base_url": "http://[x/v1", "api_key": "sk-123456"}})
    assert code == 1 and said(findings, "fault", "URL")
