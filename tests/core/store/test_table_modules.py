"""The SQL of the inbox, outbox and sessions tables stands in one module each, so a change to a table stays there."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
STORE = ROOT / "core" / "chatspan" / "core" / "store"
ALLOWED = [STORE / name for name in ("inbox.py", "outbox.py", "sessions.py", "schema.py")]
NAMES_A_TABLE = re.compile(r"\b(FROM|INTO|UPDATE|JOIN|TABLE)\s+(inbox|outbox|receipts|files|sessions)\b")


def sql_in(source):
    strings = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    return [match[0] for text in strings if isinstance(text, str) for match in NAMES_A_TABLE.finditer(text)]


def test_no_other_source_file_has_sql_on_these_tables():
    sources = [path for part in ("sdk", "core", "bridges") for path in (ROOT / part / "chatspan").rglob("*.py")]
    assert STORE / "outbox.py" in sources
    others = [path for path in sources if path not in ALLOWED]
    found = {str(path.relative_to(ROOT)): sql_in(path.read_text("utf-8")) for path in others}
    assert {name: sql for name, sql in found.items() if sql} == {}


@pytest.mark.parametrize(
    "source",
    ['"SELECT 1 FROM inbox"', 'f"UPDATE outbox SET {columns}"', '"""SELECT 1 FROM history JOIN\n    sessions"""'],
)
def test_such_sql_is_noticed(source):
    assert sql_in(source)
