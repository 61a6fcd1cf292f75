import asyncio
import os
from types import SimpleNamespace

import pytest

from chatspan.contrib.files import Files
from chatspan.core import Gateway
from chatspan.sdk import Address, Context, SettingsError
from chatspan.sdk.tools import ToolError
from support.tools import source_context

TOOLS = ["read_file", "write_file", "patch_file", "send_message"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def call(root):
    async def call(name, **params):
        ctx = Context(host=SimpleNamespace(workspace_dir=root), address=Address("a", "1"))
        context = source_context(name, root.parent, share_workspace=True, max_tool_result_chars=160)
        [tool] = Files(context).tools("default")
        return (await tool.run(tool.check(params), ctx)).content

    return call


async def test_write_patch_and_read(call, root):
    await call("write_file", path="notes/a.txt", content="one two two")
    (root / "notes/a.txt").chmod(0o700)
    for old, problem in [("two", "2 times"), ("three", "is not in")]:
        with pytest.raises(ToolError, match=problem):
            await call("patch_file", path="notes/a.txt", old=old, new="2")
    await call("patch_file", path=str(root / "notes/a.txt"), old="two", new="2", every=True)
    (root / "link").symlink_to("notes")
    assert await call("read_file", path="link/a.txt") == "one 2 2"
    assert (root / "notes/a.txt").stat().st_mode & 0o777 == 0o700
    assert os.listdir(root / "notes") == ["a.txt"]


async def test_a_windows_file_keeps_its_mark_and_line_ends(call, root):
    (root / "w.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert await call("read_file", path="w.txt") == "one\ntwo\n"
    await call("patch_file", path="w.txt", old="one\ntwo", new="1\n2")
    await call("patch_file", path="w.txt", old="2", new="2\n3")
    assert (root / "w.txt").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n3\r\n"


async def test_a_long_file_comes_in_pages(call, root):
    (root / "long").write_text("a" * 100 + "b" * 50)
    assert await call("read_file", path="long") == "a" * 100 + "\n[It goes on at offset 100 of 150.]"
    assert await call("read_file", path="long", offset=100) == "b" * 50


async def test_patches_side_by_side_all_take_effect(call, root):
    (root / "f").write_text("abcdefgh")
    await asyncio.gather(*(call("patch_file", path="f", old=c, new=c.upper()) for c in "abcdefgh"))
    assert (root / "f").read_text() == "ABCDEFGH"


@pytest.mark.parametrize(
    "path", ["../outside", "{top}/outside", "file", "folder/outside", "dangling", "../workspace2/x"]
)
async def test_a_path_that_leaves_the_workspace_is_refused(call, root, tmp_path, path):
    (tmp_path / "outside").write_text("private")
    for name, target in [("file", "../outside"), ("folder", ".."), ("dangling", "../new")]:
        (root / name).symlink_to(target)
    extras = {"write_file": {"content": "x"}, "patch_file": {"old": "private", "new": "x"}}
    for name in TOOLS:
        with pytest.raises(ToolError, match="outside the workspace"):
            await call(name, path=path.format(top=tmp_path), **extras.get(name, {}))
    assert sorted(os.listdir(tmp_path)) == ["outside", "workspace"]
    assert (tmp_path / "outside").read_text() == "private"


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("none", "No such"),
        (".", "binary, huge"),
        ("pipe", "regular"),
        ("binary", "UTF-8"),
        ("huge", "limit"),
        ("\0", "NUL"),
    ],
)
async def test_what_cannot_be_read_is_explained(call, root, path, problem):
    os.mkfifo(root / "pipe")
    (root / "binary").write_bytes(b"\xff\xfe\x00")
    with (root / "huge").open("wb") as huge:
        huge.truncate(30_000_000)
    with pytest.raises(ToolError, match=problem):
        await call("read_file", path=path)


def test_an_unknown_tool_names_the_nearest():
    with pytest.raises(SettingsError, match=r'agents\.a\.tools: .* Did you mean "read_file"'):
        Gateway(config={"agents": {"a": {"tools": ["readfile"]}}})
