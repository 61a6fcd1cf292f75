"""What is bundled gets nothing that an outside package could not have."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["core/chatspan/contrib", "bridges/chatspan/bridges"])
def test_only_the_public_names_of_the_sdk_are_imported(folder):
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)}
    from_sdk = [name for name in names if name.startswith("chatspan.sdk")]
    assert from_sdk
    assert [name for name in from_sdk if "._" in name] == []


def test_the_pydantic_ai_agent_uses_only_the_public_names_of_the_sdk():
    names = imported_names(ROOT / "sdk/chatspan/sdk/_pydantic_ai.py")
    ours = [name for name in names if name.startswith((".", "chatspan"))]
    assert [name for name in ours if not name.startswith("chatspan.sdk") or "._" in name] == []


def test_the_core_names_no_module_of_contrib():
    files = [*(ROOT / "core/chatspan/core").rglob("*.py"), *(ROOT / "sdk").rglob("*.py")]
    assert [path.name for path in files if "chatspan.contrib" in path.read_text()] == []


def test_a_gateway_imports_nothing_of_contrib_that_it_does_not_use(tmp_path):
    script = "import sys; from chatspan.core import Gateway; Gateway(config={}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).split()
    assert [name for name in loaded if name.startswith(("chatspan.contrib", "chatspan.sdk.programs"))] == []
