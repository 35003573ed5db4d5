"""Why namespaces cannot be used here, and what to do about it."""

import os
import sys

_OLDEST_KERNEL = (5, 14)  # recursive read-only mounts, and a process limit per user namespace
_MACHINES = ("x86_64", "aarch64")

_SWITCHES = (
    ("kernel/unprivileged_userns_clone", "0", "1", "this kernel forbids unprivileged user"),
    ("user/max_user_namespaces", "0", "15000", "this machine allows no user"),
)
_OTHER_LIMITS = [
    (f"user/max_{kind}_namespaces", "0", "15000", f"this machine allows no {kind}")
    for kind in ("mnt", "pid", "ipc", "uts", "cgroup", "net")
]
_APPARMOR_SWITCH = "kernel/apparmor_restrict_unprivileged_userns"
_POD_SECRETS = "/var/run/secrets/kubernetes.io"
_NEEDS_NONE = "use the landlock backend, which needs none"


def why_unsupported() -> str | None:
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
    """Whether namespaces are certainly unavailable. It is quick, and may miss a case."""
    if os.geteuid() != 0 and any(_read(f"/proc/sys/{each[0]}") == each[1] for each in _SWITCHES):
        return True
    if "\nSeccomp:\t0" in (_read("/proc/self/status") or ""):
        return False  # with no filter, there is no need to import ctypes and ask
    from hutch._os import namespaces

    try:
        namespaces.unshare(0)  # asks for nothing, so only a seccomp filter refuses it
    except OSError:
        return True
    return False


def explain(failure: str) -> str:
    for setting, blocking, allowing, who in (*_SWITCHES, *_OTHER_LIMITS):
        if _read(f"/proc/sys/{setting}") == blocking:
            cause, name = f"{who} namespaces ({failure})", setting.replace("/", ".")
            if _in_pod():
                return f"{cause}; a pod cannot change its node's {name}, so {_NEEDS_NONE}"
            where = " on this container's host" if _in_container() else ""
            return f"{cause}; `sudo sysctl -w {name}={allowing}`{where} allows them"
    if _apparmor_is_the_cause():
        return (
            f"AppArmor restricts user namespaces ({failure}); "
            "`hutch doctor` shows the profile to install"
        )
    if _in_pod():
        return (
            f"this Kubernetes pod blocks namespaces ({failure}); {_NEEDS_NONE}, or give the pod "
            "`hostUsers: false`, and this container a user other than root, `procMount: Unmasked`, "
            "and a seccompProfile and an appArmorProfile of type Unconfined"
        )
    if _in_container():
        return (
            f"this container blocks namespaces ({failure}); start it as a user other than root "
            "with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined`"
        )
    return f"cannot set up namespaces ({failure}); check that user namespaces are allowed"


def remedy() -> str | None:
    """Shell commands that let this interpreter alone past AppArmor, if that is what stops it."""
    if not _apparmor_is_the_cause():
        return None
    import re
    import shlex
    import zlib

    program = os.fsencode(os.path.realpath(sys.executable))  # AppArmor resolves symlinks
    name = f"hutch-{zlib.crc32(program):08x}"
    # The path is a pattern there, in which ? stands for a byte that could be read as syntax.
    pattern = re.sub(rb"[^\w /.+-]", b"?", program).decode()
    profile = ("abi <abi/4.0>,", f'profile {name} "{pattern}" flags=(unconfined) {{', "  userns,")
    return "\n".join(
        [
            "# Whatever this interpreter runs may then make user namespaces.",
            "printf '%s\\n' \\",
            *(f"  {shlex.quote(line)} \\" for line in profile),
            f"  '}}' | sudo tee /etc/apparmor.d/{name}",
            f"sudo apparmor_parser -r /etc/apparmor.d/{name}",
        ]
    )


def _apparmor_is_the_cause() -> bool:
    """A container sees its host's setting, but a profile for its own paths would not help it."""
    return _read(f"/proc/sys/{_APPARMOR_SWITCH}") == "1" and not _in_container()


def _in_container() -> bool:
    return _in_pod() or os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


def _in_pod() -> bool:
    """A pod may be without its token, and a process without its variables."""
    return "KUBERNETES_SERVICE_HOST" in os.environ or os.path.exists(_POD_SECRETS)


def _read(path: str) -> str | None:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return None
