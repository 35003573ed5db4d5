"""Refusing a `hide` that git would take for a change: what is hidden looks empty from inside."""

import os
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from hutch._host_folders.git_format.ignore import is_ignored
from hutch._host_folders.git_format.index import Index, IndexEntry
from hutch._host_folders.git_format.layout import (
    Configuration,
    Repository,
    is_git_dir,
    read_file,
    repositories_around,
)
from hutch._host_folders.resolve import HostFolders, below, lies_in
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError

_LARGEST_INDEX = 2**30
_MAX_PATHS_IN_HINT = 100
_FALSE = ("false", "no", "off", "0", "")


def check_hidden_paths(host: HostFolders) -> None:
    hidden = set(map(host.source, host.hidden))
    shown = {each.host for each in host.shown}
    writable = {each.host for each in host.shown if each.writable}
    read_only = set(map(host.source, host.protected))
    around = {path: list(repositories_around(path)) for path in sorted(hidden)}
    for repository in sorted({each for several in around.values() for each in several}):
        git_dir, work_tree = repository.git_dir, repository.work_tree or ""
        if not lies_in(git_dir, shown) or not is_git_dir(git_dir):
            continue
        if any(lies_in(path, hidden) for path in (git_dir, f"{work_tree}/.git")):
            continue
        can_commit = lies_in(git_dir, writable) and not lies_in(git_dir, read_only)
        can_edit = lies_in(work_tree, writable) or any(below(each, work_tree) for each in writable)
        if not can_commit and not can_edit:
            continue
        tracked = _check_tracked(repository, hidden)
        for path in sorted(hidden - tracked) if can_commit else ():
            if around[path][:1] == [repository]:
                _check_untracked(repository, work_tree, path)


def _check_tracked(repository: Repository, hidden: set[str]) -> set[str]:
    """Returns the hidden paths that git tracks but skips (skip-worktree, or a submodule)."""
    own = Configuration.read(repository.config_files)
    # In a sparse checkout, git clears the skip-worktree bit of a file that exists.
    is_sparse = dict(own.settings).get("core.sparsecheckout", "") not in _FALSE
    names = {
        os.fsencode(rest[1:]): path
        for path in hidden
        if (rest := below(path, repository.work_tree or ""))
    }
    folders, tracked, unmarked = tuple(name + b"/" for name in names), set(), []
    for entry in _entries(repository, own):
        if is_itself := entry.path in names:
            tracked.add(names[entry.path])
            if entry.is_submodule:  # an empty one counts as not checked out
                continue
        elif not entry.path.startswith(folders):
            continue
        if not entry.skips_worktree or (is_sparse and is_itself):
            unmarked.append(os.fsdecode(entry.path))
    if unmarked:
        raise _tracked_error(repository, unmarked, set(map(os.fsdecode, names)), is_sparse)
    return tracked


def _check_untracked(repository: Repository, work_tree: str, path: str) -> None:
    if ".git" in path.removeprefix(work_tree).split("/") or os.path.isdir(path):
        return  # git adds no empty folder
    if not is_ignored(work_tree, repository.common_dir, path):
        raise PolicyError(
            f"hide covers {quote(path)}, which git does not ignore, so `git add -A` would commit "
            f"it as an empty file; list it in .gitignore or in .git/info/exclude"
        )


def _entries(repository: Repository, own: Configuration) -> Iterator[IndexEntry]:
    file = f"{repository.git_dir}/index"
    if not os.path.lexists(file):
        return
    try:
        yield from (index := Index(read_file(file, _LARGEST_INDEX), own.settings))
        if index.shared_index:
            file = f"{repository.git_dir}/{index.shared_index}"
            yield from Index(read_file(file, _LARGEST_INDEX), own.settings)
    except ValueError as error:
        raise PolicyError(
            f"cannot tell whether git tracks what hide covers, since {quote(file)} cannot be "
            f"read: {error}; repair it, or hide '.git' too"
        ) from None


def _tracked_error(
    repository: Repository, files: list[str], hidden: set[str], is_sparse: bool
) -> PolicyError:
    mark = "" if is_sparse else f"run `{_skip_worktree_command(files, hidden)}` there, "
    return PolicyError(
        f"hide covers {quote(files[0])}, which git tracks in {quote(repository.work_tree)}, so a "
        f"diff or a commit in the sandbox would empty or delete it; {mark}"
        "stop tracking it, or hide '.git' too, whose history holds a copy"
    )


def _skip_worktree_command(files: list[str], hidden: set[str]) -> str:
    """One for all of `files`, in which a hidden folder stands for what it holds."""
    folders = {str(above) for file in files for above in PurePosixPath(file).parents} & hidden
    names = [*sorted(folders), *sorted(hidden.intersection(files))]
    words = " ".join(map(_shell_word, names[:_MAX_PATHS_IN_HINT]))
    if not folders:
        return f"git update-index --skip-worktree -- {words}"
    listing = f"git --literal-pathspecs ls-files -z -- {words}"
    return f"{listing} | git update-index --skip-worktree -z --stdin"


def _shell_word(name: str) -> str:
    """Quoted so that it survives terminal escaping and copy-and-paste."""
    if name.isprintable() and "`" not in name:
        return shlex.quote(name)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(name)) + "'"
