"""The file operations under JavaScript's `fs`. They run outside WebAssembly, on hostile paths."""

import errno
import os
import posixpath
from collections.abc import Callable
from typing import Any

from hutch._backends.wasm.job import WasmJob
from hutch._os.paths import OUTSIDE, PathAt, failure, open_file

_NO_LINK = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_WRITE_MODES = {"w": os.O_TRUNC, "a": os.O_APPEND, "wx": os.O_EXCL, "ax": os.O_EXCL}


class Files:
    def __init__(self, job: WasmJob, to_bytes: Callable[[Any], bytes]) -> None:
        self._layout = job.layout
        self._memory = job.memory
        self._to_bytes = to_bytes
        self._operations: dict[str, tuple[Callable[..., object], bool]] = {
            # With whether a link in the path's last place is followed.
            "read": (self._read, True),
            "write": (self._write, True),
            "stat": (_stat, True),
            "lstat": (_stat, False),
            "scandir": (_list, True),
            "mkdir": (lambda place: os.mkdir(place.name, dir_fd=place.folder), False),
            "rmdir": (lambda place: os.rmdir(place.name, dir_fd=place.folder), False),
            "unlink": (lambda place: os.unlink(place.name, dir_fd=place.folder), False),
            "rename": (self._rename, False),
        }

    def serve(self, operation: str, path: str, *args: object) -> object:
        perform, follow = self._operations[operation]
        try:
            with self._find(path, follow) as place:
                return perform(place, *args)
        except OSError as error:
            number = errno.EACCES if error.errno == OUTSIDE else error.errno or errno.EIO
            return {"code": errno.errorcode[number], "errno": number, "text": os.strerror(number)}

    def _find(self, path: str, follow: bool) -> PathAt:
        """Only within the exposed folders, so that none of those can be replaced."""
        if "\0" in path:
            raise failure(errno.EINVAL)
        path = posixpath.normpath(path)
        for folder in self._layout.shown():
            if f"{path}/".startswith(f"{folder}/"):
                with self._layout.root((folder,)) as root:
                    return root.find(path.removeprefix(folder).lstrip("/"), follow=follow)
        raise failure(errno.ENOENT)

    def _read(self, place: PathAt, form: str) -> bytes | str:
        with open(open_file(place.folder, place.name), "rb") as file:
            if self._memory is not None and os.fstat(file.fileno()).st_size > self._memory:
                raise failure(errno.EFBIG)
            content = file.read()
        return content.decode(errors="replace") if form == "text" else content

    def _write(self, place: PathAt, mode: str, data: object) -> None:
        if mode not in _WRITE_MODES:
            raise failure(errno.EINVAL)
        flags = os.O_WRONLY | os.O_CREAT | _NO_LINK | _WRITE_MODES[mode]
        with open(os.open(place.name, flags, 0o644, dir_fd=place.folder), "wb") as file:
            file.write(self._to_bytes(data))

    def _rename(self, place: PathAt, to: str) -> None:
        with self._find(to, follow=False) as goal:
            os.rename(place.name, goal.name, src_dir_fd=place.folder, dst_dir_fd=goal.folder)


def _stat(place: PathAt) -> dict[str, float]:
    status = place.stat()
    return {"mode": status.st_mode, "size": status.st_size, "mtimeMs": status.st_mtime * 1000}


def _list(place: PathAt) -> list[str]:
    folder = os.open(place.name, os.O_RDONLY | os.O_DIRECTORY | _NO_LINK, dir_fd=place.folder)
    try:
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)
