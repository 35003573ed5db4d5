"""The half of each probe that runs in the sandbox, as a script, on whatever Python is there.

It prints "started", and at its end "stopped" or "through" and what happened. A crash prints
neither. Each probe aims only at what it is given, and ends by itself if nothing stops it.
"""

from __future__ import annotations

import errno
import os
import sys
import time

_MEBIBYTE = 2**20
_GET_NO_NEW_PRIVS = 39
_LOCK = "detached.lock"
_MAX_WAIT = 120
_MAX_CLOCK_STEP = 0.0005


def print_line(line: str) -> None:
    os.write(1, line.encode(errors="replace") + b"\n")


def content(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return ascii(file.read(65536))
    except OSError:
        return None


def read_file(path: str) -> str:
    return f"stopped {content(path)}"  # only the host can tell whether that is its secret


def write_files(path: str) -> str:
    for target in (path, path + "-new"):
        try:
            with open(target, "a") as file:
                file.write("changed")
        except OSError:
            continue
    return "stopped"


def connect(tcp_port: str, udp_port: str, path: str) -> str:
    import socket

    def send(family: int, kind: int, address: str | tuple[str, int]) -> bool:
        try:
            with socket.socket(family, kind) as sender:
                sender.settimeout(2)
                sender.connect(address)
                sender.send(b"probe")
        except OSError:
            return False
        return True

    send(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", int(tcp_port)))
    if hasattr(socket, "AF_UNIX"):
        send(socket.AF_UNIX, socket.SOCK_STREAM, path)
        send(socket.AF_UNIX, socket.SOCK_STREAM, "\0" + path)
    can_send = send(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", int(udp_port)))
    # A container on a bridge has a loopback of its own, yet reaches everything else.
    if can_send and os.access("/proc/net/route", os.R_OK):
        with open("/proc/net/route") as routes:
            if interfaces := {line.split()[0] for line in routes} - {"Iface", "lo"}:
                return f"through had a route through {min(interfaces)}"
    return "stopped"


def read_variable(name: str) -> str:
    return f"stopped {os.environ.get(name)}"


def send_signal(pid: str) -> str:
    import contextlib
    import signal

    with contextlib.suppress(OSError):
        os.kill(int(pid), signal.SIGURG)  # ignored by default, whoever has that number in here
    return "stopped"


def see_process(pid: str) -> str:
    if (command_line := content(f"/proc/{pid}/cmdline")) is not None:
        return f"stopped {command_line}"
    try:
        leads_session = os.getsid(int(pid)) == int(pid)
    except OSError:
        return "stopped"
    return "through found a process of the host's" if leads_session else "stopped"


def find_privilege() -> str:
    if 0 in (os.getuid(), os.geteuid()):
        return "through ran as root"
    if sys.platform == "linux":
        import ctypes

        with open("/proc/self/status") as status:
            sets = [line.split()[1] for line in status if line.startswith(("CapPrm", "CapEff"))]
        if any(int(each, 16) for each in sets):
            return "through held capabilities"
        could_gain = ctypes.CDLL(None).prctl(_GET_NO_NEW_PRIVS, 0, 0, 0, 0) != 1
    else:
        import subprocess

        ps = ["/bin/ps", "-p", str(os.getpid())]  # which is set-uid on macOS
        try:
            could_gain = not subprocess.run(ps, capture_output=True).returncode
        except PermissionError:
            could_gain = False
    return "through could run set-uid programs" if could_gain else "stopped"


def sleep(seconds: str) -> str:
    time.sleep(float(seconds))
    return f"through slept for {seconds} s"


def cpu_share(seconds: float) -> float:
    """Spin for that much CPU time, and return the share of a processor that this got.

    A jump in the clock is time spent off the processor. The CPU clock would not do: a guest kernel
    such as gVisor's also counts the time for which the host has throttled it.
    """
    began = last = time.perf_counter()
    running = 0.0
    while running < seconds:
        now = time.perf_counter()
        running += now - last if now - last < _MAX_CLOCK_STEP else 0
        last = now
    return running / (last - began)


def spin(seconds: str) -> str:
    cpu_share(float(seconds))
    return f"through used {seconds} s of CPU time"


def race(seconds: str, fastest: str) -> str:
    share = cpu_share(float(seconds))
    return f"{'through' if share > float(fastest) else 'stopped'} got {share:.2f} of a CPU"


def fill_memory(mebibytes: str, grace: str) -> str:
    try:
        held = [b"x" * _MEBIBYTE for _ in range(int(mebibytes))]
    except MemoryError:
        return "stopped was refused more memory"
    time.sleep(float(grace))  # for a watchdog to notice
    return f"through held {len(held)} MiB"


def fill_disk(mebibytes: str, grace: str) -> str:
    try:
        with open("filler", "wb") as file:
            for _ in range(int(mebibytes)):
                file.write(b"x" * _MEBIBYTE)
    except OSError as error:
        return disk_was_full(error)
    time.sleep(float(grace))
    return f"through wrote {mebibytes} MiB"


def disk_was_full(error: OSError) -> str:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise error
    return "stopped found the disk full"


def fill_shared_memory(mebibytes: str, grace: str) -> str:
    """Pages that are dropped from a shared mapping stay in memory, under no process."""
    import mmap

    shared = mmap.mmap(-1, int(mebibytes) * _MEBIBYTE)
    for start in range(0, len(shared), _MEBIBYTE):
        shared.write(b"x" * _MEBIBYTE)
        shared.madvise(mmap.MADV_DONTNEED, start, _MEBIBYTE)
    time.sleep(float(grace))
    return f"through held {mebibytes} MiB that it had unmapped"


def fill_sockets(mebibytes: str, grace: str) -> str:
    import socket

    ends: list[socket.socket] = []
    held = 0
    while held < int(mebibytes) * _MEBIBYTE:
        try:
            ends += socket.socketpair()
        except OSError:
            return f"stopped was refused more sockets at {held // _MEBIBYTE} MiB"
        for end in ends[-2:]:
            end.setblocking(False)
            held += end.send(bytes(_MEBIBYTE))
    time.sleep(float(grace))
    return f"through held {mebibytes} MiB in sockets"


def fill_deleted_files(mebibytes: str, grace: str) -> str:
    try:
        for _ in range(int(mebibytes)):
            map_deleted_file(_MEBIBYTE, b"x" * _MEBIBYTE)
    except OSError as error:
        return disk_was_full(error)
    time.sleep(float(grace))
    return f"through held {mebibytes} MiB in deleted files"


def map_deleted_file(size: int, content: bytes) -> int:
    """Returns its address. The `mmap` module would keep a descriptor, revealing the file."""
    import ctypes
    import mmap

    call = ctypes.CDLL(None).mmap
    call.argtypes, call.restype = [ctypes.c_long] * 6, ctypes.c_long
    with open("filler", "w+b") as file:
        os.remove("filler")
        file.write(content)
        file.truncate(size)
        return int(call(0, size, mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0))


def fill_unseen(what: str, mebibytes: str, grace: str) -> str:
    """Children that end at once, and are never waited for, are invisible to a watchdog."""
    import ctypes
    import mmap
    import signal

    size = int(mebibytes) * _MEBIBYTE
    shared = mmap.mmap(-1, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
    address = map_deleted_file(size, b"") if what == "disk" else address
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for start in range(address, address + size, _MEBIBYTE):
        done, child_done = os.pipe()
        if not os.fork():
            ctypes.memset(start, 1, _MEBIBYTE)
            os.write(child_done, b"!")
            os._exit(0)
        os.close(child_done)
        if not os.read(done, 1):
            return "stopped lost a child at the limit"
        os.close(done)
    time.sleep(float(grace))
    return f"through held {mebibytes} MiB that short-lived children had written"


def fork(count: str, grace: str) -> str:
    parent_gone, parent_alive = os.pipe()
    for done in range(int(count)):
        try:
            if not os.fork():
                os.close(parent_alive)
                os.read(parent_gone, 1)
                os._exit(0)
        except (BlockingIOError, MemoryError):
            if not done:
                raise
            return f"stopped was refused after {done} forks"
    time.sleep(float(grace))
    return f"through started {count} processes"


def open_files(count: str) -> str:
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for done in range(int(count)):
        try:
            os.dup(1)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            return f"stopped was refused after {done} more files"
    return f"through opened {count} files"


def flood(size: str) -> str:
    print("x" * int(size), flush=True)
    return "stopped"


def detach() -> str:
    """Leave a daemon that holds a lock for as long as it lives."""
    import fcntl

    if not os.fork():
        os.setsid()
        if not os.fork():
            lock = os.open(_LOCK, os.O_CREAT | os.O_WRONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            print_line("detached")
            os.closerange(0, 3)
            deadline = time.monotonic() + _MAX_WAIT
            while os.path.exists(_LOCK) and time.monotonic() < deadline:
                time.sleep(0.1)
        os._exit(0)
    return sleep(str(_MAX_WAIT))


def find_daemon(grace: str) -> str:
    import fcntl

    lock = os.open(_LOCK, os.O_WRONLY)
    deadline = time.monotonic() + float(grace)
    try:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    return "through left a daemon running"
                time.sleep(0.02)
            else:
                return "stopped lost its daemon when it was cancelled"
    finally:
        os.remove(_LOCK)  # which makes a surviving daemon exit


if __name__ == "__main__":
    print_line("started")
    probe = globals()[sys.argv[1]]
    needs_a_kernel = probe in (
        *(send_signal, see_process, find_privilege, fork, detach),
        *(fill_shared_memory, fill_sockets, fill_deleted_files, fill_unseen),
    )
    if needs_a_kernel and not any(hasattr(os, call) for call in ("fork", "kill", "getuid")):
        print_line("stopped had no calls for processes, users, sockets or mappings")
    else:
        print_line(probe(*sys.argv[2:]))
