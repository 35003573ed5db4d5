"""Checks of saving and branching a workspace."""

from hutch._model.errors import PolicyError
from hutch._sandbox.sandbox import Sandbox
from hutch.testing._expect import ended, raises, same
from hutch.testing._form import Subject, check

_WORK = """
import os
os.makedirs("src/empty")
open("src/data", "wb").write(bytes(range(256)) * 5000)
open("src/\\u00e9 " + "n" * 150, "w").close()
os.symlink("src/data", "near")
os.link("src/data", "twin")
os.utime("src/data", (1e9, 1e9))
os.utime("src", (2e9, 2e9))
"""


def _state(box: Sandbox) -> list[tuple[object, ...]]:
    state: list[tuple[object, ...]] = []
    for each in box.files.list(recursive=True):
        content = box.files.read_bytes(each.path) if each.type == "file" else each.target
        state.append((each.path, each.type, each.mode, round(each.mtime or 0, 3), content))
    return state


@check
def a_snapshot_and_a_fork_have_the_files_modes_times_and_links(subject: Subject) -> None:
    box = subject.sandbox(files={"gone": "seeded"})
    ended(box.run(_WORK), "ok")
    box.files.remove("gone")
    box.files.write("tool", "#!/bin/sh\n", mode=0o751)
    state = _state(box)
    same(len(state), 7)
    path = subject.host_folder() / "state.tar"
    same(box.snapshot(path), [])
    same(_state(subject.sandbox(snapshot=path)), state)
    with box.fork() as copy:
        same(_state(copy), state)
        copy.files.write("src/data", "changed")
        same(_state(box), state)
        box.close()
        ended(copy.run("print(open('near').read())"), "ok", "changed\n")


@check
def a_snapshot_that_is_cut_short_or_too_large_is_refused(subject: Subject) -> None:
    path = subject.host_folder() / "state.tar"
    subject.sandbox(files={"data": bytes(3 * 2**20)}).snapshot(path)
    with raises(PolicyError):
        subject.sandbox(snapshot=path, disk="2m").start()
    path.write_bytes(path.read_bytes()[: 2**21])
    with raises(PolicyError):
        subject.sandbox(snapshot=path).start()
