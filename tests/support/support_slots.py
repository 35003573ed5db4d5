"""Getting successive runs into one slot, as this user or as an ordinary one with no cgroup.

PYTEST_DONT_REWRITE: test modules import this before they name it as a plugin.
"""

import contextlib
import inspect
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import support_users
from support_needs import require_backend

import hutch
from hutch.testing._expect import eventually

NATIVE = ("native", "native-ordinary")
LANDLOCK = ("landlock", "landlock-ordinary")
OWN = ("native", "landlock")
EVERY = NATIVE + LANDLOCK

_PROGRAM = Path(__file__).with_name("support_slot_caller.py").read_text()
_MOST_SLOTS = 8  # that take turns to serve one policy's runs

# What a function that is given to `Caller.call` finds there.
backend: str = ""
served: list[int] = []


def on(*cases):
    """Each case is "backend", or "backend-ordinary" for a user who has no cgroup."""
    return pytest.mark.parametrize("slots", cases, indirect=True)


class Caller:
    """A process that calls hutch. A slot is known by its guest's process id."""

    def __init__(self, backend, user=None, python=sys.executable, env=()):
        self.backend = backend
        options = {"env": os.environ | dict(env)}
        if user:
            python = support_users.PYTHON
            env = {"PATH": "/usr/bin:/bin", "HOME": user.home, "PYTHONPATH": user.packages}
            options = {"user": user.uid, "group": user.uid, "extra_groups": []}
            options |= {"env": env, "cwd": user.home}
        self.process = subprocess.Popen(
            [python, "-c", _PROGRAM, backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **options,
        )
        self.slot = None
        """The one that served the last run."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def begin(self, function, *args, **options):
        request = dedent(inspect.getsource(function)), function.__name__, args, options
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()

    def answer(self):
        value, error = pickle.load(self.process.stdout)
        assert error is None, error
        return value

    def call(self, function, *args, **options):
        """Call it in that process, where it sees none of its own module's names."""
        self.begin(function, *args, **options)
        return self.answer()

    def run(self, code, language="python", **options):
        result, self.slot = self.call(_run, dedent(code), language, **options)
        return result

    def kept_slot(self, **policy):
        """Returns one that has served twice. The next run with this policy gets a kept one too."""
        seen = []
        while len(seen) == len(set(seen)):
            assert len(seen) <= _MOST_SLOTS, "no slot served a second run"
            self.run("", **policy).check()
            seen.append(self.slot)
        return self.slot

    def next_in(self, slot, code, language="python", **options):
        """The result of the very next run that this slot serves."""
        for _ in range(_MOST_SLOTS):
            result = self.run(code, language, **options)
            if self.slot == slot:
                return result
        raise AssertionError("the slot did not serve again")

    def in_one_slot(self, first, second, own=(), **policy):
        """The results of two successive runs in one slot. `own` are options for the first."""
        self.kept_slot(**policy)
        planted = self.run(first, **policy | dict(own))
        return planted, self.next_in(self.slot, second, **policy)

    def finds(self, plant, look, **policy):
        """The JSON that `look` prints: in a new sandbox, and then in a slot just after `plant`."""
        planted, looked = self.in_one_slot(plant, look, **policy)
        assert planted.ok, planted.stderr
        return printed(self.run(look, **policy, max_file=next(_unused))), printed(looked)

    def assert_destroyed(self, slot, **policy):
        for _ in range(3):
            self.run("", **policy).check()
            assert self.slot != slot, "the slot served again"
        await_end(slot)

    def forker(self, slot):
        guest = psutil.Process(slot)
        if self.backend == "native":
            return guest.parent()
        return min(guest.children(), key=lambda child: (child.create_time(), child.pid))


_unused = iter(range(2**24, 2**25))  # each makes a policy that has never run


def _run(code, language, **options):
    return hutch.run(code, language, backend=backend, **options), served[-1]


def printed(result):
    assert result.ok, (result.status, result.stderr)
    return json.loads(result.stdout)


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def await_end(*pids):
    eventually(lambda: all(map(has_ended, pids)), "a slot's process is still there")


@pytest.fixture(scope="module")
def _callers():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def slots(request, _callers):
    """A `Caller`, which a module's tests share."""
    started, stack = _callers
    if request.param not in started:
        name, _, as_ordinary = request.param.partition("-")
        require_backend(name)
        user = request.getfixturevalue("ordinary_user") if as_ordinary else None
        started[request.param] = stack.enter_context(Caller(name, user))
    return started[request.param]
