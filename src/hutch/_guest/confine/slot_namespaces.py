"""A `native` slot's namespaces, as its forker keeps them from one run to the next.

The forker has capabilities, so it stays outside the PID and user namespaces, where the code can
neither see nor name it. Its children are born in the first, and confine themselves in the second.
"""

from __future__ import annotations

import os

from hutch._guest.confine import mounts, rootfs, sandbox_root
from hutch._guest.confine.sequence import confine
from hutch._os import libc, namespaces, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._wire.confinement_plan import Plan
    from hutch._wire.control_messages import NativeStart

_SHARED = namespaces.MOUNT | namespaces.NETWORK | namespaces.UTS | namespaces.CGROUP
_GUEST = "/proc/1"
_GUESTS_COUNTERS = [
    f"{_GUEST}/{name}" for name in ("stat", "statm", "status", "sched", "schedstat", "oom_score")
]


class SlotNamespaces:
    def __init__(self, start: NativeStart, guest: int) -> None:
        self._root = start["root"]
        self._is_watched = not start["settings"]["cgroups"]
        self._guest = libc.pidfd_open(guest)
        self._pid_counter: namespaces.PidCounter | None = None
        self._covered: dict[str, int] = {}
        self._plan: Plan = {
            **start["plan"],
            "user_namespace": None,
            "own_network": False,
            "hostname": None,
            "watch_sockets": False,
            "first_process": False,
        }

    def renew(self) -> list[int]:
        """The first call joins the guest, which has just confined itself.

        Returns the new System V tables, if the guest's watchdog needs them.
        """
        if self._pid_counter:
            sandbox_root.replace_disk(self._root, self._covered)
            _forget_times_in_proc()
        else:
            self._pid_counter = namespaces.PidCounter()  # before /proc/sys is read-only
            namespaces.enter(self._guest, _SHARED)
            _freeze_guests_counters()
            # Code that runs as root owns the guest's settings.
            mounts.attach(mounts.restrict(mounts.clone(_GUEST), mounts.READ_ONLY), _GUEST)
        for fd in self._covered.values():
            os.close(fd)
        # Opened now, since the code can put something else at these paths.
        self._covered = {path: os.open(path, os.O_PATH) for path in self._root["covered"]}
        namespaces.unshare(namespaces.IPC)
        self._pid_counter.rewind()
        return processes.open_system_v_tables() if self._is_watched else []

    def confine_child(self, _stdin: int) -> None:
        namespaces.enter(self._guest, namespaces.USER)
        confine(self._plan)


def _freeze_guests_counters() -> None:
    """They would tell a run how much the earlier ones had printed, forked and computed."""
    texts = {path: processes.read(path) for path in _GUESTS_COUNTERS if os.path.exists(path)}
    for path, copy in zip(texts, rootfs.read_only_files([*texts.values()]), strict=True):
        mounts.attach(copy, path)
    mounts.bind(os.fsencode(rootfs.BLANK_FOLDER), os.fsencode(f"{_GUEST}/task"))


def _forget_times_in_proc() -> None:
    """An entry keeps the time of its first use, or any that the code gives it."""
    mounts.drop_cached_entries(b"/proc")
    for link in ("/proc/self", "/proc/thread-self"):  # which are never dropped
        os.utime(link, follow_symlinks=False)
