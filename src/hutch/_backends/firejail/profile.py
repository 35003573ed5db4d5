"""The profile that `firejail` is given in place of any of the user's or the system's."""

import os
import re
from collections.abc import Iterable, Iterator

from hutch._backends.view import within

SETTINGS = ("caps.drop all", "nonewprivs", "nogroups", "ipc-namespace", "private-dev")
_NO_DEVICES = ("no3d", "nodvd", "noinput", "nosound", "notv", "nou2f", "novideo")
_KERNELS = ("/proc", "/dev")
# firejail cannot empty these and put a part back, so what else they hold is covered one by one.
_SIFTED = ("/", "/run", "/usr", "/usr/local")
_PLAIN = re.compile(r"(/[\w.+@=-]+( [\w.+@=-]+)*)+")


def is_expressible(path: str) -> bool:
    """firejail reads patterns, macros and comments in a path, and has no way to escape them."""
    return bool(_PLAIN.fullmatch(path)) and ".." not in path


def is_showable(path: str) -> bool:
    return (
        is_expressible(path) and path.count("/") > 1 and not within(path, ["/run", "/sys", "/usr"])
    )


def text(readable: list[str], writable: list[str], *, host_network: bool) -> str:
    """Raises `ValueError` with a path that cannot be put in it."""
    shown = [*readable, *writable]
    # The system's own top folders are kept whole; any other is emptied but for what is shown.
    put_back = [
        path for path in shown if path.count("/") > 1 and not within(path, ["/usr", "/run"])
    ]
    rules = [("noblacklist", path) for path in _spared([*shown, *_KERNELS, "/run/firejail"])]
    rules += [("whitelist", path) for path in put_back]
    emptied = sorted({"/" + path.split("/")[1] for path in put_back})
    rules += [("read-only", path) for path in ("/", *emptied, *readable)]
    rules += [("read-write", path) for path in writable]
    for _, path in rules:
        if path != "/" and not is_expressible(path):
            raise ValueError(path)
    lines = [*SETTINGS, *_NO_DEVICES, *([] if host_network else ["net none"])]
    lines += [" ".join(rule) for rule in rules]
    lines += [f"blacklist {folder.rstrip('/')}/*" for folder in _SIFTED]
    return "\n".join([*lines, "blacklist /dev/log", "blacklist ${HOME}/.Xauthority", ""])


def _spared(shown: Iterable[str]) -> Iterator[str]:
    for folder in filter(os.path.isdir, _SIFTED):
        for path in (os.path.join(folder, name) for name in os.listdir(folder)):
            # To cover a link would cover what it leads to.
            if os.path.islink(path) or any(within(each, [path]) for each in shown):
                yield path
