"""Walking a folder tree that hostile code may be changing concurrently."""

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from hutch._storage.folder_walk import is_too_long, open_inside, restore_mode

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_SEARCH = stat.S_IRUSR | stat.S_IXUSR
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class WalkNode(NamedTuple):
    name: str
    path: str
    """Stops growing once it is too long to be used."""
    holds_git_data: bool = False
    visit_all: bool = False

    def child(self, name: str, holds_git_data: bool = False, visit_all: bool = False) -> "WalkNode":
        """A folder's flags are inherited by everything below it."""
        path = self.path if is_too_long(self.path) else os.path.join(self.path, name)
        return WalkNode(
            name, path, holds_git_data or self.holds_git_data, visit_all or self.visit_all
        )


class _Level(NamedTuple):
    name: str
    status: os.stat_result
    mode: int | None
    pending: list[WalkNode]


def walk(
    top: str,
    visit: Callable[[int, WalkNode], list[WalkNode]],
    on_error: Callable[[int | None, WalkNode, OSError], None],
) -> None:
    """`visit` gets an open folder, and returns those to visit within it.

    No link is followed, any depth is reached, and an unreadable folder is made readable for the
    visit. `on_error` gets the folder above the one that failed.
    """
    stack: list[_Level] = []
    parent: int | None = None
    node = WalkNode(top, top)
    while True:
        try:
            if entered := _enter(parent, node, visit):
                if parent is not None:
                    os.close(parent)
                parent, level = entered
                stack.append(level)
        except OSError as error:
            on_error(parent, node, error)
        while parent is not None and not stack[-1].pending:
            parent = _leave(parent, stack)
        if parent is None:
            return
        node = stack[-1].pending.pop()


def open_folder(parent: int | None, name: str) -> tuple[int, int | None]:
    """Returns its descriptor, and any mode to restore."""
    try:
        fd = os.open(name, _FOLDER, dir_fd=parent)
    except PermissionError:
        pass
    else:
        if os.access(".", os.X_OK, dir_fd=fd):
            return fd, None
        os.close(fd)
    return open_inside(parent, name, os.O_RDONLY | os.O_DIRECTORY, _SEARCH)


def close_folder(fd: int, mode: int | None) -> None:
    try:
        restore_mode(fd, mode)
    finally:
        os.close(fd)


def _enter(
    parent: int | None, node: WalkNode, visit: Callable[[int, WalkNode], list[WalkNode]]
) -> tuple[int, _Level] | None:
    """Visit a folder, and stay in it if there are more below."""
    try:
        fd, mode = open_folder(parent, node.name)
    except OSError as error:
        if error.errno in _GONE:
            return None
        raise
    pending = []
    try:
        pending = visit(fd, node)
    finally:
        if not pending:
            close_folder(fd, mode)
    return (fd, _Level(node.name, os.fstat(fd), mode, pending)) if pending else None


def _leave(fd: int, stack: list[_Level]) -> int | None:
    mode = stack.pop().mode
    try:
        above = os.open("..", _FOLDER, dir_fd=fd) if stack else None
    except OSError:
        above = None
    close_folder(fd, mode)
    if above is not None:
        if os.path.samestat(os.fstat(above), stack[-1].status):
            return above
        os.close(above)
    return _reopen_from_top(stack)


def _reopen_from_top(stack: list[_Level]) -> int | None:
    """A folder was moved meanwhile. Reopen the stack from the top, as far as it still exists."""
    fd = None
    for depth, level in enumerate(stack):
        try:
            inner, _ = open_folder(fd, level.name)
        except OSError:
            del stack[depth:]
            break
        if fd is not None:
            os.close(fd)
        fd = inner
    return fd
