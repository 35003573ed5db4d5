"""Keeping a preloaded OpenSSL from cleaning up at exit.

Its exit handler only frees memory, for which each fork would copy hundreds of pages. It can be
declined only before the library's first use, so the loading of extensions is watched for it.
"""

from __future__ import annotations

import _imp
import ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_USERS = "_hashlib", "_ssl"
_INIT_NO_ATEXIT = 0x80000

_create_dynamic = _imp.create_dynamic


def watch() -> None:
    vars(_imp)["create_dynamic"] = _create


def stop_watching() -> None:
    vars(_imp)["create_dynamic"] = _create_dynamic


def _create(spec: ModuleSpec, *args: object) -> object:
    if spec.name in _USERS:
        try:
            ctypes.CDLL(spec.origin).OPENSSL_init_crypto(ctypes.c_uint64(_INIT_NO_ATEXIT), None)
        except (OSError, AttributeError):
            pass  # the import will say what is wrong, if anything is
    return _create_dynamic(spec, *args)
