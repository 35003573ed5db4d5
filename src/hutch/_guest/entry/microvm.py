"""The guest of `microvm`. It starts as the kernel's first process, and as root, within the view."""

from __future__ import annotations

import os
import resource
import time

from hutch._guest.confine import mounts, rootfs, sandbox_root
from hutch._guest.confine.sequence import confine
from hutch._guest.entry import spawned
from hutch._guest.server.channel import PipePair
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.vm_cgroups import CgroupWatchdog
from hutch._os import namespaces
from hutch._wire import control
from hutch._wire.vm_layout import MAX_OPEN_FILES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._wire.confinement_plan import Ids
    from hutch._wire.control_messages import VmStart

_STAGE = "/sys"  # empty until the last step
_SHARED_9P_OPTIONS = {"trans": "virtio", "msize": 512000, "cache": "mmap"}
_POLL_INTERVAL = 0.005


def main(startup_modules: set[str]) -> NoReturn:
    _enter_pid_namespace()
    mounts.attach(mounts.create("devtmpfs", 0), _STAGE)
    port = _open_port()
    start = control.handshake_or_exit(port, port)
    if start["type"] != "vm":
        raise control.unexpected(start)
    spawned.start_guest(
        port, lambda: _make_guest(port, start), start["env"], startup_modules, start["preload"]
    )


def _make_guest(port: int, start: VmStart) -> Guest:
    user = start["plan"]["user"]
    assert user
    cgroups = _open_cgroups(user)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    confine(start["plan"], lambda: _build_root(start, user))
    link, limits = PipePair(port, port), start["limits"]
    return Guest(link, start["settings"], lambda guest: CgroupWatchdog(guest, cgroups, limits))


def _enter_pid_namespace() -> None:
    """Returns in a new PID namespace, where every other process is the code's."""
    namespaces.unshare(namespaces.PID)
    if guest := os.fork():
        os.waitpid(guest, 0)
        os._exit(0)  # on which the kernel stops the machine


def _open_port() -> int:
    """The port appears shortly after its driver has loaded."""
    while not (ports := [name for name in os.listdir(_STAGE) if name.startswith("vport")]):
        time.sleep(_POLL_INTERVAL)
    return os.open(f"{_STAGE}/{ports[0]}", os.O_RDWR)


def _build_root(start: VmStart, user: Ids) -> None:
    """Every mount point exists in the view: it is the jail's root, made from the same plan."""
    to_mount = {path: mounts.clone(path.replace("/dev", _STAGE)) for path in rootfs.DEVICES}
    to_mount |= sandbox_root.clone_covered(start["root"])
    disk = None
    if not start["settings"]["disk"]["in_memory"]:
        disk = mounts.create("ext4", mounts.NO_DEVICES, source=f"{_STAGE}/vda")
    mounts.detach(_STAGE)
    own = sandbox_root.split_disk(start["root"], disk)
    for folder in own.values():
        os.chown(".", *user, dir_fd=folder)
    to_mount |= own | _open_shared(start["shared"])
    to_mount["/proc"] = rootfs.new_proc()
    sandbox_root.attach_all(start["root"], to_mount)


def _open_shared(places: dict[str, bool]) -> dict[str, int]:
    """Unlike the view, these are not cached. The jail enforces hidden and read-only paths."""
    if not places:
        return {}
    mounts.attach(
        mounts.create("9p", mounts.NO_DEVICES, source="shared", **_SHARED_9P_OPTIONS), _STAGE
    )
    to_mount = {
        path: mounts.restrict(mounts.clone(_STAGE + path), 0 if writable else mounts.READ_ONLY)
        for path, writable in places.items()
    }
    mounts.detach(_STAGE)
    return to_mount


def _open_cgroups(user: Ids) -> str:
    """They are reachable only through a descriptor of the guest's, which the code lacks."""
    mount = mounts.create("cgroup2", mounts.NO_DEVICES)
    namespaces.write_setting("cgroup.subtree_control", "+memory +pids +cpu", mount)
    os.chmod(".", 0o700, dir_fd=mount)
    for path in (".", "cgroup.procs"):
        os.chown(path, *user, dir_fd=mount)
    return f"/proc/self/fd/{mount}"
