"""Every INSERT names its columns, so that a migration can add one without breaking any."""

import ast
import re
from pathlib import Path

import pytest

import chatspan.core

SOURCE = Path(chatspan.core.__file__).parent.parent
INSERT = re.compile(r"\bINSERT\s+(?:OR\s+\w+\s+)?INTO\s+\w+(?:\s+AS\s+\w+)?\s*(\((?!\s*SELECT\b))?", re.IGNORECASE)


def strings_in(code):
    """Each string literal. An f-string is one, with a word in place of each expression."""
    tree = ast.parse(code)
    pieces = set()
    for node in ast.walk(tree):  # It reaches an f-string before that string's pieces.
        if isinstance(node, ast.JoinedStr):
            pieces.update(node.values)
            yield "".join(piece.value if isinstance(piece, ast.Constant) else "x" for piece in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in pieces:
            yield node.value


def inserts_in(code):
    """The beginning of each INSERT, and whether it names its columns."""
    return [(found[0], bool(found[1])) for text in strings_in(code) for found in INSERT.finditer(text)]


def test_every_insert_in_the_source_names_its_columns():
    inserts = [(path, *each) for path in SOURCE.rglob("*.py") for each in inserts_in(path.read_text("utf-8"))]
    assert len(inserts) > 20
    assert [f"{path.relative_to(SOURCE)}: {start}" for path, start, is_named in inserts if not is_named] == []


@pytest.mark.parametrize(
    ("code", "is_named"),
    [
        ("'INSERT INTO jobs VALUES (?)'", False),
        ("'INSERT OR IGNORE INTO jobs SELECT * FROM other'", False),
        ("f'INSERT INTO {table} VALUES ({marks})'", False),
        ("'INSERT INTO jobs AS own (id) VALUES (?)'", True),
        ("f'INSERT INTO {table} ({columns}) VALUES ({marks})'", True),
    ],
)
def test_the_check_tells_the_two_kinds_apart(code, is_named):
    assert [named for _, named in inserts_in(code)] == [is_named]
