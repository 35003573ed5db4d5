"""The short form of stress/cpython.py."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DRIVER = Path(__file__).parents[2] / "stress" / "cpython.py"


def test_tempfile_behaves_inside_as_it_does_outside(native):
    if not shutil.which("bwrap"):
        pytest.skip("the outside half needs bwrap")
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test.test_tempfile"):
        pytest.skip("this Python was installed without its test suite")
    done = subprocess.run([sys.executable, DRIVER, "test_tempfile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"native: (\d+) passed", done.stdout)[1]) > 50
