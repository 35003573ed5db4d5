"""Remove each protection in turn, in a copy of the source. Fails unless its test then fails.

    python stress/mutations.py                  # as root, on cgroup v1
    python stress/mutations.py seccomp 'core'   # only the rows with one of these in their name
    python stress/mutations.py --check          # only see that each row applies and names a test
    python stress/mutations.py --diff 'core'    # only show what these rows change

The rows are in mutations_table.py, and mutations_edits.py has the edits that they can make.
hutch's own `verify` is removed too, or it would answer for the tests.

A test runs less contained than usual, so each gets its own mount, PID, network, IPC and UTS
namespaces around hutch's. Before you add a row, read its test: it must only observe, or touch
what it made itself.
"""

import argparse
import ast
import compileall
import contextlib
import ctypes
import difflib
import os
import py_compile
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import hypothesis.strategies  # noqa: F401 - imported once, for every fork
import pytest
from mutations_edits import Source, StaleEdit
from mutations_table import MUTATIONS, SELF_CHECK

CHECKOUT = Path(__file__).resolve().parents[1]
CAUGHT = "caught"

_NEW_NAMESPACES = 0x6C020000  # mount, PID, network, IPC and UTS
_SET_UP = "mount --make-rprivate / && mount -t proc proc /proc && ip link set lo up"
_TIME_TO_CLEAR_UP = 10
# A change that only breaks hutch would fail any test, and so says nothing of this one.
_BREAKAGE = re.compile(r"\b(Backend|BackendUnavailable|Name|Import|Type|Attribute)Error: ")


class Copy:
    """The source and the tests, in a folder that any user can enter."""

    def __init__(self, folder):
        self.folder = folder
        folder.chmod(0o755)
        shutil.copytree(CHECKOUT / "src", folder / "src")
        for package in ("_guest", "_os", "_wire"):  # a sandbox cannot write their bytecode
            compileall.compile_dir(folder / "src/hutch" / package, quiet=1)
        skipped = shutil.ignore_patterns("__pycache__", "target")
        shutil.copytree(CHECKOUT / "tests", folder / "tests", ignore=skipped)
        shutil.copy(CHECKOUT / "pyproject.toml", folder)
        self._source = Source(folder / "src/hutch")
        self._log = folder / "pytest.log"
        self._log.touch()
        self._tests = {path: path.read_text() for path in folder.glob("tests/**/test_*.py")}
        self._env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(folder / "src"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        for name in ("HOME", "TMPDIR"):
            (folder / name.lower()).mkdir()
            self._env[name] = str(folder / name.lower())

    def locate(self, test):
        """The node id of `name`, `name[parameters]` or `file.py::name`."""
        file, _, name = test.rpartition("::")
        found = [
            path.relative_to(self.folder)
            for path, text in self._tests.items()
            if f"def {name.partition('[')[0]}(" in text and file in ("", path.name)
        ]
        if len(found) != 1:
            sys.exit(f"{len(found)} files define {test}")
        return f"{found[0]}::{name}"

    @contextlib.contextmanager
    def edited(self, edits):
        with contextlib.ExitStack() as undo:
            for path, text in self._source.edited(edits).items():
                undo.callback(_rewrite, path, path.read_text())
                _rewrite(path, text)
            yield

    def collect(self, tests):
        if _in_fork(self._pytest, tests, "--collect-only"):
            sys.exit(self._log.read_text()[-2000:])

    def test(self, tests, *options):
        """The kind and the message of each failure, error or skip."""
        (report := self.folder / "report.xml").unlink(missing_ok=True)
        _in_fork(_in_namespaces, self._pytest, tests, f"--junitxml={report}", *options)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if not cases:
            sys.exit(f"no test ran:\n{self._log.read_text()}")
        return [
            (each.tag, " ".join(re.findall("^E +(.*)", each.text, re.M)) or each.text)
            for case in cases
            for each in case
        ]

    def _pytest(self, tests, *options):
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self._env)
        tempfile.tempdir = None
        sys.path.insert(0, self._env["PYTHONPATH"])
        with self._log.open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        arguments = ["-p", "pytest_timeout", "-q", "--tb=short", *options]
        return pytest.main([*arguments, *map(self.locate, tests)])


def _rewrite(path, text):
    path.write_text(text)
    py_compile.compile(path, doraise=True)  # within one second, the old bytecode may look current


def _fork(function, *arguments):
    """The child exits with what `function` returns."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        status = function(*arguments) or 0
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _in_fork(function, *arguments):
    return os.waitpid(_fork(function, *arguments), 0)[1]


def _in_namespaces(*call):
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NAMESPACES):
        raise OSError(ctypes.get_errno(), "cannot make the namespaces around a test")
    _in_fork(_be_first_process, *call)


def _be_first_process(*call):
    """The namespaces end with this process, so it lets hutch's helpers clear up first."""
    subprocess.run(_SET_UP, shell=True, check=True)
    tests = _fork(*call)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.wait()[0] == tests:
                signal.alarm(_TIME_TO_CLEAR_UP)


def stale_rows(source, mutations):
    for mutation in mutations:
        try:
            source.edited(mutation.edits)
        except StaleEdit as error:
            yield f"{mutation.protection}: {error}"


def show_changes(source, mutation):
    print(mutation.protection)
    for path, text in source.edited(mutation.edits).items():
        before = ast.unparse(ast.parse(path.read_text()))
        _, _, *lines = difflib.unified_diff(before.splitlines(), text.splitlines(), n=0)
        for line in lines:
            if not line.startswith("@@"):
                print(f"  {path.name} {line[0]} {line[1:].strip()}")


def failures_with_every_protection(copy, mutations):
    """Each test must pass until its own row is applied, with `verify` as it will then be."""
    problems = []
    for in_verify in {each.in_verify for each in mutations}:
        tests = dict.fromkeys(each.test for each in mutations if each.in_verify == in_verify)
        with copy.edited(() if in_verify else SELF_CHECK.edits):
            problems += copy.test(tests)
    return problems


def judge(copy, mutation):
    with copy.edited(mutation.edits + (() if mutation.in_verify else SELF_CHECK.edits)):
        kind, message = next(iter(copy.test([mutation.test], "--exitfirst")), (None, ""))
    if kind is None:
        return "SURVIVED", ""
    is_broken = kind != "failure" or _BREAKAGE.search(message)
    return "BROKEN" if is_broken else CAUGHT, message


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--diff", action="store_true")
    options = parser.parse_args()
    chosen = [each for each in MUTATIONS if any(word in each.protection for word in options.words)]
    if not chosen:
        parser.error("no row has any of those words")
    source = Source(CHECKOUT / "src/hutch")
    if stale := list(stale_rows(source, chosen)):
        sys.exit("\n".join(["These rows do not fit the source:", *stale]))
    if options.diff:
        for mutation in chosen:
            show_changes(source, mutation)
        return 0
    if not options.check and os.geteuid() != 0:
        parser.error("only root can make the namespaces around a test; use --check")
    with tempfile.TemporaryDirectory(prefix="mut-", dir="/tmp") as folder:  # short, for sockets
        copy = Copy(Path(folder))
        if options.check:
            copy.collect(dict.fromkeys(each.test for each in chosen))
            print(f"{len(chosen)} rows apply")
            return 0
        if problems := failures_with_every_protection(copy, chosen):
            sys.exit("\n\n".join(["With nothing removed:", *map(": ".join, problems)]))
        verdicts = Counter()
        for mutation in chosen:
            verdict, why = judge(copy, mutation)
            verdicts[verdict] += 1
            shown = why[:150] if verdict == CAUGHT else why[-600:]
            print(f"{verdict:8} {mutation.protection}\n         {shown}", flush=True)
    print(f"{verdicts[CAUGHT]} of {len(chosen)} caught")
    return int(verdicts[CAUGHT] != len(chosen))


if __name__ == "__main__":
    sys.exit(main())
