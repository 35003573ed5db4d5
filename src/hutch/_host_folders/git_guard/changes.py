"""Whether a change at known paths could make a repository unsafe, without scanning the tree."""

import os
import stat
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from hutch._host_folders.git_format.layout import is_git_dir
from hutch._storage.folder_walk import is_too_long


class WatchedPaths(NamedTuple):
    """The paths that the last scan found to matter. They are host paths, case-folded."""

    forbidden: set[str]
    """Where git would take hooks or settings from."""
    ancestors: set[str]
    """The folders that lead to those, or to a repository."""

    def is_affected(self, paths: Iterable[str], *, moved: bool) -> bool:
        """`moved` says that each path's whole subtree moved with it."""
        harmless: set[str] = set()
        for path in paths:
            if is_too_long(path) or (moved and path.casefold() in self.ancestors):
                return True
            for step in steps_to(path):
                if step not in harmless and self._matters(step):
                    return True
                harmless.add(step)
        return False

    def _matters(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            return True
        if stat.S_ISLNK(status.st_mode) or path.casefold() in self.forbidden or is_git_dir(path):
            return True
        try:  # the file system decides which names spell `.git`
            return os.path.samestat(status, os.lstat(f"{os.path.dirname(path)}/.git"))
        except OSError:
            return False


def steps_to(path: str) -> list[str]:
    """Each folder below the root on the way to an absolute path, and last that path."""
    last = PurePosixPath(path)
    return [str(step) for step in (*reversed(last.parents), last)][1:]
