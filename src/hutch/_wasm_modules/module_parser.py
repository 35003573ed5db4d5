"""Reading a module's sections, imports and exports without compiling it."""

from collections.abc import Iterator
from typing import NamedTuple

from hutch._wasm_modules.module_errors import invalid_module
from hutch._wasm_modules.sources import HEADER

IMPORTS, TABLES, EXPORTS = 2, 4, 7

_FUNCTION = 0
_MOST_ENTRIES = 100_000  # as in browsers


class ModuleInterface(NamedTuple):
    imports: list[tuple[str, str]]
    """Namespace and name, up to the first non-function import, which hutch never provides."""
    functions: list[str]


class Cursor:
    """Raises `ValueError` for what is malformed."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ValueError("it is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self) -> int:
        """An unsigned LEB128 of 32 bits."""
        value = 0
        for shift in range(0, 35, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def name(self) -> str:
        return str(self.take(self.number()), "utf-8")

    def entries(self) -> range:
        if (count := self.number()) > _MOST_ENTRIES:
            raise ValueError(f"it has over {_MOST_ENTRIES:,} imports or exports")
        return range(count)


def encode_number(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + encode_number(value >> 7)


def sections(content: bytes) -> Iterator[tuple[int, Cursor]]:
    module = Cursor(content)
    module.take(len(HEADER))
    for _ in range(_MOST_ENTRIES):
        if not module.rest:
            return
        yield module.take(1)[0], Cursor(module.take(module.number()))
    raise ValueError(f"it has over {_MOST_ENTRIES:,} sections")


def parse_interface(content: bytes, name: str) -> ModuleInterface:
    try:
        found = dict(sections(content))
        return ModuleInterface(
            list(_imports(found[IMPORTS])) if IMPORTS in found else [],
            list(_exported_functions(found[EXPORTS])) if EXPORTS in found else [],
        )
    except ValueError as error:
        raise invalid_module(name, str(error)) from None


def _imports(section: Cursor) -> Iterator[tuple[str, str]]:
    for _ in section.entries():
        yield section.name(), section.name()
        if section.take(1)[0] != _FUNCTION:
            return
        section.number()


def _exported_functions(section: Cursor) -> Iterator[str]:
    for _ in section.entries():
        name, kind, _index = section.name(), section.take(1)[0], section.number()
        if kind == _FUNCTION:
            yield name
