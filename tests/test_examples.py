import subprocess
import sys
from pathlib import Path

import pytest

import hutch

CHECKOUT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.usefixtures("native")


def test_fixing_a_project():
    example = [sys.executable, CHECKOUT / "examples/fix_a_project.py"]
    printed = subprocess.run(example, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.index("1 failed") < printed.index("before: error") < printed.index("1 passed")
    assert printed.endswith("after: ok\nFix add\nAdd calc\ndef add(a, b):\n    return a + b\n")


def test_hutchs_own_unit_tests_run_in_a_sandbox_on_this_checkout():
    units = ["tests/model/test_result.py", "tests/guest/test_wire.py"]
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *units]
    with hutch.Sandbox(project=CHECKOUT, policy="workstation") as box:
        assert " passed" in box.exec(command).check().stdout
