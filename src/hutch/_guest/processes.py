"""What the kernel says about the sandbox's processes, for where no cgroup keeps count."""

from __future__ import annotations

import os
from _signal import SIGKILL  # type: ignore[import-not-found]
from time import monotonic, sleep

from hutch._guest import orphans
from hutch._guest.libc import DARWIN

if DARWIN:
    from hutch._guest import darwin, libproc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PATIENCE = 1.0
_REST = 0.001


class Process:
    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()  # the name before it may hold anything
        self.pid = pid
        self.parent = int(fields[1])
        self.own_cpu = (int(fields[11]) + int(fields[12])) * _TICK
        self.children_cpu = (int(fields[13]) + int(fields[14])) * _TICK
        self.threads = int(fields[17])
        self.identity = (pid, int(fields[19]))
        self.resident = int(fields[21]) * _PAGE
        if not self.resident and self.threads > 1:
            # Once the first thread has ended, only the others tell of the memory.
            for thread in _numbers(f"/proc/{pid}/task")[1:2]:
                self.pid = thread
                self.resident = kilobytes(read(f"/proc/{thread}/status"), b"VmRSS:")

    def memory(self) -> int:
        """Its share of the memory that no file backs. Slower to find than `resident`."""
        if shares := read(f"/proc/{self.pid}/smaps_rollup"):
            return kilobytes(shares, b"Pss_Anon:", b"Pss_Shmem:")
        # It hides them, or has ended since it was seen, and then holds nothing.
        pid, _ = self.identity
        return now.resident if (now := find(pid)) else 0

    def unlinked_files(self) -> Iterator[os.stat_result]:
        """Files that it holds open and that no folder lists, memory files among them."""
        for fd in _numbers(f"/proc/{self.pid}/fd"):
            try:
                status = os.stat(f"/proc/{self.pid}/fd/{fd}")
            except OSError:
                continue
            if status.st_nlink == 0:
                yield status


class _DarwinProcess(Process):
    def __init__(self, kin: libproc.Kin) -> None:
        self.pid = kin.pid
        self.parent = kin.parent
        self.identity = (kin.pid, kin.serial)
        self.threads = libproc.threads(kin.pid)
        self.own_cpu, self.children_cpu, self.resident = libproc.usage(kin.pid)

    def memory(self) -> int:
        return self.resident

    def unlinked_files(self) -> Iterator[os.stat_result]:
        return iter(())


def read(path: str) -> bytes:
    """Empty if the process has gone, or keeps this to itself."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _numbers(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def kilobytes(table: bytes, *labels: bytes) -> int:
    # Not `splitlines`: a process's name may hold a carriage return.
    rows = (line.split() for line in table.split(b"\n") if line.startswith(labels))
    return 1024 * sum(int(row[1]) for row in rows)


def pids() -> list[int]:
    """All that are below the guest."""
    if DARWIN:
        return list(darwin.family().members())
    if os.getpid() == 1:
        return [pid for pid in _numbers("/proc") if pid != 1]
    found = children(os.getpid())  # without a PID namespace, /proc has the host's too
    for pid in found:
        found += children(pid)
    return found


def has_orphans() -> bool:
    """Whether any is left although the guest has no child, as only macOS allows."""
    return DARWIN and bool(pids())


def get_to_know(child: int, *, is_keeper: bool) -> None:
    """macOS traces an orphan through its parent, who must be seen before it can run and end."""
    deadline = monotonic() + _PATIENCE
    while DARWIN and child in (table := scan()):
        has_forked = any(process.parent == child for process in table.values())
        if has_forked or not is_keeper or monotonic() > deadline:
            darwin.family().note_start(table[child].identity[1])
            return
        sleep(_REST)


def await_end(child: int) -> None:
    """Wait for a child that has been killed, and leave it to be reaped."""
    if not DARWIN:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    while DARWIN and libproc.kin(child):  # it has no `waitid` before Python 3.13
        sleep(_REST)


def tasks_on_machine() -> int:
    """At least as many as count toward this user's RLIMIT_NPROC."""
    if DARWIN:
        return len(libproc.all_pids())
    with open("/proc/loadavg", "rb") as load:
        return int(load.read().split()[3].partition(b"/")[2])


def children(pid: int) -> list[int]:
    lists = (read(f"/proc/{pid}/task/{task}/children") for task in _numbers(f"/proc/{pid}/task"))
    return [int(child) for each in lists for child in each.split()]


def find(pid: int) -> Process | None:
    stat = read(f"/proc/{pid}/stat")
    return Process(pid, stat) if stat else None


def parent_of(pid: int) -> int | None:
    stat = read(f"/proc/{pid}/stat")
    return int(stat.rpartition(b")")[2].split()[1]) if stat else None


def scan() -> dict[int, Process]:
    if DARWIN:
        return {pid: _DarwinProcess(kin) for pid, kin in darwin.family().members().items()}
    table = {pid: process for pid in pids() if (process := find(pid))}
    for pid, process in table.items() if orphans.marks_matter else ():
        if process.parent == 1 and (adopter := orphans.adopter_of(pid)) in table and adopter != pid:
            process.parent = adopter
    return table


def descendants(table: dict[int, Process], ancestors: Iterable[int]) -> list[int]:
    """`ancestors` that are in the table, and all below them."""
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        children.setdefault(process.parent, []).append(pid)
    found = [pid for pid in ancestors if pid in table]
    for pid in found:
        found += children.pop(pid, ())
    return found


def has_system_v_objects() -> bool:
    tables = (read(f"/proc/sysvipc/{kind}") for kind in ("shm", "msg", "sem"))
    return os.getpid() == 1 and any(table.count(b"\n") > 1 for table in tables)


def system_v_memory() -> int:
    """Shared memory segments that nothing has attached: they show under no process."""
    if os.getpid() != 1:
        return 0  # the segments would be the host's
    rows = [line.split() for line in read("/proc/sysvipc/shm").splitlines()[1:]]
    return sum(int(row[14]) for row in rows if row[6] == b"0")


def signal_all(number: int = SIGKILL) -> None:
    """Without a PID namespace, one that is just being forked can be missed, so repeat this."""
    if os.getpid() == 1:
        send_signal(-1, number)
        return
    for pid in pids():
        send_signal(-pid, number)  # a whole group at once outruns a chain of forks
        send_signal(pid, number)


def send_signal(pid: int, number: int = SIGKILL) -> None:
    """Signal a process or a group (-pid), which may have ended already."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        if not DARWIN:  # which says this of a group that has only zombies
            raise
