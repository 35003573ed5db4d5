"""Which of the host's folders a sandbox is shown, and what within them is guarded."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from hutch._model.errors import PolicyError
from hutch._model.operations import Spec
from hutch._model.spelling import missing_path, quote

_MOST_SHOWN = 200  # one message carries their descriptors
_MOST_GUARDED = 5000  # each is a mount
_MOST_LINKS = 40  # as the kernel
_RESERVED = ("/proc", "/dev", "/run/hutch", "/.packages")
_POINTER_SIZE = 4096


class Shown(NamedTuple):
    inside: str
    host: str
    writable: bool


class HostFolders(NamedTuple):
    """`protected` and `hidden` are paths inside: to make read-only, and to cover.

    `pinned` are the folders and links inside that lead to those. If the code could move one, it
    could put its own in that place, and the next sandbox would not find what it is to guard.
    """

    shown: list[Shown]
    protected: list[str]
    hidden: list[str]
    pinned: tuple[str, ...] = ()


def needs_host_folders(spec: Spec) -> bool:
    return bool(spec.policy.read or spec.policy.write or spec.project)


def find_host_folders(spec: Spec) -> HostFolders:
    """This reads the disk, and walks each writable folder."""
    policy = spec.policy
    shown: dict[str, Shown] = {}
    if spec.project:
        for path in _shared_git_folders(spec.project):
            shown[path] = _checked("project", path, path, False)
        shown[spec.workdir] = _checked("project", spec.workdir, spec.project, True)
    for field, paths in (("read", policy.read), ("write", policy.write)):
        for inside, host in paths.items():
            inside = os.path.normpath(os.path.join(spec.workdir, inside))
            shown[inside] = _checked(f"{field} path", inside, host, field == "write")
    if len(shown) > _MOST_SHOWN:
        raise PolicyError(f"at most {_MOST_SHOWN} host paths can be shown; name their folder")
    folders = sorted(shown.values())
    for folder in folders:
        check_place(folder.inside, [other for other in folders if other != folder])
    if (workdir := _on_host(spec.workdir, folders)) and not os.path.isdir(workdir):
        raise PolicyError(f"workdir lies in a host folder; make {quote(workdir)} a folder first")
    return _guarded(folders, policy.hide, [*policy.read.values(), *policy.write.values()])


def _guarded(folders: list[Shown], hide: Iterable[str], asked_for: list[str]) -> HostFolders:
    writable = [each for each in folders if each.writable]
    named = {each.host for each in writable}
    git = {path for host in named for path in _git_paths(host)}
    git = {path for path in git if os.path.realpath(path) not in named or _is_closed(path)}
    secrets = {path for pattern in hide for each in folders for path in _glob(each.host, pattern)}
    covered = set(filter(os.path.exists, map(os.path.realpath, secrets)))
    # What is shown from within a hidden folder by another route is hidden too.
    covered |= {each.host for each in folders if any(below(each.host, path) for path in covered)}
    hidden = _outermost(_places(covered, folders, folders))
    protected = _outermost(_places(map(os.path.realpath, git), writable, folders))
    steps = {step for path in (*git, *secrets, *asked_for) for step in trace(path)}
    steps |= {step for each in folders for step in _steps_to_place(each, folders)}
    pinned = _places(filter(os.path.lexists, steps), writable, folders)
    pinned -= {each.inside for each in folders}
    pinned = {
        path for path in pinned if not _lies_in(path, hidden) and not _lies_in(path, protected)
    }
    if len(hidden) + len(protected) + len(pinned) > _MOST_GUARDED:
        raise PolicyError(
            f"the shown folders hold over {_MOST_GUARDED} repositories and paths to hide; "
            "show less, or hide whole folders"
        )
    return HostFolders(folders, sorted(protected), sorted(hidden), tuple(sorted(pinned)))


def below(path: str, folder: str) -> str | None:
    """What to add to `folder` to get `path`, if that lies at or below it."""
    folder = folder.rstrip("/")
    return path[len(folder) :] if f"{path}/".startswith(f"{folder}/") else None


def trace(path: str) -> list[str]:
    """Every folder and link that is met on the way to an absolute path, and last where it leads."""
    steps, links = [], 0
    reached, pending = "/", path.split("/")[::-1]
    while pending and links <= _MOST_LINKS:
        steps.append(step := os.path.normpath(os.path.join(reached, pending.pop())))
        if os.path.islink(step):
            target, links = os.readlink(step), links + 1
            reached = "/" if target.startswith("/") else reached
            pending += target.split("/")[::-1]
        else:
            reached = step
    return steps


def check_place(inside: str, folders: list[Shown]) -> None:
    """Making a place for a mount within a host folder would leave hutch's litter there."""
    if place := _on_host(inside, folders):
        if os.path.realpath(place) != place:
            raise PolicyError(
                f"{quote(inside)} is reached through a link in a host folder; "
                f"show {quote(os.path.realpath(place))} instead"
            )
        if not os.path.exists(place):
            raise PolicyError(f"{quote(inside)} lies in a host folder; create {quote(place)} first")


def _checked(what: str, inside: str, host: str, writable: bool) -> Shown:
    if not os.path.exists(host):
        raise missing_path(what, host)
    if any(below(inside, own) is not None or below(own, inside) for own in _RESERVED):
        raise PolicyError(f"{what} cannot be shown at {quote(inside)}; use {{inside: host}}")
    return Shown(inside, os.path.realpath(host), writable)


def _showing(inside: str, folders: list[Shown]) -> Shown | None:
    """The folder whose content shows at `inside`."""
    over = [folder for folder in folders if below(inside, folder.inside) is not None]
    return over[-1] if over else None


def _on_host(inside: str, folders: list[Shown]) -> str | None:
    outer = _showing(inside, folders)
    return outer and os.path.normpath(f"{outer.host}/./{below(inside, outer.inside)}")


def _steps_to_place(folder: Shown, folders: list[Shown]) -> list[str]:
    place = _on_host(os.path.dirname(folder.inside), folders)
    return trace(place) if place else []


def _places(paths: Iterable[str], through: list[Shown], folders: list[Shown]) -> set[str]:
    """Where host paths show inside, through some of the folders."""
    return {
        folder.inside + rest
        for path in paths
        for folder in through
        if (rest := below(path, folder.host)) is not None
        and _showing(folder.inside + rest, folders) == folder
    }


def _lies_in(path: str, places: set[str]) -> bool:
    while path not in places and path != "/":
        path = os.path.dirname(path)
    return path in places


def _outermost(places: set[str]) -> set[str]:
    return {path for path in places if not _lies_in(os.path.dirname(path), places)}


def _is_closed(path: str) -> bool:
    """A folder that cannot be looked into could hold anything, and the code could open it again."""
    return os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _walk(top: str, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    """A folder and all those below it. An earlier sandbox may have left links, or great depth."""
    pending = [top]
    while pending:
        yield (folder := pending.pop())
        for entry in [] if _is_closed(folder) else _entries(folder):
            if entry.name not in skipped and entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)


def _glob(top: str, pattern: str) -> set[str]:
    """The matches, and the closed folders that may hold one. `glob` follows links for `**`."""
    found, closed = {"/" if pattern.startswith("/") else top}, set()
    for part in filter(None, pattern.split("/")):
        if part == "**":
            found = {folder for path in found for folder in _walk(path)}
        elif any(special in part for special in "*?["):
            closed |= set(filter(_is_closed, found))
            found = {
                entry.path
                for folder in found
                for entry in _entries(folder)
                if entry.name == part or fnmatchcase(entry.name, part)
            }
        else:
            closed |= {path for path in found if _is_closed(path) and not os.access(path, os.X_OK)}
            found = set(filter(os.path.lexists, (os.path.join(path, part) for path in found)))
    return found | closed


def _git_paths(top: str) -> Iterator[str]:
    """Through a repository's hooks or settings, the caller's next `git` would run the code's."""
    for folder in _walk(top, skipped=(".git", "node_modules")):
        if os.path.exists(git := os.path.join(folder, ".git")):
            yield from (git, *_pointer(git, "gitdir: "))
        elif _is_closed(folder) and os.name == "posix" and os.stat(folder).st_uid == os.geteuid():
            yield folder


def _shared_git_folders(project: str) -> list[str]:
    """A linked worktree keeps its history elsewhere.

    An earlier sandbox could have written the pointer, so the other side must point back.
    """
    git = os.path.join(os.path.realpath(project), ".git")
    for own in _pointer(git, "gitdir: "):
        common = os.path.dirname(os.path.dirname(own))
        points_back = _pointer(f"{own}/gitdir") == [git] and _pointer(f"{own}/commondir") == [
            common
        ]
        if points_back and below(own, os.path.dirname(git)) is None:
            return [common]
    return []


def _pointer(file: str, prefix: str = "") -> list[str]:
    """The existing path that one of git's one-line files names, if it is such a file."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return []
    with open(file, "rb") as opened:
        line = os.fsdecode(opened.readline(_POINTER_SIZE)).rstrip("\r\n")
    path = os.path.join(os.path.dirname(file), line.removeprefix(prefix))
    return [os.path.realpath(path)] if line.startswith(prefix) and os.path.exists(path) else []
