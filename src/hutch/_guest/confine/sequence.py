"""Turning a fork of the template into a sandbox's first process."""

from __future__ import annotations

import os

from hutch._c_modules import _socket
from hutch._guest.confine import capabilities, mounts, rootfs, verify
from hutch._guest.server.limits import socket_buffers
from hutch._os import libc, namespaces
from hutch._wire.sandbox_layout import HIDDEN_IN_PROC, folder_mode, read_copies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch._wire.framing import Message

_MASKS = [
    (
        os.fsencode(rootfs.BLANK_FOLDER if os.path.isdir(path) else rootfs.BLANK_FILE),
        os.fsencode(path),
    )
    for path in (f"/proc/{name}" for name in HIDDEN_IN_PROC)
    if os.path.exists(path)
]
_OWN_NAMESPACES = namespaces.IPC | namespaces.UTS | namespaces.CGROUP
_STAGE = "/dev/shm"  # where the disk is mounted while it is split into folders


def confine(
    plan: Message, trees: list[int], view: Message, finish_files: Callable[[], None] = lambda: None
) -> None:
    """The order matters."""
    # The mount namespace belongs to the template's user namespace, where the code has no rights.
    namespaces.unshare(namespaces.MOUNT)
    _build_files(plan, trees, view)
    finish_files()
    settings = _mask_proc()
    network = 0 if plan["host_network"] else namespaces.NETWORK
    namespaces.enter_user_namespace(_OWN_NAMESPACES | network, plan["user"])
    namespaces.write_setting("user/max_user_namespaces", "0", settings)
    os.close(settings)
    _socket.sethostname(plan["hostname"])
    if network:
        namespaces.bring_up_loopback()
    if not plan["guest"]["cgroups"]:
        socket_buffers.open_interface()
    _drop_privileges(plan)  # last: its filter forbids the calls above
    _verify(plan)


def _build_files(plan: Message, trees: list[int], view: Message) -> None:
    """The template's root is reused, unless the plan needs mount points that it lacks."""
    to_mount = dict(zip(plan["trees"], trees, strict=True))
    to_mount |= {path: mounts.clone(path) for path in plan["covered"]}
    proc = rootfs.new_proc()
    to_mount |= split_disk(plan["disk"], to_mount.pop(_STAGE, None))
    to_mount["/dev/pts"] = mounts.create("devpts", mounts.NO_EXEC, ptmxmode="666", max=plan["ptys"])
    own_root = None
    if plan["own_root"]:
        own_root = to_mount.pop("/", None) or rootfs.new_root()
        system = [tree["target"] for tree in view["trees"]] + rootfs.DEVICES
        copied = {path: mounts.clone(path) for path in system if os.path.exists(path)}
        contents = read_copies(view)
        mounts.become_root(own_root)
        rootfs.populate(view, copied, contents)
    else:
        mounts.detach("/proc")
    mounts.attach(proc, "/proc")
    for target in sorted(to_mount):  # outer ones first
        mounts.attach(to_mount[target], target)
    rootfs.make_links(plan["covered_links"])
    rootfs.fill_sys(plan["sys"])
    if own_root is not None and "/" in plan["disk"]["folders"]:
        os.close(own_root)
    elif own_root is not None:
        rootfs.make_read_only(own_root)
    for folder, paths in plan["pinned"].items():
        rootfs.pin(folder, paths)
    for path in plan["protected"]:
        mounts.attach(mounts.restrict(mounts.clone(path), mounts.READ_ONLY), path)
    for path in plan["hidden"]:
        rootfs.mask_path(path)
    for path, text in plan["replaced"].items():
        rootfs.replace_file(path, text)


def split_disk(disk: Message, on_host: int | None) -> dict[str, int]:
    """One file system, so that one size holds for all of its folders, as a mount for each."""
    in_memory = mounts.create("tmpfs", mounts.NO_DEVICES, **disk["tmpfs"])
    folders = list(disk["folders"])
    shares = {}
    if on_host is None:
        folders.append(_STAGE)
    else:
        shares[_STAGE] = in_memory
    mounts.attach(in_memory if on_host is None else on_host, _STAGE)
    for number, folder in enumerate(folders):
        os.mkdir(share := f"{_STAGE}/{number}")
        os.chmod(share, folder_mode(folder))
        shares[folder] = mounts.clone(share)
    return shares  # the one for _STAGE will cover the whole


def _mask_proc() -> int:
    """Returns a descriptor for /proc/sys that stays writable."""
    for blank, path in _MASKS:
        mounts.bind(blank, path)
    settings = os.open("/proc/sys", os.O_PATH)
    mounts.attach(mounts.restrict(mounts.clone("/proc/sys"), mounts.READ_ONLY), "/proc/sys")
    return settings


def _drop_privileges(plan: Message) -> None:
    program = bytes.fromhex(plan["filter"])
    capabilities.limit_bounding_set(plan["capabilities"])
    if plan["no_new_privileges"]:
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)  # which the filter ignores
    libc.install_filter(program)  # without no_new_privs, this takes a capability
    capabilities.set_capabilities(plan["capabilities"])


def _verify(plan: Message) -> None:
    verify.require(
        {"a new PID namespace": os.getpid() == 1}
        | verify.privileges(plan["capabilities"], no_new=plan["no_new_privileges"])
        | verify.own_filter()
        | ({} if "/" in plan["disk"]["folders"] else verify.read_only_root())
    )
