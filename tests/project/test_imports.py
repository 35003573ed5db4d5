"""What import-linter cannot see: modules that are named in text, and the cost of `import hutch`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import hutch

PACKAGE = Path(hutch.__file__).parent
# These two exist to load other packages lazily.
LAZY_TABLES = {"__init__.py", "_backends/registry.py"}


def modules_named_in_text():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                for name in re.findall(r"\bhutch((?:\._\w+)(?:\.\w+)*)", node.value):
                    yield path.relative_to(PACKAGE), Path(*name.split("."))


def test_a_module_that_is_named_in_text_exists():
    named = {module for _, module in modules_named_in_text()}
    assert len(named) > 10
    assert not [
        m for m in named if not (PACKAGE / m).is_dir() and not (PACKAGE / f"{m}.py").exists()
    ]


def test_text_names_only_a_sibling_or_the_guest_code_that_another_process_runs():
    escapes = [
        (str(path), str(module))
        for path, module in modules_named_in_text()
        if str(path) not in LAZY_TABLES
        and module.parts[0] != "_guest"
        and path.parent not in (module, module.parent)
    ]
    assert escapes == []


def test_importing_hutch_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import hutch; print(*set(sys.modules) - before)"
    command = [sys.executable, "-S", "-c", code]
    assert subprocess.check_output(command, cwd=PACKAGE.parent, text=True) == "hutch\n"
