"""Make a fork of a started interpreter behave as `python SCRIPT` does.

The template calls `hide_hutch`, `before_preload` and `finish_template`. The code's process calls
`warm_up` if it has time, and then `run_as_main`. What follows the script is in `finalize`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import sys
from _operator import call, methodcaller

from hutch._guest.warm import finalize, heap_holes, openssl_exit, ready_modules
from hutch._guest.warm.c_api import capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from functools import partial
    from typing import NoReturn
else:
    from _functools import partial

# How many of the C calls between the interpreter's exit handler and the script count as recursion.
_CALLS_UNDER_SCRIPT = 5
_WARM_UP_SCRIPT = b"text = str(1)\nprint(end='')\n"

# Enough for the interpreter to specialise the bytecode, which each fork would otherwise do.
_DRY_RUNS = 10
_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()

_kept_alive: list[object] = []
_missing_folders: list[str] = []
_due_reseeders: dict[Callable[[], object], None] = {}
_module_count = 0
# The arguments of the C function that runs the script.
_stream, _path = ctypes.c_void_p(), ctypes.c_char_p()


def hide_hutch(startup_modules: set[str]) -> None:
    """Leave the import system as start-up left it."""
    gc.disable()  # a collection writes to every object's page, which a fork must then copy
    _hide_own_modules(startup_modules)
    _hide_own_folders()
    _record_missing_folders()
    try:
        os.getcwd()  # the linker looks a C function up when it is first called
    except OSError:
        pass
    finalize.watch_system_exit()
    # Its frames must outlive even a full finalisation: they hold sockets whose numbers are reused.
    capi.Py_IncRef(ctypes.py_object(_run_script))


def before_preload() -> None:
    ready_modules.enable()
    openssl_exit.watch()


def finish_template(*, preloaded: bool) -> None:
    """Uses each private name that a run will. Raises an exception if one has changed."""
    global _module_count
    ready_modules.disable()
    openssl_exit.stop_watching()
    _arrange_reseeding()
    compile("", "", "exec")  # its first call makes every class of `ast`, which outlasts a short run
    _module_count = len(sys.modules)
    finalize.prepare(preloaded=preloaded)
    for function in (capi.fdopen, capi.fmemopen):
        function.restype = ctypes.c_void_p
    capi.realpath.restype = ctypes.c_char_p
    capi.Py_LeaveRecursiveCall.restype = None
    gc.collect()
    _check_runner()
    heap_holes.fill()
    for _ in range(_DRY_RUNS):
        _dry_run()  # flushes the streams, and fills caches that each fork would fill for itself
    _run_script.run = _runner(finalize.stop_tracing, finalize.after_script)
    _kept_alive.append(sys.modules["__main__"])  # freeing it would copy pages
    # `os.wait4` imports this when it is called. Each guest would search for it and load it again.
    sys.modules.setdefault("resource", resource)
    gc.freeze()


def warm_up() -> None:
    """Reseed what the template seeded, and take the run's page faults before anyone waits."""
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
    _reseed()
    folder = os.getcwd()
    path = script if script[:1] == "/" else f"{folder}/{script}"
    _stream.value = _open(path)
    _become_main(path, [script, *args], import_path)
    for _ in range(_CALLS_UNDER_SCRIPT):
        capi.Py_LeaveRecursiveCall()
    finalize.before_script(before_exit)
    ready_modules.enable()
    gc.enable()
    raise _run_script  # whose traceback then holds the callers' frames


def _become_main(path: str, argv: list[str], import_path: list[str]) -> None:
    _hide_late_imports()
    _path.value = encoded = path.encode(*_ENCODING)
    sys.argv[:] = sys.orig_argv[1:] = argv
    if import_path or _missing_folders:
        now_present = [folder for folder in _missing_folders if os.access(folder, os.F_OK)]
        sys.path[:] = dict.fromkeys([*map(os.path.abspath, import_path), *sys.path, *now_present])
    real_path = (capi.realpath(encoded, None) or encoded).decode(*_ENCODING)
    sys.path.insert(0, real_path.rpartition("/")[0] or "/")
    sys.path_importer_cache[path] = None
    ctypes.set_errno(0)
    gc.freeze()  # from here on, whatever the collector can see belongs to the code
    _replace_main()


class _RunScript(SystemExit):
    """Runs the script when the interpreter, with no frame left, asks for the exit code.

    A frame under the script would show in stack traces, in warnings and in the recursion depth,
    so only callables written in C may stand between the two.
    """

    run: Callable[[], object]
    code = property(methodcaller("run"))


_run_script = _RunScript()


def _runner(between: Callable[[], object], after: Callable[[int], object]) -> Callable[[], object]:
    """Return a C callable that runs the script, calls `between`, and returns `after(result)`.

    The function is the one behind `python SCRIPT`, so decoding, syntax errors, tracebacks and
    `sys.excepthook` behave exactly as there.
    """
    run = partial(capi.PyRun_SimpleFileExFlags, _stream, _path, True, None)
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


def _replace_main() -> None:
    """Clearing the old `__main__` will not do: once frozen, its cycles would never be freed."""
    main = type(sys)("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main)["__builtins__"] = sys.modules["builtins"]
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # a preloaded multiprocessing's alias
        sys.modules["__mp_main__"] = main


def _find_reseeders() -> Iterator[Callable[[], object]]:
    """`random` reseeds itself after a fork; these do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        yield numpy_random.seed
    if torch := sys.modules.get("torch"):
        yield torch.default_generator.seed
    if tempfile := sys.modules.get("tempfile"):
        # It reseeds when the process id changes, but ids repeat from one sandbox to the next.
        yield partial(setattr, tempfile, "_name_sequence", None)
    if process := sys.modules.get("multiprocessing.process"):
        yield lambda: setattr(process.current_process(), "authkey", os.urandom(32))


def _arrange_reseeding() -> None:
    if reseeders := dict.fromkeys(_find_reseeders()):
        _due_reseeders.update(reseeders)
        _reseed()  # for what it imports
        _due_reseeders.update(reseeders)
        os.register_at_fork(after_in_child=partial(_due_reseeders.update, reseeders))


def _reseed() -> None:
    while _due_reseeders:
        reseed, _ = _due_reseeders.popitem()
        reseed()


def _open_warm_up_script() -> None:
    _stream.value = capi.fmemopen(_WARM_UP_SCRIPT, ctypes.c_size_t(len(_WARM_UP_SCRIPT)), b"rb")


def _check_runner() -> None:
    """Only callables written in C may stand between `_RunScript` and the script."""
    callers = []
    _open_warm_up_script()
    _path.value = b"/."
    _run_script.run = _runner(lambda: callers.append(sys._getframe(1)), int)
    if _run_script.code != 0 or callers != [sys._getframe()]:
        raise RuntimeError("a frame would lie under the script")
    callers.clear()


def _dry_run() -> None:
    """Do the steps of a run, leaving nothing that the code could see."""
    search_path = sys.path[:]
    _open_warm_up_script()
    _become_main("/.", [""], [])
    _runner(bool, bool)()
    finalize.warm_up()
    sys.path[:] = search_path
    del sys.path_importer_cache["/."]
