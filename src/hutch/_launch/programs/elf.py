"""Dynamic linking data of a 64-bit ELF file. It may be hostile, so reads are bounded."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from hutch._launch.programs.installations import open_regular

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
_HEADER = struct.Struct("<6s12xH20xQ12xH")  # magic, machine, the sections' offset and count
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, the section with its strings
_DYNAMIC = struct.Struct("<qQ")  # tag, value
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_SHT_DYNAMIC, _SHT_DYNSYM = 6, 11
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29
_STB_GLOBAL = 1
_MOST_ENTRIES = 256  # of the section table, the dynamic section and a search path
_MOST_IMPORTS = 4096  # linkers put them first
_MOST_EXPORTS = 2**16
_LONGEST_NAME = 255
_LONGEST_SEARCH_PATH = 2**15
_PARSE_ERRORS = (OSError, OverflowError, IndexError, struct.error)


class DynamicSection(NamedTuple):
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    """Also searched for indirect dependencies. Both paths have `$ORIGIN` expanded."""
    runpath: tuple[str, ...] = ()


def machine(path: str) -> int | None:
    """Its `e_machine`, or None if it is not a 64-bit ELF file."""
    with suppress(*_PARSE_ERRORS), open_regular(path) as file:
        return _header(file.fileno())[0]
    return None


def links(path: str) -> DynamicSection:
    with suppress(*_PARSE_ERRORS), open_regular(path) as file:
        fd = file.fileno()
        table, strings = _table(fd, _SHT_DYNAMIC, _DYNAMIC, _MOST_ENTRIES)
        needed = [_string(fd, strings + value) for tag, value in table if tag == _DT_NEEDED]
        values, origin = {row[0]: row[1] for row in table}, os.path.dirname(path)
        rpath, runpath = (
            _folders(_string(fd, strings + values[tag], _LONGEST_SEARCH_PATH), origin)
            if tag in values
            else ()
            for tag in (_DT_RPATH, _DT_RUNPATH)
        )
        return DynamicSection(tuple(needed), rpath, runpath)
    return DynamicSection()


def imports(path: str) -> set[str]:
    """Its undefined symbols, except weak ones."""
    return set(_symbols(path, _MOST_IMPORTS, defined=False))


def exports(path: str) -> set[str]:
    return set(_symbols(path, _MOST_EXPORTS, defined=True))


def _symbols(path: str, most: int, *, defined: bool) -> Iterator[str]:
    with suppress(*_PARSE_ERRORS), open_regular(path) as file:
        table, strings = _table(file.fileno(), _SHT_DYNSYM, _SYMBOL, most)
        for name, kind, section in table:
            if bool(section) == defined and (defined or kind >> 4 == _STB_GLOBAL):
                yield _string(file.fileno(), strings + name)


def _header(fd: int) -> tuple[int, int, int]:
    magic, kind, offset, count = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
    if magic != _MAGIC:
        raise struct.error
    return kind, offset, count


def _table(fd: int, kind: int, row: struct.Struct, most: int) -> tuple[list[tuple[int, ...]], int]:
    """The rows of a section, and the offset of the strings that they refer to."""
    _, offset, count = _header(fd)
    sections = _rows(fd, _SECTION, offset, min(count, _MOST_ENTRIES))
    for found, offset, size, strings in sections:
        if found == kind:
            return _rows(fd, row, offset, min(size // row.size, most)), sections[strings][1]
    return [], 0


def _rows(fd: int, row: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
    return list(row.iter_unpack(os.pread(fd, row.size * count, offset)))


def _string(fd: int, offset: int, longest: int = _LONGEST_NAME) -> str:
    return os.fsdecode(os.pread(fd, longest, offset).partition(b"\0")[0])


def _folders(search_path: str, origin: str) -> tuple[str, ...]:
    entries = search_path.replace("${ORIGIN}", "$ORIGIN").split(":")[:_MOST_ENTRIES]
    return tuple(filter(os.path.isabs, (each.replace("$ORIGIN", origin, 1) for each in entries)))
