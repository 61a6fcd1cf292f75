"""Real installers, in throw-away environments that see no index."""

import json
import os
import site as python_site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support.gateway import clean_environment

PLUGIN = 'import helper\nfrom chatspan.sdk import Plugin\nplugin = Plugin("packed")\n'
ENTRY_POINT = "[chatspan.plugins]\npacked = packed:plugin\n"
BACKEND = """
import shutil, os
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy("packed-3-py3-none-any.whl", wheel_directory))
"""


def wheel(folder, name, version, code="", requires=(), entry_points="", more=()):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}.py": code,
        **dict.fromkeys(more, ""),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(file := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return file


class Environment:
    def __init__(self, site, installer):
        self.site, self.links, folder = site, site.sources / "links", site.root / "venv"
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        borrowed = site.root / "borrowed"
        borrowed.mkdir()
        for each in Path(python_site.getsitepackages()[0]).iterdir():
            if installer == "pip" or each.name != "pip":
                (borrowed / each.name).symlink_to(each)
        (self.packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
        self.links.mkdir()
        (site.root / "uv.toml").write_text(f'no-index = true\noffline = true\nfind-links = ["{self.links}"]\n')
        self.env = {name: value for name, value in clean_environment().items() if name[:3] not in ("PIP", "UV_")}
        self.env |= {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_FIND_LINKS": str(self.links),
            "UV_CONFIG_FILE": str(site.root / "uv.toml"),
            "TMPDIR": str(site.root / "tmp"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        site.run = self.run

    def run(self, *arguments):
        command = [self.python, "-m", "chatspan", *arguments]
        done = subprocess.run(command, cwd=self.site.folder, env=self.env, capture_output=True, text=True)
        for lock in (self.site.root / "tmp").glob("uv-*.lock"):
            lock.unlink()
        return done.returncode, done.stdout + done.stderr

    def installed(self):
        return sorted(path.stem for path in self.packages.glob("*.dist-info"))

    def asked(self):
        log = self.site.root / "asked"
        requests = [json.loads(line) for line in log.read_text().splitlines()]
        log.unlink()
        return [(each["target_name"], each["mode"], each.get("dependency_of"), each["ran"]) for each in requests]


@pytest.fixture
def environment(site, request):
    site.policy('print(json.dumps({"decision": "block" if request["target_name"] == "banned" else "allow"}))')
    return Environment(site, getattr(request, "param", "uv"))


@pytest.mark.parametrize("environment", ["pip", "uv"], indirect=True)
def test_a_package_and_its_dependency_pass_the_gates_before_any_of_them_runs(site, environment):
    links, run = environment.links, site.marks_its_run
    for version in (1, 2):
        wheel(links, "helper", version, run)
    requires = ["helper<2", "chatspan", "absent; extra == 'more'", "absent; python_version < '3'"]
    wheel(links, "packed", 1, run + PLUGIN, requires, ENTRY_POINT)
    assert "Installed packed" in site.ok("plugins", "install", "packed")
    assert environment.asked() == [("packed", "install", None, False), ("helper", "install", "packed", False)]
    assert environment.installed() == ["helper-1", "packed-1"]

    source = site.sources / "project"
    wheel(source, "packed", 3, PLUGIN, ["helper"], ENTRY_POINT)
    wheel(links, "backend", 1, run + BACKEND)
    (source / "pyproject.toml").write_text('[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n')
    (site.root / "ran").unlink()
    (environment.packages / "packed.py").write_text("broken since")
    site.ok("plugins", "update", "packed", source)
    assert environment.asked() == [("project", "update", None, False), ("backend", "install", "project", False)]
    assert environment.installed() == ["helper-1", "packed-3"]

    site.ok("plugins", "remove", "packed")
    assert environment.installed() == ["helper-1"] and "packed" not in site.file.read_text()


@pytest.mark.parametrize(
    ("requires", "code", "problem"),
    [
        (["helper"], PLUGIN, "banned, which packed needs, is blocked"),
        (["direct @ file:///nowhere/direct-1.tar.gz"], PLUGIN, "required by a URL"),
        (["chatspan>=99"], PLUGIN, "Upgrade that first"),
        ([], PLUGIN, "No module named 'helper'"),
    ],
)
def test_a_refused_or_broken_package_leaves_the_environment_as_it_was(site, environment, requires, code, problem):
    wheel(environment.links, "helper", 1, requires=["banned"])
    wheel(environment.links, "banned", 1)
    file = wheel(site.sources, "packed", 1, code, requires, ENTRY_POINT)
    assert problem in site.refused("plugins", "install", file)
    assert environment.installed() == []


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_a_source_archive_is_never_built_before_the_gates(site, environment):
    setup = site.source("banned-1/setup.py", site.marks_its_run)
    site.source("banned-1/pyproject.toml", '[project]\nname = "banned"\nversion = "1"\n')
    with tarfile.open(archive := environment.links / "banned-1.tar.gz", "w:gz") as tar:
        tar.add(setup.parent, "banned-1")
    assert "No wheel of banned" in site.refused("plugins", "install", "banned")
    assert "banned is blocked" in site.refused("plugins", "install", archive)
    assert not (site.root / "ran").exists()


@pytest.mark.parametrize(
    ("name", "version", "entry_points", "problem"),
    [
        ("-packed", 1, ENTRY_POINT, "not a valid wheel"),
        ("packed", "one", ENTRY_POINT, "not a valid wheel"),
        ("packed", 1, "[chatspan.plugins]\nnonsense", "not a valid wheel"),
        ("packed", 1, "", "needs an entry point"),
        ("packed", 1, "[chatspan.plugins]\nscripts = packed:plugin", "chatspan already provides"),
    ],
)
def test_a_wheel_that_is_no_plugin_is_refused_without_an_installer(
    site, monkeypatch, name, version, entry_points, problem
):
    monkeypatch.delattr("chatspan.core.install.installer.Installer._run")
    assert problem in site.refused("plugins", "install", wheel(site.sources, name, version, "", (), entry_points))


def test_the_gates_see_every_file_of_a_downloaded_wheel(site, environment):
    site.policy(
        'hidden = os.path.exists(request["source_path"] + "/data/venv/code.py")\n'
        'print(json.dumps({"decision": "block" if hidden else "allow"}))'
    )
    wheel(environment.links, "packed", 1, PLUGIN.replace("import helper", ""), (), ENTRY_POINT, ["data/venv/code.py"])
    assert "packed is blocked" in site.refused("plugins", "install", "packed")
