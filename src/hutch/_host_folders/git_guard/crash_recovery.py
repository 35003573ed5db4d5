"""Disarming what the code left, even if its caller is killed first.

A caller keeps a file for each open sandbox, in a folder that it holds a lock on. A watcher process
waits for that lock. If the watcher is killed too, the next sandbox with a writable folder does it.
A record is trusted, so every sandbox that could write to the records has them hidden. Once open,
their folder is used by its descriptor, since the code may make an ancestor inaccessible.
"""

import contextlib
import fcntl
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial

from hutch._host_folders.git_guard.baseline import Baseline
from hutch._host_folders.git_guard.disarm import disarm
from hutch._os import locked_dirs

# The code dies a moment after its caller, and can write until then.
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2)


def write(folder: int, baseline: Baseline) -> str:
    name = f"{os.urandom(8).hex()}.json"
    with open(name, "x", opener=partial(os.open, mode=0o600, dir_fd=folder)) as file:
        json.dump(baseline._asdict(), file)
    return name


def sweep(parent: str, warn: Callable[[str], object]) -> None:
    def finish(folder: str) -> None:
        fd = os.open(folder, os.O_RDONLY)
        try:
            _disarm_all(_read_all(fd), warn)
        finally:
            os.close(fd)
        locked_dirs.remove_tree(folder)

    locked_dirs.sweep(parent, finish)


def watch(folder: str) -> None:
    """The watcher process's main function."""
    lock = os.open(folder, os.O_RDONLY)
    os.write(sys.stdout.fileno(), b"ready")
    fcntl.flock(lock, fcntl.LOCK_EX)
    baselines = _read_all(lock)
    _disarm_all(baselines, _warn_on_stderr)
    # Whoever reads the caller's stderr must not have to wait for the rest.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for pause in _PAUSES if baselines else ():
        time.sleep(pause)
        _disarm_all(baselines, _warn_on_stderr)
    locked_dirs.remove_tree(folder)


def _read_all(folder: int) -> list[Baseline]:
    baselines, opener = [], partial(os.open, dir_fd=folder)
    with contextlib.suppress(FileNotFoundError):  # a sweep came first
        for name in os.listdir(folder):
            # A truncated one was being written, so its code had not started.
            with open(name, opener=opener) as file, contextlib.suppress(ValueError, TypeError):
                baselines.append(Baseline(**json.load(file)))
    return baselines


def _disarm_all(baselines: list[Baseline], warn: Callable[[str], object]) -> None:
    for report in list(map(disarm, baselines)):
        for line in (*report.disarmed, *report.failures):
            warn(line)


def _warn_on_stderr(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"hutch: {line}\n"))
