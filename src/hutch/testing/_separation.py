"""Checks that one sandbox learns nothing of another, whether that has ended or runs beside it."""

import json
import os
import random
import threading
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from hutch.testing._expect import ended, eventually, expect, same
from hutch.testing._framework import Subject, check

_PROGRAM = files(__package__).joinpath("_traces.py").read_text()
_EVERYWHERE = {"files", "environment", "interpreter"}
_TIMEOUT = 100


def _leave_traces(subject: Subject, meanwhile: Callable[[str], object] | None = None) -> str:
    """Returns the clues with which to look for them."""
    subject.needs_enforced("filesystem", "network")
    secret, chunks, done = os.urandom(8).hex(), [], threading.Event()

    def on_stdout(text: str) -> None:
        chunks.append(text)
        if meanwhile and text.endswith("\n"):
            meanwhile("".join(chunks))
            done.set()

    result = subject.run(
        f"{_PROGRAM}\nleave({secret!r}, stay={bool(meanwhile)})",
        args=[secret],
        stdin=secret,
        env={"LEFT": secret},
        on_stdout=on_stdout,
        cancel=done,
        timeout=_TIMEOUT,
    )
    ended(result, "cancelled" if meanwhile else "ok")
    findable = set(json.loads(result.stdout)["findable"])
    expect(findable >= _EVERYWHERE, f"the code found only {findable} of its own traces")
    return result.stdout


def _find_traces(subject: Subject, clues: str, **options: Any) -> list[str]:
    result = subject.run(f"{_PROGRAM}\nreport({clues.strip()})", timeout=_TIMEOUT, **options)
    ended(result, "ok")
    return result.stdout.splitlines()


@check
def a_run_sees_nothing_of_the_one_before(subject: Subject) -> None:
    # Under an unusual limit, so that it is not a sandbox that was made ahead of the first.
    disk = random.randrange(2**24, 2**25, 4096)
    search = partial(_find_traces, subject, _leave_traces(subject), disk=disk)
    found = search()
    # Among the host's processes, those of the first are seen until they have died.
    if found == ["command line"] and not subject.is_container():
        eventually(lambda: not search(), "the first run's processes live on")
    else:
        same(found, [])


@check
def sandboxes_do_not_see_each_other(subject: Subject) -> None:
    found: set[str] = set()
    _leave_traces(subject, lambda clues: found.update(_find_traces(subject, clues)))
    if not subject.is_container():  # it may share the host's list of processes
        found.discard("command line")
    same(found, set())
