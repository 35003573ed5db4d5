"""From 3.15, Python reports each missing folder that a .pth file names, but not to the code."""

import json
import os
import subprocess

import pytest
from native_callers import put
from support_needs import require_backend

pytest_plugins = ["native_callers"]

EVERY_WAY = """
    code, options = json.load(sys.stdin)
    with hutch.Sandbox(**options) as box:
        results = [box.run(code), box.exec(["python3", "-c", code])]
    print(json.dumps([result.stdout + result.stderr for result in results]))
"""


@pytest.fixture
def packages(caller):
    """Those of a virtual environment on the newest Python."""
    newest = os.environ.get("HUTCH_TEST_NEWEST") or pytest.skip("HUTCH_TEST_NEWEST is not set")
    prefix = caller.folder / "venv"
    subprocess.run([f"{newest}/bin/python", "-m", "venv", "--without-pip", prefix], check=True)
    return next(prefix.glob("lib/*/site-packages"))


def said(caller, code, backend, *, named, **options):
    """The caller fails if hutch logs a warning."""
    require_backend(backend)
    if backend == "firejail" and caller.uid != os.geteuid():
        pytest.skip("firejail needs a user with an account")
    python = str(caller.folder / "venv/bin/python")
    if named:
        options["python"] = python
    else:
        caller.python = python
    answers = json.loads(caller.do(EVERY_WAY, json.dumps([code, options | {"backend": backend}])))
    assert answers[0] == answers[1]
    return answers[0]


@pytest.mark.parametrize("named", [False, True], ids=["callers", "named"])
@pytest.mark.parametrize("backend", ["native", "bubblewrap", "landlock", "firejail"])
def test_a_source_is_importable_if_shown_and_passed_over_quietly_if_not(
    caller, packages, backend, named
):
    top = put(caller.folder, {f"{name}/{name}.py": "" for name in ("shown", "unseen", "near")})
    lines = {
        "shown": top / "shown",
        "a": f"\ufeff# b\r\n{top}/unseen \r\n",
        "b": "../../../../near",
    }
    put(packages, {f"{name}.pth": str(text) for name, text in (lines | {"c": "/var/lib"}).items()})
    code = (
        "for name in 'shown', 'unseen', 'near':\n"
        "    with __import__('contextlib').suppress(ImportError, PermissionError):\n"
        "        print(__import__(name).__name__)"
    )
    assert said(caller, code, backend, named=named, read=[f"{top}/shown"]) == "shown\n"


def test_the_rest_of_a_file_holds(caller, packages):
    put(packages, {"a.pth": "/var/lib\nimport sys; sys.ran = 'ran'\nown", "own/own.py": ""})
    code = "import own, sys; print(sys.ran)"
    for backend, named in ("native", True), ("native", False), ("bubblewrap", False):
        assert said(caller, code, backend, named=named) == "ran\n"


@pytest.mark.parametrize("backend", ["native", "bubblewrap"])
def test_what_a_named_environment_names_is_neither_made_nor_shown(caller, packages, backend):
    top = put(caller.folder, {"secret.pth": "/var/lib\n# secret"})
    places = ["/workspace/src", "/tmp/src", "/home/sandbox/src", "/etc/passwd/a", "/etc/shadow"]
    put(packages, {"a.pth": "\n".join([*places, "/proc/a", "a" * 300 + "/../" * 9 + "\0"])})
    put(packages, {os.fsdecode(b"\xff\n --bind .pth"): "/var/lib", "folder.pth/a": ""})
    (packages / "link.pth").symlink_to(top / "secret.pth")
    code = f"import os; print(*filter(os.path.exists, {[*places, str(packages / 'link.pth')]}))"
    assert said(caller, code, backend, named=True) == "\n"


def test_what_the_callers_python_says_as_it_starts_is_no_failure(own_caller):
    prefix = own_caller.folder / "venv"
    subprocess.run([own_caller.python, "-m", "venv", "--without-pip", prefix], check=True)
    noise = "import os; os.getpid() == 1 and os.write(2, b'more than a pipe holds' * 9999)"
    put(next(prefix.glob("lib/*/site-packages")), {"a.pth": noise})
    own_caller.python = str(prefix / "bin/python")
    assert own_caller.output("print(1)") == "1\n"
