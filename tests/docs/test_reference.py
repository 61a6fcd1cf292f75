"""The generated pages, and the settings that the manual shows."""

import json
import re
import runpy
import tomllib
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from chatspan import sdk
from chatspan.core import Gateway
from chatspan.core.cli import main

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = "access deploying getting-started hooks openclaw plugins sessions settings telemetry".split()  # noqa: SIM905


def toml_blocks(page):
    return re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def schema():
    printed = json.loads(CliRunner().invoke(main, ["schema"]).output)
    Draft202012Validator.check_schema(printed)
    return Draft202012Validator(printed)


def test_the_generated_pages_are_up_to_date():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"]()
    stale = [name for name, text in pages.items() if (DOCS / name).read_text(encoding="utf-8") != text]
    assert not stale, "Run: python docs/generate.py"


def test_every_setting_is_described_in_the_reference():
    schema, page = json.loads((DOCS / "chatspan.schema.json").read_text()), (DOCS / "settings.md").read_text()
    for table in (schema, *schema["$defs"].values()):
        for key in table["properties"].keys() - {"type"}:
            assert f"| `{key}` |" in page, key
    assert not re.findall(r".*\|  \|$", page, re.MULTILINE), "these settings have no description"


def test_every_record_in_the_hook_reference_can_be_imported():
    names = re.findall(r"^### (\w+)$", (DOCS / "hooks.md").read_text(), re.MULTILINE)
    assert len(names) > 40 and all(issubclass(getattr(sdk, name), msgspec.Struct) for name in names)


def test_the_schema_takes_the_examples_and_what_people_type(schema):
    texts = [path.read_text() for path in ROOT.glob("examples/*/chatspan.toml")]
    texts += [block for page in PAGES for block in toml_blocks(DOCS / f"{page}.md")]
    texts += [
        'channels.second = { type = "telegram", token = "x", owners = [42, "43"] }',
        'channels.telegram = { path = "mine.py", own_key = 1 }\nchannels.irc.nick = "bot"',
        'http.port = "${PORT}"\nsecurity.install_policy = "judge"',
    ]
    for text in texts:
        schema.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        'stroe = "x"',
        'agents.default.queue = "wait"',
        "http.port = 70000",
        "channels.telegram.owners = [42]",
        'channels.discord = { token = "x", poll_seconds = 5 }',
        'channels.second = { type = "telegram", token = "x", onwers = [] }',
    ],
)
def test_the_schema_refuses_a_mistake(schema, text):
    assert not schema.is_valid(tomllib.loads(text))


@pytest.mark.parametrize("page", ["access", "sessions", "telemetry"])
def test_the_settings_on_a_page_load(page, tmp_path):
    (block,) = toml_blocks(DOCS / f"{page}.md")
    (tmp_path / ".env").write_text("".join(f"{name}=1:{'a' * 20}\n" for name in re.findall(r"\$\{(\w+)", block)))
    (tmp_path / "chatspan.toml").write_text(block)
    assert tomllib.loads(block).keys() <= Gateway(config=tmp_path / "chatspan.toml").setup.config.model_fields_set


@pytest.mark.parametrize("page", ["../README", *sorted(page.stem for page in DOCS.glob("*.md"))])
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "", (DOCS / f"{page}.md").read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = (DOCS / page).parent / target if target else DOCS / f"{page}.md"
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
