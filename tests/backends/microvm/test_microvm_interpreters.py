"""The interpreters that a VM's guest and its code run on."""

import os
import subprocess
import sys

import platformdirs
import pytest
from support_builds import build_python

import hutch

RUN = """
import hutch
code = "import os; print('.so.9.9' in open('/proc/self/maps').read(), os.getenv('LD_ORIGIN_PATH'))"
print(hutch.run(code, backend=hutch.MicroVM(accel="tcg"), timeout=300).check().stdout, end="")
"""


@pytest.mark.needs("cc")
@pytest.mark.parametrize("by_origin", [True, False], ids=["$ORIGIN", "LD_LIBRARY_PATH"])
def test_the_callers_python_boots_however_it_finds_its_library(vm, tmp_path, by_origin):
    python = build_python(tmp_path, by_origin=by_origin)
    folders = [os.path.dirname(package.__path__[0]) for package in (hutch, platformdirs)]
    env = os.environ | {"PYTHONPATH": ":".join(folders)}
    env |= {} if by_origin else {"LD_LIBRARY_PATH": str(tmp_path / "lib")}
    done = subprocess.run([python, "-c", RUN], env=env, capture_output=True, text=True)
    assert done.stdout == "True None\n", done.stderr


def test_a_named_python_runs_only_as_the_code(vm, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "a.pth").write_text("import os, sys; sys.started_as = os.getuid()")
    code = "import sys; print(sys.started_as, 'decimal' in sys.modules)"
    result = hutch.run(code, backend=vm, python=tmp_path, preload=["decimal"], timeout=300)
    assert result.stdout == "1000 True\n", result.stderr


def test_an_editable_install_that_is_not_shown_adds_nothing_to_stderr(vm, tmp_path):
    newest = os.environ.get("HUTCH_TEST_NEWEST") or pytest.skip("HUTCH_TEST_NEWEST is not set")
    subprocess.run([f"{newest}/bin/python", "-m", "venv", "--without-pip", tmp_path], check=True)
    packages = next(tmp_path.glob("lib/python*/site-packages"))
    (packages / "a.pth").write_text("/workspace/src\nimport sys; sys.ran = 1")
    result = hutch.run("import sys; print(sys.ran)", backend=vm, python=tmp_path, timeout=300)
    assert (result.stdout, result.stderr) == ("1\n", "")
