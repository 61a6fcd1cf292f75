"""Bringing a file, folder, archive or repository into a temporary folder, without running any of it."""

import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

from chatspan.sdk import SettingsError
from chatspan.sdk.programs import ProgramFailed, run_program

MAX_FILES = 50_000
FETCH_SECONDS = 900
_IGNORED = ("__pycache__", "__MACOSX", ".venv", "venv", ".tox", "node_modules", ".mypy_cache", ".DS_Store")
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
_GIT_URL = re.compile(r"git\+|git@|git://|ssh://|https?://")


def is_git_url(source: str) -> bool:
    return bool(_GIT_URL.match(source))


def local_path(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))


class Stage:
    """A temporary folder, with a limit on the size of each thing that is brought into it."""

    def __init__(self, root: Path, max_mb: float) -> None:
        self.root = root
        self._max_mb = max_mb

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    async def fetch(self, source: str) -> Path:
        """The staged file, or the staged folder without an archive's wrapping folder. A wheel stays packed."""
        if is_git_url(source):
            return await self._clone(source)
        path = local_path(source)
        if not path.exists():
            raise SettingsError(f"There is no file or folder {path}.")
        staged = self.new_folder() / path.name
        self._copy(path, staged)
        if staged.is_dir() or staged.suffix in (".py", ".whl", ".md"):
            return staged
        folder = self.unpack(staged)
        inside = [each for each in folder.iterdir() if each.name not in _IGNORED]
        return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder

    def unpack(self, archive: Path) -> Path:
        folder = self.new_folder() / archive.name.partition(".")[0]
        tally = _Tally(archive.name, self._max_mb)
        folder.mkdir(exist_ok=True)
        try:
            if zipfile.is_zipfile(archive):
                with zipfile.ZipFile(archive) as zipped:
                    for entry in zipped.infolist():  # zipfile never gives more than an entry's stated size
                        mode = entry.external_attr >> 16
                        tally.add(entry.filename, entry.file_size, is_plain=not stat.S_ISLNK(mode))
                        extracted = zipped.extract(entry, folder)
                        if mode & stat.S_IXUSR:
                            os.chmod(extracted, 0o755)
            else:
                with tarfile.open(archive) as tarred:
                    for member in tarred:
                        tally.add(member.name, member.size, is_plain=member.isfile() or member.isdir())
                        tarred.extract(member, folder, filter="data")
        except _DAMAGED:
            raise SettingsError(
                f"{archive.name} is not a readable zip or tar archive. If it is meant to be one, get it again."
            ) from None
        return folder

    def check_size(self, folder: Path, name: str) -> None:
        """Of what an installer has unpacked."""
        tally = _Tally(name, self._max_mb)
        for path in folder.rglob("*"):
            tally.add(path.name, path.lstat().st_size, is_plain=not path.is_symlink())

    def _copy(self, source: Path, target: Path) -> None:
        tally = _Tally(source.name, self._max_mb)
        root = source.resolve()

        def copy_file(file: str, to: str) -> None:
            name = os.path.relpath(to, target.parent)
            tally.add(name, os.path.getsize(file), is_plain=os.path.isfile(file))
            shutil.copy(file, to)

        def leave_out(folder: str, names: list[str]) -> list[str]:
            for path in (Path(folder, name) for name in names if name not in _IGNORED):
                if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
                    raise SettingsError(
                        f"{source.name} is refused: {path.relative_to(source)} is a link, but not to one of its "
                        "own files. Put what it means in its place."
                    )
            return [name for name in names if name in _IGNORED or Path(folder, name) == self.root]

        if source.is_dir():
            shutil.copytree(source, target, ignore=leave_out, copy_function=copy_file)
        else:
            copy_file(str(source), str(target))

    async def _clone(self, source: str) -> Path:
        """As pip writes it: git+https://host/project@ref#subdirectory=folder."""
        address, _, inner = source.removeprefix("git+").partition("#subdirectory=")
        parts = re.fullmatch(r"(\w+://[^/]*/[^@]*|[^/:]+:[^@]*)(?:@(\w[^@]*))?", address)
        if parts is None:
            raise SettingsError("Write a git URL as git+https://host/project or git+https://host/project@tag.")
        url, ref = parts.groups()
        clone = self.new_folder() / (Path(url).name.removesuffix(".git") or "project")
        try:
            await run_program(["git", "clone", "--quiet", "--", url, clone], seconds=FETCH_SECONDS)
            if ref:
                await run_program(["git", "checkout", "--quiet", ref, "--"], seconds=FETCH_SECONDS, cwd=clone)
        except ProgramFailed as error:
            raise SettingsError(f"git {error}") from None
        folder = (clone / inner).resolve()
        if not (folder.is_dir() and folder.is_relative_to(clone.resolve())):
            raise SettingsError(f"The repository has no folder {inner}.")
        return await self.fetch(str(folder))


class _Tally:
    """Refuses an entry before it is written."""

    def __init__(self, name: str, max_mb: float) -> None:
        self._name = name
        self._max_mb = max_mb
        self._files = 0
        self._bytes = 0

    def add(self, entry: str, size: int, *, is_plain: bool) -> None:
        self._files += 1
        self._bytes += size
        path = PureWindowsPath(entry)  # which reads both kinds of slash
        if path.anchor or ".." in path.parts:
            problem = f"{entry[:200]} would be written outside its folder"
        elif not is_plain:
            problem = f"{entry[:200]} is a link or a device, and only files and folders are taken"
        elif self._bytes > self._max_mb * 1e6:
            problem = f"it unpacks to more than {self._max_mb:g} MB (security.install_max_mb)"
        elif self._files > MAX_FILES:
            problem = f"it holds more than {MAX_FILES:,} files"
        else:
            return
        raise SettingsError(f"{self._name} is refused: {problem}.")


@contextmanager
def placed(staged: Path, target: Path) -> Iterator[None]:
    """Put a copy in the target's place. If the block fails, what was there comes back."""
    is_first = not target.parent.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as beside:
            new = Path(beside, "new")
            old = Path(beside, "old")
            if staged.is_dir():
                shutil.copytree(staged, new, ignore=shutil.ignore_patterns(".git", *_IGNORED))
            else:
                shutil.copy(staged, new)
            with suppress(FileNotFoundError):
                target.rename(old)
            try:
                new.rename(target)
                yield
            except BaseException:
                with suppress(FileNotFoundError):
                    target.rename(new)
                with suppress(FileNotFoundError):
                    old.rename(target)
                raise
    except BaseException:
        if is_first:
            target.parent.rmdir()
        raise


def delete(path: Path) -> None:
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(f"{path} cannot be deleted: {error.strerror}.") from None
