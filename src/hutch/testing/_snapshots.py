"""Checks of saving and branching a workspace."""

from hutch._model.errors import PolicyError
from hutch._sandbox.sandbox import Sandbox
from hutch.testing._expect import ended, expect, raises, same
from hutch.testing._framework import Subject, check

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

_MAKE_SPARSE = """
with open("sparse", "wb") as file:
    file.write(b"head")
    file.seek({size} // 2)
    file.write(b"middle")
    file.truncate({size})
"""
_READ_SPARSE = """
file, found, zeros = open("sparse", "rb"), [], bytes(2**18)
while piece := file.read(len(zeros)):
    if piece != zeros:
        found.append((file.tell() - len(piece), piece.rstrip(b"\\0")))
print(file.tell(), found)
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
def a_sparse_file_is_saved_and_forked_with_its_holes(subject: Subject) -> None:
    box, size = subject.sandbox(disk="8m"), 100 * 2**20
    made = box.run(_MAKE_SPARSE.format(size=size))
    if not made.ok or box.usage().disk >= size:  # gVisor and wasm hold its length to `disk`
        box, size = subject.sandbox(disk="8m"), 4 * 2**20
        ended(box.run(_MAKE_SPARSE.format(size=size)), "ok")
    path = subject.host_folder() / "state.tar"
    box.snapshot(path)
    expected = f"{size} [(0, b'head'), ({size // 2}, b'middle')]\n"
    with box.fork() as copy:
        for each in (copy, subject.sandbox(snapshot=path, disk="8m")):
            ended(each.run(_READ_SPARSE), "ok", expected)
            expect(each.usage().disk < box.usage().disk + 2**20, "the holes were filled")


@check
def a_snapshot_that_is_cut_short_or_too_large_is_refused(subject: Subject) -> None:
    path = subject.host_folder() / "state.tar"
    subject.sandbox(files={"data": bytes(3 * 2**20)}).snapshot(path)
    with raises(PolicyError):
        subject.sandbox(snapshot=path, disk="2m").start()
    path.write_bytes(path.read_bytes()[: 2**21])
    with raises(PolicyError):
        subject.sandbox(snapshot=path).start()
