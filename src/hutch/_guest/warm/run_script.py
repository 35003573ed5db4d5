"""Make a fork of a started interpreter behave as `python SCRIPT` does.

The template calls `hide_hutch` and `finish_template`. The code's process calls `warm_up` while
it waits, and then `run_as_main`. What follows the script's last line is in `finalize`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import sys
from _operator import call, methodcaller

from hutch._guest.warm import finalize
from hutch._guest.warm.finalize import capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from functools import partial
    from typing import NoReturn
else:
    from _functools import partial

# How many of the C calls between the interpreter's exit handler and the script count as recursion.
_CALLS_UNDER_SCRIPT = 5
_WARM_UP_SCRIPT = b"text = str(1)\nprint(end='')\n"

_kept_alive: list[object] = []
_missing_folders: list[str] = []
_module_count = 0
_warmed_up = False


def hide_hutch(startup_modules: set[str]) -> None:
    """Leave the import system as start-up left it."""
    gc.disable()  # a collection writes to every object's page, which a fork must then copy
    _hide_own_modules(startup_modules)
    _hide_own_folders()
    _record_missing_folders()


def finish_template(*, preloaded: bool) -> None:
    """Uses each private name that a run will. Raises an exception if one has changed."""
    global _module_count
    _reseed()  # for what it imports
    compile("", "", "exec")  # its first call makes every class of `ast`, which outlasts a short run
    _module_count = len(sys.modules)
    finalize.prepare(preloaded=preloaded)
    for function in (capi.fdopen, capi.fmemopen):
        function.restype = ctypes.c_void_p
    capi.realpath.restype = ctypes.c_char_p
    capi.Py_LeaveRecursiveCall.restype = None
    gc.collect()
    _check_runner()
    _dry_run()  # flushes the streams, and fills caches that each fork would fill for itself
    # `os.wait4` imports this when it is called. Each guest would search for it and load it again.
    sys.modules.setdefault("resource", resource)
    gc.freeze()


def warm_up() -> None:
    """Reseed what the template seeded, and take the run's page faults before anyone waits."""
    global _warmed_up
    _warmed_up = True
    _reseed()
    _dry_run()


def run_as_main(
    script: str, args: list[str], import_path: list[str], before_exit: Callable[[int], None] | None
) -> NoReturn:
    """Become `python SCRIPT ARGS...`, with `import_path` standing for PYTHONPATH.

    This raises a SystemExit that must reach the interpreter: the script runs once the callers'
    frames have unwound. Their objects stay alive. `before_exit` may get the exit code when only
    the exit itself is left.
    """
    if not _warmed_up:
        _reseed()
    _hide_late_imports()
    path = os.path.join(os.getcwd(), script)
    stream = _open(path)
    sys.argv[:] = sys.orig_argv[1:] = [script, *args]
    sys.path[:] = _search_path(path, import_path)
    sys.path_importer_cache[path] = None

    run_script = _RunScript()
    run_script.run = _runner(stream, path, finalize.stop_tracing, finalize.after_script)
    _kept_alive.append(run_script)  # its traceback holds the callers' frames
    gc.freeze()  # from here on, whatever the collector can see belongs to the code
    _replace_main()
    for _ in range(_CALLS_UNDER_SCRIPT):
        capi.Py_LeaveRecursiveCall()
    finalize.before_script(before_exit)
    ctypes.set_errno(0)
    gc.enable()
    raise run_script


class _RunScript(SystemExit):
    """Runs the script when the interpreter, with no frame left, asks for the exit code.

    A frame under the script would show in stack traces, in warnings and in the recursion depth,
    so only callables written in C may stand between the two.
    """

    run: Callable[[], object]
    code = property(methodcaller("run"))


def _runner(
    stream: int, path: str, between: Callable[[], object], after: Callable[[int], object]
) -> Callable[[], object]:
    """Return a C callable that runs the script, calls `between`, and returns `after(result)`.

    The function is the one behind `python SCRIPT`, so decoding, syntax errors, tracebacks and
    `sys.excepthook` behave exactly as there.
    """
    run = partial(
        capi.PyRun_SimpleFileExFlags, ctypes.c_void_p(stream), os.fsencode(path), True, None
    )
    results = map(call, [run]), map(call, [between])
    return partial(next, map(lambda result, _: after(result), *results))


def _open(path: str) -> int:
    """Return the script as a C stream, or fail as the interpreter does."""
    try:
        return int(capi.fdopen(os.open(path, os.O_RDONLY), b"rb"))
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        os._exit(2)


def _hide_own_modules(startup_modules: set[str]) -> None:
    # Start-up ends with `site`. After it, `-c` loads linecache to show its command in tracebacks.
    names = list(sys.modules)
    after_site = names[names.index("site") + 1 :]
    if "linecache" in sys.modules:
        sys.modules["linecache"].cache.pop("<string>", None)
    for name in names:
        if name not in startup_modules or name in after_site:
            _kept_alive.append(sys.modules.pop(name))
    _kept_alive.append(sys.modules["__main__"])


def _hide_late_imports() -> None:
    """What the guest has needed since the template was prepared."""
    while len(sys.modules) > _module_count:
        _kept_alive.append(sys.modules.popitem())


def _hide_own_folders() -> None:
    del sys.path[0]
    in_use = set(sys.path)
    for module in sys.modules.values():
        in_use.update(getattr(module, "__path__", ()))
    for folder in sys.path_importer_cache.keys() - in_use:
        del sys.path_importer_cache[folder]


def _record_missing_folders() -> None:
    """`site` has skipped the projects of editable installs, which a policy may yet mount."""
    for folder in sys.path:
        names = os.listdir(folder) if folder.endswith("-packages") and os.path.isdir(folder) else []
        for name in sorted(name for name in names if name.endswith(".pth")):
            try:
                with open(f"{folder}/{name}", "rb") as file:
                    lines = map(os.fsdecode, file.read().splitlines())
            except OSError:
                continue
            _missing_folders.extend(
                line for line in lines if line.startswith("/") and not os.path.exists(line)
            )


def _search_path(script: str, import_path: list[str]) -> list[str]:
    real_path = os.fsdecode(capi.realpath(os.fsencode(script), None) or script)
    now_present = [folder for folder in _missing_folders if os.access(folder, os.F_OK)]
    entries = dict.fromkeys([*map(os.path.abspath, import_path), *sys.path, *now_present])
    return [os.path.dirname(real_path), *entries]


def _replace_main() -> None:
    """Clearing the old `__main__` will not do: once frozen, its cycles would never be freed."""
    main = type(sys)("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main)["__builtins__"] = sys.modules["builtins"]
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # a preloaded multiprocessing's alias
        sys.modules["__mp_main__"] = main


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


def _check_runner() -> None:
    """Only callables written in C may stand between `_RunScript` and the script."""
    callers = []
    run_script = _RunScript()
    stream = capi.fmemopen(_WARM_UP_SCRIPT, ctypes.c_size_t(len(_WARM_UP_SCRIPT)), b"rb")
    run_script.run = _runner(stream, "/.", lambda: callers.append(sys._getframe(1)), int)
    if run_script.code != 0 or callers != [sys._getframe()]:
        raise RuntimeError("a frame would lie under the script")
    callers.clear()


def _dry_run() -> None:
    """Do the steps of a run, leaving nothing that the code could see."""
    _hide_late_imports()
    path = os.path.join("/", ".")
    _search_path(path, [])
    gc.freeze()
    _replace_main()
    stream = capi.fmemopen(_WARM_UP_SCRIPT, ctypes.c_size_t(len(_WARM_UP_SCRIPT)), b"rb")
    _runner(stream, path, bool, bool)()
    finalize.warm_up()
