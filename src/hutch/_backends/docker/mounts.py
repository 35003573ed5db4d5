"""A container's writable folders, and the host's folders in it."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from hutch._backends.docker import labels, runtime_volume
from hutch._backends.docker.users import User
from hutch._host_folders.resolve import HostFolders, below
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.operations import Spec
from hutch._model.policy import limits_of
from hutch._runtime import event_loop
from hutch._wire.sandbox_layout import BLOCK, SHARED_MEMORY

if TYPE_CHECKING:
    from hutch._wire.settings import DiskSettings

HOME = "/home/sandbox"

_DEFAULT_SHARED_MEMORY = 2**30
_SPARE_INODES = 64
_RESERVED = ("/proc", "/dev", "/sys", runtime_volume.MOUNT_POINT)
_ENGINES_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/usr/bin", "/usr/lib", "/usr/local")


class Mounts(NamedTuple):
    tmpfs: dict[str, str]
    others: list[dict[str, Any]]
    volumes: list[str]
    """Mount points of the volumes to chown to the user."""
    disk: "DiskSettings"


async def plan_mounts(
    spec: Spec, host: HostFolders, user: User, image_volumes: list[str], workspace: str | None
) -> Mounts:
    """`workspace` is the name of a volume. Image volumes are unbounded, so are mounted over."""
    limits = limits_of(spec.policy)
    foreign = [each.inside for each in host.shown]
    for path in (spec.workdir, *foreign):
        if _within(path, _RESERVED) or path == spec.workdir in _SYSTEM:
            raise PolicyError(f"{quote(path)} is one of the system's folders; choose another place")
    _refuse_covering([*_ENGINES_FILES, *image_volumes], foreign)
    own = [path for path in (spec.workdir, "/tmp", "/var/tmp", HOME) if not _within(path, foreign)]
    folders = [*dict.fromkeys([*own, *image_volumes])]
    folders = [path for path in folders if path not in foreign and not _within(path, _RESERVED)]
    small = limits.disk if limits.disk_fits_in_memory else None
    volumes = [path for path in folders if not small or (workspace and path == spec.workdir)]
    shared = small or (limits.memory // 2 if limits.memory else _DEFAULT_SHARED_MEMORY)
    sizes = {path: small for path in folders if small and path not in volumes}
    sizes[SHARED_MEMORY] = shared
    tmpfs = {path: _tmpfs_options(size, user) for path, size in sizes.items()}
    others = [volume(path, workspace if path == spec.workdir else None) for path in volumes]
    if host.shown:
        others += await event_loop.in_thread(_host_mounts, host)
    disk: DiskSettings = {
        "limit": limits.disk,
        "folders": [*folders, SHARED_MEMORY] if small else folders,
        "foreign": [path for path in foreign if _within(path, folders)],
        "mounts_in_memory": [*tmpfs],
    }
    return Mounts(tmpfs, others, volumes, disk)


def _refuse_covering(places: list[str], foreign: list[str]) -> None:
    """The engine mounts something at each of `places`, unless a host path is mounted just there."""
    for place in places:
        if place not in foreign and _within(place, foreign):
            raise PolicyError(
                f"the engine would cover {quote(place)} in a host folder with its own; show the "
                "folder elsewhere, or name that path in read= or write= too"
            )


def _within(path: str, folders: tuple[str, ...] | list[str]) -> bool:
    return any(below(path, folder) is not None for folder in folders)


def _tmpfs_options(size: int, user: User) -> str:
    inodes = size // BLOCK + _SPARE_INODES
    return f"exec,nosuid,nodev,size={size},nr_inodes={inodes},uid={user[0]},gid={user[1]}"


def volume(place: str, name: str | None) -> dict[str, Any]:
    options = {"NoCopy": True, "Labels": {labels.MARK: labels.VERSION}}
    return {"Type": "volume", "Source": name or "", "Target": place, "VolumeOptions": options}


def _host_mounts(host: HostFolders) -> list[dict[str, Any]]:
    mounts = {each.inside: _bind(each.host, each.inside, each.writable) for each in host.shown}
    for place in host.pinned:  # a mount point cannot be renamed
        if os.path.islink(source := host.source(place)):
            raise PolicyError(
                f"the link {quote(source)} leads to something guarded, and an engine cannot keep "
                "the code from changing it; show its folder with read=, or remove the link"
            )
        mounts[place] = _bind(source, place, True)
    for place in host.protected:
        mounts[place] = _bind(host.source(place), place, False)
    for place in host.hidden:
        blank_folder = {"Type": "tmpfs", "Target": place, "ReadOnly": True}
        is_folder = os.path.isdir(host.source(place))
        mounts[place] = blank_folder if is_folder else _bind("/dev/null", place, False)
    # Their mount points could not be created.
    covered = [place for place in mounts if any(below(place, hidden) for hidden in host.hidden)]
    return [mount for place, mount in mounts.items() if place not in covered]


def _bind(source: str, place: str, writable: bool) -> dict[str, Any]:
    # Before version 25, an engine leaves the mounts within a read-only one writable.
    options = {"NonRecursive": not writable}
    return {
        "Type": "bind",
        "Source": source,
        "Target": place,
        "ReadOnly": not writable,
        "BindOptions": options,
    }
