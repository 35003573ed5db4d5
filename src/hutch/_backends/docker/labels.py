"""The labels on hutch's containers and volumes, and detecting orphans from them."""

import hashlib
import os
import socket
import time
from functools import cache
from pathlib import Path
from typing import Any

MARK = "hutch"  # its value is the version of these labels' format
VERSION = "1"

_NAME = "hutch.name"  # an image committed from a sandbox inherits its labels, but not its name
_OWNER = "hutch.owner"
_LONGEST_IDLE = 86_400


def of_container(name: str) -> dict[str, str]:
    owner = f"{_machine()} {os.getpid()} {_start_time(os.getpid())}"
    return {MARK: VERSION, _NAME: name, _OWNER: owner}


def is_orphan(listed: dict[str, Any]) -> bool:
    """For an entry of the engine's list of containers."""
    labels = listed.get("Labels") or {}
    if labels.get(MARK) != VERSION or f"/{labels.get(_NAME)}" not in listed["Names"]:
        return False
    match labels.get(_OWNER, "").split():
        case [machine, pid, started] if machine == _machine() and pid.isdigit():
            now = _start_time(int(pid))
            return now is None or (now != started and "unknown" not in (now, started))
        case [_, _, _]:  # another machine's pid cannot be checked, so go by state and age
            is_stopped = listed["State"] in ("created", "exited", "dead")
            return is_stopped and time.time() - listed["Created"] > _LONGEST_IDLE
    return False


@cache
def _machine() -> str:
    """Identifies this boot and PID namespace, within which pids are comparable."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        space = boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        space = socket.gethostname()
    return hashlib.sha256(space.encode()).hexdigest()[:16]


def _start_time(pid: int) -> str | None:
    """When a process started, since ids are reused. None if it has ended."""
    if os.name == "nt":
        return "unknown"  # there, signal 0 is Ctrl-C
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return None
    except PermissionError:
        pass
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return "unknown"
    return None if fields[0] == b"Z" else fields[19].decode()
