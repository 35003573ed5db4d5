"""The short form of stress/mutations.py."""

import importlib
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


@pytest.fixture
def edits(monkeypatch):
    monkeypatch.syspath_prepend(DRIVER.parent)
    return importlib.import_module("mutations_edits")


def test_every_row_applies_and_names_a_test():
    assert drive("--check").endswith(" rows apply\n")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_a_removed_protection_fails_its_test(native):
    assert drive("namespace: IPC", "process: no bounding set").endswith("2 of 2 caught\n")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("one.py", "def confine(): return [mount(NO_SUID | NO_EXEC), mount(NO_SUID)]"),
        (
            "moved/other.py",
            "def confine():\n"
            "    flags = NO_EXEC | NO_SUID  # reworded\n"
            "    return [mount(flags), mount(NO_SUID)]",
        ),
    ],
    ids=["before", "after"],
)
def test_an_edit_outlasts_a_refactoring(edits, tmp_path, file, text):
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    path.write_text(text)
    edited = edits.Source(tmp_path).edited([edits.drop("confine", "NO_SUID", near="NO_EXEC")])
    names = {"NO_SUID": 2, "NO_EXEC": 8, "mount": int}
    exec(edited[path], names)
    assert names["confine"]() == [8, 2]


def test_an_edit_that_does_not_fit_says_which_name(edits, tmp_path):
    (tmp_path / "one.py").write_text("LIMIT = 1\ndef confine(): write(a); write(b)")
    (tmp_path / "other.py").write_text("LIMIT = 2")
    for edit, message in [
        (edits.skip("restrict"), "no module defines restrict"),
        (edits.define("LIMIT", 3), "say one.LIMIT or other.LIMIT"),
        (edits.define("one.LIMIT", 1), "the edit of one.LIMIT changes nothing"),
        (edits.skip("confine", "unshare"), "confine has no call to 'unshare'"),
        (edits.skip("confine", "write"), "confine has more than one call to 'write'"),
        (edits.skip("confine", "write", near="c"), "confine has no call to 'write' near 'c'"),
        (edits.replace("confine", "a", edits.Code("ALLOW")), "'ALLOW' is not defined in confine"),
    ]:
        with pytest.raises(edits.StaleEdit, match=message):
            edits.Source(tmp_path).edited([edit])
