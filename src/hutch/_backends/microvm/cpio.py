"""Writing an initramfs. The kernel unpacks several archives that follow one another."""

import stat
from collections.abc import Mapping

_ALIGNMENT = 4


def archive(entries: Mapping[str, bytes | None]) -> bytes:
    """In the "newc" format. None makes a folder. All belongs to root, who alone may use it."""
    members = [
        _member(name, (stat.S_IFDIR if content is None else stat.S_IFREG) | 0o700, content or b"")
        for name, content in entries.items()
    ]
    return b"".join([*members, _member("TRAILER!!!", 0, b"")])


def _member(name: str, mode: int, content: bytes) -> bytes:
    path = name.encode() + b"\0"
    # inode, mode, user, group, links, time, size, four device numbers, the name's size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
    header = b"070701" + b"".join(b"%08X" % field for field in fields)
    return _padded(header + path) + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)
