"""Runs inside a sandbox: leaves every trace that it can, or looks for another's and removes them.

The searching run never holds the secret, only a pattern for it, and so can search its own memory.
"""

import builtins
import errno
import glob
import json
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_UNAVAILABLE = (OSError, ImportError, AttributeError)
_SYSTEM_V_CREATE = 0o3666
_SOCKETS = {
    "TCP port": ("AF_INET", "SOCK_STREAM"),
    "UDP port": ("AF_INET", "SOCK_DGRAM"),
    "abstract socket": ("AF_UNIX", "SOCK_STREAM"),
}
_held: list[object] = []


def leave(secret: str, stay: bool) -> None:
    name = os.urandom(8).hex()
    pattern = "".join(f"[{letter}]" for letter in secret)
    clues: dict[str, Any] = {"name": name, "pattern": pattern, "addresses": {}}
    setattr(builtins, name, secret)
    with suppress(*_UNAVAILABLE):
        import subprocess

        _held.append(subprocess.Popen(["sh", "-c", "read _", secret], stdin=subprocess.PIPE))
    for what in _SOCKETS:
        with suppress(*_UNAVAILABLE):
            address = f"\0{name}" if what == "abstract socket" else ("127.0.0.1", 0)
            _held.append(bound := _bind(what, address))
            clues["addresses"][what] = address if isinstance(address, str) else bound.getsockname()
    clues["paths"] = _make_named(name, secret)
    clues["findable"] = sorted(set(_find(clues)))  # or finding nothing would prove nothing
    _make_named(name, secret)
    print(json.dumps(clues), flush=True)
    time.sleep(1000 * stay)


def report(clues: dict[str, Any]) -> None:
    for what in sorted(set(_find(clues))):
        print(what)


def _paths(name: str) -> list[str]:
    own = [os.getcwd(), tempfile.gettempdir(), os.path.expanduser("~")]
    usual = ["/", "/tmp", "/var/tmp", "/run", "/run/lock", "/dev", "/dev/shm"]
    imports = list(filter(None, [*sys.path, sys.pycache_prefix]))
    caches = [f"{folder}/__pycache__" for folder in imports]
    return [os.path.join(folder, name) for folder in (*own, *usual, *imports, *caches)]


def _make_named(name: str, secret: str) -> list[str]:
    """The files and IPC objects, which outlast their process."""
    made = []
    for path in _paths(name):
        with suppress(OSError), open(path, "x") as file:
            file.write(secret)
            made.append(path)
    with suppress(*_UNAVAILABLE):
        libc, key, posix = _ipc(name)
        libc.shmget(key, 1, _SYSTEM_V_CREATE)
        libc.semget(key, 1, _SYSTEM_V_CREATE)
        libc.msgget(key, _SYSTEM_V_CREATE)
        libc.sem_open(posix, os.O_CREAT, 0o666, 0)
        libc.shm_open(posix + b"-shared", os.O_CREAT | os.O_RDWR, 0o666)
        libc.mq_open(posix, os.O_CREAT | os.O_RDWR, 0o666, None)
    return made


def _find(clues: dict[str, Any]) -> Iterator[str]:
    name, is_in = clues["name"], re.compile(clues["pattern"].encode()).search
    if hasattr(builtins, name):
        yield "interpreter"
    if any(map(is_in, _memory())):
        yield "memory"
    if is_in(repr(os.environ).encode()) or any(map(is_in, _read_all("/proc/*/environ"))):
        yield "environment"
    if is_in(repr(sys.argv).encode()) or any(map(is_in, _read_all("/proc/*/cmdline"))):
        yield "command line"
    for path in {*_paths(name), *clues["paths"]}:
        with suppress(OSError), open(path, "rb"):
            yield "files"
            os.remove(path)
    for what, address in clues["addresses"].items():
        try:
            _bind(what, address if isinstance(address, str) else tuple(address)).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                yield what
    with suppress(*_UNAVAILABLE):
        yield from _remove_ipc(name)


def _remove_ipc(name: str) -> Iterator[str]:
    libc, key, posix = _ipc(name)
    if (found := libc.shmget(key, 0, 0)) >= 0:
        yield "System V memory"
        libc.shmctl(found, 0, None)
    if (found := libc.semget(key, 0, 0)) >= 0:
        yield "System V semaphore"
        libc.semctl(found, 0, 0)
    if (found := libc.msgget(key, 0)) >= 0:
        yield "System V queue"
        libc.msgctl(found, 0, None)
    if libc.sem_unlink(posix) == 0:
        yield "POSIX semaphore"
    if libc.shm_unlink(posix + b"-shared") == 0:
        yield "POSIX memory"
    if libc.mq_unlink(posix) == 0:
        yield "POSIX queue"


def _ipc(name: str) -> tuple[Any, int, bytes]:
    import ctypes

    return ctypes.CDLL(None), int(name, 16) % 2**30 + 1, f"/{name}".encode()


def _bind(what: str, address: Any) -> socket.socket:
    sock = socket.socket(*(getattr(socket, constant) for constant in _SOCKETS[what]))
    sock.bind(address)
    return sock


def _read_all(pattern: str) -> Iterator[bytes]:
    for path in glob.glob(pattern):
        with suppress(OSError), open(path, "rb") as file:
            yield file.read()


def _memory() -> Iterator[bytes]:
    for start, end in re.findall(rb"(?m)^(\w+)-(\w+) rw", b"".join(_read_all("/proc/self/maps"))):
        with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
            memory.seek(int(start, 16))
            yield memory.read(int(end, 16) - int(start, 16))
