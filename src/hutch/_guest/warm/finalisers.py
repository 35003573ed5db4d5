"""Finding the code's objects whose freeing would run Python code or flush a file."""

from __future__ import annotations

import builtins
import ctypes
import gc
import os
import sys
from _weakref import CallableProxyType, ProxyType, ref
from io import BufferedReader, BufferedWriter, BytesIO, FileIO, StringIO, TextIOWrapper

from hutch._guest.warm.c_api import capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The functions below run after the code, which may have replaced any built-in.
globals()["__builtins__"] = vars(builtins).copy()

capi.PyType_GetSlot.restype = ctypes.c_void_p
_PY_TP_FINALIZE = 80

_Generator = type(each for each in "")
_Function, _BuiltInFunction = type(lambda: None), type(len)
_WEAK_TYPES = ref, ProxyType, CallableProxyType
# By id, since hashing a class could call its metaclass.
_FILE_TYPES = frozenset(map(id, (TextIOWrapper, BufferedReader, BufferedWriter, FileIO)))
_MAIN_TYPES = type(sys), sys.modules["_frozen_importlib_external"].SourceFileLoader
_INERT_TYPES = frozenset(
    map(id, (dict, list, tuple, set, type, _Function, BytesIO, StringIO, *_MAIN_TYPES))
)
# These only take an entry out of an abstract class's cache, or out of a weak collection.
_BOOKKEEPING = {(None, "_destroy"), ("weakref", "remove"), ("_weakrefset", "_remove")}
_STANDARD_LIBRARY = f"{os.path.dirname(os.__file__)}/"

_first_object: list[object] | None = None


def before_script() -> None:
    global _first_object
    _first_object = []


def pending() -> list[Any]:
    """Those with a finaliser still to run, and weak references with a callback."""
    objects = gc.get_objects()
    if _first_object is not None and id(_first_object) not in map(id, objects):
        return [_first_object]  # the code has called `gc.freeze`, so any could be hidden
    if _INERT_TYPES.issuperset(map(id, map(type, objects))):
        return []
    finalisable, weak = set(), set()
    for key, kind in {id(kind): kind for kind in map(type, objects)}.items():
        if key in _INERT_TYPES:
            continue
        if capi.PyType_GetSlot(ctypes.py_object(kind), _PY_TP_FINALIZE):
            finalisable.add(key)
        elif issubclass(kind, _WEAK_TYPES):
            weak.add(key)
    return [
        each
        for each in objects
        if (id(type(each)) in finalisable and _awaits_finaliser(each))
        or (id(type(each)) in weak and _has_callback(each))
    ]


def has_own_functions() -> bool:
    """One that a patch or a cache holds keeps its module's names too: an open database, say.

    A library's do not count, since its extensions keep some for good.
    """
    objects = gc.get_objects()
    modules = {
        id(each.__globals__): each.__globals__ for each in objects if type(each) is _Function
    }
    return any(map(_is_own_module, modules.values()))


def _is_own_module(names: dict[str, object]) -> bool:
    file = dict.get(names, "__file__")
    if type(file) is str:
        return not file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return dict.get(names, "__name__") == "__main__"  # which has lost its file by now


def is_weak_reference(candidate: object) -> bool:
    return issubclass(type(candidate), _WEAK_TYPES)


def is_file(candidate: object) -> bool:
    return id(type(candidate)) in _FILE_TYPES


def is_closed_file(candidate: Any) -> bool:
    try:
        return is_file(candidate) and candidate.closed
    except ValueError:  # detached
        return True


def _awaits_finaliser(candidate: Any) -> bool:
    if type(candidate) is _Generator:
        return bool(candidate.gi_suspended)  # type: ignore[attr-defined]
    return not gc.is_finalized(candidate) and not is_closed_file(candidate)


def _has_callback(reference: Any) -> bool:
    if not issubclass(type(reference), ref):
        return bool(gc.get_referents(reference))  # a proxy does not show its callback
    callback = vars(ref)["__callback__"].__get__(reference)
    if type(callback) is _Function or type(callback) is _BuiltInFunction:
        return (callback.__module__, callback.__name__) not in _BOOKKEEPING
    return callback is not None
