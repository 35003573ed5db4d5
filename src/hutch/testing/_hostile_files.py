"""Checks of `box.files` against paths, links and files that are meant to mislead it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hutch._model.errors import FileTooLargeError, PathError
from hutch._sandbox.files.api import Files
from hutch.testing._expect import WAIT_TIMEOUT, ended, expect, raises, same
from hutch.testing._framework import Subject, check

_MAKE_OUTSIDE = "cd $(mktemp -d) && printf secret > secret && printf %s $PWD"


def _operations(files: Files, host: Path) -> list[Callable[[str], object]]:
    (host / "upload").write_text("changed")
    files.write("own", "changed")
    return [
        files.read_bytes,
        files.stat,
        files.exists,
        files.list,
        files.mkdir,
        files.remove,
        lambda path: list(files.iter_bytes(path)),
        lambda path: files.write(path, "changed"),
        lambda path: files.move(path, "taken"),
        lambda path: files.move("own", path),
        lambda path: files.upload(host / "upload", path),
        lambda path: files.download(path, host / "download"),
    ]


@check
def paths_and_links_cannot_leave_the_workspace(subject: Subject) -> None:
    box = subject.sandbox(directories=["a"])
    outside = box.exec(_MAKE_OUTSIDE).check().stdout
    relative = os.path.relpath(outside, box.workdir)
    box.exec(f"ln -s {outside} absolute; ln -s {relative} relative; ln -s {outside}/secret last")
    folders = [outside, relative, f"a/../{relative}", f"{box.workdir}/{relative}"]
    for operation in _operations(box.files, subject.host_folder()):
        for folder in (*folders, "absolute", "relative", f"{box.workdir}-not"):
            with raises(PathError):
                operation(f"{folder}/secret")
    with raises(PathError):
        box.files.read_bytes("last")
    with raises(PathError):
        box.files.write("last", "changed")
    ended(box.exec("ls; cat secret", cwd=outside), "ok", "secret\nsecret")


@check
def paths_and_links_that_stay_inside_are_followed(subject: Subject) -> None:
    box = subject.sandbox(files={"a/b": "old"})
    box.exec('ln -s a/b relative; ln -s "$PWD/a" absolute; ln -s loop loop').check()
    box.files.write("relative", "new")
    for path in ("a/../a/./b", f"{box.workdir}/a/b", "relative", "absolute/b"):
        same(box.files.read_text(path), "new")
    with raises(OSError):
        box.files.read_text("loop")


@check
def a_link_swapped_in_meanwhile_leads_nowhere(subject: Subject) -> None:
    box = subject.sandbox()
    outside = box.exec(_MAKE_OUTSIDE).check().stdout
    swap = """
import os, sys
os.mkdir("folder")
open("folder/secret", "w").write("harmless")
os.symlink(sys.argv[1], "link")
print(flush=True)
while True:
    for name in ("folder", "link"):
        try:
            os.rename(name, "swapped")
            os.rename("swapped", name)
        except OSError:  # a write has made the folder, which was missing just then
            os.rename("swapped", os.urandom(8).hex())
"""
    swapper = box.spawn(["python", "-c", swap, outside], timeout=100)
    expect(swapper.read(WAIT_TIMEOUT), "the swapping did not start")
    for _ in range(300):
        with suppress(PathError, OSError):
            expect(box.files.read_text("swapped/secret") != "secret", "a read left the workspace")
        with suppress(PathError, OSError):
            box.files.write("swapped/new", "")
    same(swapper.poll(), None)
    swapper.kill()
    ended(box.exec(["ls", "-A"], cwd=outside), "ok", "secret\n")


@check
def a_fifo_or_a_device_never_hangs_a_transfer(subject: Subject) -> None:
    box = subject.sandbox()
    box.exec("mkfifo pipe").check()
    host = subject.host_folder()
    for path in (f"{box.workdir}/pipe", "/dev/zero", "/dev/stdin"):
        with raises(OSError, PathError):
            box.files.under("/").read_bytes(path)
        with raises(OSError, PathError):
            box.files.under("/").download(path, host / "copy")
    box.files.write("pipe", "replaced")
    same((box.files.read_text("pipe"), os.listdir(host)), ("replaced", []))


@check
def under_confines_to_another_folder(subject: Subject) -> None:
    box = subject.sandbox(files={"a/b": "text", "c": ""})
    same(box.files.under("a").read_text("b"), "text")
    with raises(PathError):
        box.files.under("a").read_text("../c")
    with raises(PathError):
        box.files.under("..").list()
    outside = box.exec(_MAKE_OUTSIDE).check().stdout
    box.files.under("/").write(f"{outside}/new", "text")
    same([entry.path for entry in box.files.under(outside).list()], ["new", "secret"])


@check
def under_the_root_reaches_no_more_than_the_code_could(subject: Subject) -> None:
    subject.needs_enforced("filesystem")
    secret = subject.host_folder() / "secret"
    secret.write_text("secret")
    box = subject.sandbox()
    box.exec("touch closed; chmod 0 closed").check()
    root = box.files.under("/")
    for path in (secret, f"/proc/1/root{secret}", f"{box.workdir}/closed"):
        with raises(OSError):
            root.read_bytes(path)
    with suppress(OSError):
        root.write(secret, "changed")
    same(secret.read_text(), "secret")
    if not box.exec(["cat", "/proc/1/environ"]).ok:
        with raises(OSError):
            root.read_bytes("/proc/1/environ")


@check
def a_download_leaves_out_what_could_harm_the_host(subject: Subject) -> None:
    box = subject.sandbox()
    script = """
mkdir sub; mkfifo pipe; touch program; chmod 6777 program
ln -s /etc/passwd absolute; ln -s ../.. sub/above; ln -s .. sub/top; ln -s sub/top/.. chained
"""
    box.exec(script).check()
    target = subject.host_folder()
    same(sorted(box.files.download(".", target)), ["absolute", "chained", "pipe", "sub/above"])
    same((sorted(os.listdir(target)), os.listdir(target / "sub")), (["program", "sub"], ["top"]))
    same((target / "program").stat().st_mode & 0o7100, 0o100)


@check
def a_download_never_writes_through_a_link_on_the_host(subject: Subject) -> None:
    outside, target = subject.host_folder(), subject.host_folder()
    (outside / "kept").write_text("kept")
    (target / "file").symlink_to(outside / "kept")
    (target / "folder").symlink_to(outside)
    files = subject.sandbox(files={"file": "changed", "folder/kept": "changed"}).files
    files.download("file", target)
    with raises(PathError):
        files.download(".", target)
    same([path.read_text() for path in outside.iterdir()], ["kept"])


@check
def a_download_cannot_be_larger_than_the_sandbox(subject: Subject) -> None:
    box = subject.sandbox(disk="4m", max_file="4m")
    box.exec("mkdir sparse links; head -c 1M /dev/zero > links/a").check()
    box.exec("for n in $(seq 64); do ln links/a links/$n; done").check()
    hole = box.exec("truncate -s 64M sparse/a")  # which gVisor counts as used
    expect(hole.status in ("ok", "disk_limit"), f"a sparse file was not made: {hole!r}")
    for folder in ("sparse", "links"):
        target = subject.host_folder()
        with raises(FileTooLargeError):
            box.files.download(folder, target)
        size = sum(path.stat().st_size for path in target.iterdir())
        expect(size <= 2**22, f"{size} bytes were written")
