"""Reading a distribution's kernel: its release, the ELF file within it, and its modules."""

import gzip
import lzma
import re
import struct
import subprocess
import zlib
from collections.abc import Iterable
from pathlib import Path

from hutch._launch.spawned import wrapper
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError

_SECTOR = 512
_LARGEST = 256 * 2**20
# Offsets in the x86 boot protocol's header
_SETUP_SECTORS, _MAGIC, _VERSION_TEXT, _PAYLOAD = 0x1F1, 0x202, 0x20E, 0x248
_PVH_ENTRY_NOTE = struct.pack("<I", 18) + b"Xen\0"
_GZIP, _XZ = b"\x1f\x8b", b"\xfd7zXZ\0"
_PROGRAMS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x02\x21\x4c\x18": "lz4"}
_SIGNED = b"~Module signature appended~\n"
_SIGNATURE_HEADER = 12  # which ends with the signature's size


class LinuxKernel:
    def __init__(self, path: Path) -> None:
        self._path = path
        with open(path, "rb") as file:
            self._content = file.read(_LARGEST)
        if self._content[_MAGIC : _MAGIC + 4] != b"HdrS" or len(self._content) < 2 * _SECTOR:
            raise PolicyError(f"{quote(str(path))} is not an x86 kernel; name a vmlinuz file")
        (text,) = struct.unpack_from("<H", self._content, _VERSION_TEXT)
        words = self._content[_SECTOR + text :][:_SECTOR].partition(b" ")
        self.release = words[0].decode(errors="replace")

    def bootable(self) -> bytes:
        """Unpacked if QEMU can start it so, which saves every boot the work."""
        offset, size = struct.unpack_from("<II", self._content, _PAYLOAD)
        start = (self._content[_SETUP_SECTORS] + 1) * _SECTOR + offset
        payload = self._content[start : start + size]
        # Its unpacked size is appended, which gzip's format already includes.
        plain = _unpacked(payload if payload.startswith(_GZIP) else payload[:-4], self._path)
        return plain if plain.startswith(b"\x7fELF") and _PVH_ENTRY_NOTE in plain else self._content

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those that are not built in, each after the ones that it needs."""
        folder = self._module_folder()
        built_in = {
            _name_of(Path(line)) for line in (folder / "modules.builtin").read_text().split()
        }
        files = {_name_of(path): path for path in folder.rglob("*.ko*")}
        found: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in found or name in built_in:
                return
            if name not in files:
                raise PolicyError(
                    f"kernel {quote(self.release)} has no {name} driver; "
                    "use a distribution's general kernel, not the one for clouds"
                )
            content = _unpacked(files[name].read_bytes(), files[name])
            needs = re.search(rb"\0depends=([\w,-]+)\0", content)
            for other in needs[1].decode().split(",") if needs else ():
                add(other.replace("-", "_"))
            found[name] = _unsigned(content)

        for name in names:
            add(name)
        return found

    def _module_folder(self) -> Path:
        here = self._path.resolve().parent
        beside = [here.parent / lib / "modules" / self.release for lib in ("lib", "usr/lib")]
        for folder in (here, *beside):
            if (folder / "modules.builtin").exists():
                return folder
        raise PolicyError(
            f"the modules of {quote(str(self._path))} are not in {quote(str(beside[0]))}; "
            "install them, or unpack the kernel's whole package"
        )


def _name_of(path: Path) -> str:
    return path.name.partition(".")[0].replace("-", "_")


def _unsigned(module: bytes) -> bytes:
    """Strip the signature: checking it against a key stored with it would only slow each boot."""
    if not module.endswith(_SIGNED):
        return module
    trailer = len(_SIGNED) + _SIGNATURE_HEADER
    return module[: -trailer - int.from_bytes(module[-len(_SIGNED) - 4 : -len(_SIGNED)])]


def _unpacked(content: bytes, source: Path) -> bytes:
    try:
        if content.startswith(_GZIP):
            return gzip.decompress(content)
        if content.startswith(_XZ):
            return lzma.decompress(content)
        if program := _PROGRAMS.get(content[:4]):
            command = [wrapper.find(program, program), "-dc"]
            return subprocess.run(command, input=content, capture_output=True, check=True).stdout
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, subprocess.CalledProcessError):
        raise PolicyError(f"{quote(str(source))} is damaged; install it again") from None
    return content
