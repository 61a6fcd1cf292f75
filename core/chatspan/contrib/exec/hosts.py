"""How a shell is started on each kind of host."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from chatspan.sdk import SettingsError
from chatspan.sdk.programs import minimal_environment

from .settings import ExecSettings
from .shell import Shell

_SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")),
    *(f"{prefix}/{name}" for prefix in ("/usr", "/usr/local") for name in ("libexec", "share", "include")),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "localtime", "passwd", "group", "fonts")),
)
"""All that the sandbox sees of this machine. It is not the whole of /usr, where images often put the app."""
_SCRATCH_BYTES = 512 << 20


def check_host(settings: ExecSettings, where: str) -> None:
    if os.name != "posix":
        raise SettingsError(f"{where}: `exec` needs Linux or macOS; take it out of `tools`.")
    if settings.host == "sandbox" and not shutil.which("bwrap"):
        raise SettingsError(f'{where}.host: "sandbox" needs the program bwrap; install bubblewrap.')
    if settings.host == "node" and not shutil.which("ssh"):
        raise SettingsError(f'{where}.host: "node" needs the program ssh; install an OpenSSH client.')
    if settings.host == "node" and not settings.node:
        raise SettingsError(f'{where}.node: is missing; add a destination such as "bot@build".')
    if settings.host != "node" and settings.node:
        raise SettingsError(f'{where}.node: is set, but commands would run here; add host = "node".')


def shell_for(settings: ExecSettings, workspace: Path, private: Sequence[Path]) -> Shell:
    """`private` are folders that a sandbox must not see, even where they lie within the system's."""
    if settings.host == "gateway":
        return Shell(("/bin/sh", "-s"), minimal_environment(), workspace)
    if settings.host == "node":
        # ssh takes the first value of an option, so the operator's come before these.
        ours = ("-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=15", "-oLogLevel=ERROR")
        argv = ("ssh", *settings.ssh_options, *ours, "--", str(settings.node), "exec sh -s")
        return Shell(argv, minimal_environment("SSH_AUTH_SOCK"), None)
    return Shell(_bubblewrap(workspace, private), minimal_environment(), None)


def _bubblewrap(workspace: Path, private: Sequence[Path]) -> tuple[str, ...]:
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--clearenv"]
    for path in _SYSTEM:
        argv += ["--ro-bind-try", path, path]
    # An empty file system goes over each private folder, under every name by which the sandbox could reach it.
    for path in _SYSTEM:
        real = Path(path).resolve()
        for folder in private:
            if folder != real and folder.is_relative_to(real) and folder.is_dir():
                argv += ["--tmpfs", str(path / folder.relative_to(real))]
    argv += ["--proc", "/proc", "--dev", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"]
    argv += ["--bind", str(workspace), str(workspace), "--chdir", str(workspace), "--remount-ro", "/"]
    argv += ["--setenv", "HOME", str(workspace), "--setenv", "LANG", "C.UTF-8"]
    argv += ["--setenv", "PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
    return (*argv, "/bin/sh", "-s")
