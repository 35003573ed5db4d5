"""A launcher for backends that cannot mount: the code sees its folders at their real paths."""

import os
from typing import TYPE_CHECKING

from hutch._client.channel import GuestLost
from hutch._launch.spawned.spawned_guest import Invocation, SpawnedLaunch

if TYPE_CHECKING:
    from hutch._wire.settings import DiskSettings
# macOS sets TMPDIR to a folder below this, whose path takes half of the 104 bytes of a socket's.
_MACOS_USER_FOLDERS = ("/var/folders/", "/private/var/folders/")


class InPlaceLaunch(SpawnedLaunch):
    """As it stands it isolates nothing. A subclass wraps the invocation that `_prepare` returns."""

    _folder: str
    """Holds all that is made for the sandbox: its own folders, and `bin`, the links on PATH."""
    _own_folders: list[str]
    """What the code may write to, besides the writable ones of `_host`."""

    def _prepare(self) -> Invocation:
        self._folder = self._make_locked_dir(_temporary_folder())
        home, tmp, links = (f"{self._folder}/{name}" for name in ("home", "tmp", "bin"))
        self._own_folders = [home, tmp]
        if self._spec.project:
            self.workdir = self._spec.project
        else:
            self.workdir = self._workspace.files if self._workspace else f"{self._folder}/workspace"
            self._own_folders.append(self.workdir)
        for folder in (*self._own_folders, links):
            os.makedirs(folder, 0o700, exist_ok=True)
        programs = self._template_key.programs
        for name, path in programs.links().items():
            os.symlink(path, f"{links}/{name}")
        disk: DiskSettings = {
            "in_memory": False,
            "limit": self.limits.disk,
            "folders": self._own_folders,
            "foreign": [],
            "shared_memory": None,
        }
        own = {"TMPDIR": tmp, "USER": "sandbox"}  # the user may have no entry in /etc/passwd
        return Invocation(self._guest_argv(), programs.env(links, home) | own, disk)

    def why_ended(self) -> GuestLost:
        """The guest is not the first process of a namespace, so the code can kill it."""
        return GuestLost("the sandbox was lost: its guest was killed; start a new one")


def _temporary_folder() -> str:
    """Not HUTCH_HOME: the path of a socket in there must be short."""
    chosen = os.environ.get("TMPDIR") or "/tmp"
    return os.path.realpath("/tmp" if chosen.startswith(_MACOS_USER_FOLDERS) else chosen)
