"""Real wheels in a fresh environment, without a network: other packages are borrowed from this one."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd, check=True, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def environment(folder, *projects, chatspan=ROOT):
    """The Python of a new environment that holds chatspan's wheel, and those of the projects."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # A folder named in a .pth file has its own .pth files ignored, so the editable checkout stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin" / "python"
    install(python, chatspan, *projects)
    return python


def install(python, *projects):
    options = ["--no-index", "--no-build-isolation", "--no-deps", "--no-compile", "--ignore-installed"]
    run(sys.executable, "-m", "pip", "--python", python, "install", *options, *projects, cwd=python.parent)
