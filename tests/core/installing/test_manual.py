"""The examples of docs/installing.md and docs/reloading.md."""

import json
import re
import tomllib
from pathlib import Path

from chatspan.testing.harness import Harness

DOCS = Path(__file__).parents[3] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_policy_refuses_compiled_code_and_allows_the_skill(site):
    site.file.write_text(blocks("installing.md", "toml")[0])
    (site.folder / "policy.py").write_text(blocks("installing.md", "python")[0])
    (site.folder / "policy.py").chmod(0o755)
    folder = site.source("notes/SKILL.md", blocks("installing.md", "markdown")[0]).parent
    assert "Installed release-notes" in site.ok("skills", "install", folder)
    site.source("notes/fast.so", "")
    assert "it holds ['fast.so']" in site.refused("skills", "install", folder)


async def test_the_script_logs_sessions_and_the_service_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pulse.py").write_text(blocks("reloading.md", "python")[0])
    config = tomllib.loads(blocks("installing.md", "toml")[1])
    config["plugins"]["pulse"] = {"path": "pulse.py", "config": {"account": "test", "chat": "1"}}
    async with Harness(config=config) as bot:
        await bot.say("hi")
    assert "Still here." in bot.replies
    assert json.loads((tmp_path / "sessions.jsonl").read_text())["event"]["reason"] == "shutdown"
