"""The sandbox's processes as /proc reports them, for where there is no cgroup."""

from __future__ import annotations

import os
from stat import S_ISSOCK
from time import monotonic, sleep

from hutch._c_modules import _signal
from hutch._os import kernel_files, orphans
from hutch._os.libc import DARWIN

if DARWIN:
    from hutch._os import darwin, libproc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_REGISTER_TIMEOUT = 1.0
_POLL_INTERVAL = 0.001
_KILL_ROUNDS = 20
_PER_ITEM = 64  # the kernel's bytes for one System V message or semaphore
_DELETED = b" (deleted)"
_PF_EXITING, _PF_FORKNOEXEC, _PF_SIGNALED = 0x4, 0x40, 0x400
_SYSTEM_V_TABLES = [f"/proc/sysvipc/{kind}" for kind in ("shm", "msg", "sem")]

forker: int | None = None
"""A slot's, where it is below the guest. It is not one of the code's processes."""
_system_v_tables: list[int] = []


class MappedFile:
    """A line of /proc/PID/maps."""

    def __init__(self, line: bytes) -> None:
        addresses, _, offset, device, inode, path = line.split(maxsplit=5)
        first, last = (int(each, 16) for each in addresses.split(b"-"))
        self.end = int(offset, 16) + last - first
        """How far into the file it reaches."""
        self.device = os.makedev(*(int(each, 16) for each in device.split(b":")))
        self.inode = int(inode)
        self.path = os.fsdecode(path)


class ProcessInfo:
    """As it was at one poll. What is not in `stat` is read when it is first asked for."""

    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()  # the name before it may hold anything
        self._fields = fields
        self.pid = pid
        self.parent = int(fields[1])
        self.faults = sum(map(int, fields[7:11]))  # with those of the children it has waited for
        self.own_cpu = (int(fields[11]) + int(fields[12])) * _TICK
        self.children_cpu = (int(fields[13]) + int(fields[14])) * _TICK
        self.threads = int(fields[17])
        self.identity = (pid, int(fields[19]))
        self.resident = int(fields[21]) * _PAGE
        self.is_fork = bool(int(fields[6]) & _PF_FORKNOEXEC)
        self.stack = int(fields[25])
        """Where it starts, which is the same in a program and its forks. Zero if it is hidden."""
        self.mapping_count = 0
        """Known once `unlinked_mappings` has been read."""
        self._tables: dict[str, bytes] = {}
        self._open_files: dict[int, os.stat_result] | None = None
        if not self.resident and self.threads > 1:
            # Once the first thread has ended, only the others report the memory.
            for thread in _numbers(f"/proc/{pid}/task")[1:2]:
                self.pid = thread
                self.resident = kilobytes(self._table("status"), b"VmRSS:")

    def is_ending(self) -> bool:
        """From the moment that SIGKILL is sent, or it exits, until it is reaped."""
        flags, pending = int(self._fields[6]), int(self._fields[28])
        return bool(flags & (_PF_EXITING | _PF_SIGNALED) or pending & 1 << _signal.SIGKILL - 1)

    def reaped_faults(self) -> int:
        """Grows with each child that it waits for."""
        return int(self._fields[8])

    def memory(self) -> int:
        """Its share of the memory that no file backs. Slower to find than `resident`."""
        self._tables.pop("status", None)  # or `peak` could miss what was freed before this
        if shares := read(f"/proc/{self.pid}/smaps_rollup"):
            return kilobytes(shares, b"Pss_Anon:", b"Pss_Shmem:")
        # It hides them, or has ended since it was seen, and then holds nothing.
        pid, _ = self.identity
        return now.resident if (now := find(pid)) else 0

    def memory_without_forks(self) -> int:
        """As `memory`, but quick, for a process that shares no pages through a fork."""
        self._tables.pop("status", None)
        status = self._table("status")
        may_map_shared_memory = b"RssShmem:" not in status or kilobytes(status, b"RssShmem:")
        return self.memory() if may_map_shared_memory else self.anonymous()

    def shared_memory(self) -> int:
        return kilobytes(read(f"/proc/{self.pid}/smaps_rollup"), b"Pss_Shmem:")

    def peak(self) -> int:
        """The most that has been resident, mapped files included."""
        return kilobytes(self._table("status"), b"VmHWM:")

    def mapped_files(self) -> int:
        return kilobytes(self._table("status"), b"RssFile:")

    def page_tables(self) -> int:
        return kilobytes(self._table("status"), b"VmPTE:")

    def written(self) -> int:
        """By system calls, or through mappings of files on a disk."""
        return max(
            number_after(self._table("io"), label) for label in (b"wchar: ", b"write_bytes: ")
        )

    def anonymous(self) -> int:
        return kilobytes(self._table("status"), b"RssAnon:")

    def unlinked_mappings(self) -> Iterator[MappedFile]:
        maps = read(f"/proc/{self.pid}/maps")
        self.mapping_count = maps.count(b"\n")
        if _DELETED in maps:
            yield from (MappedFile(line) for line in maps.split(b"\n") if line.endswith(_DELETED))

    def is_hidden(self) -> bool:
        """Whether it is not dumpable, which closes its mappings and descriptors to the guest."""
        is_closed = not DARWIN and not os.access(f"/proc/{self.pid}/fd", os.R_OK)
        return is_closed and b"VmRSS:" in read(f"/proc/{self.pid}/status")  # or it has ended

    def open_files(self) -> dict[int, os.stat_result]:
        if self._open_files is None:
            self._open_files = {}
            for fd in _numbers(f"/proc/{self.pid}/fd"):
                try:
                    self._open_files[fd] = os.stat(f"/proc/{self.pid}/fd/{fd}")
                except OSError:
                    continue
        return self._open_files

    def files_in_transit(self) -> dict[int, int]:
        """How many descriptors wait to be received on each of its sockets, by inode."""
        sockets = ((fd, file) for fd, file in self.open_files().items() if S_ISSOCK(file.st_mode))
        counts = (
            (file, number_after(self._table(f"fdinfo/{fd}"), b"scm_fds: ")) for fd, file in sockets
        )
        return {file.st_ino: count for file, count in counts if count}

    def _table(self, name: str) -> bytes:
        if name not in self._tables:
            self._tables[name] = read(f"/proc/{self.pid}/{name}")
        return self._tables[name]


class _DarwinProcess(ProcessInfo):
    def __init__(self, bsd_info: libproc.BsdInfo) -> None:
        self.pid = bsd_info.pid
        self.parent = bsd_info.parent
        self.identity = (bsd_info.pid, bsd_info.serial)
        self.threads = libproc.threads(bsd_info.pid)
        self.own_cpu, self.children_cpu, self.resident = libproc.usage(bsd_info.pid)
        self.faults = self.stack = 0
        self.is_fork = False
        self._open_files = {}

    def memory(self) -> int:
        return self.resident

    def _table(self, name: str) -> bytes:
        return b""


def memory_of_each(tree: list[ProcessInfo]) -> list[int]:
    """Pages are counted one by one only where they may be shared.

    That takes milliseconds, and a process that is killed meanwhile frees nothing until it is done.
    """
    forked = {each.stack for each in tree if each.is_fork and each.resident}

    def may_share(process: ProcessInfo) -> bool:
        # A hidden stack address could be the same as any other.
        return not process.stack or process.stack in forked or 0 in forked

    return [each.memory() if may_share(each) else each.memory_without_forks() for each in tree]


def read(path: str) -> bytes:
    """Empty if the process has gone, or access is denied."""
    try:
        return kernel_files.read(path)
    except OSError:
        return b""


def _numbers(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def kilobytes(table: bytes, *labels: bytes) -> int:
    """The sum of the sizes after labels that begin any line but the first."""
    sizes = (table.partition(b"\n" + label)[2].partition(b"kB")[0] for label in labels)
    return 1024 * sum(int(size) for size in sizes if size)


def number_after(table: bytes, label: bytes) -> int:
    """The number after a label that begins any line but the first. Zero if there is none."""
    return int(table.partition(b"\n" + label)[2].partition(b"\n")[0] or 0)


def pids() -> list[int]:
    """All that are below the guest."""
    if DARWIN:
        return list(darwin.process_tree().members())
    if os.getpid() == 1:
        return [pid for pid in _numbers("/proc") if pid != 1]
    found = children(os.getpid())  # without a PID namespace, /proc has the host's too
    for pid in found:
        found += children(pid)
    return [pid for pid in found if pid != forker]


def has_orphans() -> bool:
    """Whether any is left although the guest has no child, as only macOS allows."""
    return DARWIN and bool(pids())


def register_child(child: int, *, is_subreaper: bool) -> None:
    """On macOS an orphan is tracked by its parent, which must be recorded before it can exit."""
    deadline = monotonic() + _REGISTER_TIMEOUT
    while DARWIN and child in (table := scan()):
        has_forked = any(process.parent == child for process in table.values())
        if has_forked or not is_subreaper or monotonic() > deadline:
            darwin.process_tree().mark_started(table[child].identity[1])
            return
        sleep(_POLL_INTERVAL)


def await_end(child: int) -> None:
    """Wait for a child that has been killed, and leave it to be reaped."""
    if not DARWIN:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    while DARWIN and libproc.bsd_info(child):  # it has no `waitid` before Python 3.13
        sleep(_POLL_INTERVAL)


def tasks_on_machine() -> int:
    """At least as many as count toward this user's RLIMIT_NPROC."""
    if DARWIN:
        return len(libproc.all_pids())
    return int(kernel_files.read("/proc/loadavg").split()[3].partition(b"/")[2])


def children(pid: int) -> list[int]:
    lists = (read(f"/proc/{pid}/task/{task}/children") for task in _numbers(f"/proc/{pid}/task"))
    return [int(child) for each in lists for child in each.split()]


def children_of_thread(pid: int) -> list[int]:
    """As `children`, but quicker, for a process that has one thread."""
    return [int(child) for child in read(f"/proc/{pid}/task/{pid}/children").split()]


def is_childless(pid: int) -> bool:
    """For a process that has one thread. False if the kernel does not say."""
    if DARWIN:
        return False
    return not children_of_thread(pid) and os.access(f"/proc/{pid}/task/{pid}/children", os.R_OK)


def thread_folders(pid: int) -> list[str]:
    return [f"/proc/{pid}/task/{thread}" for thread in _numbers(f"/proc/{pid}/task")]


def is_asleep(thread: str) -> bool:
    """Or stopped, or ended. Not if it waits for a device, which may be writing for it."""
    return read(f"{thread}/stat").rpartition(b") ")[2][:1] in (b"S", b"T", b"t", b"Z")


def find(pid: int) -> ProcessInfo | None:
    stat = read(f"/proc/{pid}/stat")
    return ProcessInfo(pid, stat) if stat else None


def parent_of(pid: int) -> int | None:
    stat = read(f"/proc/{pid}/stat")
    return int(stat.rpartition(b")")[2].split()[1]) if stat else None


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


def scan() -> dict[int, ProcessInfo]:
    if DARWIN:
        return {pid: _DarwinProcess(info) for pid, info in darwin.process_tree().members().items()}
    table = {pid: process for pid in pids() if (process := find(pid))}
    for pid, process in table.items() if orphans.uses_rlimit_marks else ():
        if process.parent == 1 and (adopter := orphans.adopter_of(pid)) in table and adopter != pid:
            process.parent = adopter
    return table


def descendants(table: dict[int, ProcessInfo], ancestors: Iterable[int]) -> list[int]:
    """`ancestors` that are in the table, and all below them."""
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        children.setdefault(process.parent, []).append(pid)
    found = [pid for pid in ancestors if pid in table]
    for pid in found:
        found += children.pop(pid, ())
    return found


def open_system_v_tables() -> list[int]:
    """Each goes on showing this process's present IPC namespace, whoever reads it."""
    return [os.open(path, os.O_RDONLY) for path in _SYSTEM_V_TABLES]


def use_system_v_tables(tables: list[int]) -> None:
    """For a guest whose code is in another IPC namespace. It takes over the descriptors."""
    for fd in _system_v_tables:
        os.close(fd)
    _system_v_tables[:] = tables


def _read_system_v_tables() -> Iterator[bytes]:
    for fd in _system_v_tables:
        os.lseek(fd, 0, os.SEEK_SET)
        with open(fd, "rb", buffering=0, closefd=False) as table:
            yield table.readall()
    if not _system_v_tables:
        yield from map(read, _SYSTEM_V_TABLES)


def has_system_v_objects() -> bool:
    return os.getpid() == 1 and any(table.count(b"\n") > 1 for table in _read_system_v_tables())


def system_v_memory() -> int:
    """Messages, semaphores, and segments that nothing has attached. They show under no process."""
    if os.getpid() != 1:
        return 0  # they would be the host's
    segments, queues, sets = (
        [line.split() for line in table.splitlines()[1:]] for table in _read_system_v_tables()
    )
    return (
        sum(int(row[14]) for row in segments if row[6] == b"0")
        + sum(int(row[3]) + int(row[4]) * _PER_ITEM for row in queues)
        + sum(int(row[3]) * _PER_ITEM for row in sets)
    )


def others_in_cgroup(pid: int) -> list[int]:
    """Those in the same cgroups as a command's process, unless those are the guest's."""
    theirs = read(f"/proc/{pid}/cgroup")
    if theirs in (b"", read("/proc/self/cgroup")):
        return []
    return [other for other in pids() if other != pid and read(f"/proc/{other}/cgroup") == theirs]


def signal_all(number: int = _signal.SIGKILL) -> None:
    """Without a PID namespace, one that is just being forked can be missed, so repeat this."""
    if os.getpid() == 1:
        send_signal(-1, number)
        return
    for pid in pids():
        send_signal(-pid, number)  # a group signal also catches a chain of forks
        send_signal(pid, number)


def kill_all(find: Callable[[], list[int]]) -> None:
    """In the order found, which has parents first: a shell goes on if its child dies first."""
    killed: set[int] = set()
    for _ in range(_KILL_ROUNDS):  # one may fork between being seen and being killed
        if not (found := [pid for pid in find() if pid not in killed]):
            return
        for pid in found:
            send_signal(pid)
        killed.update(found)


def send_signal(pid: int, number: int = _signal.SIGKILL) -> None:
    """Signal a process or a group (-pid), which may have ended already."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        if not DARWIN:  # which returns EPERM for a group that has only zombies
            raise
