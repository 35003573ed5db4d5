"""The short form of stress/mutations.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DRIVER = Path(__file__).parents[2] / "stress/mutations.py"

pytestmark = pytest.mark.timeout(300)


def drive(*arguments):
    done = subprocess.run([sys.executable, DRIVER, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_row_applies_and_names_a_test():
    assert drive("--check").endswith(" rows apply\n")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_a_removed_protection_fails_its_test(native):
    assert drive("namespace: IPC", "process: no bounding set").endswith("2 of 2 caught\n")
