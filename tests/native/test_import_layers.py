"""The package's layers, and the cost of importing it."""

import ast
import subprocess
import sys
from pathlib import Path

import hutch

PACKAGE = Path(hutch.__file__).parent
LAYERS = [
    *("__init__", "__main__", "_cli", "_doctor"),
    *("_server", "integrations", "tools", "_tools", "_validate"),
    *("testing", "protocol", "workspaces"),
    *("_batch", "_sandbox", "_backends", "_egress", "_linux", "_model", "_guest"),
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("hutch."))


def test_imports_point_only_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in LAYERS, f"give {own} its place in LAYERS"
        above = LAYERS[: LAYERS.index(own)]
        upward += [(str(path), layer) for layer in imported_layers(path) if layer in above]
    assert upward == []


def test_importing_hutch_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import hutch; print(*set(sys.modules) - before)"
    command = [sys.executable, "-S", "-c", code]
    assert subprocess.check_output(command, cwd=PACKAGE.parent, text=True) == "hutch\n"
