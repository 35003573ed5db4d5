"""The guest of `microvm`. It starts as the kernel's first process, and as root, within the view."""

from __future__ import annotations

import os
import resource
import time

from hutch._c_modules import _socket
from hutch._guest.confine import capabilities, mounts, rootfs, wrapped
from hutch._guest.confine.sequence import split_disk
from hutch._guest.entry import spawned
from hutch._guest.server.channel import PipePair
from hutch._guest.server.limits.vm_cgroups import AccountingGuest
from hutch._guest.warm import warm_start
from hutch._os import libc, namespaces
from hutch._wire import framing
from hutch._wire.vm_layout import MAX_OPEN_FILES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._wire.framing import Message

_STAGE = "/sys"  # empty until the last step
_SHARED_9P_OPTIONS = {"trans": "virtio", "msize": 512000, "cache": "mmap"}
_POLL_INTERVAL = 0.005


def main(startup_modules: set[str]) -> NoReturn:
    with open(0, "rb", closefd=False) as stdin:
        plan = framing.decode(stdin.read())
    _enter_pid_namespace()
    mounts.attach(mounts.create("devtmpfs", 0), _STAGE)
    port = _open_port()
    try:
        guest = _confine(port, plan)
    except OSError as error:
        _report_and_exit(port, {"error": str(error) if error.errno else error.strerror})
    try:
        warm_start.prepare(startup_modules, plan["preload"])
    except BaseException as error:
        _report_and_exit(port, {"preload": f"{type(error).__name__}: {error}"[:1000]})
    os.write(port, b"{}\n")
    guest.serve()


def _confine(port: int, plan: Message) -> AccountingGuest:
    """The order matters."""
    _build_files(plan)
    _socket.sethostname(plan["hostname"])
    namespaces.bring_up_loopback()
    cgroups = _open_cgroups(*plan["user"])
    spawned.reset_inherited_state(plan["env"])
    spawned.discard_streams()
    _drop_root(*plan["user"])
    wrapped.finish_confinement(
        plan | {"namespaces": {}}, {"a user other than root": 0 not in os.getresuid()}
    )
    return AccountingGuest(PipePair(port, port), plan["guest"], cgroups, plan["limits"])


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


def _report_and_exit(port: int, why: Message) -> NoReturn:
    os.write(port, framing.encode(why) + b"\n")
    time.sleep(60)  # until the host has read that, and ends the machine
    os._exit(1)


def _build_files(plan: Message) -> None:
    """Every mount point exists in the view: it is the jail's root, made from the same plan."""
    to_mount = {path: mounts.clone(path.replace("/dev", _STAGE)) for path in rootfs.DEVICES}
    to_mount |= {path: mounts.clone(path) for path in plan["covered"]}
    disk = None
    if not plan["guest"]["disk"]["in_memory"]:
        disk = mounts.create("ext4", mounts.NO_DEVICES, source=f"{_STAGE}/vda")
    mounts.detach(_STAGE)
    own = split_disk(plan["disk"], disk)
    for folder in own.values():
        os.chown(".", *plan["user"], dir_fd=folder)
    to_mount |= own | _open_shared(plan["shared"])
    to_mount["/proc"] = rootfs.new_proc()
    to_mount["/dev/pts"] = mounts.create("devpts", mounts.NO_EXEC, ptmxmode="666", max=plan["ptys"])
    for target in sorted(to_mount):  # outer ones first
        mounts.attach(to_mount[target], target)
    rootfs.make_links(plan["covered_links"])
    rootfs.fill_sys(plan["sys"])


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


def _open_cgroups(uid: int, gid: int) -> str:
    """They are reachable only through a descriptor of the guest's, which the code lacks."""
    folder = f"/proc/self/fd/{mounts.create('cgroup2', mounts.NO_DEVICES)}"
    namespaces.write_setting(f"{folder}/cgroup.subtree_control", "+memory +pids +cpu")
    os.chmod(folder, 0o700)
    for path in (folder, f"{folder}/cgroup.procs"):
        os.chown(path, uid, gid)
    return folder


def _drop_root(uid: int, gid: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    capabilities.limit_bounding_set(())
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    libc.set_dumpable(False)
