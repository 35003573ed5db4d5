"""The guest as a container's first process, with its standard streams for a channel.

Before any frame, the host sends one line of settings and the guest answers with one line.
"""

from __future__ import annotations

import os

from hutch._guest.confine import capabilities
from hutch._guest.confine.inherited_state import discard_streams
from hutch._guest.server.channel import PipePair
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits import oom_order, socket_buffers
from hutch._guest.server.limits.container_limits import ContainerWatchdog
from hutch._guest.server.limits.split_disk import SplitDisk
from hutch._os import libc
from hutch._wire import framing
from hutch._wire.sandbox_layout import folder_mode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._wire.framing import Message

_PR_SET_KEEPCAPS = 8
_PR_GET_NO_NEW_PRIVS = 39
_READ_KERNEL_LOG = 3


class _ContainerGuest(Guest):
    def __init__(self, pipes: PipePair, settings: Message) -> None:
        disk = settings["disk"]
        plain = settings | {"disk": disk | {"in_memory": True}}  # which counts nothing as it starts
        super().__init__(pipes, plain, lambda guest: ContainerWatchdog(guest, settings["walls"]))
        self.disk = SplitDisk(disk, self)


def main() -> NoReturn:
    pipes = PipePair(os.dup(0), os.dup(1))
    with open(0, "rb", closefd=False) as stdin:
        plan = framing.decode(stdin.readline().rstrip(b"\n"))
    try:
        _confine(plan)
        _verify(plan)
        _set_modes(plan["guest"]["disk"])
        guest = _ContainerGuest(pipes, plan["guest"])
    except OSError as error:
        os.write(
            1, framing.encode({"error": str(error) if error.errno else error.strerror}) + b"\n"
        )
        os._exit(1)
    found = {program: _locate(program, plan["search_path"]) for program in plan["programs"]}
    os.write(1, framing.encode({"programs": found}) + b"\n")
    discard_streams()
    guest.serve()


def _confine(plan: Message) -> None:
    """What the engine cannot do itself. The order matters."""
    if not plan["gvisor"]:  # there, the host's kernel sees one process
        oom_order.open_own_score()
    uid, gid = plan["user"]
    if os.geteuid() != uid:  # an engine gives capabilities to root alone
        capabilities.limit_bounding_set(plan["capabilities"])
        libc.prctl(_PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        capabilities.set_capabilities(plan["capabilities"])
    libc.prctl(libc.PR_SET_DUMPABLE, 0)  # a change of user resets it, and the filter ignores it
    socket_buffers.open_interface()
    for program in plan["filters"]:
        libc.install_filter(bytes.fromhex(program))


def _verify(plan: Message) -> None:
    with open("/proc/self/status", "rb") as file:
        status = file.read()
    held = sum(1 << capability for capability in plan["capabilities"])
    root_is_read_only = not plan["read_only_root"] or _root_is_read_only()
    checks = {
        "the guest is the first process": os.getpid() == 1,
        "the guest is not dumpable": not libc.prctl(libc.PR_GET_DUMPABLE),
        "the user is as asked": [os.geteuid(), os.getegid()] == plan["user"],
        "capabilities are dropped": all(
            b"Cap%s:\t%016x" % (name, held) in status for name in (b"Eff", b"Bnd")
        ),
        "no_new_privileges": not plan["no_new_privileges"] or libc.prctl(_PR_GET_NO_NEW_PRIVS),
        "the root is read-only": root_is_read_only,
        "the code's folders are its own": all(
            os.stat(folder).st_uid == os.geteuid() for folder in plan["guest"]["disk"]["folders"]
        ),
        "the kernel is gVisor's": not plan["gvisor"] or b"gVisor" in _kernel_log(),
    }
    for check, holds in checks.items():
        if not holds:
            raise OSError(None, f"a restriction did not take effect: {check}")


def _set_modes(disk: Message) -> None:
    """Not left to the mounts' options: some runtimes give a tmpfs the mode of what it covers."""
    for folder in {*disk["folders"], *disk["mounts_in_memory"]}:
        os.chmod(folder, folder_mode(folder))


def _root_is_read_only() -> bool:
    with open("/proc/self/mounts", "rb") as mounts:  # gVisor's statvfs leaves the flag out
        options = [fields[3] for fields in map(bytes.split, mounts) if fields[1] == b"/"]
    return bool(options) and b"ro" in options[-1].split(b",")


def _kernel_log() -> bytes:
    buffer = bytes(4096)
    try:
        return buffer[: libc.function("klogctl", 3)(_READ_KERNEL_LOG, buffer, len(buffer))]
    except OSError:
        return b""


def _locate(program: str, search_path: str) -> str | None:
    for folder in search_path.split(":"):
        path = os.path.join(folder, program)
        if path.startswith("/") and os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None
