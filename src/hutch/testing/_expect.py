"""Assertions for the checks, which cannot use `assert`: `python -O` drops it."""

import reprlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hutch._model.result import Result
from hutch._sandbox.sandbox import Sandbox

OVERSHOOT = 48
"""MiB past its limit, for a hog whose sandbox must survive it. Under gVisor, code that goes much
further can outrun the watchdog, and takes the sandbox along."""
WAIT_TIMEOUT = 20
"""Seconds allowed for what should happen at once, even on a loaded machine."""

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 600
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 30


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def same(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"got {_brief.repr(actual)}, expected {_brief.repr(expected)}")


def contains(text: str, part: str) -> None:
    expect(part in text, f"{part!r} is not in {_brief.repr(text)}")


def ended(result: Result, status: str, stdout: str | None = None) -> None:
    """It has this status and, if that is given, exactly this output."""
    if result.status != status:
        raise AssertionError(f"expected {status}, got {result!r}\n{result.stderr[-2000:]}")
    if stdout is not None:
        same(result.stdout, stdout)


@contextmanager
def raises(*kinds: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kinds:
        return
    raise AssertionError(f"no {' or '.join(kind.__name__ for kind in kinds)} was raised")


def eventually(condition: Callable[[], object], failure: str) -> None:
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        expect(time.monotonic() < deadline, failure)
        time.sleep(0.02)


def sleepers(box: Sandbox, seconds: int) -> int:
    """How many processes in the workspace are `sleep SECONDS`. The number tells them apart."""
    # Some backends show the host's processes too, so this asks where each one works.
    # Where one command may not ask that of another, it can signal only its own sandbox's.
    listing = box.exec("""
for process in /proc/[0-9]*; do
    cwd=$(readlink $process/cwd) || { kill -0 ${process#/proc/} && cwd=$PWD; }
    case $cwd/ in "$PWD"/*) cat $process/cmdline; echo; esac
done
""").check()
    return listing.stdout.split("\n").count(f"sleep\0{seconds}\0")


def await_sleeper(box: Sandbox, seconds: int) -> None:
    """A job in the background may not have become `sleep` yet when its command ends."""
    eventually(lambda: sleepers(box, seconds) == 1, "the job did not start")
