"""Which cgroups a process is in, where their folders are, and what they limit."""

from __future__ import annotations

import os

from hutch._os.kernel_files import read

UNIFIED = ""  # /proc/PID/cgroup lists no controller for the v2 hierarchy

_CPUSETS = ("cpuset.cpus", "cpuset.mems")
_UNLIMITED = 1 << 62  # hugetlb shows a number near 2**63 where the others show "max"


class NoCgroupError(Exception):
    """Why cgroups cannot be made in some place, and what would change that."""


def cgroups_of(process: str) -> dict[str, str]:
    """A process's cgroup path for each controller."""
    cgroups = {}
    for line in os.fsdecode(read(f"/proc/{process}/cgroup")).split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        cgroups.update(dict.fromkeys(controllers.split(","), path))
    return cgroups


def limits_in(folder: str) -> dict[str, str]:
    """The control files by which a v2 cgroup itself limits something, and their values."""
    limits = {}
    for name in sorted(os.listdir(folder)):
        path = f"{folder}/{name}"
        if (name.endswith((".max", ".high")) or name in _CPUSETS) and os.path.isfile(path):
            value = read(path).decode().strip()
            if _is_limit(name, value):
                limits[name] = value
    return limits


def _is_limit(name: str, value: str) -> bool:
    if name in _CPUSETS:
        return bool(value)
    # Such as "max", "50000 100000" (a quota and its period) and "8:0 rbps=1024 wbps=max".
    words = value.split()[:1] if name == "cpu.max" else value.replace("=", " ").split()
    return any(word.replace(".", "", 1).isdigit() and float(word) < _UNLIMITED for word in words)


class CgroupMounts:
    """Translates between cgroup paths and folders: a mount may expose only part of a hierarchy."""

    def __init__(self) -> None:
        # Of each mount, the newest first: its controllers, its root cgroup, where it is, its device
        self._mounts: list[tuple[list[str], str, str, int]] = []
        for line in reversed(os.fsdecode(read("/proc/self/mountinfo")).split("\n")):
            mount, is_cgroup, rest = line.partition(" - cgroup")
            if is_cgroup:
                _, _, number, root, point, *_ = mount.split(" ")
                controllers = [UNIFIED] if rest[0] == "2" else rest.split(" ")[-1].split(",")
                device = os.makedev(*map(int, number.split(":")))
                self._mounts.append((controllers, _unescape(root), _unescape(point), device))

    def folder(self, controller: str, cgroup: str) -> str:
        missing = None
        for controllers, root, point, device in self._mounts:
            if controller in controllers and (rest := _below(root, cgroup)) is not None:
                try:
                    # Another mount may cover this one.
                    if os.stat(point + rest).st_dev == device:
                        return point + rest
                except FileNotFoundError:
                    missing = point + rest
        if missing:
            raise NoCgroupError(f"{missing} does not exist; create it and give it to this user")
        hierarchy = controller or "unified"
        raise NoCgroupError(f"no mount shows {cgroup} in the {hierarchy} hierarchy; mount that")

    def cgroup_path(self, name: str) -> str:
        """The cgroup that `name` means, be it a folder or already a cgroup path."""
        path = os.path.normpath("/" + name.lstrip("/"))
        folder = os.path.realpath(path)  # on v1, `cpu` is often a link to `cpu,cpuacct`
        for _, root, point, _ in self._mounts:
            if (rest := _below(point, folder)) is not None:
                return root.rstrip("/") + rest or "/"
        return path


def _below(top: str, path: str) -> str | None:
    """What is left of `path` after `top`: "" or "/more". None if it lies elsewhere."""
    top, path = top.rstrip("/"), path.rstrip("/")
    rest = path[len(top) :]
    # A cgroup outside this cgroup namespace is spelled with "..".
    if (path + "/").startswith(top + "/") and ".." not in rest.split("/"):
        return rest
    return None


def _unescape(text: str) -> str:
    """Undo the octal escapes, such as `\\040`, of /proc/self/mountinfo."""
    first, *escaped = text.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)
