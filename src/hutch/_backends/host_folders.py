"""Which of the host's folders a sandbox is shown, and what within them is guarded."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Set
from fnmatch import fnmatchcase
from typing import NamedTuple

from hutch._backends import storage
from hutch._backends.git import layout
from hutch._backends.git.layout import Configuration, Repository, entries, is_git_dir, pointer
from hutch._backends.git.scan import scan
from hutch._model.errors import PolicyError
from hutch._model.operations import Spec
from hutch._model.spelling import missing_path, quote

_MOST_SHOWN = 200  # one message carries their descriptors
_MOST_GUARDED = 5000  # each is a mount
_MOST_LINKS = 40  # as the kernel
_RESERVED = ("/proc", "/dev", "/run/hutch", "/.packages")


class Shown(NamedTuple):
    inside: str
    host: str
    writable: bool


class GitPaths(NamedTuple):
    """Paths on the host, in or around the writable folders."""

    trusted: frozenset[str] = frozenset()
    """Where the caller's next `git` takes hooks and settings from. Some may not exist."""
    named: frozenset[str] = frozenset()
    """The git dirs that the policy lets the code change, and the paths that lead into them."""
    records: str | None = None
    """The folder of hutch's own records, if the code could change it or the way to it."""


class HostFolders(NamedTuple):
    """`protected` and `hidden` are paths inside: to make read-only, and to cover.

    `pinned` are the folders and links inside that lead to those. If the code could move one, it
    could put its own in that place, and the next sandbox would not find what it is to guard.
    """

    shown: list[Shown]
    protected: list[str]
    hidden: list[str]
    pinned: tuple[str, ...] = ()
    git: GitPaths = GitPaths()

    def source(self, inside: str) -> str:
        """The host's path that shows at `inside`."""
        return _on_host(inside, self.shown) or inside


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
    git = _git_paths({each.host for each in writable})
    secrets = {path for pattern in hide for each in folders for path in _glob(each.host, pattern)}
    secrets |= {git.records} if git.records else set()  # read-only, a record could still be locked
    covered = set(filter(os.path.exists, map(os.path.realpath, secrets)))
    # What is shown from within a hidden folder by another route is hidden too.
    covered |= {each.host for each in folders if any(below(each.host, path) for path in covered)}
    hidden = _outermost(_places(covered, folders, folders))
    trusted = filter(os.path.exists, map(os.path.realpath, git.trusted))
    protected = _outermost(_places(trusted, writable, folders))
    steps = {step for path in (*git.trusted, *secrets, *asked_for) for step in trace(path)}
    steps |= {step for each in folders for step in _steps_to_place(each, folders)}
    pinned = _places(filter(os.path.lexists, steps), writable, folders)
    pinned -= {each.inside for each in folders}
    pinned = {path for path in pinned if not lies_in(path, hidden) and not lies_in(path, protected)}
    if len(hidden) + len(protected) + len(pinned) > _MOST_GUARDED:
        raise PolicyError(
            f"the shown folders hold over {_MOST_GUARDED} repositories and paths to hide; "
            "show less, or hide whole folders"
        )
    return HostFolders(folders, sorted(protected), sorted(hidden), tuple(sorted(pinned)), git)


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


def lies_in(path: str, places: Set[str]) -> bool:
    while path not in places and path != "/":
        path = os.path.dirname(path)
    return path in places


def _outermost(places: set[str]) -> set[str]:
    return {path for path in places if not lies_in(os.path.dirname(path), places)}


def _is_closed(path: str) -> bool:
    """A folder that cannot be looked into could hold anything, and the code could open it again."""
    return os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK)


def _walk(top: str) -> Iterator[str]:
    """A folder and all those below it. An earlier sandbox may have left links, or great depth."""
    pending = [top]
    while pending:
        yield (folder := pending.pop())
        for entry in [] if _is_closed(folder) else entries(folder):
            if entry.is_dir(follow_symlinks=False):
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
                for entry in entries(folder)
                if entry.name == part or fnmatchcase(entry.name, part)
            }
        else:
            closed |= {path for path in found if _is_closed(path) and not os.access(path, os.X_OK)}
            found = set(filter(os.path.lexists, (os.path.join(path, part) for path in found)))
    return found | closed


def _git_paths(tops: set[str]) -> GitPaths:
    if not tops or os.name != "posix":  # Windows is refused a writable folder later
        return GitPaths()
    named = {top for top in tops if os.path.basename(top) == ".git" or is_git_dir(top)}
    repositories = {each for top in tops for each in layout.repositories_around(top)}
    user = Configuration.of_user()
    trusted, closed = set(user.files), set[str]()
    for top in tops - named:
        trusted.update(user.hook_folders(top))
        candidates, unsearched = scan(top)
        closed.update(
            path for path in filter(_is_closed, unsearched) if os.stat(path).st_uid == os.geteuid()
        )
        for folder in candidates:
            if os.path.exists(f"{folder}/.git"):
                repositories.add(Repository.at(folder))
            if is_git_dir(folder):
                repositories.add(Repository(folder, None))
    for repository in repositories:
        if repository.work_tree:
            trusted.add(os.path.join(repository.work_tree, ".git"))
        if not lies_in(repository.common_dir, named):
            trusted.update(layout.trusted_paths(repository, user))
    named |= {path for path in trusted if lies_in(os.path.realpath(path), named)}
    trusted = {path for path in trusted - named if os.path.realpath(path) not in tops}
    return GitPaths(frozenset(trusted | closed), frozenset(named), _records_in_reach(tops))


def _records_in_reach(tops: set[str]) -> str | None:
    steps = trace(records := storage.git_records())
    if not any(lies_in(step, tops) for step in steps):
        return None
    if within := [top for top in tops if below(top, steps[-1]) is not None]:
        raise PolicyError(
            f"{quote(within[0])} cannot be writable, since hutch keeps its records of writable "
            "folders there; name another folder"
        )
    with contextlib.suppress(OSError):  # which the git guard meets too, and explains
        storage.make(records)  # or there would be nothing to hide
    return records


def _shared_git_folders(project: str) -> list[str]:
    """A linked worktree keeps its history elsewhere.

    An earlier sandbox could have written the pointer, so the other side must point back.
    """
    git = os.path.join(os.path.realpath(project), ".git")
    if own := pointer(git, layout.GITFILE_PREFIX):
        common = os.path.dirname(os.path.dirname(own))
        points_back = (pointer(f"{own}/gitdir"), pointer(f"{own}/commondir")) == (git, common)
        if points_back and below(own, os.path.dirname(git)) is None:
            return [common]
    return []
