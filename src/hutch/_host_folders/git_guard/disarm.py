"""Making the repositories that sandboxed code left in a writable folder safe to run git in.

Whatever could make git run a program is renamed, never removed.
"""

import contextlib
import errno
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from hutch._host_folders.git_format import config, layout
from hutch._host_folders.git_format.config import Setting
from hutch._host_folders.git_format.layout import (
    GITFILE_PREFIX,
    Configuration,
    Repository,
    is_git_dir,
)
from hutch._host_folders.git_format.scan import scan
from hutch._host_folders.git_guard.baseline import Baseline
from hutch._host_folders.git_guard.changes import WatchedPaths, steps_to
from hutch._host_folders.git_guard.git_dir import (
    check_hooks,
    check_index,
    filter_config,
    filter_resumed_work,
)
from hutch._host_folders.git_guard.open_folder import LARGEST_FILE, OpenFolder
from hutch._host_folders.git_guard.walk import WalkNode, walk
from hutch._model.error_text import quote
from hutch._storage.folder_walk import is_too_long

_MOST_LINES = 20
# The folders of a git dir in which git writes to files in place, and so through a link.
_DATA_FOLDERS = {
    *("objects", "refs", "logs", "info", "reftable", "rr-cache", "lost-found", "lfs"),
    *("worktrees", "modules", "rebase-merge", "rebase-apply", "sequencer"),
}


class DisarmReport(NamedTuple):
    """Messages for the user, and the paths to watch until the next scan."""

    disarmed: list[str]
    failures: list[str]
    watched: WatchedPaths | None


def disarm(baseline: Baseline) -> DisarmReport:
    disarmer = _Disarmer(baseline)
    for top in sorted(disarmer.tops):
        # One within another is reached from there, since a link may have taken its place.
        is_within = top != "/" and disarmer.writable_steps_to(os.path.dirname(top))
        if not is_within and not disarmer.is_named(top):
            disarmer.disarm_below(top)
    return DisarmReport(
        _shortened(disarmer.disarmed), _shortened(disarmer.failures), disarmer.watched()
    )


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {rest} more like those"] if rest > 0 else lines


class _Disarmer:
    def __init__(self, baseline: Baseline) -> None:
        self.disarmed: list[str] = []
        self.failures: list[str] = []
        self.tops = set(baseline.writable.values())
        self._baseline = baseline
        self._user = Configuration.of_user()
        self._unsearched: set[str] = set()
        self._to_visit: set[str] = set()
        # The rest use case-folded paths, for file systems that ignore it.
        self._guarded = {path.casefold() for path in baseline.guarded}
        self._guarded_ancestors = {top.casefold() for top in self.tops} | {
            str(above) for path in self._guarded for above in PurePosixPath(path).parents
        }
        self._forbidden: defaultdict[str, set[tuple[str, bool]]] = defaultdict(set)
        for path in baseline.absent:
            self._forbid(path)

    def is_named(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{each}/") for each in self._baseline.named)

    def watched(self) -> WatchedPaths | None:
        if self.disarmed or self.failures:  # what was renamed is not known by its new name
            return None
        forbidden = {
            os.path.join(folder, name).casefold()
            for folder, names in self._forbidden.items()
            for name, is_last in names
            if is_last
        }
        return WatchedPaths(forbidden, {*map(str.casefold, self._to_visit), *self._forbidden})

    def disarm_below(self, top: str) -> None:
        candidates, unsearched = scan(top)
        self._unsearched.update(unsearched)
        for path in (*candidates, *unsearched):
            while path not in self._to_visit:
                self._to_visit.add(path)
                path = os.path.dirname(path)
        walk(top, self._visit, self._on_walk_error)

    def _visit(self, fd: int, node: WalkNode) -> list[WalkNode]:
        changes_before = len(self.disarmed)
        folder = OpenFolder(fd, node.path, self.disarmed)
        dot_git, is_new_git_dir = folder.status(".git"), False
        with self._recording_errors(folder):
            if dot_git and not self._existed(folder, ".git"):
                self._check_dot_git(folder, dot_git)
        with self._recording_errors(folder):
            # One without a HEAD counts too: `git init` would complete it, and keep what is there.
            if node.name == ".git" or is_git_dir(".", fd):
                is_new_git_dir = self._check_git_dir(folder)
            elif node.holds_git_data:
                folder.set_links_aside()
        with self._recording_errors(folder):
            self._check_forbidden(folder)
        # The scan has not seen what is within these, or not by its present name.
        is_unknown = node.path in self._unsearched or len(self.disarmed) > changes_before
        below = []
        for entry in folder.entries():
            if entry.is_dir(follow_symlinks=False):
                is_dot_git = dot_git and _is_same(folder.status(entry.name), dot_git)
                name = ".git" if is_dot_git else entry.name
                holds_data = is_new_git_dir and name.casefold() in _DATA_FOLDERS
                child = node.child(name, holds_data, is_unknown or holds_data or name == ".git")
                if self._needs_visit(child) and not self._existed(folder, name):
                    below.append(child)
        return below

    def _needs_visit(self, node: WalkNode) -> bool:
        is_known = node.path in self._to_visit or node.path.casefold() in self._forbidden
        return node.visit_all or is_known

    def _on_walk_error(self, parent: int | None, node: WalkNode, error: OSError) -> None:
        """Another user's folder matters only if git can enter it, and it has changed."""
        if isinstance(error, PermissionError):
            try:
                changed = os.lstat(node.name, dir_fd=parent).st_ctime >= self._baseline.time - 1
            except OSError:
                changed = False
            if not changed or not os.access(node.name, os.X_OK, dir_fd=parent):
                return
        self._fail(node.path, error)

    @contextlib.contextmanager
    def _recording_errors(self, folder: OpenFolder) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # a process is still changing the folder
        except OSError as error:
            self._fail(folder.path, error)

    def _fail(self, path: str, error: OSError) -> None:
        self.failures.append(
            f"cannot disarm {quote(path)} for git: {error.strerror}; "
            "run no git command in or above it before you have looked at it"
        )

    def _existed(self, folder: OpenFolder, name: str) -> bool:
        path = os.path.join(folder.path, name)
        if path in self._baseline.existing and (status := folder.status(name)):
            return status.st_ino == self._baseline.existing[path]
        return path in self._baseline.named

    def _check_dot_git(self, folder: OpenFolder, status: os.stat_result) -> None:
        self._forbid_hooks(self._user, folder.path)
        if stat.S_ISDIR(status.st_mode):
            return
        content = folder.read(".git") or b""
        if not content.startswith(GITFILE_PREFIX.encode()):
            return
        target = self._resolve(folder.path, content[len(GITFILE_PREFIX) :])
        if target and self._is_new_git_dir(target):
            return
        # The user may have added a worktree or a submodule meanwhile.
        if target and self._points_back(Repository(target, folder.path)):
            own = Configuration.read(Repository(target, folder.path).config_files)
            self._forbid_hooks(own, folder.path)
        else:
            folder.set_aside(".git", "it leads to a repository that cannot be vouched for")

    def _check_git_dir(self, folder: OpenFolder) -> bool:
        """Returns whether it is still a git dir."""
        if folder.path.casefold() in self._guarded_ancestors and is_git_dir(".", folder.fd):
            self._require_unguarded(folder, "HEAD")
            folder.set_aside("HEAD", "it makes a bare repository of a folder of yours")
            return False
        self._forbid_hooks(self._user, folder.path)
        folder.set_links_aside()

        def is_harmless(setting: Setting) -> bool:
            if setting.key == "core.worktree":
                return self._is_own_work_tree(folder.path, setting.value or "")
            return config.is_harmless(setting)

        settings = filter_config(folder, "config", is_harmless)
        filter_config(folder, "config.worktree", is_harmless)
        if (pointer := folder.read("commondir")) is not None:
            common = self._resolve(folder.path, pointer)
            if common and self._is_new_git_dir(common):
                settings = config.parse(_read_plain(f"{common}/config")).settings
            else:
                folder.set_aside("commondir", "it leads to a repository that cannot be vouched for")
        check_hooks(folder)
        check_index(folder, settings)
        filter_resumed_work(folder)
        return True

    def _resolve(self, base: str, pointer: bytes) -> str | None:
        """Where a path in one of git's files leads, if it gets there without a link."""
        text = os.fsdecode(pointer).rstrip("\r\n")
        has_only_leading_dotdot = ".." not in re.sub(r"^(\.\./)*(\.\.$)?", "", text).split("/")
        path = os.path.normpath(os.path.join(base, text))
        if (
            not has_only_leading_dotdot
            or "\0" in text
            or is_too_long(base)
            or not _has_no_link(path)
        ):
            return None
        if os.path.lexists(path):
            return path
        # It means nothing on the host, but may in the sandbox, which has the folder elsewhere.
        for inside, host in sorted(self._baseline.writable.items(), reverse=True):
            if text.startswith(f"{inside}/") and not self._top_of(path):
                path = host + path.removeprefix(inside)
                return path if _has_no_link(path) else None
        return None

    def _top_of(self, path: str) -> str | None:
        tops = (top for top in self.tops if f"{path}/".startswith(f"{top}/"))
        return max(tops, key=len, default=None)

    def writable_steps_to(self, path: str) -> list[PurePosixPath]:
        """The folders from a writable one to `path`. Empty if the code cannot write there."""
        top = self._top_of(path)
        steps = [*reversed(PurePosixPath(path).parents), PurePosixPath(path)]
        steps = steps[len(PurePosixPath(top).parents) :] if top else []
        return [] if any(str(step) in self._baseline.existing for step in steps[1:]) else steps

    def _is_new_git_dir(self, path: str) -> bool:
        """Whether this walk disarms it permanently."""
        if self.is_named(path):
            return True
        steps, can_be_checked_out = self.writable_steps_to(path), False
        for step in steps:
            # A checkout there could put the code's own configuration back.
            dot_git = str(step / ".git")
            can_be_checked_out &= step.name != ".git"
            can_be_checked_out |= os.path.lexists(dot_git) and not self._is_trusted(dot_git)
        is_disarmed = bool(steps) and path.casefold() not in self._guarded_ancestors
        return is_disarmed and not can_be_checked_out and is_git_dir(path)

    def _is_trusted(self, dot_git: str) -> bool:
        return dot_git in self._baseline.existing or self.is_named(dot_git)

    def _points_back(self, repository: Repository) -> bool:
        git_dir, work_tree = repository
        if self.writable_steps_to(git_dir):
            return False
        own = dict(Configuration.read(repository.config_files).settings).get("core.worktree")
        if own and os.path.normpath(os.path.join(git_dir, own)) == work_tree:
            return True
        return layout.pointer(f"{git_dir}/gitdir") == f"{work_tree}/.git"

    def _is_own_work_tree(self, git_dir: str, value: str) -> bool:
        """As with a submodule. Otherwise a checkout could write anywhere."""
        work_tree = self._resolve(git_dir, os.fsencode(value))
        if not work_tree or not self.writable_steps_to(work_tree) or value != value.rstrip("\r\n"):
            return False
        before, prefix, pointer = _read_plain(f"{work_tree}/.git").partition(b"gitdir: ")
        leads_here = not before and prefix and self._resolve(work_tree, pointer) == git_dir
        return bool(leads_here) and self._is_new_git_dir(git_dir)

    def _forbid_hooks(self, configuration: Configuration, base: str) -> None:
        for folder in map(os.path.normpath, configuration.hook_folders(base)):
            if folder.startswith(f"{base}/") and folder not in self._baseline.existing:
                self._forbid(folder)

    def _forbid(self, path: str) -> None:
        """Nothing may be created at `path`, and no ancestor may be a symlink."""
        last = PurePosixPath(path)
        for step in (last, *last.parents[:-1]):
            self._forbidden[str(step.parent).casefold()].add((step.name, step is last))

    def _check_forbidden(self, folder: OpenFolder) -> None:
        for name, is_last in self._forbidden.get(folder.path.casefold(), ()):
            status = folder.status(name)
            if status and (is_last or stat.S_ISLNK(status.st_mode)):
                self._require_unguarded(folder, name)
                folder.set_aside(name, "your own configuration takes hooks or settings from there")

    def _require_unguarded(self, folder: OpenFolder, name: str) -> None:
        path = os.path.join(folder.path, name).casefold()
        if path in self._guarded or path in self._guarded_ancestors:
            raise OSError(errno.EBUSY, f"{quote(name)} would have to move, and the policy names it")


def _is_same(one: os.stat_result | None, other: os.stat_result) -> bool:
    return one is not None and os.path.samestat(one, other)


def _has_no_link(path: str) -> bool:
    return not is_too_long(path) and not any(map(os.path.islink, steps_to(path)))


def _read_plain(path: str) -> bytes:
    return b"" if os.path.islink(path) else layout.read_file(path, LARGEST_FILE)
