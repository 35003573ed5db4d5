"""A self-test of warm start, for a Python that hutch has not been tested with."""

from __future__ import annotations

import os

from hutch._c_modules import _signal
from hutch._guest.warm import run_script
from hutch._os import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_SECONDS = 30

_STACK = """
import sys
def dive(depth):
    try:
        return dive(depth + 1)
    except RecursionError:
        return depth
print(__name__, sys._getframe().f_back, sys.getrecursionlimit() - dive(0))
sys.exit(3)
"""
_SHUTDOWN = """
import atexit, os
class Noisy:
    def __del__(self, write=os.write):
        write(1, b"del ")
noisy = Noisy()
unflushed = open(1, "w", closefd=False)
unflushed.write("flushed")
atexit.register(os.write, 1, b"atexit ")
1 / 0
"""
# Each with the output and the exit code that `python SCRIPT` gives.
SAMPLES = {
    "the stack under a script": (_STACK, b"__main__ None 2\n", 3),
    "the end of a script": (_SHUTDOWN, b"atexit del flushed", 1),
}


def first_difference(startup_modules: set[str]) -> str | None:
    for subject, (source, *expected) in SAMPLES.items():
        readable, writable = os.pipe()
        if (pid := os.fork()) == 0:
            _become_script(startup_modules, source, writable)
        os.close(writable)
        with open(readable, "rb") as pipe:
            output = pipe.read()
        if [output, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])] != expected:
            return f"{subject} is not as in a new interpreter"
    return None


def _become_script(startup_modules: set[str], source: str, output: int) -> NoReturn:
    try:
        _signal.alarm(_SECONDS)
        os.dup2(output, 1)
        os.write(script := libc.memfd_create("self-test"), source.encode())
        run_script.hide_hutch(startup_modules)
        run_script.finish_template(preloaded=False)
        run_script.run_as_main(f"/proc/self/fd/{script}", [], [], None)
    except Exception:
        os._exit(1)
