"""What /proc says about the sandbox's processes, for where no cgroup keeps count."""

from __future__ import annotations

import os
from _signal import SIGKILL  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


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
                self.resident = _kilobytes(_read(f"/proc/{thread}/status"), b"VmRSS:")

    def memory(self) -> int:
        """Its share of the memory that no file backs. Slower to find than `resident`."""
        shares = _read(f"/proc/{self.pid}/smaps_rollup")
        return _kilobytes(shares, b"Pss_Anon:", b"Pss_Shmem:") if shares else self.resident

    def unlinked_files(self) -> Iterator[os.stat_result]:
        """Files that it holds open and that no folder lists, memory files among them."""
        for fd in _numbers(f"/proc/{self.pid}/fd"):
            try:
                status = os.stat(f"/proc/{self.pid}/fd/{fd}")
            except OSError:
                continue
            if status.st_nlink == 0:
                yield status


def _read(path: str) -> bytes:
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


def _kilobytes(table: bytes, *labels: bytes) -> int:
    rows = (line.split() for line in table.splitlines() if line.startswith(labels))
    return 1024 * sum(int(row[1]) for row in rows)


def pids() -> list[int]:
    """All but the guest's own."""
    return [pid for pid in _numbers("/proc") if pid != os.getpid()]


def scan() -> dict[int, Process]:
    found = ((pid, _read(f"/proc/{pid}/stat")) for pid in pids())
    return {pid: Process(pid, stat) for pid, stat in found if stat}


def descendants(table: dict[int, Process], ancestors: Iterable[int]) -> list[int]:
    """`ancestors` that are in the table, and all below them."""
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        children.setdefault(process.parent, []).append(pid)
    found = [pid for pid in ancestors if pid in table]
    for pid in found:
        found += children.pop(pid, ())
    return found


def system_v_memory() -> int:
    """Shared memory segments that nothing has attached: they show under no process."""
    rows = [line.split() for line in _read("/proc/sysvipc/shm").splitlines()[1:]]
    return sum(int(row[14]) for row in rows if row[6] == b"0")


def send_signal(pid: int, number: int = SIGKILL) -> None:
    """Signal a process, a group (-pid) or all (-1), which may have ended already."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
