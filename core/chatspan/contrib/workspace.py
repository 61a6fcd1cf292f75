"""Reading and writing files that stay inside one folder. Every method blocks, so call it in a thread."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chatspan.sdk import SettingsError
from chatspan.sdk.tools import SourceContext, ToolError


def check_workspace(context: SourceContext) -> None:
    """Tools that are confined to the workspace must not find the gateway's secrets and history in it."""
    workspace = context.workspace_dir.resolve()
    if any(path.resolve().is_relative_to(workspace) for path in context.private_paths):
        raise SettingsError(
            "workspace: it holds the settings, the .env or the store, which the agent's tools could then read "
            'and change. Give it a folder of its own, such as "workspace".'
        )


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.root = Path(os.path.realpath(folder))

    def locate(self, path: str) -> Path:
        """Where the path really leads, inside the workspace or not."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        return Path(os.path.realpath(self.root / path))

    def read(self, path: str, limit: int) -> bytes:
        with self._parent(path) as (folder, name):
            # Without O_NONBLOCK, a named pipe would hold the thread for ever.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                status = os.fstat(descriptor)
                if stat.S_ISDIR(status.st_mode):
                    names = ", ".join(sorted(os.listdir(descriptor))[:200]) or "nothing"
                    raise ToolError(f"{path} is a folder. It holds: {names}")
                if not stat.S_ISREG(status.st_mode):
                    raise ToolError(f"{path} is not a regular file.")
                if status.st_size > limit:
                    raise ToolError(f"{path} is larger than the limit of {limit:,} bytes.")
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(status.st_size)
            finally:
                os.close(descriptor)

    def write(self, path: str, data: bytes) -> None:
        """Replace the file in one step, so that a crash or a full disk never leaves half of it."""
        with self._parent(path, create=True) as (folder, name):
            draft = f".{secrets.token_hex(8)}.tmp"
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb") as file:
                    with suppress(FileNotFoundError):
                        os.fchmod(file.fileno(), os.stat(name, dir_fd=folder).st_mode & 0o777)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """One edit at a time: a model's calls run side by side, and two patches must not undo each other."""
        import fcntl  # not on Windows, where the tools are refused

        with self._parent(".") as (folder, _):
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds the file, and the file's name in it.

        The resolved path is walked without following links, so one swapped in after the check leads nowhere.
        """
        target = self.locate(path)
        if not target.is_relative_to(self.root):
            raise ToolError(f"{path} is outside the workspace.")
        *steps, name = target.relative_to(self.root).parts or (".",)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
            try:
                for step in steps:
                    if create:
                        with suppress(FileExistsError):
                            os.mkdir(step, dir_fd=folder)
                    outer = folder
                    folder = os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
                    os.close(outer)
                yield folder, name
            finally:
                os.close(folder)
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from None
