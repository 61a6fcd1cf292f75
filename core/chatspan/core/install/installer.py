"""This environment's own installer, pip or else uv. It is never left to choose or build anything unseen."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from chatspan.sdk import SettingsError
from chatspan.sdk.programs import ProgramFailed, run_program

from .staging import FETCH_SECONDS, Stage


@dataclass(frozen=True)
class Package:
    """A staged wheel."""

    folder: Path
    """Its contents, which the gates examine."""
    handle: str
    """How the installer finds those same contents again."""

    @cached_property
    def distribution(self) -> Distribution:
        try:
            [found] = distributions(path=[str(self.folder)])
            Requirement(f"{canonicalize_name(found.name, validate=True)}=={found.version}")
            found.entry_points  # noqa: B018 - reading them parses them
        except (ValueError, TypeError, KeyError):
            raise SettingsError(f"{Path(self.handle).name} is not a valid wheel. Build it again.") from None
        return found


class Installer:
    """Runs pip or uv on one named package at a time, always with `--no-deps`."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        has_pip = importlib.util.find_spec("pip") is not None
        self._uv = None if has_pip else shutil.which("uv")
        if not (has_pip or self._uv):
            raise SettingsError(f"This environment has neither pip nor uv. Run: {sys.executable} -m ensurepip")

    def wheel(self, file: Path) -> Package:
        return Package(self._stage.unpack(file), str(file))

    async def download(self, requirement: str) -> Package:
        """One wheel, without its dependencies. A source archive would be built just to learn what it is."""
        folder = self._stage.new_folder()
        # uv cannot download. It unpacks, and later installs the same from this stage's own cache.
        how = ["install", "--target"] if self._uv else ["download", "--dest"]
        try:
            await self._run(*how, folder, "--no-deps", "--only-binary", ":all:", requirement)
        except SettingsError as error:
            raise SettingsError(
                f"No wheel of {requirement} was found. If it has only a source archive, download that "
                f"and install it by its path. {error}"
            ) from None
        if not self._uv:
            return self.wheel(next(folder.iterdir()))
        self._stage.check_size(folder, requirement)
        found = Package(folder, requirement).distribution
        return Package(folder, f"{found.name}=={found.version}")

    async def build(self, project: Path, tools: Sequence[Package]) -> Package:
        """Only `tools` and what is installed already take part."""
        out = self._stage.new_folder()
        toolbox = self._stage.new_folder()
        if tools:
            await self.install(tools, "--target", toolbox)
        path = os.pathsep.join([str(toolbox / "bin"), os.environ.get("PATH", os.defpath)])
        how = ["build", "--wheel", "--out-dir"] if self._uv else ["wheel", "--no-deps", "--wheel-dir"]
        env = {"PYTHONPATH": str(toolbox), "PATH": path}
        await self._run(*how, out, "--no-build-isolation", project, env=env)
        return self.wheel(next(out.glob("*.whl")))

    async def install(self, packages: Sequence[Package], *options: str | Path) -> None:
        exact = ["--offline", "--reinstall", "--only-binary", ":all:"] if self._uv else ["--force-reinstall"]
        await self._run("install", "--no-deps", *exact, *options, *(each.handle for each in packages))

    async def uninstall(self, *names: str) -> None:
        await self._run("uninstall", *([] if self._uv else ["--yes"]), *names)

    async def _run(self, verb: str, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
        # -P: a `pip.py` in the current folder, which may be the plugin's own, must not be what runs.
        command: list[str | Path] = [sys.executable, "-P", "-m", "pip", verb, "--disable-pip-version-check"]
        if self._uv:
            command = [self._uv, *([] if verb == "build" else ["pip"]), verb, "--python", sys.executable]
            env = {"UV_CACHE_DIR": str(self._stage.root / "cache"), "UV_LINK_MODE": "copy", **(env or {})}
        try:
            await run_program([*command, *arguments], seconds=FETCH_SECONDS, env={**os.environ, **(env or {})})
        except ProgramFailed as error:
            raise SettingsError(f"{'uv' if self._uv else 'pip'} {verb} {error}") from None
