import sys
import tomllib

import pytest
from click.testing import CliRunner

from chatspan.core.cli import main
from support.gateway import clean_environment
from support.installs import environment, install, run

PROJECTS = {"adapter": "my-chat", "plugin": "Class", "bot": "help_desk"}


def test_each_kind_installs_type_checks_and_passes_its_tests(tmp_path):
    python = environment(tmp_path / "environment")
    for kind, name in PROJECTS.items():
        run(python, "-m", "chatspan", "new", kind, name, cwd=tmp_path)
    install(python, *(tmp_path / name for name in PROJECTS.values()))
    for name in PROJECTS.values():
        project = tmp_path / name
        assert (
            " passed" in run(python, "-m", "pytest", "-Werror::pytest.PytestAssertRewriteWarning", cwd=project).stdout
        )
        mypy = sys.executable, "-m", "mypy", "--python-executable", python, "--cache-dir", tmp_path / "cache"
        run(*mypy, cwd=project)
        declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
        assert "chatspan" not in str([declared["dependencies"], declared["optional-dependencies"]])

    with (tmp_path / "help_desk" / "chatspan.toml").open("a") as settings:
        settings.write("[plugins.class]\n")
    command = python, "-m", "chatspan", "run"
    chat = run(*command, cwd=tmp_path / "help_desk", input="hi\n/tier\n", env=clean_environment())
    assert chat.stdout == "Message 1: hi\npro\n"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["adapter", "my chat"], "use a letter"),
        (["bot", "3po"], "use a letter"),
        (["bot", ".."], "use a letter"),
        (["adapter", "Telegram"], "already installed"),
        (["plugin", "mine"], "not an empty folder"),
        (["plugin", "mine/work/inner"], "Cannot write"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_touched(arguments, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "work").write_text("kept")
    result = CliRunner().invoke(main, ["new", *arguments])
    assert result.exit_code and advice in result.output
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "work"]
