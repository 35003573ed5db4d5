"""Checks of `box.files` in ordinary use."""

import errno
import io
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

from hutch._model.errors import FileTooLargeError, PolicyError
from hutch._sandbox.files.api import Files
from hutch.testing._expect import WAIT_TIMEOUT, ended, eventually, expect, raises, same
from hutch.testing._framework import Subject, check

_SCRIPT = "#!/bin/sh\necho ran"


def _tree(files: Files) -> list[str]:
    return [entry.path for entry in files.list(recursive=True)]


@check
def files_take_content_in_every_form(subject: Subject) -> None:
    files = subject.sandbox().files
    text = "é\r\n\0"
    data = text.encode()
    for content in (text, data, io.BytesIO(data), io.StringIO(text, ""), [data[:1], b"", data[1:]]):
        files.write("a/b/c", content)
        same((files.read_text("a/b/c"), files.read_bytes("a/b/c")), (text, data))
        files.write("a/b/c", "")
        same(files.read_bytes("a/b/c"), b"")


@check
def file_names_stay_text(subject: Subject) -> None:
    box = subject.sandbox()
    names = sorted(["-rf", "a b", "$(id)", "new\nline", "é", "*", "'\"\\", "..a", "~"])
    for name in names:
        box.files.write(name, ascii(name))
    same(_tree(box.files), names)
    same([box.files.read_text(name) for name in names], list(map(ascii, names)))
    subject.needs_processes()  # WASI has no names but UTF-8
    box.files.write("\udcff", "x")
    same(_tree(box.files), names := [*names, "\udcff"])
    same(box.files.read_text("\udcff"), "x")
    ended(box.run("import os; print(ascii(sorted(os.listdir())))"), "ok", f"{names!a}\n")


@check
def the_code_owns_the_files_that_it_is_given(subject: Subject) -> None:
    box = subject.sandbox(files={"seeded/a": "1"})
    box.files.write("written/a", "2")
    ended(box.exec("for d in *; do echo 3 >> $d/a && chmod 600 $d/a && mv $d/a $d/b; done"), "ok")
    same([box.files.read_text(f"{folder}/b") for folder in ("seeded", "written")], ["13\n", "23\n"])


@check
def list_and_stat_describe_entries(subject: Subject) -> None:
    box = subject.sandbox(files={"a/b/c": "123"})
    box.exec("ln -s b a/link; mkfifo a/pipe; touch -d @1000000000 a/b/c").check()
    listed = [(entry.path, entry.type) for entry in box.files.list("a")]
    same(listed, [("a/b", "directory"), ("a/link", "symlink"), ("a/pipe", "other")])
    same(_tree(box.files), ["a", "a/b", "a/b/c", "a/link", "a/pipe"])
    entry = box.files.stat("a/link/c")
    same((entry.type, entry.size, entry.mtime), ("file", 3, 1_000_000_000))
    same(box.files.stat("a/link", follow_symlinks=False).target, "b")
    same(list(map(box.files.exists, [".", "a/b/c", "a/x", "a/b/c/d"])), [True, True, False, False])


@check
def files_can_be_made_moved_and_removed(subject: Subject) -> None:
    box = subject.sandbox(files={"a": "1", "b": "2", "kept/c": "3"})
    files = box.files
    files.mkdir("x/y")
    files.mkdir("x/y")
    files.move("a", "b")
    files.move("b", "x/new/b")
    files.move("x", "z")
    files.move("z/new/b", "z/new/into/")
    same(files.read_text("z/new/into/b"), "1")
    box.exec("ln -s ../kept z/link; ln -s kept link; chmod 0 z/new").check()
    files.remove("link")
    files.remove("z")
    same(_tree(files), ["kept", "kept/c"])


@check
def file_errors_are_the_built_in_ones(subject: Subject) -> None:
    files = subject.sandbox(files={"folder/file": ""}).files
    for operation in (files.read_bytes, files.stat, files.list, files.remove):
        with raises(FileNotFoundError):
            operation("missing")
    with raises(FileNotFoundError):
        files.move("missing", "new/name")
    with raises(IsADirectoryError):
        files.read_bytes("folder")
    for path in ("folder", ".", "new/"):
        with raises(IsADirectoryError):
            files.write(path, "")
    with raises(NotADirectoryError):
        files.write("folder/file/below", "")
    with raises(NotADirectoryError):
        files.list("folder/file")
    with raises(FileExistsError):
        files.mkdir("folder/file")
    with raises(OSError):
        files.remove("folder", recursive=False)
    with raises(OSError):
        files.remove(".")
    same(_tree(files), ["folder", "folder/file"])


@check
def content_that_would_be_garbled_is_refused(subject: Subject) -> None:
    files = subject.sandbox().files
    content: Any
    for content in (42, {"key": "value"}, ["a", None, "b"], [1, 2]):
        with raises(PolicyError):
            files.write("a", content)
    with raises(PolicyError):
        files.write("a", "", mode=755)
    same(files.exists("a"), False)


@check
def a_write_is_whole_or_not_at_all(subject: Subject) -> None:
    box = subject.sandbox(files={"a": "old"}, disk="8m")

    def breaking() -> Iterator[bytes]:
        yield bytes(2**21)
        ended(box.exec("cat a"), "ok", "old")
        raise LookupError

    with raises(LookupError):
        box.files.write("a", breaking())
    try:
        box.files.write("a", bytes(2**24))
    except OSError as error:
        same(error.errno, errno.ENOSPC)
    same(box.files.read_text("a"), "old")
    eventually(lambda: _tree(box.files) == ["a"], "a part of a file is left")


@check
def a_write_keeps_the_mode_unless_given_one(subject: Subject) -> None:
    box = subject.sandbox()
    box.files.write("script", "", mode=0o775)
    box.files.write("script", _SCRIPT)
    ended(box.exec(["./script"]), "ok", "ran\n")
    same(box.files.stat("script").mode, 0o775)


@check
def max_file_bounds_whole_files_and_not_streams(subject: Subject) -> None:
    files = subject.sandbox(max_file=1000).files
    files.write("fits", bytes(1000))
    same(files.read_bytes("fits"), bytes(1000))
    with raises(FileTooLargeError):
        files.write("large", bytes(1001))
    data = os.urandom(2**23)
    files.write("large", io.BytesIO(data))
    with raises(FileTooLargeError):
        files.read_bytes("large")
    pieces = list(files.iter_bytes("large"))
    expect(len(pieces) > 1 and b"".join(pieces) == data, "the file did not come back in pieces")


@check
def a_half_read_file_holds_up_nothing(subject: Subject) -> None:
    box = subject.sandbox(files={"large": bytes(2**24)})
    pieces = box.files.iter_bytes("large")
    size = len(next(pieces))
    box.files.write("large", "replaced")
    ended(box.exec("cat large"), "ok", "replaced")
    same(size + sum(map(len, pieces)), 2**24)


@check
def a_folder_goes_up_and_down_with_its_run_bits_and_links(subject: Subject) -> None:
    source, target = subject.host_folder(), subject.host_folder() / "new"
    (source / "sub/empty").mkdir(parents=True)
    (source / "script").write_text(_SCRIPT)
    (source / "script").chmod(0o755)
    (source / "sub/data").write_bytes(data := os.urandom(3 * 2**20))
    (source / "sub/data").chmod(0o600)
    (source / "sub/link").symlink_to("../script")
    box = subject.sandbox()
    for _ in range(2):  # the second time over what is there
        box.files.upload(source, "project")
        ended(box.exec("project/sub/link"), "ok", "ran\n")
        same(box.files.download("project", target), [])
    names = sorted(str(path.relative_to(target)) for path in target.rglob("*"))
    same(names, ["script", "sub", "sub/data", "sub/empty", "sub/link"])
    same(os.access(target / "script", os.X_OK), True)
    same((target / "sub/data").stat().st_mode & 0o777, 0o600)
    same(os.readlink(target / "sub/link"), "../script")
    expect((target / "sub/data").read_bytes() == data, "the content changed")


@check
def a_file_goes_up_and_down_by_name_or_into_a_folder(subject: Subject) -> None:
    host = subject.host_folder()
    (host / "a").write_text("text")
    files = subject.sandbox().files
    for path in (".", "named", "folder/"):
        files.upload(host / "a", path)
    same(_tree(files), ["a", "folder", "folder/a", "named"])
    files.download("named", host)
    files.download("named", host / "new/name")
    same([(host / name).read_text() for name in ("named", "new/name")], ["text", "text"])
    with raises(FileNotFoundError):
        files.download("missing", host / "missing")
    with raises(FileNotFoundError):
        files.upload(host / "missing")


@check
def a_download_passes_over_files_that_vanish(subject: Subject) -> None:
    box = subject.sandbox(files={"kept": "text"})
    churn = box.spawn("echo; while :; do touch $(seq 100); rm $(seq 100); done")
    churn.read(WAIT_TIMEOUT)
    target = subject.host_folder()
    for _ in range(50):
        box.files.download(".", target)
    same((target / "kept").read_text(), "text")


@check
def a_download_names_the_file_that_it_cannot_read(subject: Subject) -> None:
    box = subject.sandbox(files={"a/closed": ""})
    if not box.exec("chmod 0 a/closed && cat a/closed").ok:
        try:
            box.files.download("a", subject.host_folder())
        except PermissionError as error:
            same(error.filename, "a/closed")
        else:
            raise AssertionError("a file that the code cannot read did not stop the download")


@check
def an_uploaded_link_is_not_followed_on_the_host(subject: Subject) -> None:
    outside, source = subject.host_folder(), subject.host_folder()
    (outside / "secret").write_text("secret")
    (source / "file").symlink_to(outside / "secret")
    (source / "folder").symlink_to(outside)
    os.mkfifo(source / "pipe")
    files = subject.sandbox().files
    files.upload(source)
    listed = [(entry.path, entry.type) for entry in files.list(recursive=True)]
    same(listed, [("file", "symlink"), ("folder", "symlink")])


@check
async def async_files_work_as_blocking_ones_do(subject: Subject) -> None:
    async def pieces() -> AsyncIterator[str]:
        yield "te"
        yield "xt"

    host = subject.host_folder()
    async with subject.async_sandbox() as box:
        files = box.files
        await files.mkdir("a")
        await files.write("b", pieces())
        await files.move("b", "a/b")
        await files.download("a", host)
        await files.remove("a")
        await files.upload(host, "c")
        same([entry.path for entry in await files.list(recursive=True)], ["c", "c/b"])
        same((await files.exists("a"), (await files.stat("c/b")).size), (False, 4))
        same((await files.read_text("c/b"), await files.read_bytes("c/b")), ("text", b"text"))
        same([piece async for piece in files.under("c").iter_bytes("b")], [b"text"])
