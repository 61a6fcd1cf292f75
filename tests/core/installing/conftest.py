import sys

import pytest
from click.testing import CliRunner

from chatspan.core.cli import main


class Site:
    """A bot's folder, with a `sources` folder beside it and a temporary folder of its own."""

    def __init__(self, root):
        self.root, self.folder, self.sources = root, root / "bot", root / "sources"
        self.file = self.folder / "chatspan.toml"
        for folder in (self.folder, self.sources, root / "tmp"):
            folder.mkdir()
        self.file.write_text("# My bot\n")

    def source(self, name, text):
        path = self.sources / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def policy(self, code, settings=""):
        """`code` sees the `request`. Each request is logged, with whether any staged code has run."""
        program = self.folder / "policy.py"
        program.write_text(
            f"#!{sys.executable} -S\nimport json, os, sys\nrequest = json.load(sys.stdin)\n"
            f"request['ran'] = os.path.exists({str(self.root / 'ran')!r})\n"
            f"print(json.dumps(request), file=open({str(self.root / 'asked')!r}, 'a'), flush=True)\n{code}\n"
        )
        program.chmod(0o755)
        self.file.write_text(f'[security]\ninstall_policy = "policy.py"\n{settings}')

    @property
    def marks_its_run(self):
        return f"open({str(self.root / 'ran')!r}, 'w').close()\n"

    def snapshot(self):
        paths = (*self.folder.rglob("*"), *(self.root / "tmp").rglob("*"))
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def run(self, *arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "-c", str(self.file)], catch_exceptions=False)
        return result.exit_code, result.output

    def ok(self, *arguments):
        code, output = self.run(*arguments)
        assert code == 0, output
        return output

    def refused(self, *arguments):
        """The message of a command that fails and leaves nothing behind."""
        before = self.snapshot()
        code, output = self.run(*arguments)
        assert code == 1 and "Traceback" not in output, output
        assert self.snapshot() == before
        return output


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return site
