"""The part of the host that every sandbox sees, read-only: its programs, and a small /etc."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import hutch
from hutch._backends.host_folders import trace

HOME = "/home/sandbox"
HOSTNAME = "sandbox"
PACKAGE_PARENT = "/run/hutch"
PROGRAM_LINKS = "/run/hutch/bin"
LAYERS = "/.packages"  # directly in the root, so that there is no folder on the way to swap

# Not all of /usr: src/ and etc/ there often hold an application and its credentials.
SYSTEM = [
    *(
        f"{prefix}/{part}"
        for prefix in ("", "/usr", "/usr/local")
        for part in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
    ),
    *(f"/home/linuxbrew/.linuxbrew/{part}" for part in ("Cellar", "opt", "lib")),
    "/nix/store",
]
_ETC_FOLDERS = (
    *("alternatives", "fonts", "terminfo", "perl", "R"),
    *("ssl/certs", "ca-certificates", "pki/ca-trust", "pki/tls/certs", "crypto-policies"),
)
_ETC_FOLDER_PREFIXES = ("python3.", "java-")
_ETC_FILES = (
    *(
        "ld.so.cache",
        "os-release",
        "debian_version",
        "manpath.config",
        "mime.types",
        "protocols",
        "services",
    ),
    *("ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
_ETC_NETWORK_FILES = ("hosts", "resolv.conf")


def within(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple([f"{folder.rstrip('/')}/" for folder in folders]))


def build(
    runtimes: Iterable[str],
    programs: Mapping[str, str],
    folders: Iterable[str],
    user: tuple[int, int],
    host_network: bool,
) -> dict[str, Any]:
    """The view in the form that `hutch._linux.native.root` builds from.

    `runtimes` are more paths to show, `programs` get a link on PATH, and `folders` are left empty.
    """
    links: dict[str, str] = {}
    etc = [name for name in os.listdir("/etc") if name.startswith(_ETC_FOLDER_PREFIXES)]
    system = _follow([*SYSTEM, *(f"/etc/{name}" for name in (*_ETC_FOLDERS, *etc))], links)
    own = _follow(runtimes, links)
    shown: list[str] = []
    for path in sorted(system | own):
        if not within(path, shown):
            shown.append(path)
    trees = [_tree(path, path, as_owner=path not in system) for path in shown]
    package = os.path.realpath(os.path.dirname(hutch.__file__))
    trees.append(_tree(package, f"{PACKAGE_PARENT}/hutch", as_owner=True))
    links = {path: target for path, target in links.items() if not within(path, shown)}
    links |= {f"{PROGRAM_LINKS}/{name}": path for name, path in programs.items()}
    links |= {"/etc/mtab": "/proc/self/mounts"}
    files = [f"/etc/{name}" for name in _ETC_FILES + (_ETC_NETWORK_FILES if host_network else ())]
    copies = [path for path in files if os.access(path, os.R_OK)]
    return {
        "trees": trees,
        "links": links,
        "last_links": {"/var/tmp": "/tmp"},  # made only if nothing is shown in their place
        "copies": copies,
        "texts": _generated_etc(*user),
        "folders": [*folders],
    }


def _tree(source: str, target: str, *, as_owner: bool) -> dict[str, Any]:
    return {"target": target, "source": {"path": source, "writable": False, "as_owner": as_owner}}


def _follow(paths: Iterable[str], links: dict[str, str]) -> set[str]:
    """The real paths of those that exist. The links met on the way are added to `links`."""
    found = set()
    for path in filter(os.path.exists, paths):
        *steps, reached = trace(path)
        links |= {step: os.readlink(step) for step in steps if os.path.islink(step)}
        found.add(reached)
    return found


def _generated_etc(uid: int, gid: int) -> dict[str, str]:
    users = {0: "root:x:0:0::/:/bin/sh", 65534: "nobody:x:65534:65534::/:/bin/false"}
    groups = {0: "root:x:0:", 65534: "nogroup:x:65534:"}
    name = users[uid].partition(":")[0] if uid in users else "sandbox"
    users[uid] = f"{name}:x:{uid}:{gid}::{HOME}:/bin/bash"
    groups.setdefault(gid, f"sandbox:x:{gid}:")
    return {
        "/etc/passwd": "".join(f"{line}\n" for line in users.values()),
        "/etc/group": "".join(f"{line}\n" for line in groups.values()),
        "/etc/hostname": f"{HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }
