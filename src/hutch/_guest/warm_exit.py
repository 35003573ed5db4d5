"""End a forked interpreter as `python SCRIPT` ends, without tearing the template down.

The interpreter's own finalisation joins threads, runs `atexit` and frees the code's objects. Left
to itself it would go on to free the template's, copying nearly every page of the fork to do so.
Two tripwires in `sys`, which finalisation drops at known points, prevent that: the first takes the
template's modules out of its way, and the second exits once the code's modules are gone.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from _io import StringIO, TextIOWrapper
from _signal import SIGINT  # type: ignore[import-not-found]
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

# The interpreter's C functions and libc's, called with the GIL held.
capi = ctypes.PyDLL(None, use_errno=True)

_template_modules: dict[str, object] = {}
_exiting_main: list[ModuleType] = []


def note_template_modules() -> None:
    """Record the modules loaded so far as the ones to leave standing at exit."""
    _template_modules.update(sys.modules)
    for name in ("__main__", "__mp_main__"):
        _template_modules.pop(name, None)


def rehearse() -> None:
    """Touch the pages that finalisation writes to."""
    _template_modules.copy()
    vars(sys.modules["builtins"]).copy()
    _streams_are_flushed()
    capi.fflush(None)
    capi.exit  # noqa: B018 - the first look-up of a C function is the slow one


def conclude(main: ModuleType, raised: list[BaseException]) -> object:
    """Do what the interpreter does after a script, and return the `SystemExit.code` to end with.

    This empties `raised`, so that the failed frames' objects are freed when they would be.
    """
    flush_streams()
    error = raised.pop() if raised else None
    interrupted = _is_interrupt(error)
    code: object = 0
    if error is not None and not isinstance(error, SystemExit):
        code = 1
        error = _report(error)
    if isinstance(error, SystemExit):
        code, interrupted = error.code, False
        _exiting_main.append(main)  # the interpreter exits while it still holds the module
    else:
        vars(main).pop("__file__", None)
        vars(main).pop("__cached__", None)
    if interrupted:
        code = 128 + SIGINT
    # Finalisation resets this name just before it starts on the modules.
    vars(sys)["__interactivehook__"] = _Tripwire(_spare_template, _status(code), interrupted)
    return code


def flush_streams() -> None:
    """Flush, ignoring failure: finalisation tries again, and reports it."""
    for name in ("stderr", "stdout"):
        try:
            getattr(sys, name).flush()
        except BaseException:
            pass


def drop_first_frame(error: BaseException) -> None:
    """Take the frame that caught `error` out of its traceback."""
    if error.__traceback__:
        BaseException.with_traceback(error, error.__traceback__.tb_next)


def _is_interrupt(error: BaseException | None) -> bool:
    if sys.version_info >= (3, 14):
        return isinstance(error, KeyboardInterrupt)
    return type(error) is KeyboardInterrupt


def _status(code: object) -> int:
    if not isinstance(code, int):
        return 0 if code is None else 1
    return code & 0xFF if -sys.maxsize - 1 <= code <= sys.maxsize else 0xFF


def _report(error: BaseException) -> SystemExit | None:
    """Show an uncaught exception as PyErr_Print does. Return the hook's SystemExit, if any."""
    details = (type(error), error, error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = details
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    if not hasattr(sys, "excepthook"):
        _display("sys.excepthook is missing\n", error)
        return None
    try:
        sys.excepthook(*details)
    except SystemExit as request:
        return request
    except BaseException as failure:
        drop_first_frame(failure)
        _display("Error in sys.excepthook:\n", failure)
        _display("\nOriginal exception was:\n", error)
    return None


def _display(heading: str, error: BaseException) -> None:
    capi.PySys_WriteStderr(heading.encode())
    capi.PyErr_Display(*map(ctypes.py_object, (type(error), error)), None)


class _Tripwire:
    """Calls a function when it is dropped."""

    def __init__(self, function: Callable[..., None], *args: object) -> None:
        self.function = function
        self.args = args

    def __del__(self) -> None:
        self.function(*self.args)


def _spare_template(status: int, interrupted: bool) -> None:
    """Runs after threads, `atexit` and the flush that decides on exit code 120."""
    if interrupted:  # die of the signal, however the process reaches exit()
        capi.signal(SIGINT, None)
        capi["__cxa_atexit"](capi["raise"], ctypes.c_void_p(SIGINT), None)
    known_status = status if _streams_are_flushed() else None
    for name in _template_modules:
        sys.modules.pop(name, None)
    # `sys` is emptied after every other module, starting with its private names.
    vars(sys)["_exit"] = _Tripwire(_exit_early, known_status)


def _exit_early(status: int | None) -> None:
    """Exit, unless the rest of finalisation could still make a difference."""
    if _finalisers_remain():
        _tear_down_template()
    elif _streams_are_flushed() and status is not None:
        capi.exit(status)


def _streams_are_flushed() -> bool:
    """Flush the standard streams, and say whether that surely worked."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name, None)
        if stream is None:
            continue
        if type(stream) not in (TextIOWrapper, StringIO):
            return False  # the code's own class would notice an extra call
        try:
            if not stream.closed:
                stream.flush()
        except (OSError, ValueError):
            return False
    return True


def _finalisers_remain() -> bool:
    """Whether the template still holds something of the code's, such as an unflushed file."""
    survivors = gc.get_objects()
    kinds = {kind for kind in set(map(type, survivors)) if hasattr(kind, "__del__")} - {_Tripwire}
    return any(type(each) in kinds and not gc.is_finalized(each) for each in survivors)


def _tear_down_template() -> None:
    """Give the template's modules the treatment that they were spared."""
    modules = [ref(each) for each in _template_modules.values() if type(each) is type(sys)]
    spared = (sys, _template_modules["builtins"])
    _template_modules.clear()
    gc.unfreeze()
    gc.collect()
    for reference in reversed(modules):
        if (module := reference()) is not None and module not in spared:
            names = vars(module)
            for name in [name for name in names if name != "__builtins__"]:
                names[name] = None
