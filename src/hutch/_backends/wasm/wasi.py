"""The runner of WASI commands, and the WASI configuration of every guest."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import wasmtime

from hutch._backends.wasm.compiled import LruCache, compiled_module
from hutch._backends.wasm.engine import engine, metered_store
from hutch._backends.wasm.job import TRAPPED, Exited, WasmJob, WasmOutcome, exit_guest
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._wasm_modules.module_errors import missing_export, missing_imports

_NAMESPACES = ("wasi_snapshot_preview1", "wasi_unstable")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_TRAP_TEXT = 4000

_linked: LruCache[wasmtime.InstancePre] = LruCache()


def configure(job: WasmJob, *, with_cwd: bool = True) -> wasmtime.WasiConfig:
    """Its streams, arguments, variables and folders. It is given no sockets.

    WASI has no working directory. C libraries look for relative paths in the folder named ".".
    """
    config = wasmtime.WasiConfig()
    config.argv = job.argv
    config.env = list(job.env.items())
    # Inherited input would be buffered for the whole process, and so reach the next guest.
    config.stdin_file = _path_of(job.stdin)
    config.stdout_file = _path_of(job.stdout)
    config.stderr_file = _path_of(job.stderr)
    folders = {folder: folder for folder in sorted(job.layout.shown())}
    with job.layout.root() as root:
        for name, folder in (folders | {".": job.cwd} if with_cwd else folders).items():
            # By descriptor: an earlier guest may have replaced the folder with a symlink.
            with suppress(OSError), root.find(job.layout.on_host(folder)) as place:
                fd = os.open(place.name, _FOLDER, dir_fd=place.folder)
                try:
                    config.preopen_dir(_path_of(fd), name)
                finally:
                    os.close(fd)
    return config


def _path_of(fd: int) -> str:
    return f"/dev/fd/{fd}"


def exit_code_of(job: WasmJob, call: Callable[[], int | None]) -> int:
    try:
        return (call() or 0) & 0xFF
    except Exited as exited:
        return int(exited.args[0]) & 0xFF
    except wasmtime.ExitTrap as exited:
        return exited.code
    except (wasmtime.Trap, wasmtime.WasmtimeError) as trap:
        trace, _, cause = str(trap).rpartition("Caused by:")
        job.print_error(f"{trace[:_MAX_TRAP_TEXT]}{cause.strip()[:_MAX_TRAP_TEXT]}")
        return TRAPPED


@cache
def _linker() -> wasmtime.Linker:
    linker = wasmtime.Linker(engine())
    linker.define_wasi()
    linker.allow_shadowing = True
    for namespace in _NAMESPACES:
        signature = wasmtime.FuncType([wasmtime.ValType.i32()], [])
        linker.define_func(namespace, "proc_exit", signature, exit_guest)
    return linker


@contextmanager
def prepare(job: WasmJob) -> Iterator[Callable[[], WasmOutcome]]:
    linked = _linked.get(job.digest, lambda: _link(job), job.cache_size)
    with metered_store(job.memory) as (store, meter):
        store.set_wasi(configure(job))

        def start() -> None:
            entry = linked.instantiate(store).exports(store)["_start"]
            assert isinstance(entry, wasmtime.Func)
            entry(store)

        yield lambda: WasmOutcome(exit_code_of(job, start), meter.refused, meter.peak)


def _link(job: WasmJob) -> wasmtime.InstancePre:
    name = quote(os.path.basename(job.argv[0]))
    module = compiled_module(job.digest, job.source, name)
    functions = {
        each.name: kind
        for each in module.exports
        if isinstance(kind := each.type, wasmtime.FuncType)
    }
    if "_start" not in functions:
        raise missing_export(name, "_start", list(functions))
    if functions["_start"].params:
        raise PolicyError(f"the _start of {name} takes arguments; build it as a WASI command")
    try:
        return _linker().instantiate_pre(module)
    except wasmtime.WasmtimeError as error:
        if foreign := [each for each in module.imports if each.module not in _NAMESPACES]:
            raise missing_imports(
                name, [f"{each.module}.{each.name}" for each in foreign]
            ) from None
        problem = quote(str(error).partition("\n")[0])
        raise PolicyError(f"{name} does not fit WASI preview 1: {problem}") from None
