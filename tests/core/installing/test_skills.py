import io
import json
import shutil
import tarfile
import zipfile

import pytest

from chatspan.core import Gateway
from chatspan.sdk import SettingsError, hooks
from chatspan.testing.harness import Harness

SKILL = "---\nname: tea\ndescription: >\n  Brew <tea>,\n  when asked.\nlicense: MIT\n---\nBoil water first.\n"


async def test_the_agent_is_told_of_skills_and_reads_them_on_demand(site):
    site.source("tea/SKILL.md", SKILL)
    site.source("tea/references/long.md", "a" * 140 + "b" * 10)
    site.source("tea/.env", "KEY=hidden")
    site.source("coffee/SKILL.md", SKILL.replace("tea", "coffee"))
    (site.sources / "tea/link").symlink_to(site.file)
    reads = [
        {"name": "tea"},
        {"name": "tea", "path": "references/long.md"},
        {"name": "tea", "path": "references/long.md", "offset": 140},
        *({"name": "tea", "path": path} for path in ("../coffee/SKILL.md", str(site.file), "link", ".env", "\0")),
        {"name": "coffee"},
    ]
    results = []

    async def agent(turn):
        results.extend([(await turn.call_tool("read_skill", params)).content for params in reads])

    agents = {"default": {"skills": ["tea"], "max_tool_result_chars": 200}}
    async with Harness(agent=agent, config={"skills": site.sources, "agents": agents}) as bot:
        await bot.say("tea please")
        system = bot.fired(hooks.before_agent_run)[0].event.system_prompt
    assert '<skill name="tea">Brew &lt;tea&gt;, when asked.</skill>' in system
    assert "Boil" not in system and "coffee" not in system
    assert results[:3] == [SKILL, "a" * 140 + "\n[It goes on at offset 140 of 150.]", "b" * 10]
    assert all("has no file" in result for result in results[3:-1]) and "no skill" in results[-1]


def test_an_agent_cannot_name_a_missing_skill(site):
    with pytest.raises(SettingsError, match='no skill "tea"'):
        Gateway(config={"skills": site.sources, "agents": {"default": {"skills": ["tea"]}}})


def test_a_skill_is_installed_updated_and_removed_through_the_gates(site):
    site.policy(
        'text = open(request["source_path"] + "/SKILL.md").read()\n'
        'print(json.dumps({"decision": "block" if "poison" in text else "allow"}))'
    )
    file = site.source("tea-main/SKILL.md", "\ufeff" + SKILL.replace("\n", "\r\n"))
    archive = shutil.make_archive(str(site.sources / "tea"), "zip", site.sources, "tea-main")
    assert "Installed tea" in site.ok("skills", "install", archive)
    [listed] = json.loads(site.ok("skills", "list", "--json"))
    assert (listed["name"], listed["description"]) == ("tea", "Brew <tea>, when asked.")

    file.write_text(SKILL + "Add poison.")
    assert "is blocked" in site.refused("skills", "install", file.parent)
    file.write_text(SKILL + "Add milk.")
    assert "Updated tea" in site.ok("skills", "install", file)
    assert (site.folder / "skills/tea/SKILL.md").read_text().endswith("milk.")
    asked = map(json.loads, (site.root / "asked").read_text().splitlines())
    assert [(each["target_type"], each["mode"]) for each in asked] == [("skill", "install"), *[("skill", "update")] * 2]

    assert "no skill" in site.refused("skills", "remove", "../skills")
    site.ok("skills", "remove", "tea")
    assert site.ok("skills", "list") == "No skills.\n"


def test_non_breaking_spaces_in_the_front_matter_are_spaces(site):
    text = "---\nname:\xa0tea\ndescription:\xa0Brews\xa0tea.\n---\n"
    site.ok("skills", "install", site.source("tea/SKILL.md", text).parent)
    assert "Brews tea." in site.ok("skills", "list")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Just text", "no front matter"),
        ("---\nname: tea\ndescription: Use when: thirsty\n---\n", "not valid YAML at line 3"),
        ("---\nname: ../up\ndescription: x\n---\n", "`name` is"),
        ("---\nname: tea\n---\n", "`description` is"),
        ("---\nname: " + "[" * 1000 + "\n---\n", "not valid YAML"),
        (SKILL.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_malformed_skill_is_refused_with_its_fault(site, text, problem):
    assert problem in site.refused("skills", "install", site.source("tea/SKILL.md", text).parent)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    ("entry", "size", "problem"),
    [
        ("../../../escaped", 1, "outside its folder"),
        ("{root}/escaped", 1, "outside its folder"),
        ("..\\escaped", 1, "outside its folder"),
        ("zeros", 2_000_000, "more than 1 MB"),
        ("link", 0, "is a link"),
    ],
)
def test_an_archive_that_escapes_or_swells_is_refused(site, kind, entry, size, problem):
    site.file.write_text("[security]\ninstall_max_mb = 1\n")
    archive, files = (
        site.sources / "tea.pack",
        {"SKILL.md": SKILL.encode(), entry.format(root=site.root): bytes(size)},
    )
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as zipped:
            for name, data in files.items():
                info = zipfile.ZipInfo(name)
                info.external_attr = (0o120777 if name == "link" else 0o100644) << 16
                zipped.writestr(info, data, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(archive, "w:gz") as tarred:
            for name, data in files.items():
                info = tarfile.TarInfo(name)
                info.size, info.type = len(data), tarfile.SYMTYPE if name == "link" else tarfile.REGTYPE
                tarred.addfile(info, io.BytesIO(data))
    assert problem in site.refused("skills", "install", archive)
    assert not list(site.root.rglob("*escaped"))


def test_a_folder_that_links_to_other_files_is_refused(site):
    folder = site.source("tea/SKILL.md", SKILL).parent
    (folder / "notes.md").symlink_to(site.file)
    assert "is a link" in site.refused("skills", "install", folder)


def test_neither_the_bots_folder_nor_a_skills_own_place_is_a_source(site):
    (site.folder / "SKILL.md").write_text(SKILL)
    assert "the bot's own files" in site.refused("skills", "install", site.folder)
    site.ok("skills", "install", site.folder / "SKILL.md")
    (site.folder / "skills/tea/notes.md").write_text("Mine")
    for source in ("skills/tea", "skills/tea/SKILL.md"):
        assert "in its place already" in site.refused("skills", "install", site.folder / source)
