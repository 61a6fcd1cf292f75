"""Each way of installing gives a working bot outside the checkout."""

import shutil
import sys

import pytest

from support.gateway import clean_environment
from support.installs import ROOT, environment, run
from support.programs import require


def from_git(folder):
    """A repository of the files as they are now, committed or not."""
    git, copy = require("git"), folder / "repository"
    for name in ("sdk", "core", "bridges"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run(git, *command, cwd=copy)
    return f"git+{copy.as_uri()}"


def built(kind):
    def build(folder):
        run(sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder / "dist", cwd=ROOT)
        return next((folder / "dist").iterdir())

    return build


@pytest.mark.parametrize("source", [built("wheel"), built("sdist"), from_git], ids=["wheel", "sdist", "git"])
def test_an_installed_chatspan_answers_in_the_terminal(source, tmp_path):
    python = environment(tmp_path / "environment", chatspan=source(tmp_path))
    where = run(python, "-c", "import chatspan.core as core; print(core.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(tmp_path))
    chat = run(python.with_name("chatspan"), "run", cwd=tmp_path, input="hello\n", env=clean_environment())
    assert chat.stdout == "hello\n" and "the echo agent answers" in chat.stderr
