"""The shape of the source. import-linter checks the order of the layers; these are the rules that it cannot state."""

import ast
import io
import tokenize
from pathlib import Path

import grimp

CORE = Path(__file__).parents[1] / "core/chatspan/core"
KERNEL = [
    "gateway.py",
    "app",
    "nodes",
    "inbound",
    "agent",
    "outbound",
    "plugins",
    "accounts",
    "store",
    "config",
    "base",
]
PACKAGES = ["chatspan.sdk", "chatspan.core", "chatspan.bridges", "chatspan.contrib", "chatspan.testing"]


def lines_of_code(path):
    """Without blank lines, comments and docstrings."""
    source = path.read_text("utf-8")
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    lines = {line for token in code for line in range(token.start[0], token.end[0] + 1)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            lines -= set(range(node.lineno, node.end_lineno + 1))
    return len(lines)


def kernel_size():
    files = [
        file for name in KERNEL for file in ([CORE / name] if name.endswith(".py") else (CORE / name).rglob("*.py"))
    ]
    return sum(map(lines_of_code, files))


def import_cycles():
    """Each set of modules that all import one another, with imports under TYPE_CHECKING and inside functions."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    def reachable(start):
        found, pending = set(), list(imports[start])
        while pending:
            if (module := pending.pop()) not in found:
                found.add(module)
                pending += imports[module]
        return found

    reach = {module: reachable(module) for module in imports}
    cycles = {frozenset(other for other in reach[module] if module in reach[other]) for module in imports}
    return [sorted(cycle) for cycle in cycles if len(cycle) > 1], graph


def test_the_kernel_stays_under_12000_lines_of_code():
    assert 5000 < kernel_size() < 12_000


def test_no_import_cycle_holds_more_than_three_files_or_crosses_a_package():
    cycles, graph = import_cycles()

    def package_of(module):
        return module if graph.find_children(module) else module.rpartition(".")[0]

    assert [cycle for cycle in cycles if len(cycle) > 3 or len(set(map(package_of, cycle))) > 1] == []


def test_nothing_below_the_app_layer_is_given_the_runtime():
    below = [file for file in CORE.rglob("*.py") if file.relative_to(CORE).parts[0] not in ("app", "gateway.py", "cli")]
    nodes = ((file.name, node) for file in below for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    names = [name for name, node in nodes if "runtime" in (getattr(node, "attr", ""), getattr(node, "arg", ""))]
    assert names == []
