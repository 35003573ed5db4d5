"""Make a fork of a started interpreter behave as `python SCRIPT` does.

The template calls `prepare` once. The code's process calls `rehearse` while it waits for its
program, and then `run_as_main`. What follows the script's last line is in `warm_exit`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from _operator import methodcaller

from hutch._guest import warm_exit
from hutch._guest.warm_exit import capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from functools import partial
    from importlib.machinery import SourceFileLoader
    from types import ModuleType
    from typing import NoReturn, Self
else:
    from _frozen_importlib_external import SourceFileLoader
    from _functools import partial

    ModuleType = type(sys)

_PY_FILE_INPUT = 257
# How many of the C calls between the interpreter's exit handler and the script count as recursion.
_CALLS_UNDER_SCRIPT = 4
_REHEARSAL = b"import sys\ndef f(x):\n    return x + 1\ny = print(f(1), 'a', file=sink)\n"

capi.fopen.restype = capi.fmemopen.restype = capi.PyThreadState_Get.restype = ctypes.c_void_p

_kept_alive: list[object] = []


def prepare(startup_modules: set[str], preload: list[str]) -> None:
    """Hide hutch from the import system and load `preload`. Call it after hutch's last import."""
    gc.disable()  # a collection writes to every object's page, which a fork must then copy
    _hide_own_folder()
    _hide_own_modules(startup_modules)
    for name in preload:
        __import__(name)
    warm_exit.flush_streams()
    capi.fflush(None)
    warm_exit.note_template_modules()
    gc.collect()
    _dry_run()  # fills the caches that every fork would otherwise fill for itself
    gc.freeze()


def rehearse() -> None:
    """Reseed what the template seeded, and take the run's page faults before anyone waits."""
    _reseed()
    _dry_run()


def run_as_main(script: str, args: list[str], import_path: list[str]) -> NoReturn:
    """Become `python SCRIPT ARGS...`, with `import_path` standing for PYTHONPATH.

    This raises a SystemExit that must reach the interpreter: the script runs once the callers'
    frames have unwound. Their objects stay alive.
    """
    path = os.path.join(os.getcwd(), script)
    stream = capi.fopen(os.fsencode(path), b"rbe")
    if not stream:
        reason = f"[Errno {ctypes.get_errno()}] {os.strerror(ctypes.get_errno())}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        os._exit(2)
    sys.argv[:] = sys.orig_argv[1:] = [script, *args]
    sys.path[:] = _search_path(path, import_path)
    sys.path_importer_cache[path] = None

    gc.freeze()  # from here on, whatever the collector can see belongs to the code
    sys.modules["__main__"] = _new_main(path)
    if "__mp_main__" in sys.modules:  # a preloaded multiprocessing's alias
        sys.modules["__mp_main__"] = sys.modules["__main__"]
    handover = _Handover()
    handover.run = _frameless(_Script(stream, sys.modules["__main__"]), warm_exit.conclude)
    _kept_alive.append(handover)  # its traceback holds the callers' frames
    for _ in range(_CALLS_UNDER_SCRIPT):
        capi.Py_LeaveRecursiveCall()
    gc.enable()
    raise handover


class _Handover(SystemExit):
    """Runs the script when the interpreter, with no frame left, asks for the exit code.

    A frame under the script would show in stack traces, in warnings and in the recursion depth,
    so only callables written in C stand between the two.
    """

    run: Callable[[], object]
    code = property(methodcaller("run"))


class _Call(partial):  # type: ignore[type-arg]
    """A call after which the code's trace and profile functions see nothing: the rest is ours."""

    __del__ = staticmethod(
        partial(capi.PyThreadState_EnterTracing, ctypes.c_void_p(capi.PyThreadState_Get()))
    )


class _Script:
    """An endless iterator whose `close` runs a C stream through the interpreter's own parser."""

    def __init__(self, stream: int, main: ModuleType, call: type[partial[object]] = _Call) -> None:
        self.stream = ctypes.c_void_p(stream)
        self.main = main
        self.call = call

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> None:
        return None

    @property
    def close(self) -> Callable[[], object]:
        names = ctypes.py_object(vars(self.main))
        path = os.fsencode(vars(self.main)["__file__"])
        return self.call(
            capi.PyRun_FileExFlags, self.stream, path, _PY_FILE_INPUT, names, names, True, None
        )


def _frameless(
    script: _Script, conclude: Callable[[ModuleType, list[BaseException]], object]
) -> Callable[[], object]:
    """Return a C callable that runs `script`, then hands what it raised to `conclude`.

    Closing a generator calls its delegate's `close` while the generator's own frame is still off
    the stack, and throws any exception into it: a `try` that the script cannot see.
    """
    raised: list[BaseException] = []

    def catch(script: _Script) -> Generator[None]:
        try:
            yield from script
        except BaseException as error:
            warm_exit.drop_first_frame(error)
            # `close` throws a GeneratorExit of its own when the script raised nothing.
            if error.__traceback__ or not isinstance(error, GeneratorExit):
                raised.append(error)

    def finish(_: None) -> object:
        catcher.clear()
        return conclude(main.pop(), raised)

    # In lists, so that nothing here keeps them alive afterwards.
    catcher, main = [catch(script)], [script.main]
    next(catcher[0])
    return partial(next, map(finish, map(methodcaller("close"), catcher)))


def _hide_own_folder() -> None:
    own = sys.path.pop(0)
    for folder in list(sys.path_importer_cache):
        if folder not in sys.path and f"{folder}/".startswith(f"{own}/"):
            del sys.path_importer_cache[folder]


def _hide_own_modules(startup_modules: set[str]) -> None:
    # Start-up ends with `site`. After it, `-c` loads linecache to show its command in tracebacks.
    names = list(sys.modules)
    after_site = names[names.index("site") + 1 :]
    if "linecache" in sys.modules:
        sys.modules["linecache"].cache.pop("<string>", None)
    for name in names:
        if name not in startup_modules or name in after_site:
            _kept_alive.append(sys.modules.pop(name))


def _search_path(script: str, import_path: list[str]) -> list[str]:
    entries = dict.fromkeys([*map(os.path.abspath, import_path), *sys.path])
    return [os.path.dirname(os.path.realpath(script)), *entries]


def _new_main(path: str) -> ModuleType:
    """The template's `__main__` will not do: it is frozen, so its cycles would never be freed."""
    main = ModuleType("__main__")
    names = vars(main)
    names["__loader__"] = SourceFileLoader("__main__", path)
    if sys.version_info < (3, 14):
        names["__annotations__"] = {}
    names.update(__builtins__=sys.modules["builtins"], __file__=path, __cached__=None)
    return main


def _reseed() -> None:
    """`random` reseeds itself after a fork; these do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if tempfile := sys.modules.get("tempfile"):
        # It reseeds when the process id changes, but ids repeat from one sandbox to the next.
        vars(tempfile)["_name_sequence"] = None
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)


def _dry_run() -> None:
    """Go through the motions of a run, leaving nothing that the code could see."""
    path = os.path.join(os.getcwd(), "main.py")
    _search_path(path, [])
    main = _new_main(path)
    vars(main)["sink"] = _Sink
    stream = capi.fmemopen(_REHEARSAL, ctypes.c_size_t(len(_REHEARSAL)), b"rb")
    _frameless(_Script(stream, main, partial), lambda main, raised: vars(main).clear())()
    warm_exit.rehearse()


class _Sink:
    write = len
