"""Calling hutch from another process: as this user, as an ordinary one, or on another Python.

PYTEST_DONT_REWRITE: test modules import this before they name it as a plugin.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import platformdirs
import pytest
import support_users

import hutch

PRELUDE = "import json, os, subprocess, sys, time\nimport hutch\n"

_RUN = """
code, language, options = json.loads(sys.stdin.read())
try:
    print(json.dumps(hutch.run(code, language, backend="native", **options).to_dict()))
except hutch.PolicyError as error:
    print(json.dumps({"refused": str(error)}))
"""


@dataclass
class Caller:
    """`folder` is the caller's own, with whatever a test has put there."""

    python: str
    folder: Path
    env: dict
    uid: int

    def start(self, program, *, through=(), **options):
        if self.uid != os.geteuid():
            owner = f"{self.uid}:{self.uid}"
            subprocess.run(["chown", "-hR", owner, self.folder], check=True)
            options |= {"user": self.uid, "group": self.uid, "extra_groups": []}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = [*through, self.python, "-c", PRELUDE + dedent(program)]
        return subprocess.Popen(argv, env=self.env, cwd=self.folder, text=True, **pipes | options)

    def do(self, program, stdin="", **options):
        """Run a program that uses hutch. It must succeed, and say nothing on stderr."""
        with self.start(program, **options) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=100)
            finally:
                process.kill()
        assert (process.returncode, stderr) == (0, ""), stderr
        return stdout

    def run(self, code, language="python", **options):
        request = json.dumps([dedent(code), language, options], default=os.fspath)
        answer = json.loads(self.do(_RUN, request))
        if "refused" in answer:
            raise hutch.PolicyError(answer["refused"])
        return SimpleNamespace(**answer)

    def output(self, code, language="python", **options):
        result = self.run(code, language, **options)
        assert result.status == "ok", result.stderr
        return result.stdout

    def sh(self, script, **options):
        return self.output(script, "bash", **options)


@pytest.fixture(scope="session")
def importable(tmp_path_factory):
    """A folder from which any Python can import hutch."""
    folder = tmp_path_factory.mktemp("importable")
    for package in (hutch, platformdirs):
        (folder / package.__name__).symlink_to(package.__path__[0])
    return folder


@pytest.fixture
def folder():
    """Unlike `tmp_path`, one that can be given to another user."""
    path = Path(tempfile.mkdtemp(prefix="hutch-test-", dir="/tmp"))
    yield path
    subprocess.run(["chmod", "-R", "u+rwX", path])
    subprocess.run(["rm", "-rf", path])


@pytest.fixture
def own_caller(native, folder, importable):
    env = {**os.environ, "PYTHONPATH": str(importable)}
    return Caller(sys.executable, folder, env, os.geteuid())


@pytest.fixture
def ordinary_caller(ordinary_user, folder):
    env = {
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "HOME": str(ordinary_user.home),
        "PYTHONPATH": str(ordinary_user.packages),
    }
    return Caller(support_users.PYTHON, folder, env, ordinary_user.uid)


@pytest.fixture(params=["own", "ordinary"])
def caller(request):
    return request.getfixturevalue(f"{request.param}_caller")


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def need_root():
    if os.geteuid() != 0:
        pytest.skip("this needs root")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def output(code, language="python", **options):
    return hutch.run(dedent(code), language, backend="native", **options).check().stdout


def sh(script, **options):
    return output(script, "bash", **options)


def descendants(pid):
    parents = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(entry):
            parents.setdefault(int(fields[1]), []).append(int(entry))
    found = [pid]
    for each in found:
        found += parents.get(each, [])
    return found[1:]


def is_running(pid):
    return _stat(pid)[:1] not in ([], ["Z"])


def _stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []
