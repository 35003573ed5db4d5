"""Runs cells of Python. Requests come on standard input, and reports leave on descriptor 3.

The first cell waits for whatever is imported here, so only modules written in C are: `json` alone
would double the wait. They are private, so the public ones are used if they have changed.

The rest is in `python_display`, which is compiled when it is first needed.
"""

from __future__ import annotations

import builtins
import os
import sys
from os import dup2, getpid, write

try:
    from _ast import Expr, Expression, PyCF_ONLY_AST
    from _signal import SIGINT, signal  # type: ignore[import-not-found]
    from _thread import RLock
except ImportError:
    from ast import Expr, Expression, PyCF_ONLY_AST
    from signal import SIGINT, signal
    from threading import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType, ModuleType
    from typing import Any

# A cell may mock a built-in, or a function of `os`, and leave it so.
globals()["__builtins__"] = dict(vars(builtins))

_SIDE = 3
_ALLOW_AWAIT = 0x2000
_IS_COROUTINE = 0x80
_LINE_BUFFERED = 1
_MOST_ARRAY_ITEMS = 100_000
_PLAIN = (int, float, bool, str, bytes, list, tuple, dict, set)
_EVENT_LOOP = ("asyncio.", "selectors")
_ADAPTED = ("matplotlib.pyplot", "PIL.Image", "IPython.display")


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ != "numpy" or value.size > _MOST_ARRAY_ITEMS:
        raise TypeError
    return value.tolist()


class _JsonRules:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_int = int
    parse_float = parse_constant = float


def _c_json() -> tuple[Any, Any]:
    from _json import encode_basestring_ascii as text, make_encoder, make_scanner

    scan = make_scanner(_JsonRules)  # type: ignore[arg-type]

    def encode(value: object) -> str:
        pieces = make_encoder({}, _from_numpy, text, None, ":", ",", False, False, True)
        return "".join(pieces(value, 0))

    sample = {"a": [1, 2.5, None, "é"]}
    if scan(encode(sample), 0)[0] != sample:
        raise ValueError("_json has changed")
    return lambda line: scan(line, 0)[0], encode


def _public_json() -> tuple[Any, Any]:
    from json import JSONDecoder, JSONEncoder

    return JSONDecoder().decode, JSONEncoder(separators=(",", ":"), default=_from_numpy).encode


try:
    _decode, _encode = _c_json()
except Exception:
    _decode, _encode = _public_json()


class Streams:
    """The standard streams, put back before each cell whatever the last one did to them."""

    def __init__(self) -> None:
        self._descriptors = [os.open(os.devnull, os.O_RDWR), os.dup(1), os.dup(2)]
        self._files: dict[str, Any] = {}
        try:
            self._flush_c = _line_buffer_c_output()
        except Exception:  # a Python without ctypes
            self._flush_c = lambda: None

    def restore(self) -> None:
        for number in (1, 2):  # half a line from a thread is not the next cell's output
            dup2(self._descriptors[0], number)
        self.flush()
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            dup2(self._descriptors[number], number)
            setattr(sys, name, self._files.get(name))  # first: a wrapper closes it on being dropped
            if not _is_open(self._files.get(name)):
                mode = "w" if number else "r"
                file = open(number, mode, 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
                self._files[name] = file
                setattr(sys, name, file)
                setattr(sys, f"__{name}__", file)

    def flush(self) -> None:
        for file in (*map(vars(sys).get, ("stdout", "stderr")), *self._files.values()):
            try:
                file.flush()  # type: ignore[union-attr]
            except Exception:
                pass
        self._flush_c()


def _is_open(file: Any) -> bool:
    try:
        return not file.closed
    except (AttributeError, ValueError):  # none yet, or detached
        return False


def _line_buffer_c_output() -> Callable[[], object]:
    """Make `printf` live, and return a function that flushes the rest."""
    c: Any = __import__("_ctypes")
    pointer: Any = type("Pointer", (c._SimpleCData,), {"_type_": "P"})
    function = type("Function", (c.CFuncPtr,), {"_flags_": c.FUNCFLAG_CDECL})
    libc = c.dlopen(None)
    stdout = pointer.from_address(c.dlsym(libc, "__stdoutp" if _on_mac() else "stdout"))
    function(c.dlsym(libc, "setvbuf"))(stdout, None, _LINE_BUFFERED, None)
    flush = function(c.dlsym(libc, "fflush"))
    return lambda: flush(stdout)


def _on_mac() -> bool:
    return sys.platform == "darwin"


class AfterImport:
    """An import hook that calls a function once a module has loaded, and never loads it itself."""

    def __init__(self, hooks: dict[str, Callable[[Any], object]]) -> None:
        self._hooks = hooks
        sys.meta_path.insert(0, self)
        for name in hooks.keys() & sys.modules.keys():
            hooks[name](sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._hooks:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec and spec.loader:
            spec.loader = _LoadThen(spec.loader, self._hooks[name])
        return spec


class _LoadThen:
    def __init__(self, loader: Any, hook: Callable[[Any], object]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)


class Kernel:
    def __init__(self) -> None:
        self._requests = open(os.dup(0), "rb")  # noqa: SIM115
        self._side = os.dup(_SIDE)
        self._sending = RLock()
        self._pid = getpid()
        self._streams = Streams()
        self._setup = self._next_request()
        self._own_path = sys.path[1:]
        self._display: Any = None
        self._loop: Any = None
        self._sources: dict[str, Any] = {}
        self._interruptible = False
        self._main = type(sys)("__main__")
        self.request: dict[str, Any] = {}

    @property
    def forked(self) -> bool:
        return getpid() != self._pid

    def serve(self) -> None:
        self._set_up_session()
        self.send({"say": "ready"})
        while True:
            self.request = self._next_request()
            self._streams.restore()
            signal(SIGINT, self._interrupt)
            report = self._attempt()
            self._streams.flush()
            if self.forked:  # a child that the cell forked has reached the cell's end
                os._exit(report["exit_code"])
            self.report("done", **report)

    def report(self, say: str, **details: object) -> None:
        self.send({"say": say, "cell": self.request["cell"], **details})

    def send(self, message: dict[str, object]) -> None:
        line = memoryview(f"\n{_encode(message)}\n".encode())
        # Calls to the host's functions share the descriptor.
        with getattr(sys.modules.get("host"), "_hutch_sending", self._sending):
            while line:
                line = line[write(self._side, line) :]

    def flush(self) -> None:
        self._streams.flush()

    def _next_request(self) -> Any:
        line = self._requests.readline()
        while line == b"\n":
            line = self._requests.readline()
        return _decode(line.decode()) if line else os._exit(0)

    def _set_up_session(self) -> None:
        if not self._setup["functions"]:
            os.close(_SIDE)
        self._kept_alive = sys.modules["__main__"]
        sys.modules["__main__"] = self._main
        vars(self._main)["__builtins__"] = builtins
        vars(builtins)["display"] = self._display_now
        sys.argv[:] = [""]
        sys.path[0] = ""
        os.environ.setdefault("MPLBACKEND", "agg")
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # so that a child's output is live too
        hooks: dict[str, Callable[[Any], object]] = dict.fromkeys(_ADAPTED, self._adapt)
        hooks["linecache"] = lambda module: module.cache.update(self._sources)
        hooks["multiprocessing"] = _prefer_fork
        AfterImport(hooks)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._is_in_event_loop(frame):  # where an exception could lose a task's wake-up
            self._loop.call_soon_threadsafe(self._interrupt_cell, self.request)
        else:
            self._interrupt_cell(self.request)

    def _interrupt_cell(self, request: object) -> None:
        if self._interruptible and request is self.request:
            raise KeyboardInterrupt

    def _is_in_event_loop(self, frame: FrameType | None) -> bool:
        """Whether the loop's own code is running, and none of a cell's."""
        while frame and str(frame.f_globals.get("__name__")).startswith(_EVENT_LOOP):
            frame = frame.f_back
        is_awaiting = frame and frame.f_code is Kernel._await.__code__
        return bool(is_awaiting and self._loop and self._loop.is_running())

    def _attempt(self) -> dict[str, Any]:
        try:
            try:
                self._interruptible = True
                self.report("began")
                return self._run()
            finally:
                self._interruptible = False
        except BaseException as error:
            return self._failure(error)

    def _run(self) -> dict[str, Any]:
        names = vars(self._main)
        names.update(self.request["variables"])
        _forget_folder_listing()
        _add_new_packages(self.request.get("additions", ()))
        value = None
        try:
            parts = self._compile(self.request["code"], f"<cell {self.request['cell']}>")
            if any(code.co_flags & _IS_COROUTINE for code in parts):
                value = self._await(_as_one_task(parts, names))
            else:
                for code in parts:
                    value = eval(code, names)
            return {"exit_code": 0} if value is None else self._present(value)
        finally:
            if self._display and not self.forked:
                self._display.finish_figures(sys.exc_info()[1])

    def _compile(self, source: str, name: str) -> list[CodeType]:
        """The statements, and apart from them a closing expression."""
        lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self._sources[name] = (len(source), None, [f"{line}\n" for line in lines], name)
        if "linecache" in sys.modules:
            getattr(sys.modules["linecache"], "cache", {})[name] = self._sources[name]
        tree: Any = compile(source, name, "exec", _ALLOW_AWAIT | PyCF_ONLY_AST, True)
        parts = [(tree, "exec")]
        if tree.body and isinstance(tree.body[-1], Expr):
            parts.append((Expression(tree.body.pop().value), "eval"))
        return [compile(part, name, mode, _ALLOW_AWAIT, True) for part, mode in parts]

    def _await(self, coroutine: Any) -> Any:
        """The loop runs only here, so that other cells can call `asyncio.run`."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # or an interrupted cell would go on during a later one
                self._loop.run_until_complete(asyncio.wait([task]))

    def _present(self, value: object) -> dict[str, Any]:
        vars(builtins)["_"] = value
        text, limit = repr(value), self.request["max_text"]
        report: dict[str, Any] = {"exit_code": 0, "value": text}
        if len(text) > limit:
            report["value"] = text[: limit // 2 + 1] + text[-limit // 2 :]
            report["value_cut"] = len(text) - len(report["value"])
        else:
            try:
                if len(encoded := _encode(value)) <= self.request["max_rich"] // 4:
                    report["json"] = encoded
            except Exception:
                pass
        if type(value) not in _PLAIN:
            self._load_display().show(value, text, is_value=True)
        return report

    def _failure(self, error: BaseException) -> dict[str, Any]:
        exit_code = 1
        if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
            exit_code = (error.code or 0) & 0xFF
        if exit_code == 0:
            return {"exit_code": 0}
        try:
            described = self._load_display().describe(error)
        except BaseException:  # such as when no descriptor is left to import with
            name = type(error).__name__
            described = {"name": name, "message": "", "traceback": f"{name}\n"}
        if self.forked:
            os.write(2, described["traceback"].encode(errors="replace"))
        return {"exit_code": exit_code, "error": described}

    def _display_now(self, *values: object, **options: object) -> None:
        """Add each value to the cell's outputs, in all the forms that it has."""
        for value in values:
            self._load_display().display(value, raw=bool(options.get("raw")))

    def _adapt(self, module: ModuleType) -> None:
        self._load_display().adapt(module)

    def _load_display(self) -> Any:
        if self._display is None:
            names: dict[str, Any] = {"__name__": "hutch_display"}
            path, sys.path = sys.path, self._own_path  # the workspace may have a token.py
            try:
                exec(compile(self._setup["display"], "<hutch>", "exec"), names)
            finally:
                sys.path = path
            self._display = names["Display"](self, {__file__, "<hutch>"})
        return self._display


async def _as_one_task(parts: list[CodeType], names: dict[str, Any]) -> Any:
    """A part that awaits nothing may still need the loop, as `create_task` does."""
    for code in parts:
        value = eval(code, names)
        if code.co_flags & _IS_COROUTINE:
            value = await value
    return value


def _prefer_fork(multiprocessing: Any) -> None:
    """Only a fork has the functions that cells have defined. `set_start_method` still works."""
    if not _on_mac():
        try:
            default = multiprocessing.context._default_context
            default._default_context = multiprocessing.get_context("fork")
        except AttributeError:  # a second call of this then needs force=True
            multiprocessing.set_start_method("fork", force=True)


def _add_new_packages(additions: list[list[str]]) -> None:
    """Make the packages installed since this process started importable."""
    for name, more, separator in additions:
        if more not in os.environ.get(name, ""):
            os.environ[name] = separator.join(filter(None, [more, os.environ.get(name)]))
            if name == "PYTHONPATH":
                sys.path.insert(1, more)
                __import__("site").addsitedir(more)


def _forget_folder_listing() -> None:
    """A module written since the last import must be found, however coarse the folder's mtime."""
    try:
        sys.path_importer_cache.pop(os.getcwd(), None)
    except OSError:
        pass


if __name__ == "__main__":
    try:
        Kernel().serve()
    except BaseException as error:
        os.write(2, f"hutch: the interpreter broke down: {error!r}\n".encode(errors="replace"))
    finally:
        os._exit(1)  # without waiting for the code's threads
