"""Why namespaces cannot be used here, and what to do about it."""

import os
import sys

_OLDEST_KERNEL = (5, 14)  # recursive read-only mounts, and a process limit per user namespace
_MACHINES = ("x86_64", "aarch64")

_SWITCHES = (
    ("kernel/apparmor_restrict_unprivileged_userns", "1", "0", "AppArmor restricts"),
    ("kernel/unprivileged_userns_clone", "0", "1", "this kernel forbids unprivileged"),
    ("user/max_user_namespaces", "0", "15000", "this machine allows no"),
)


def unsupported() -> str | None:
    if sys.platform != "linux":
        return "needs Linux; run hutch in a Linux virtual machine"
    system = os.uname()
    if system.machine not in _MACHINES:
        return f"has no seccomp filter for {system.machine}; use x86-64 or arm64"
    major, minor = system.release.replace("-", ".").split(".")[:2]
    if (int(major), int(minor.rstrip("+"))) < _OLDEST_KERNEL:
        return f"needs Linux 5.14 or later, and this is {system.release}; upgrade the kernel"
    return None


def is_blocked() -> bool:
    """Whether namespaces are surely out of reach. It is quick, and may miss a case."""
    if os.geteuid() != 0 and any(
        _read(f"/proc/sys/{each[0]}") == each[1] for each in _SWITCHES[1:]
    ):
        return True
    from hutch._linux import namespaces

    try:
        namespaces.unshare(0)  # asks for nothing, so only a seccomp filter refuses it
    except OSError:
        return True
    return False


def explain(failure: str) -> str:
    for setting, blocking, allowing, who in _SWITCHES:
        if _read(f"/proc/sys/{setting}") == blocking:
            fix = f"sudo sysctl -w {setting.replace('/', '.')}={allowing}"
            return f"{who} user namespaces ({failure}); `{fix}` allows them"
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return (
            f"this container blocks namespaces ({failure}); start it as a user other than root "
            "with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined`"
        )
    return f"cannot set up namespaces ({failure}); check that user namespaces are allowed"


def _read(path: str) -> str | None:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return None
