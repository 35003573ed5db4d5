import contextlib
import os
import time
from pathlib import Path

import hutch
from hutch._backends.native.backend import Native

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return found


def processes_with(word):
    """{pid: parent} of those that have `word` in their command line."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if word.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                found[int(pid)] = int(
                    Path(f"/proc/{pid}/stat").read_text().split(") ")[1].split()[1]
                )
    return found


def sleeper():
    """Code that can be found from outside, and the word to find it by."""
    word = f"60.{int.from_bytes(os.urandom(4))}"
    return f"import os; os.execvp('sleep', ['sleep', '{word}'])", word


class Flaky(Native):
    """The real backend, but for sandboxes with FAIL=N, which fail to open N times."""

    def __init__(self):
        super().__init__()
        self.failures = {}

    async def open(self, spec):
        wanted = int(spec.policy.env.get("FAIL", 0))
        if self.failures.setdefault(wanted, 0) < wanted:
            self.failures[wanted] += 1
            raise hutch.BackendError("the backend broke")
        return await super().open(spec)
