"""Running a script as `python main.py` would, in an interpreter that was started at build time."""

import atexit
import builtins
import contextlib
import dis
import gc
import io
import json
import logging
import os
import random
import sys
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import wit_world  # type: ignore[import-not-found]

from hutch._backends.wasm.inside import calls, event_loop, library, streams

_FLUSH_FAILED = 120
_RAISE = dis.opmap["RAISE_VARARGS"]

_reserve = bytearray(2**20)  # freed to make room for a MemoryError's traceback


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def prime(self) -> None:
        """Page faults are most of a short run's cost, so take them in a dry run."""
        random.seed()
        request = json.loads('{"argv": ["main.py"], "env": {"A": ""}}')
        os.environ.update(request["env"])
        os.environ.clear()
        with io.TextIOWrapper(io.BufferedWriter(io.BytesIO()), "utf-8") as file:
            path = os.path.normpath(os.path.join("/", *request["argv"]))
            main = _new_main(path)
            exec(compile(b"print(1, 'a', file=file)", path, "exec"), vars(main), {"file": file})
            _shut_down(main)

    def run(self, request: str) -> int:
        path, main = _begin(**json.loads(request))
        try:
            with open(path, "rb") as file:
                exec(compile(file.read(), path, "exec", dont_inherit=True), vars(main))
            code = 0
        except BaseException as error:
            code = _exit_code(error)
        return _shut_down(main) or code


def _begin(
    argv: list[str], env: dict[str, str], cwd: str, functions: dict[str, Any] | None
) -> tuple[str, ModuleType]:
    os.chdir(cwd)
    path = os.path.abspath(argv[0])
    sys.argv[:] = argv
    os.environ.update(env)
    sys.path[:] = [os.path.dirname(path), *filter(None, env.get("PYTHONPATH", "").split(":"))]
    logging._startTime = time.time_ns()  # type: ignore[attr-defined]
    atexit.register(logging.shutdown)
    library.unload_shadowed(sys.path)
    if env.get("PYTHONUNBUFFERED"):
        streams.reopen_output(buffered=False)
    if functions:
        calls.install_host_module(functions, wit_world.call_host)
    return path, _new_main(path)


def _new_main(path: str) -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
    return main


def _exit_code(error: BaseException) -> int:
    global _reserve
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        with contextlib.suppress(Exception):
            print(error.code, file=sys.stderr)
        return 1
    if isinstance(error, MemoryError):
        del _reserve
        if not _raised_explicitly(error):
            wit_world.out_of_memory()
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as exiting:
        return _exit_code(exiting)
    except BaseException:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _raised_explicitly(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE)


def _shut_down(main: ModuleType) -> int:
    """Emulate interpreter shutdown: exit handlers, finalisers, and flushing open files."""
    atexit._run_exitfuncs()
    for name in list(vars(main))[::-1]:
        if name != "__builtins__":
            vars(main).pop(name, None)
    for each in gc.get_objects():  # only what is new since the build
        if issubclass(type(each), _FILES):
            with contextlib.suppress(Exception):
                each.flush()
    gc.collect()
    code = 0
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            code = _FLUSH_FAILED
    return code


def _exit(status: int) -> None:
    wit_world.exit_with(status & 0xFF)


_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

library.import_all()
event_loop.install()
streams.install()
os._exit = _exit  # type: ignore[assignment]
# The C library's own would count from the build.
time.process_time, time.process_time_ns = time.monotonic, time.monotonic_ns
sys.dont_write_bytecode = True
atexit._clear()
gc.collect()
gc.freeze()  # or each collection would touch, and so copy, all of the library's pages
