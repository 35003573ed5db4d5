"""End a forked interpreter as `python SCRIPT` ends, without tearing the template down.

The interpreter's own finalisation joins threads, runs `atexit` and frees the code's objects. Left
to itself it would go on to free the template's, copying nearly every page of the fork to do so.
Two `__del__` hooks in `sys`, which finalisation drops at known points, prevent that: the first
unlists the template's modules, and the second exits once the code's modules are gone. When
finalisation has nothing to do it is skipped, and when the short way could change the outcome it
runs to its end.
"""

from __future__ import annotations

import builtins
import ctypes
import gc
import sys
from _weakref import ref
from io import BufferedReader, BufferedWriter, BytesIO, FileIO, StringIO, TextIOWrapper

from hutch._c_modules import _signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from functools import partial
    from typing import Any
else:
    from _functools import partial

# The functions below run after the code, which may have replaced any built-in.
globals()["__builtins__"] = vars(builtins).copy()

# The interpreter's C functions and libc's, called with the GIL held.
capi = ctypes.PyDLL(None)
capi.PyThreadState_Get.restype = capi.PyType_GetSlot.restype = ctypes.c_void_p

# Keeps this module from a trace or profile function that the code left on.
stop_tracing = partial(capi.PyThreadState_EnterTracing, ctypes.c_void_p(capi.PyThreadState_Get()))

_run_c_exit_handlers = capi["__cxa_finalize"]
_add_c_exit_handler = capi["__cxa_atexit"]

_IS_GLIBC = hasattr(capi, "gnu_get_libc_version")
_PY_TP_FINALIZE = 80
_system_exit_code = vars(SystemExit)["code"]
_template_modules: dict[str, object] = {}
_preloaded = False
_script_started = False
_before_exit: Callable[[int], None] | None = None


def prepare(*, preloaded: bool) -> None:
    """Record the modules loaded so far as the ones not to tear down at exit."""
    global _preloaded
    _preloaded = preloaded
    _template_modules.update(sys.modules)
    for name in ("__main__", "__mp_main__"):
        _template_modules.pop(name, None)
    capi.exit.restype = None
    capi.fflush(None)
    _watch_system_exit()


def warm_up() -> None:
    """Touch the pages that exiting writes to."""
    if _preloaded:
        _template_modules.copy()
    _finalisation_is_invisible()


def before_script(before_exit: Callable[[int], None] | None) -> None:
    """From now on, a SystemExit that ends the process is the code's."""
    global _script_started, _before_exit
    _script_started = True
    _before_exit = before_exit if _IS_GLIBC else None  # musl runs exit handlers only in exit()


def after_script(result: int) -> int:
    """Return the exit code for a script that ended without SystemExit."""
    if result == 0:
        return _finish(0)
    kind = getattr(sys, "last_type", object)
    if kind is KeyboardInterrupt or (
        sys.version_info >= (3, 14) and issubclass(kind, KeyboardInterrupt)
    ):
        _add_c_exit_handler(capi["raise"], ctypes.c_void_p(_signal.SIGINT), None)  # die of it
        return _set_drop_hook(128 + _signal.SIGINT)  # only finalisation removes Python's handler
    return _finish(1)


def _watch_system_exit() -> None:
    """On SystemExit the interpreter does not expose the exit code; intercept its read of `code`."""

    def read(request: SystemExit) -> object:
        code = _system_exit_code.__get__(request)
        if _script_started and sys._getframe().f_back is None:
            stop_tracing()
            if code is not None and not isinstance(code, int):
                _set_drop_hook(1)  # the interpreter has yet to print the message
            elif abs(code or 0) < 2**31:
                _finish(int(code or 0))
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))  # the dictionary behind the read-only view
    attributes["code"] = property(read, _system_exit_code.__set__, _system_exit_code.__delete__)
    capi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        vars(sys)["exit"] = partial(_exit_with_instance, sys.exit)


def _exit_with_instance(real_exit: Callable[..., object], *args: object) -> None:
    """Unless it is caught, 3.11's `sys.exit` makes no exception whose `code` could be read."""
    try:
        real_exit(*args)
    except BaseException as request:
        request.__traceback__ = None
        raise


class _DropHook:
    """Calls a function with the exit code when it is dropped."""

    def __init__(self, function: Callable[[Any], None], status: int | None) -> None:
        self.function = function
        self.status = status

    def __del__(self) -> None:
        self.function(self.status)


def _finish(status: int) -> int:
    if _finalisation_is_invisible():
        _exit_now(status)
    return _set_drop_hook(status)


def _set_drop_hook(status: int) -> int:
    # Finalisation resets this name just before it starts on the modules.
    vars(sys)["__interactivehook__"] = _DropHook(_skip_template_teardown, status)
    return status


def _skip_template_teardown(status: int) -> None:
    """Runs after threads, `atexit` and the flush whose failure makes the exit code 120."""
    flushed = _streams_are_flushed()
    for name in _template_modules:
        sys.modules.pop(name, None)
    # `sys` is emptied after every other module, starting with its private names.
    vars(sys)["_exit"] = _DropHook(_exit_early, status if flushed else None)


def _exit_early(status: int | None) -> None:
    if _awaits_finaliser(gc.get_objects()):  # say, an unflushed file that the template holds
        _tear_down_template()
    elif _streams_are_flushed() and status is not None:
        _exit_now(status)


def _exit_now(status: int) -> None:
    if _before_exit:
        _run_c_exit_handlers(None)
        capi.fflush(None)
        _before_exit(status)
    capi.exit(status)


def _finalisation_is_invisible() -> bool:
    """Whether finalising would run nothing. Freeing an extension's object might run anything."""
    imported = _preloaded or len(sys.modules) != len(_template_modules) + 1
    if imported or "atexit" in sys.modules or "threading" in sys.modules:
        return False
    objects = gc.get_objects()
    watched = any(type(each) is ref and each.__callback__ for each in objects)
    return not watched and not _awaits_finaliser(objects) and _streams_are_flushed()


def _awaits_finaliser(objects: list[Any]) -> bool:
    kinds = {id(kind): kind for kind in map(type, objects)}
    for harmless in (_DropHook, BytesIO, StringIO, dict, list, tuple):
        kinds.pop(id(harmless), None)
    finalisable = {
        key
        for key, kind in kinds.items()
        if capi.PyType_GetSlot(ctypes.py_object(kind), _PY_TP_FINALIZE)
    }
    return bool(finalisable) and any(
        id(type(each)) in finalisable and not gc.is_finalized(each) and not _is_closed_file(each)
        for each in objects
    )


def _is_closed_file(candidate: Any) -> bool:
    try:
        kinds = (TextIOWrapper, BufferedReader, BufferedWriter, FileIO)
        return any(type(candidate) is kind for kind in kinds) and candidate.closed
    except ValueError:  # detached
        return True


def _streams_are_flushed() -> bool:
    """Flush the standard streams, and say whether that surely worked."""
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        stream = getattr(sys, name, None)
        if stream is None or _is_closed_file(stream):
            continue
        if type(stream) not in (TextIOWrapper, StringIO):
            return False  # the code's own class would notice an extra call
        try:
            stream.flush()
        except (OSError, ValueError):
            return False
    return True


def _tear_down_template() -> None:
    """Finalise the template's modules after all, as the interpreter would have."""
    modules = [ref(each) for each in _template_modules.values() if type(each) is type(sys)]
    _template_modules.clear()
    gc.unfreeze()
    gc.collect()
    for reference in reversed(modules):
        if (module := reference()) is not None and module not in (sys, builtins):
            names = vars(module)
            for name in [name for name in names if name != "__builtins__"]:
                names[name] = None
