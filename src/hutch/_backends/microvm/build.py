"""`hutch image build vm`: from a distribution's kernel and a static busybox to a stored image."""

import contextlib
import os
import re
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from hutch._backends.microvm import cpio, image
from hutch._backends.microvm.kernel import LinuxKernel
from hutch._launch.programs import runtimes
from hutch._launch.programs.environment import SYSTEM_PATH
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._os import locked_dirs

_DRIVERS = ("virtio_mmio", "virtio_console", "9pnet_virtio", "9p")
_DISK_DRIVERS = ("virtio_blk", "crc32c_generic", "ext4")
_GENERAL_KERNELS = ("linux-image-amd64", "linux-image-virtual")  # Debian's, and Ubuntu's
_KERNEL_PACKAGE = re.compile(r"^linux-(?:image|binary|modules)-\d\S+$", re.MULTILINE)
_HARD_DEPENDENCIES = ("depends", "--recurse", "--important")
_SEARCH_PATH = ":".join(SYSTEM_PATH)
_PT_INTERP = 3


def build(kernel_file: str | None, say: Callable[[str], None]) -> Path:
    """Returns the image's folder. What is not given or installed is fetched with apt."""
    place = image.folder()
    try:
        place.mkdir(parents=True, exist_ok=True)
        image.read_manifest(place)  # before any work, in case a newer hutch built it
        with _stage(str(place)) as stage:
            kernel = LinuxKernel(Path(kernel_file) if kernel_file else _fetch_kernel(stage, say))
            say(f"preparing Linux {quote(kernel.release)}")
            archives = _archives(kernel, find_busybox(stage, say))
            image.store(place, stage, kernel.release, kernel.bootable(), *archives)
    except OSError as error:
        where = quote(str(error.filename or place))
        raise PolicyError(f"cannot build the image: {where}: {error.strerror}") from None
    return place


@contextlib.contextmanager
def _stage(parent: str) -> Iterator[Path]:
    """A folder to work in. If this build is killed, the next one removes it."""
    locked_dirs.sweep(parent, locked_dirs.remove_tree)
    folder, lock = locked_dirs.create_locked(parent)
    try:
        yield Path(folder)
    finally:
        locked_dirs.remove_tree(folder)
        os.close(lock)


def _archives(kernel: LinuxKernel, busybox: bytes) -> tuple[bytes, bytes]:
    """What every VM needs, and what only one with a drive does."""
    always = kernel.modules(_DRIVERS)
    first: dict[str, bytes | None] = {"busybox": busybox, "modules": None}
    second: dict[str, bytes | None] = {}
    for position, (name, content) in enumerate((always | kernel.modules(_DISK_DRIVERS)).items()):
        (first if name in always else second)[f"modules/{position:02}-{name}.ko"] = content
    return cpio.archive(first), cpio.archive(second)


def _fetch_kernel(stage: Path, say: Callable[[str], None]) -> Path:
    if not runtimes.which("apt-get", _SEARCH_PATH):
        raise BackendUnavailableError(
            "without apt, hutch cannot fetch a kernel; pass --kernel /boot/vmlinuz-$(uname -r)"
        )
    offered = _run(["apt-cache", *_HARD_DEPENDENCIES, *_GENERAL_KERNELS], stage)
    if not (packages := _KERNEL_PACKAGE.findall(offered)):
        raise BackendUnavailableError("apt offers no kernel; run `sudo apt-get update`")
    return max(_fetch(packages, stage / "kernel", say).glob("**/vmlinuz*"))


def find_busybox(stage: Path, say: Callable[[str], None]) -> bytes:
    for name in ("busybox.static", "busybox"):
        path = runtimes.which(name, _SEARCH_PATH)
        if path and _is_static(content := Path(path).read_bytes()):
            return content
    if not runtimes.which("apt-get", _SEARCH_PATH):
        raise BackendUnavailableError("no statically linked busybox is installed; install one")
    return max(
        _fetch(["busybox-static"], stage / "busybox", say).glob("**/bin/busybox")
    ).read_bytes()


def _is_static(program: bytes) -> bool:
    if not program.startswith(b"\x7fELF\x02"):
        return False
    table, size, count = struct.unpack_from("<Q14xHH", program, 32)
    kinds = (struct.unpack_from("<I", program, table + size * row)[0] for row in range(count))
    return _PT_INTERP not in kinds


def _fetch(packages: list[str], root: Path, say: Callable[[str], None]) -> Path:
    """Unpacked, not installed, so it takes no privilege. apt checks the signatures."""
    say(f"fetching {', '.join(packages)}")
    root.mkdir()
    _run(["apt-get", "download", *packages], root)
    for package in list(root.glob("*.deb")):
        _run(["dpkg-deb", "--extract", str(package), "."], root)
    return root


def _run(command: list[str], folder: Path) -> str:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise BackendError(
            f"{command[0]} failed with {quote(last_line)}; "
            "run `sudo apt-get update`, or name an installed kernel with --kernel"
        )
    return done.stdout
