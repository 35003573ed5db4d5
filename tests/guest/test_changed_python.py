"""On a Python whose private names differ, hutch is slower and never broken.

Each test makes a real interpreter differ, through a .pth file in a virtual environment.
"""

import subprocess
import sys

import pytest
from native_callers import put
from support_needs import require_backend

from hutch._guest.warm import warm_start

pytest_plugins = ["native_callers"]

PROGRAM = """
    options = dict(backend=os.environ["BACKEND"], preload=["decimal"])
    code = "import sys; print('started_with' in open('/proc/self/cmdline').read(), sys.argv[1:])"
    result = hutch.run(code + "; sys.exit(3)", args=["é"], **options)
    assert (result.exit_code, result.stderr) == (3, ""), result
    with hutch.Sandbox(**options) as box:
        assert box.run(code, args=["é"]).stdout == result.stdout
        assert box.interpreter().run("{'é': [1.5, None]}").json() == {"é": [1.5, None]}
    is_fork, arguments = result.stdout.split()
    assert arguments == "['é']"
    print("warm" if is_fork == "True" else "cold")
"""
UNTESTED = "import sys; sys.hexversion = 0x03FF00F0\n"
STILL_WARM = {
    "scanner-wants-more": """
import _json, json.scanner
json.scanner.make_scanner = json.scanner.py_make_scanner
_json.make_scanner = lambda context: context.future_hook
""",
    "encoder-arguments-swapped": """
import _json, json.encoder
json.encoder.c_make_encoder = None
real = _json.make_encoder
_json.make_encoder = lambda a, b, c, d, key, item, *rest: real(a, b, c, d, item, key, *rest)
""",
    "no-json-module": "import sys; sys.modules['_json'] = None",
    "c-modules-emptied": """
import collections, signal, socket, ssl, struct, sys
for name in "_collections", "_signal", "_socket", "_struct":
    sys.modules[name] = type(sys)(name)
""",
    "untested-but-alike": UNTESTED,
}
GOES_COLD = {
    "no-call": "import operator, _operator; del _operator.call",
    "partial-in-python": """
import functools, _functools
_functools.partial = lambda function, *first: lambda *rest: function(*first, *rest)
""",
    "no-file-runner": """
import ctypes
real = ctypes.PyDLL.__getitem__
ctypes.PyDLL.__getitem__ = lambda dll, name: real(dll, name.replace("PyRun_Simple", "Gone"))
""",
}
# Only a script that runs to its end shows this one.
UNTESTED_AND_DIFFERENT = f"""{UNTESTED}
import ctypes
real = ctypes.PyDLL.__getitem__
ctypes.PyDLL.__getitem__ = lambda dll, name: real(dll, "abort" if name == "exit" else name)
"""


def use_venv(caller, files, backend):
    require_backend(backend)
    prefix = caller.folder / "venv"
    subprocess.run([caller.python, "-m", "venv", "--without-pip", prefix], check=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    put(packages, files)
    caller.python, caller.env["BACKEND"] = str(prefix / "bin/python"), backend


def start_kind(caller, change, backend="native"):
    use_venv(caller, {"change.py": change, "change.pth": "import change\n"}, backend)
    return caller.do(PROGRAM).strip()


@pytest.mark.parametrize("change", STILL_WARM)
def test_public_modules_stand_in_and_starts_stay_warm(own_caller, change):
    assert start_kind(own_caller, STILL_WARM[change]) == "warm"


@pytest.mark.parametrize("change", GOES_COLD)
def test_starts_go_cold_when_a_private_name_differs(own_caller, change):
    assert start_kind(own_caller, GOES_COLD[change]) == "cold"


@pytest.mark.parametrize("backend", ["native", "landlock", "bubblewrap", "host"])
def test_and_on_each_backend_for_an_ordinary_user(ordinary_caller, backend):
    assert start_kind(ordinary_caller, GOES_COLD["no-call"], backend) == "cold"


@pytest.mark.parametrize("backend", ["native", "landlock", "host"])
def test_an_untested_python_that_behaves_differently_starts_cold(own_caller, backend):
    assert start_kind(own_caller, UNTESTED_AND_DIFFERENT, backend) == "cold"


def test_the_reason_is_logged(own_caller):
    start_kind(own_caller, GOES_COLD["no-call"])
    program = "import logging; logging.basicConfig(level='INFO', stream=sys.stdout); hutch.run('')"
    assert "cannot import name 'call'" in own_caller.do(program)


@pytest.mark.parametrize("subject", ["the stack under a script", "the end of a script"])
def test_the_samples_expect_what_plain_python_does(subject, tmp_path):
    from hutch._guest.warm.self_test import SAMPLES

    source, *expected = SAMPLES[subject]
    (tmp_path / "main.py").write_text(source)
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True)
    assert [done.stdout, done.returncode] == expected


def test_this_python_is_one_that_warm_start_knows():
    assert sys.version_info[:2] <= warm_start.NEWEST_TESTED
