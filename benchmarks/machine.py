"""What the figures were measured on."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import environment


def describe():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    unified = os.path.exists("/sys/fs/cgroup/cgroup.controllers")
    packages = ("hutch", *environment.PACKAGES, *environment.PEERS)
    return {
        "processor": f"{len(os.sched_getaffinity(0))} x {_processor()}",
        "memory": f"{memory / 2**30:.1f} GiB",
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cgroups": "v2" if unified else "v1",
        "user": "root" if os.geteuid() == 0 else "ordinary",
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "versions": ", ".join([*map(_version, packages), _bubblewrap()]),
        "load": f"{os.getloadavg()[0]:.2f} before the first benchmark",
    }


def _processor():
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _version(requirement):
    package = requirement.partition("[")[0]
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _bubblewrap():
    if not shutil.which("bwrap"):
        return "no bubblewrap"
    return subprocess.run(["bwrap", "--version"], capture_output=True, text=True).stdout.strip()
