import asyncio
import json
import random
import subprocess
import tarfile
import tomllib

import pytest

from chatspan.core import Gateway
from chatspan.testing.harness import MemoryChannel
from support.gateway import rows
from support.programs import require

GREETER = """
from chatspan.sdk import Plugin
plugin = Plugin("greeter")
print("loading")

@plugin.on("message_sending", priority=7, timeout_ms=1234)
async def greet(event, ctx): ...

@plugin.on("before_prompt_build")
async def add(event, ctx): ...
"""

SCANNER = """
from pathlib import Path
from chatspan.sdk import Address, Block, Findings, Plugin
plugin = Plugin("scanner")

@plugin.on("before_install", priority=1)
async def look(event, ctx):
    if ctx.plugin_config:
        await ctx.send(Address("terminal", "local"), f"Installing {event.target_name}")
    return Findings((f"{event.mode} of a {event.target_type}",))

@plugin.on("before_install")
async def judge(event, ctx):
    text = Path(event.source_path).read_text()
    if "crash" in text:
        raise RuntimeError("scanner broke")
    return Block("it evaluates text") if "eval" in text else None
"""


async def start_once(site):
    async with Gateway(channels=[MemoryChannel(owners=["1"])], config=site.file):
        pass


def test_a_file_is_installed_updated_and_removed_and_comments_stay(site):
    before = '\ufeff# My bot\r\nstore = "x.db"  # here\r\n\r\n# Bounds\r\n[limits]\r\nchat_outbox = 5\r\n'.encode()
    site.file.write_bytes(before)
    site.file.chmod(0o600)
    source = site.source("download (1).py", GREETER)
    assert "Installed greeter" in site.ok("plugins", "install", source)
    assert site.file.read_bytes().startswith(before) and site.file.stat().st_mode & 0o777 == 0o600
    assert list(Gateway(config=site.file).setup.registry.plugins) == ["greeter"]

    source.write_text(GREETER + "# newer")
    assert "plugins update greeter" in site.refused("plugins", "install", source)
    site.ok("plugins", "update", "greeter")
    assert (site.folder / "plugins/greeter.py").read_text().endswith("# newer")
    source.write_text("1 / 0")
    assert "ZeroDivisionError" in site.refused("plugins", "update", "greeter")

    site.ok("plugins", "remove", "greeter")
    assert site.file.read_bytes().rstrip() == before.rstrip()
    assert not list((site.folder / "plugins").iterdir()) and source.exists()


def test_switching_and_removing_keep_every_comment_in_its_place(site):
    (site.folder / "greeter.py").write_text(GREETER)
    text = (
        '[plugins.greeter]  # ours\npath = "greeter.py"\n\n# The model\n[providers.default]\n'
        'api_key = "${NOT_SET_ANYWHERE}"\n\n[plugins.greeter.hooks]\ntimeout_ms = 5\n# The end\n'
    )
    site.file.write_text(text)
    site.ok("plugins", "disable", "greeter")
    assert site.file.read_text() == text.replace("# ours\n", "# ours\nenabled = false\n")
    states = {each["name"]: each["state"] for each in json.loads(site.ok("plugins", "list", "--json"))}
    assert (states["greeter"], states["scripts"]) == ("disabled", "available")
    assert 'Did you mean "greeter"' in site.refused("plugins", "enable", "greter")

    assert "left in place" in site.ok("plugins", "remove", "greeter")
    after = site.file.read_text()
    assert "# The model\n[providers.default]" in after and "# The end" in after and "greeter" not in after
    assert (site.folder / "greeter.py").exists()


@pytest.mark.parametrize("text", ['plugins = { a = { path = "a.py" } }\n', 'plugins.a.path = "a.py"\n'])
def test_tables_written_inline_or_dotted_are_edited_too(site, text):
    site.file.write_text(text)
    site.ok("plugins", "disable", "a")
    site.ok("plugins", "enable", "scripts")
    assert tomllib.loads(site.file.read_text()) == {
        "plugins": {"a": {"path": "a.py", "enabled": False}, "scripts": {"enabled": True}}
    }
    site.ok("plugins", "remove", "a")
    assert tomllib.loads(site.file.read_text()) == {"plugins": {"scripts": {"enabled": True}}}


def test_inspect_shows_effective_budgets_and_permissions(site):
    (site.folder / "greeter.py").write_text(GREETER.replace("print", ""))
    site.file.write_text(
        '[plugins.greeter]\npath = "greeter.py"\n'
        "hooks = { timeouts = { message_sending = 99 }, allow_prompt_injection = false }\n"
    )
    facts = json.loads(site.ok("plugins", "inspect", "greeter", "--json"))
    [handler] = facts["hooks"]
    assert (handler["priority"], handler["budget_ms"], handler["on_error"]) == (7, 99, "block")
    assert facts["hooks_turned_off"] == ["before_prompt_build"] and "calls" not in handler
    assert facts["permissions"] == {"allow_conversation_access": False, "allow_prompt_injection": False}
    assert "message_sending" in site.ok("plugins", "inspect", "greeter")


def test_a_plugin_that_needs_consent_is_installed_disabled(site):
    source = site.source("greeter.py", GREETER.replace("before_prompt_build", "llm_input"))
    assert "allow_conversation_access" in site.ok("plugins", "install", source)
    assert not Gateway(config=site.file).setup.registry.plugins
    assert "allow_conversation_access" in site.refused("plugins", "enable", "greeter")
    site.file.write_text(site.file.read_text() + "hooks.allow_conversation_access = true\n")
    site.ok("plugins", "enable", "greeter")
    assert Gateway(config=site.file).setup.registry.plugins


def test_a_folder_of_a_repository_is_installed_at_a_tag(site):
    require("git")
    site.source("repo/inner/__init__.py", "from .main import plugin")
    main = site.source("repo/inner/main.py", GREETER)
    git = ["git", "-C", site.sources / "repo", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ("init -q", "add .", "commit -qm one", "tag v1"):
        subprocess.run([*git, *command.split()], check=True)
    main.write_text("1 / 0")
    subprocess.run([*git, "commit", "-qam", "two"], check=True)
    url = f"git+file://{site.sources}/repo"
    assert "git ended with code" in site.refused("plugins", "install", f"{url}@v9")
    assert "no folder" in site.refused("plugins", "install", f"{url}#subdirectory=../..")
    site.ok("plugins", "install", f"{url}@v1#subdirectory=inner")
    assert sorted(path.name for path in (site.folder / "plugins/greeter").iterdir()) == ["__init__.py", "main.py"]


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ('print(json.dumps({"decision": "block", "reason": "not on the list"}))', "not on the list"),
        ("import time; time.sleep(60)", "did not finish within"),
        ('while True: print("y" * 9999)', "did not finish within"),
        ('print(\'{"decision": "allow"}\'); sys.exit(2)', "ended with code 2"),
        ("os.kill(os.getpid(), 9)", "ended with code -9"),
        ("print('sure')", "answered neither"),
        ("print('{\"decision\": true}')", "answered neither"),
        ("", "answered neither"),
        (None, "cannot be started"),
    ],
)
def test_a_policy_that_does_not_allow_blocks_before_any_code_runs(site, policy, problem):
    site.policy(policy, "install_policy_seconds = 0.3" if "finish" in problem else "")
    if policy is None:
        (site.folder / "policy.py").unlink()
    assert problem in site.refused("plugins", "install", site.source("greeter.py", site.marks_its_run + GREETER))
    assert not (site.root / "ran").exists()


def test_before_install_comes_after_the_policy_and_is_a_guard(site):
    site.policy(
        'print(json.dumps({"decision": "block" if request["target_name"] == "banned" else "allow"}))',
        '[plugins.scanner]\npath = "scanner.py"\n',
    )
    (site.folder / "scanner.py").write_text(SCANNER)

    def source(name, word=""):
        return site.source(name, f"{site.marks_its_run}{GREETER}# {word}")

    assert "install of a plugin" not in site.refused("plugins", "install", source("banned.py"))
    assert "it evaluates text" in site.refused("plugins", "install", source("greeter.py", "eval"))
    assert "scanner broke" in site.refused("plugins", "install", source("greeter.py", "crash"))
    assert not (site.root / "ran").exists()
    assert "warning: greeter: install of a plugin" in site.ok("plugins", "install", source("greeter.py"))
    assert "it evaluates" in site.refused("plugins", "update", "greeter", source("greeter.py", "eval"))

    (site.folder / "plugins/greeter.py").write_text("broken since")
    assert "update of a plugin" in site.ok("plugins", "update", "greeter", source("greeter.py"))
    (site.folder / "scanner.py").write_text("broken since")
    assert "plugins disable" in site.refused("plugins", "update", "greeter")


def test_what_a_handler_sends_from_the_command_waits_in_the_outbox(site):
    asyncio.run(start_once(site))
    (site.folder / "scanner.py").write_text(SCANNER)
    site.file.write_text('[channels.terminal]\n[plugins.scanner]\npath = "scanner.py"\nconfig = { tell = true }\n')
    site.ok("plugins", "install", site.source("greeter.py", GREETER))
    assert rows(site.folder / "chatspan.db", "SELECT account_id, state FROM outbox") == [("terminal", "open")]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("empty.py", "", "has no plugin"),
        ("needy.py", "import not_there", "changed. needy.py, line 1 cannot be loaded"),
        ("exits.py", "import os; os._exit(0)", "ended the process"),
        ("notes.txt", "hello", "not a readable zip or tar"),
        ("bad-1-py3-none-any.whl", "hello", "not a readable zip or tar"),
        ("project/pyproject.toml", "[project", "malformed"),
        ("folder/readme", "", "is no plugin"),
    ],
)
def test_what_is_no_plugin_is_refused(site, name, text, problem):
    site.source(name, text)
    assert problem in site.refused("plugins", "install", site.sources / name.partition("/")[0])


def test_a_missing_source_or_settings_file_is_named(site):
    assert "There is no file" in site.refused("plugins", "install", "./nowhere.py")
    assert "is not a path" in site.refused("plugins", "install", "two words")
    site.file.write_text("[plugins")
    assert "not valid TOML" in site.refused("plugins", "list")


def test_a_plugin_removed_while_down_is_told_before_its_code_goes(site):
    told = str(site.root / "told")
    cleanup = f"@plugin.cleanup\nasync def clean(event, ctx):\n    open({told!r}, 'a').write(event.reason + ' ')"
    site.ok("plugins", "install", site.source("greeter.py", GREETER + cleanup))
    asyncio.run(start_once(site))
    site.ok("plugins", "remove", "greeter")
    asyncio.run(start_once(site))
    assert (site.root / "told").read_text() == "restart disable "


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz"])
def test_an_archive_that_is_damaged_halfway_is_refused(site, packing):
    with tarfile.open(archive := site.sources / f"greeter.tar.{packing}", f"w:{packing}") as tar:
        tar.add(site.source("data", random.Random(1).randbytes(100_000).hex()), "data")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:60_000] + bytes(100) + whole[60_100:-20_000])
    assert "not a readable zip or tar" in site.refused("plugins", "install", archive)


@pytest.mark.parametrize("kind", ["plugins", "skills"])
def test_a_path_in_the_home_of_nobody_is_named(site, kind):
    assert "There is no file" in site.refused(kind, "install", "~no-such-user/greeter.py")


def test_a_removal_that_cannot_edit_the_settings_keeps_the_plugins_state(site, monkeypatch):
    def read_only(*paths):
        raise PermissionError(13, "Permission denied")

    site.ok("plugins", "install", site.source("greeter.py", GREETER))
    asyncio.run(start_once(site))
    monkeypatch.setattr("os.replace", read_only)
    assert "cannot be written" in site.run("plugins", "remove", "greeter")[1]
    assert rows(site.folder / "chatspan.db", "SELECT plugin_id, removed FROM plugins") == [("greeter", 0)]


def test_an_update_repairs_a_guard_whose_command_clashes(site):
    site.ok("plugins", "install", site.source("greeter.py", GREETER))
    clash = '@plugin.on("before_install")\nasync def judge(event, ctx): ...\n'
    clash += "@plugin.command\nasync def stop(text, ctx): ..."
    (site.folder / "plugins/greeter.py").write_text(GREETER + clash)
    site.ok("plugins", "update", "greeter")


FIELDS = """
from chatspan.sdk import SenderFields
class Plan(SenderFields, key="plan"): ...
@plugin.enrich
async def find(event, ctx) -> Plan: ...
"""


@pytest.mark.parametrize(
    ("shared", "said"),
    [
        ("@plugin.command\nasync def ticket(text, ctx): ...", '"ticket" exists already'),
        ('@plugin.tool\nasync def pay() -> str:\n    "Pay."', 'Two tools are named "pay"'),
        (FIELDS, '"plan"'),
    ],
    ids=["command", "tool", "fields"],
)
def test_a_plugin_that_clashes_with_another_is_not_enabled(site, shared, said):
    site.ok("plugins", "install", site.source("greeter.py", GREETER + shared))
    output = site.ok("plugins", "install", site.source("twin.py", GREETER.replace("greeter", "twin") + shared))
    assert "it is disabled" in output and said in output
    assert said in site.refused("plugins", "enable", "twin")
    assert list(Gateway(config=site.file).setup.registry.plugins) == ["greeter"]
    site.ok("plugins", "disable", "greeter")
    site.ok("plugins", "enable", "twin")


def test_a_fault_elsewhere_is_not_blamed_on_the_plugin(site):
    site.file.write_text('[agents.default]\nentry = "gone.py:agent"\n')
    assert "disabled" not in site.ok("plugins", "install", site.source("greeter.py", GREETER))


def test_a_files_bare_name_is_not_fetched_as_a_package(site, monkeypatch):
    monkeypatch.delattr("chatspan.core.install.installer.Installer._run")
    monkeypatch.chdir(site.source("greeter.py", GREETER).parent)
    assert "Write ./greeter.py for the path" in site.refused("plugins", "install", "greeter")


def test_a_plugin_in_the_home_folder_is_not_listed_as_missing(site, monkeypatch):
    monkeypatch.setenv("HOME", str(site.source("greeter.py", GREETER).parent))
    site.file.write_text('[plugins.greeter]\npath = "~/greeter.py"\n')
    states = {each["name"]: each["state"] for each in json.loads(site.ok("plugins", "list", "--json"))}
    assert states["greeter"] == "enabled"
