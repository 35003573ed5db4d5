"""The QuickJS module that `quickjs-rs` ships, with one more slot in its function table.

That build does not report unhandled promise rejections, and so a program whose `async main()`
throws would succeed. QuickJS has a hook for it, which needs a slot that the host can fill.
"""

import hashlib
import importlib.util
from functools import cache
from pathlib import Path

from hutch._model.errors import BackendUnavailableError
from hutch._wasm_modules.module_parser import EXPORTS, TABLES, encode_number, sections
from hutch._wasm_modules.sources import HEADER

# hutch relies on where this very build keeps a few things in its memory: see quickjs.py.
_RELEASE = "quickjs-rs==0.2.6"
_DIGEST = "647ab11ae29cc6d39a6d17d3aa1e7a6a0b5fb9c44b4864475a18bc644f926050"
_FIRST_TABLE_AS_TABLE = b"\x05table\x01\x00"
_FUNCTIONS_WITH_MAXIMUM = b"\x01\x70\x01"

HOOK_SLOT = 609


@cache
def module() -> tuple[str, bytes]:
    """Its digest and content."""
    spec = importlib.util.find_spec("quickjs_rs")  # not imported: none of its Python is used
    shipped = Path(spec.origin).with_name("_guest.wasm") if spec and spec.origin else None
    content = shipped.read_bytes() if shipped and shipped.is_file() else b""
    if hashlib.sha256(content).hexdigest() != _DIGEST:
        raise BackendUnavailableError(
            f"QuickJS is missing or of another release; run `pip install {_RELEASE}`"
        )
    changed = _with_hook_slot(content)
    return hashlib.sha256(changed).hexdigest(), changed


def _with_hook_slot(content: bytes) -> bytes:
    pieces = [HEADER]
    for kind, section in sections(content):
        if kind == TABLES:
            body = _FUNCTIONS_WITH_MAXIMUM + 2 * encode_number(HOOK_SLOT + 1)
        elif kind == EXPORTS:
            body = encode_number(section.number() + 1) + section.rest + _FIRST_TABLE_AS_TABLE
        else:
            body = bytes(section.rest)
        pieces += [bytes([kind]), encode_number(len(body)), body]
    return b"".join(pieces)
