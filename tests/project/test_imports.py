"""The cost of importing the package."""

import subprocess
import sys
from pathlib import Path

import hutch

PACKAGE = Path(hutch.__file__).parent


def test_importing_hutch_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import hutch; print(*set(sys.modules) - before)"
    command = [sys.executable, "-S", "-c", code]
    assert subprocess.check_output(command, cwd=PACKAGE.parent, text=True) == "hutch\n"
