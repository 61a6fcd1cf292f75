import asyncio
import getpass
import os
import shlex
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from support.programs import require


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """The `exec` settings that reach a real sshd on loopback, with keys of its own."""
    sshd, keygen = require("sshd"), require("ssh-keygen")
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"node {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\n"
        f"PasswordAuthentication no\nKexAlgorithms curve25519-sha256\nSetEnv HOME={folder}\n"
    )
    with suppress(OSError):  # sshd needs it only when it runs as root
        Path("/run/sshd").mkdir(exist_ok=True)
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    argv = [sshd, "-i", "-f", folder / "config", "-E", folder / "log"]
                    threading.Thread(
                        target=subprocess.Popen(argv, stdin=client, stdout=client).wait, daemon=True
                    ).start()

    threading.Thread(target=serve, daemon=True).start()
    options = f"-F /dev/null -p {listener.getsockname()[1]} -i {folder}/user -oIdentityAgent=none"
    options += f" -oHostKeyAlias=node -oUserKnownHostsFile={folder}/known"
    yield {"host": "node", "node": f"{getpass.getuser()}@127.0.0.1", "ssh_options": shlex.split(options)}
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    listener.close()


@pytest.fixture
def sandbox():
    require("bwrap")
    return {"host": "sandbox"}


@pytest.fixture(params=["gateway", "sandbox", "node"])
def host(request):
    return {} if request.param == "gateway" else request.getfixturevalue(request.param)


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


class Witness:
    """A named pipe that a command's grandchild holds open, so that its end shows the grandchild's."""

    def __init__(self, workspace):
        self.path = workspace / "witness"
        os.mkfifo(self.path)
        self.command = f"( (trap '' TERM HUP; exec sleep 60) & ) >{self.path}; echo started"

    async def born(self):
        self.pipe = await asyncio.to_thread(self.path.open)

    async def died(self):
        with self.pipe:
            await asyncio.wait_for(asyncio.to_thread(self.pipe.read), 30)


@pytest.fixture
def witness(workspace):
    return Witness(workspace)
