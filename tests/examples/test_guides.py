"""Each guide's code blocks, saved under the names in their first lines and run as a reader would."""

import asyncio
import re
import sys

import pytest

from support.gateway import Child, chatspan
from support.installs import ROOT, run


def save_blocks(page, folder):
    text = (ROOT / "docs" / page).read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            with (folder / named[1]).open("a") as file:
                file.write(block)
        else:
            assert language != "python", f"this block names no file, so nothing runs it:\n{block}"


@pytest.mark.parametrize("page", ["adapters.md", "plugins.md", "sender-fields.md", "testing.md"])
def test_the_guides_own_tests_pass(page, tmp_path):
    save_blocks(page, tmp_path)
    assert " passed" in run(sys.executable, "-m", "pytest", "--asyncio-mode=auto", cwd=tmp_path).stdout


async def test_the_guides_adapter_answers_from_its_settings_file(tmp_path):
    save_blocks("adapters.md", tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "in" / "ada.1.txt").write_text("hello\n")
    async with Child(tmp_path), asyncio.timeout(30):
        while "hello" not in "".join(file.read_text() for file in tmp_path.glob("out/ada.*")):
            await asyncio.sleep(0.02)
    assert not list(tmp_path.glob("in/*"))


async def test_the_guides_plugin_loads_from_its_settings_file(tmp_path):
    save_blocks("sender-fields.md", tmp_path)
    code, out, _ = await chatspan(tmp_path, "run", stdin="/refresh\n")
    assert (code, out) == (0, "Your plan will be looked up again.\n")
