"""End a forked interpreter as `python SCRIPT` ends, without tearing the template down.

The interpreter's own finalisation joins threads, runs `atexit` and frees the code's objects. Left
to itself it would go on to free the template's, copying nearly every page of the fork to do so.
So it is cut short, at the first of these points at which the rest could not be noticed:

1. Before it begins, if the code has imported only ready modules and left no finaliser.
2. After threads and `atexit`, if no finaliser is pending then.
3. Once the code's modules are gone. The template's are unlisted at point 2, and so spared.

The last two are `__del__` hooks in `sys`, which finalisation drops at known moments.
"""

from __future__ import annotations

import builtins
import ctypes
import gc
import sys
from _operator import ne
from _weakref import ref
from io import StringIO, TextIOWrapper
from itertools import takewhile
from os import _exit

from hutch._c_modules import _signal
from hutch._guest.warm import finalisers, ready_modules
from hutch._guest.warm.c_api import IS_GLIBC, capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from functools import partial
    from typing import Any
else:
    from _functools import partial

# The functions below run after the code, which may have replaced any built-in.
globals()["__builtins__"] = vars(builtins).copy()

capi.PyThreadState_Get.restype = ctypes.c_void_p

# Keeps this module from a trace or profile function that the code left on.
stop_tracing = partial(capi.PyThreadState_EnterTracing, ctypes.c_void_p(capi.PyThreadState_Get()))

_run_c_exit_handlers = capi["__cxa_finalize"]
_add_c_exit_handler = capi["__cxa_atexit"]

_STREAMS = "stdout", "stderr", "__stdout__", "__stderr__"
_system_exit_code = vars(SystemExit)["code"]
_template_modules: dict[str, object] = {}
_last_template_module = ""
_held: list[object] = []
_builtin_count = 0
_preloaded = False
_script_started = False
_before_exit: Callable[[int], None] | None = None


def prepare(*, preloaded: bool) -> None:
    """Record the modules loaded so far as the ones not to tear down at exit."""
    global _preloaded, _last_template_module, _builtin_count
    _preloaded = preloaded
    _builtin_count = len(vars(builtins).keys() | {"_"})  # which finalisation sets
    _template_modules.update(sys.modules)
    ready_modules.published.clear()  # for a preloaded module, so they are the template's
    for name in ("__main__", "__mp_main__"):
        _template_modules.pop(name, None)
    _last_template_module = next(reversed(_template_modules))
    _held.append(sys.path_importer_cache)  # freeing its listings would copy many pages
    capi.exit.restype = None
    capi.fflush(None)


def warm_up() -> None:
    """Touch the pages that exiting writes to."""
    _finalisation_is_invisible()


def before_script(before_exit: Callable[[int], None] | None) -> None:
    """From now on, a SystemExit that ends the process is the code's."""
    global _script_started, _before_exit
    _script_started = True
    _before_exit = before_exit
    finalisers.before_script()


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


def watch_system_exit() -> None:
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
        # The code has loaded no library, so C has no exit handler or buffer of the code's.
        if _before_exit:
            _before_exit(status)
        _exit(status)
    return _set_drop_hook(status)


def _set_drop_hook(status: int) -> int:
    # Finalisation resets this name just before it starts on the modules.
    vars(sys)["__interactivehook__"] = _DropHook(_skip_template_teardown, status)
    return status


def _skip_template_teardown(status: int) -> None:
    """Runs after threads, `atexit` and the flush whose failure makes the exit code 120."""
    flushed = _streams_are_flushed()
    ready_modules.clear_caches()
    if flushed and len(vars(builtins)) == _builtin_count and not (gc.callbacks or _pending()):
        _free_code_modules()
        if _streams_are_flushed() and not finalisers.has_own_functions():
            _exit_now(status)
    for name, module in _template_modules.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
    if ready_modules.were_assigned_to():
        _thaw()
    elif ready_modules.published:
        # Of the modules that outlive the first collection, the last is emptied first.
        last = sys.modules[__name__] = type(sys)(__name__)
        vars(last)["hook"] = _DropHook(_thaw_if_in_use, None)
        _held.append(last)
    # `sys` is emptied after every other module, starting with its private names.
    vars(sys)["_exit"] = _DropHook(_exit_early, status if flushed else None)


def _pending() -> list[object]:
    return [each for each in finalisers.pending() if type(each) is not _DropHook]


def _awaits_finaliser() -> bool:
    only_weak = all(map(finalisers.is_weak_reference, _pending()))
    return not only_weak or finalisers.has_own_functions()


def _free_code_modules() -> None:
    """As the interpreter would, but without touching each of the template's.

    No finaliser is pending, but an extension's object may act when it is freed.
    """
    later = takewhile(partial(ne, _last_template_module), reversed(sys.modules))
    names = [
        name
        for name in reversed([*later, "__mp_main__", "__main__"])
        if name not in _template_modules and name not in ready_modules.published
    ]
    references = _refer_weakly([sys.modules.pop(name, None) for name in names])
    gc.collect()
    _clear_modules(references)


def _thaw() -> None:
    """Let the collector free the ready modules, and the code's objects in their caches."""
    ready_modules.release()
    gc.unfreeze()


def _thaw_if_in_use(_: None) -> None:
    if _awaits_finaliser():
        _thaw()
        gc.collect()


def _exit_early(status: int | None) -> None:
    if _awaits_finaliser():  # say, an unflushed file that the template holds
        _tear_down_template()
    elif _streams_are_flushed() and status is not None:
        _exit_now(status)


def _exit_now(status: int) -> None:
    if _before_exit and IS_GLIBC:  # musl runs exit handlers only in exit()
        _run_c_exit_handlers(None)
        capi.fflush(None)
        _before_exit(status)
    capi.exit(status)


def _finalisation_is_invisible() -> bool:
    """Whether finalising would run nothing. Freeing an extension's object might run anything."""
    harmless = len(_template_modules) + len(ready_modules.published) + 1
    imported = _preloaded or len(sys.modules) != harmless
    if imported or "atexit" in sys.modules or "threading" in sys.modules:
        return False
    if any(map(finalisers.is_closed_file, map(vars(sys).get, _STREAMS))):
        return False  # the code may hold its detached buffer, which the collector does not list
    return not finalisers.pending() and _streams_are_flushed()


def _streams_are_flushed() -> bool:
    """Flush the standard streams, and say whether that surely worked."""
    for stream in map(vars(sys).get, _STREAMS):
        if stream is None or finalisers.is_closed_file(stream):
            continue
        if type(stream) is not TextIOWrapper and type(stream) is not StringIO:
            return False  # the code's own class would notice an extra call
        try:
            stream.flush()
        except (OSError, ValueError):
            return False
    return True


def _tear_down_template() -> None:
    """Finalise the template's modules after all, as the interpreter would have."""
    modules = _refer_weakly(_template_modules.values())
    _template_modules.clear()
    _held.clear()
    _thaw()
    gc.collect()
    _clear_modules(modules)


def _refer_weakly(modules: Iterable[object]) -> list[ref[Any]]:
    return [ref(each) for each in modules if type(each) is type(sys)]


def _clear_modules(references: list[ref[Any]]) -> None:
    for reference in reversed(references):
        if (module := reference()) is not None and module not in (sys, builtins):
            names = vars(module)
            for name in [name for name in names if name != "__builtins__"]:
                names[name] = None
