"""The host folders mounted in a sandbox, and the paths in them to hide or make read-only.

Every sandbox imports this, and most have no host folder. So what reads folders is imported on use.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Set
from fnmatch import fnmatchcase
from typing import NamedTuple

from hutch._model.error_text import missing_path, quote
from hutch._model.errors import PolicyError
from hutch._model.operations import Spec

_MAX_MOUNTS = 200  # one message carries their descriptors
_MAX_GUARDED_PATHS = 5000  # each is a mount
_MAX_SYMLINKS = 40  # the kernel's MAXSYMLINKS
_RESERVED = ("/proc", "/dev", "/run/hutch", "/.packages")


class HostMount(NamedTuple):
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
    """The folder of hutch's own records, if the code could change it or an ancestor."""


class HostFolders(NamedTuple):
    """`protected` and `hidden` are paths inside: to make read-only, and to mask.

    `pinned` are the folders and links inside that lead to those. If the code could move one, it
    could put its own in that place, and the next sandbox would not find what it is to guard.
    """

    shown: list[HostMount]
    protected: list[str]
    hidden: list[str]
    pinned: tuple[str, ...] = ()
    git: GitPaths = GitPaths()

    def source(self, inside: str) -> str:
        """The host path that is mounted at `inside`."""
        return _on_host(inside, self.shown) or inside


def needs_host_folders(spec: Spec) -> bool:
    return bool(spec.policy.read or spec.policy.write or spec.project)


def find_host_folders(spec: Spec) -> HostFolders:
    """This reads the disk, and walks each writable folder."""
    policy = spec.policy
    shown: dict[str, HostMount] = {}
    if spec.project:
        for path in _shared_git_folders(spec.project):
            shown[path] = _checked("project", path, path, False)
        shown[spec.workdir] = _checked("project", spec.workdir, spec.project, True)
    for field, paths in (("read", policy.read), ("write", policy.write)):
        for inside, host in paths.items():
            inside = os.path.normpath(os.path.join(spec.workdir, inside))
            shown[inside] = _checked(f"{field} path", inside, host, field == "write")
    if len(shown) > _MAX_MOUNTS:
        raise PolicyError(f"at most {_MAX_MOUNTS} host paths can be shown; name their folder")
    folders = sorted(shown.values())
    for folder in folders:
        check_mount_point(folder.inside, [other for other in folders if other != folder])
    if (workdir := _on_host(spec.workdir, folders)) and not os.path.isdir(workdir):
        raise PolicyError(f"workdir lies in a host folder; make {quote(workdir)} a folder first")
    return _guarded(folders, policy.hide, [*policy.read.values(), *policy.write.values()])


def _guarded(folders: list[HostMount], hide: Iterable[str], asked_for: list[str]) -> HostFolders:
    writable = [each for each in folders if each.writable]
    git = _git_paths({each.host for each in writable})
    secrets = {path for pattern in hide for each in folders for path in _glob(each.host, pattern)}
    secrets |= {git.records} if git.records else set()  # read-only, a record could still be locked
    covered = set(filter(os.path.exists, map(os.path.realpath, secrets)))
    # A mount whose source lies within a hidden folder is hidden too.
    covered |= {each.host for each in folders if any(below(each.host, path) for path in covered)}
    hidden = _outermost(_inside_paths(covered, folders, folders))
    trusted = filter(os.path.exists, map(os.path.realpath, git.trusted))
    protected = _outermost(_inside_paths(trusted, writable, folders))
    steps = {step for path in (*git.trusted, *secrets, *asked_for) for step in trace(path)}
    steps |= {step for each in folders for step in _steps_to_mount_point(each, folders)}
    pinned = _inside_paths(filter(os.path.lexists, steps), writable, folders)
    pinned -= {each.inside for each in folders}
    pinned = {path for path in pinned if not lies_in(path, hidden) and not lies_in(path, protected)}
    if len(hidden) + len(protected) + len(pinned) > _MAX_GUARDED_PATHS:
        raise PolicyError(
            f"the shown folders hold over {_MAX_GUARDED_PATHS} repositories and paths to hide; "
            "show less, or hide whole folders"
        )
    return HostFolders(folders, sorted(protected), sorted(hidden), tuple(sorted(pinned)), git)


def below(path: str, folder: str) -> str | None:
    """The suffix to add to `folder` to get `path`, if that lies at or below it."""
    folder = folder.rstrip("/")
    return path[len(folder) :] if f"{path}/".startswith(f"{folder}/") else None


def trace(path: str) -> list[str]:
    """Every folder and symlink met while resolving an absolute path, ending with the real path."""
    steps, links = [], 0
    reached, pending = "/", path.split("/")[::-1]
    while pending and links <= _MAX_SYMLINKS:
        steps.append(step := os.path.normpath(os.path.join(reached, pending.pop())))
        if os.path.islink(step):
            target, links = os.readlink(step), links + 1
            reached = "/" if target.startswith("/") else reached
            pending += target.split("/")[::-1]
        else:
            reached = step
    return steps


def check_mount_point(inside: str, folders: list[HostMount]) -> None:
    """A mount point in a host folder must exist: creating it would leave a stray file there."""
    if place := _on_host(inside, folders):
        if os.path.realpath(place) != place:
            raise PolicyError(
                f"{quote(inside)} is reached through a link in a host folder; "
                f"show {quote(os.path.realpath(place))} instead"
            )
        if not os.path.exists(place):
            raise PolicyError(f"{quote(inside)} lies in a host folder; create {quote(place)} first")


def _checked(what: str, inside: str, host: str, writable: bool) -> HostMount:
    if not os.path.exists(host):
        raise missing_path(what, host)
    if any(below(inside, own) is not None or below(own, inside) for own in _RESERVED):
        raise PolicyError(f"{what} cannot be shown at {quote(inside)}; use {{inside: host}}")
    return HostMount(inside, os.path.realpath(host), writable)


def _mount_containing(inside: str, folders: list[HostMount]) -> HostMount | None:
    """The innermost mount that contains `inside`."""
    over = [folder for folder in folders if below(inside, folder.inside) is not None]
    return over[-1] if over else None


def _on_host(inside: str, folders: list[HostMount]) -> str | None:
    outer = _mount_containing(inside, folders)
    return outer and os.path.normpath(f"{outer.host}/./{below(inside, outer.inside)}")


def _steps_to_mount_point(folder: HostMount, folders: list[HostMount]) -> list[str]:
    place = _on_host(os.path.dirname(folder.inside), folders)
    return trace(place) if place else []


def _inside_paths(
    paths: Iterable[str], through: list[HostMount], folders: list[HostMount]
) -> set[str]:
    """The paths at which host paths are visible inside, via the mounts in `through`."""
    return {
        folder.inside + rest
        for path in paths
        for folder in through
        if (rest := below(path, folder.host)) is not None
        and _mount_containing(folder.inside + rest, folders) == folder
    }


def lies_in(path: str, places: Set[str]) -> bool:
    while path not in places and path != "/":
        path = os.path.dirname(path)
    return path in places


def _outermost(places: set[str]) -> set[str]:
    return {path for path in places if not lies_in(os.path.dirname(path), places)}


def _is_unreadable(path: str) -> bool:
    """An unreadable folder could hold anything, and the code could chmod it back."""
    return os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK)


def _walk(top: str) -> Iterator[str]:
    """A folder and all those below it. An earlier sandbox may have left links, or great depth."""
    from hutch._host_folders.git_format.layout import entries

    pending = [top]
    while pending:
        yield (folder := pending.pop())
        for entry in [] if _is_unreadable(folder) else entries(folder):
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)


def _glob(top: str, pattern: str) -> set[str]:
    """The matches, and the unreadable folders that may hold one. `glob` follows links for `**`."""
    from hutch._host_folders.git_format.layout import entries

    found, unreadable = {"/" if pattern.startswith("/") else top}, set()
    for part in filter(None, pattern.split("/")):
        if part == "**":
            found = {folder for path in found for folder in _walk(path)}
        elif any(special in part for special in "*?["):
            unreadable |= set(filter(_is_unreadable, found))
            found = {
                entry.path
                for folder in found
                for entry in entries(folder)
                if entry.name == part or fnmatchcase(entry.name, part)
            }
        else:
            unreadable |= {
                path for path in found if _is_unreadable(path) and not os.access(path, os.X_OK)
            }
            found = set(filter(os.path.lexists, (os.path.join(path, part) for path in found)))
    return found | unreadable


def _git_paths(tops: set[str]) -> GitPaths:
    if not tops or os.name != "posix":  # Windows is refused a writable folder later
        return GitPaths()
    from hutch._host_folders.git_format import layout
    from hutch._host_folders.git_format.layout import Configuration, Repository, is_git_dir
    from hutch._host_folders.git_format.scan import scan

    named = {top for top in tops if os.path.basename(top) == ".git" or is_git_dir(top)}
    repositories = {each for top in tops for each in layout.repositories_around(top)}
    user = Configuration.of_user()
    trusted, unreadable = set(user.files), set[str]()
    for top in tops - named:
        trusted.update(user.hook_folders(top))
        candidates, unsearched = scan(top)
        unreadable.update(
            path
            for path in filter(_is_unreadable, unsearched)
            if os.stat(path).st_uid == os.geteuid()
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
    return GitPaths(frozenset(trusted | unreadable), frozenset(named), _records_if_writable(tops))


def _records_if_writable(tops: set[str]) -> str | None:
    from hutch._storage import data_dirs

    steps = trace(records := data_dirs.git_records())
    if not any(lies_in(step, tops) for step in steps):
        return None
    if within := [top for top in tops if below(top, steps[-1]) is not None]:
        raise PolicyError(
            f"{quote(within[0])} cannot be writable, since hutch keeps its records of writable "
            "folders there; name another folder"
        )
    with contextlib.suppress(OSError):  # the git guard gets the same error, and reports it
        data_dirs.make(records)  # or there would be nothing to hide
    return records


def _shared_git_folders(project: str) -> list[str]:
    """A linked worktree keeps its history elsewhere.

    An earlier sandbox could have written the pointer, so the other side must point back.
    """
    from hutch._host_folders.git_format.layout import GITFILE_PREFIX, pointer

    git = os.path.join(os.path.realpath(project), ".git")
    if own := pointer(git, GITFILE_PREFIX):
        common = os.path.dirname(os.path.dirname(own))
        points_back = (pointer(f"{own}/gitdir"), pointer(f"{own}/commondir")) == (git, common)
        if points_back and below(own, os.path.dirname(git)) is None:
            return [common]
    return []
