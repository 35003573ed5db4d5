"""Where the user's own repositories keep their parts. See gitrepository-layout(5)."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from hutch._host_folders.git_format import config
from hutch._host_folders.git_format.config import Setting

GITFILE_PREFIX = "gitdir: "

_LARGEST_FILE = 2**20
_MOST_CONFIG_FILES = 100
_SYSTEM_CONFIG = "/etc/gitconfig"


class Repository(NamedTuple):
    git_dir: str
    work_tree: str | None

    @classmethod
    def at(cls, work_tree: str) -> "Repository":
        dot_git = os.path.join(work_tree, ".git")
        return cls(pointer(dot_git, GITFILE_PREFIX) or os.path.realpath(dot_git), work_tree)

    @property
    def common_dir(self) -> str:
        return pointer(f"{self.git_dir}/commondir") or self.git_dir

    @property
    def config_files(self) -> list[str]:
        return [f"{self.common_dir}/config", f"{self.git_dir}/config.worktree"]


class Configuration(NamedTuple):
    """Some files, with all that they include under any condition."""

    files: list[str]
    settings: list[Setting]

    @classmethod
    def read(cls, files: list[str]) -> "Configuration":
        files, settings = list(files), []
        for file in files:
            for key, value in (found := config.parse(read_file(file)).settings):
                if value and key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                    included = os.path.join(os.path.dirname(file), os.path.expanduser(value))
                    if included not in files and len(files) < _MOST_CONFIG_FILES:
                        files.append(included)
            settings += found
        return cls(files, settings)

    @classmethod
    def of_user(cls) -> "Configuration":
        config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        files = [_SYSTEM_CONFIG, f"{config_home}/git/config", "~/.gitconfig"]
        files += filter(None, map(os.environ.get, ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")))
        return cls.read([os.path.abspath(os.path.expanduser(file)) for file in files])

    def hook_folders(self, base: str) -> Iterator[str]:
        """`base` is where the hooks run: the work tree, or a bare repository itself."""
        for key, value in self.settings:
            if key == "core.hookspath" and value:
                folder = os.path.join(base, os.path.expanduser(value)).rstrip("/")
                # Husky's hooks, in `_`, only call the hooks of the same name one folder up.
                yield folder.removesuffix("/_")


def is_git_dir(path: str, dir_fd: int | None = None) -> bool:
    """Git's own test, without its content checks. The file system decides on letter case."""

    def has(name: str) -> bool:
        return os.access(f"{path}/{name}", os.F_OK, dir_fd=dir_fd, follow_symlinks=False)

    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def repositories_around(path: str) -> Iterator[Repository]:
    """Those whose work trees hold `path`, the innermost first."""
    while path != (path := os.path.dirname(path)):
        if os.path.lexists(os.path.join(path, ".git")):
            yield Repository.at(path)


def trusted_paths(repository: Repository, user: Configuration) -> Iterator[str]:
    """The paths from which git takes this repository's commands. Some may not exist."""
    own = Configuration.read(repository.config_files)
    base = repository.work_tree or repository.git_dir
    yield from (repository.git_dir, repository.common_dir, *own.files)
    for folder in (
        f"{repository.common_dir}/hooks",
        *own.hook_folders(base),
        *user.hook_folders(base),
    ):
        yield folder
        yield from (entry.path for entry in entries(folder) if entry.is_symlink())


def pointer(file: str, prefix: str = "") -> str | None:
    """The real path that one of git's one-line files names, if it is such a file."""
    line = os.fsdecode(read_file(file)).rstrip("\r\n")
    if not line.startswith(prefix) or line == prefix or "\0" in line:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), line.removeprefix(prefix)))


def read_file(path: str, limit: int = _LARGEST_FILE) -> bytes:
    """Empty for anything but a plain file that can be read."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size))


def entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError:
        return []
