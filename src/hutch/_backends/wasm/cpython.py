"""The runner of Python: a fresh instance of the CPython component for each script."""

import json
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import wasmtime
from wasmtime import component

from hutch._backends.wasm import cpython_build, wasi
from hutch._backends.wasm.engine import LARGEST_STACK, settings
from hutch._backends.wasm.job import Prepared, WasmJob, WasmOutcome, exit_guest
from hutch._model.errors import BackendError

_PAGE = 2**16


class _Interpreter:
    def __init__(self, announce: Callable[[str], None]) -> None:
        # With wasmtime's own memories, an instance maps the started interpreter and copies nothing.
        # CPython cannot see the native stack, and frees a long chain of objects by recursion.
        self._engine = wasmtime.Engine(settings(LARGEST_STACK))
        self._component = cpython_build.load(self._engine, announce)
        self._linker = component.Linker(self._engine)
        self._linker.add_wasip2()
        with self._linker.root() as imports:
            imports.add_func("call-host", self._call_host)
            imports.add_func("exit-with", lambda _, code: exit_guest(code))
            imports.add_func("out-of-memory", self._on_out_of_memory)
        self._side: int | None = None
        self._out_of_memory = False
        self._spare: tuple[wasmtime.Store, component.Func] | None = None
        self._at_start = self._memory_at_start()

    def _memory_at_start(self) -> int:
        """The memory of the interpreter and its library. Like any preload, it is not counted."""
        with wasmtime.Store(self._engine) as store:
            store.set_limits(memory_size=0)
            try:
                self._linker.instantiate(store, self._component)
            except wasmtime.WasmtimeError as refusal:  # the only way to get a component's size
                if pages := re.search(r"(\d+) pages", str(refusal)):
                    return int(pages[1]) * _PAGE
        raise BackendError("this wasmtime does not say how large CPython is; install wasmtime 51")

    @contextmanager
    def prepare(self, job: WasmJob) -> Iterator[Callable[[], WasmOutcome]]:
        self._side, self._calls, self._out_of_memory = job.side, job.calls, False
        request = {"argv": job.argv, "env": job.env, "cwd": job.cwd, "functions": job.functions}
        (store, run), self._spare = self._spare or self._instantiate(), None
        with store:
            store.set_wasi(wasi.configure(job, with_cwd=False))
            store.set_limits(memory_size=-1 if job.memory is None else self._at_start + job.memory)
            yield lambda: WasmOutcome(
                wasi.exit_code_of(job, lambda: run(store, json.dumps(request))), self._out_of_memory
            )
        self._spare = self._instantiate()

    def _instantiate(self) -> tuple[wasmtime.Store, component.Func]:
        store = wasmtime.Store(self._engine)
        store.set_wasi(wasmtime.WasiConfig())
        instance = self._linker.instantiate(store, self._component)
        prime, run = instance.get_func(store, "prime"), instance.get_func(store, "run")
        assert prime and run
        prime(store)
        return store, run

    def _call_host(self, _: object, line: str) -> str:
        if self._side is None:
            raise wasmtime.WasmtimeError("the host offers no functions")
        with socket.fromfd(self._side, socket.AF_UNIX, socket.SOCK_STREAM) as side:
            self._calls.from_code(line.encode())
            side.sendall(line.encode())
            with side.makefile("rb") as replies:
                reply = next(filter(bytes.strip, replies))
        self._calls.from_host(b"\n" + reply)
        return reply.decode()

    def _on_out_of_memory(self, _: object) -> None:
        self._out_of_memory = True


_loaded: list[_Interpreter] = []


def prepare(job: WasmJob) -> Prepared:
    if not _loaded:
        _loaded.append(_Interpreter(job.announce))
    return _loaded[0].prepare(job)
