"""`collect=`: the files that a command made or changed."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Self, TypeVar

from hutch._model.backend import Connection
from hutch._model.errors import FileTooLargeError, PathError, SandboxClosedError
from hutch._model.operations import Entry
from hutch._model.result import Result
from hutch._sandbox.exec.options import Pattern
from hutch._sandbox.files.download import is_plain_path

_R = TypeVar("_R", bound=Result)

_MAX_PATH = 4096

# Whatever the code has done to its files, it must not cause an exception.
_CAUSED_BY_CODE = (OSError, PathError, FileTooLargeError, SandboxClosedError)


def matches(pattern: Pattern, path: str) -> bool:
    """As a glob: `*` stays within a name, and `**` stands for any number of them."""
    names = path.split("/")
    reached = {0}  # how many of the names the pattern so far can account for
    for part in pattern:
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
    return len(names) in reached


class Artifacts:
    def __init__(self, connection: Connection, patterns: list[Pattern]) -> None:
        self._connection = connection
        self._root = (connection.workdir,)
        self._patterns = patterns
        self._before: dict[str, Entry] = {}

    @classmethod
    async def watch(cls, connection: Connection, patterns: list[Pattern]) -> Self:
        """Call this before the command starts."""
        artifacts = cls(connection, patterns)
        artifacts._before, _ = await artifacts._matching(settle=True)
        return artifacts

    async def add_to(self, result: _R, max_bytes: int | None, ignored: Iterable[str] = ()) -> _R:
        """The result with the new files, up to `max_bytes` in all, and the names of the rest."""
        after, skipped = await self._matching(settle=False)
        limits_hit = result.limits_hit
        files = {}
        for path in sorted(after.keys() - set(ignored)):
            if after[path] == self._before.get(path):
                continue
            try:
                content = [
                    chunk async for chunk in self._connection.read(self._root, path, max_bytes)
                ]
            except _CAUSED_BY_CODE as error:
                skipped.append(path)
                limits_hit |= {"max_file"} if isinstance(error, FileTooLargeError) else set()
                continue
            files[path] = b"".join(content)
            max_bytes = None if max_bytes is None else max_bytes - len(files[path])
        return replace(result, files=files, files_skipped=tuple(skipped), limits_hit=limits_hit)

    async def _matching(self, *, settle: bool) -> tuple[dict[str, Entry], list[str]]:
        """The matching files, and the patterns whose folders could not be searched."""
        found, failed = {}, []
        for pattern in self._patterns:
            fixed = list(takewhile(lambda part: not set(part) & set("*?["), pattern[:-1]))
            depth = None if "**" in pattern else len(pattern) - len(fixed)
            try:
                entries = await self._connection.list(
                    self._root, "/".join(fixed), depth, settle=settle
                )
            except (FileNotFoundError, NotADirectoryError):
                continue
            except _CAUSED_BY_CODE:
                failed.append("/".join(pattern))
                continue
            # Each would cost a slow read, and its name more memory than `max_file` allows for.
            if any(len(entry.path) > _MAX_PATH for entry in entries):
                failed.append("/".join(pattern))
                entries = [entry for entry in entries if len(entry.path) <= _MAX_PATH]
            for entry in entries:
                path = "/".join([*fixed, entry.path])
                if entry.type == "file" and is_plain_path(path) and matches(pattern, path):
                    found[path] = entry
        return found, failed
