"""The paths that are dangerous to delete or to write."""

import posixpath
import re

UNKNOWN = "\ufffc"
"""Stands in text for a part that is known only when the code runs."""

_SYSTEM = "bin|boot|dev|etc|home|lib|lib64|opt|proc|root|sbin|srv|sys|usr|var|Users|System|Library"
_CRITICAL = re.compile(rf"/|/(?:{_SYSTEM})|/usr/(?:s?bin|lib|local)|/(?:home|Users)/[^/]+")
_HOME = re.compile(r"(?:~[\w-]*|\$HOME|\$\{HOME(?::?\?[^}]*)?\})(?=/|$)")
_DEVICE = re.compile(
    r"/dev/(?:(?:[shv]|xv)d[a-z]|nvme\d|mmcblk\d|r?disk|loop\d|md\d|dm-\d|mapper/|k?mem$|port$)"
)


def is_critical(path: str) -> bool:
    """The root, a home or a system folder, or all that is in one."""
    if home := _HOME.match(path):
        path = "/home/someone" + path[home.end() :]
    return bool(
        _CRITICAL.fullmatch(_normalize(path.removesuffix("*") if path.endswith("/*") else path))
    )


def is_device(path: str) -> bool:
    return bool(_DEVICE.match(_normalize(path)))


def _normalize(path: str) -> str:
    return posixpath.normpath(path).replace("//", "/")  # normpath keeps two at the start
