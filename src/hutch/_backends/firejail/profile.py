"""The profile that `firejail` is given in place of any of the user's or the system's."""

import os
import re
from collections.abc import Iterable, Iterator

from hutch._launch.programs.view import within

SETTINGS = ("caps.drop all", "nonewprivs", "nogroups", "ipc-namespace", "private-dev")
_NO_DEVICES = ("no3d", "nodvd", "noinput", "nosound", "notv", "nou2f", "novideo")
_KERNEL_MOUNTS = ("/proc", "/dev")
# firejail cannot whitelist inside these, so their other entries are blacklisted one by one.
_BLACKLISTED_BY_ENTRY = ("/", "/run", "/usr", "/usr/local")
# Where firejail mounts something of its own, if the host has the path.
_COVERED = (
    *("/var/log", "/var/tmp", "/var/cache/apache2", "/var/cache/lighttpd"),
    *(f"/var/lib/{name}" for name in ("dhcp", "nginx", "snmp", "sudo")),
)
_PLAIN = re.compile(r"(/[\w.+@=-]+( [\w.+@=-]+)*)+")


def is_expressible(path: str) -> bool:
    """firejail reads patterns, macros and comments in a path, and has no way to escape them."""
    return bool(_PLAIN.fullmatch(path)) and ".." not in path


def can_expose(path: str) -> bool:
    return (
        is_expressible(path) and path.count("/") > 1 and not within(path, ["/run", "/sys", "/usr"])
    )


def covered_part(path: str) -> str | None:
    """A place at, above or below `path` where the code would not see the host's files."""
    home = os.path.realpath(os.path.expanduser("~"))
    if os.geteuid() and within(path, ["/home"]) and not within(path, [home]):
        return path  # another user's
    overlapping = (each for each in _COVERED if within(path, [each]) or within(each, [path]))
    return next(filter(os.path.exists, overlapping), None)


def text(
    readable: list[str], writable: list[str], covered: Iterable[str] = (), *, host_network: bool
) -> str:
    """Raises `ValueError` with a path that cannot be put in it."""
    exposed = [*readable, *writable]
    # The system's own top folders are kept whole; any other is emptied but for what is exposed.
    whitelisted = [
        path for path in exposed if path.count("/") > 1 and not within(path, ["/usr", "/run"])
    ]
    rules = [
        ("noblacklist", path)
        for path in _blacklist_exceptions([*exposed, *_KERNEL_MOUNTS, "/run/firejail"])
    ]
    rules += [("whitelist", path) for path in whitelisted]
    emptied = sorted({"/" + path.split("/")[1] for path in whitelisted})
    rules += [("read-only", path) for path in ("/", *emptied, *readable)]
    rules += [("read-write", path) for path in writable]
    rules += [("blacklist", path) for path in covered]
    for _, path in rules:
        if path != "/" and not is_expressible(path):
            raise ValueError(path)
    lines = [*SETTINGS, *_NO_DEVICES, *([] if host_network else ["net none"])]
    lines += [" ".join(rule) for rule in rules]
    lines += [f"blacklist {folder.rstrip('/')}/*" for folder in _BLACKLISTED_BY_ENTRY]
    return "\n".join([*lines, "blacklist /dev/log", "blacklist ${HOME}/.Xauthority", ""])


def _blacklist_exceptions(exposed: Iterable[str]) -> Iterator[str]:
    for folder in filter(os.path.isdir, _BLACKLISTED_BY_ENTRY):
        for path in (os.path.join(folder, name) for name in os.listdir(folder)):
            # Blacklisting a symlink would blacklist its target.
            if os.path.islink(path) or any(within(each, [path]) for each in exposed):
                yield path
