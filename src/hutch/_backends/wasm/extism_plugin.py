"""Calling one function of an Extism plugin, in a fresh instance. This runs in a worker.

Extism's own timeout is not used: it cannot interrupt a sleep, and it aborts other instances. Its
memory limit covers only growth, so the worker's watchdog limits initial memory and tables.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import cache

import extism
from extism.extism import CompiledPlugin, CustomLogger
from extism_sys import ffi, lib

from hutch._backends.wasm.compiled import LruCache
from hutch._backends.wasm.job import CANNOT_START, WasmJob, WasmOutcome
from hutch._model.error_text import quote
from hutch._wasm_modules.disk_cache import LARGEST_FOLDER, private_folder, write_whole
from hutch._wasm_modules.module_errors import invalid_module

_PAGE = 2**16
_MOST_PAGES = 2**32 - 1
_OUT_OF_MEMORY = ("oom", "failed to allocate extism memory")
_LOG_LINE = re.compile(r'\A\S+ +(\w+) extism::pdk: (.*) plugin="[\w-]+"\n\Z', re.DOTALL)

_compiled: LruCache[CompiledPlugin] = LruCache()


@contextlib.contextmanager
def prepare(job: WasmJob) -> Iterator[Callable[[], WasmOutcome]]:
    """The arguments are the function's name, and the JSON of `wasi` and `config`."""
    _, function, settings = job.argv
    wasi, config = json.loads(settings)
    _configure()
    _log()
    compiled = _compiled.get(
        (job.digest, wasi, job.memory), lambda: _compile(job, wasi), job.cache_size
    )
    with contextlib.ExitStack() as cleanup:

        def run() -> WasmOutcome:
            with _prints_to(job.stderr):
                try:
                    # Not earlier: linking already runs the plugin's start function.
                    plugin = cleanup.enter_context(extism.Plugin(compiled, config=config))
                except extism.Error as error:
                    job.print_error(f"hutch: the plugin could not start: {error}")
                    return WasmOutcome(CANNOT_START)
                return _call(job, plugin, function)

        yield run


def _compile(job: WasmJob, wasi: bool) -> CompiledPlugin:
    # Always in a manifest of ours: bare bytes could be taken for one, and name files and hosts.
    manifest: dict[str, object] = {"wasm": [{"data": job.source()}], "allowed_hosts": []}
    if job.memory is not None:
        manifest["memory"] = {"max_pages": min(job.memory // _PAGE, _MOST_PAGES)}
    try:
        return CompiledPlugin(manifest, wasi, functions=[])
    except extism.Error as error:
        raise invalid_module("the plugin", str(error)) from None


def _call(job: WasmJob, plugin: extism.Plugin, function: str) -> WasmOutcome:
    """Not `plugin.call`, which drops the return code when there is a message."""
    if not plugin.function_exists(function):
        job.print_error(f"hutch: {quote(function)} takes or returns what no Extism function does")
        return WasmOutcome(CANNOT_START)
    data = bytearray()
    while chunk := os.read(job.stdin, 2**18):
        data += chunk
        if job.memory is not None and len(data) > job.memory:
            job.print_error("hutch: the input is larger than memory")
            return WasmOutcome(CANNOT_START, out_of_memory=True)
    pointer = plugin.plugin
    code = lib.extism_plugin_call(pointer, function.encode(), ffi.from_buffer(data), len(data))
    error = lib.extism_plugin_error(pointer)
    message = None if error == ffi.NULL else ffi.string(error).decode(errors="replace")
    if message is None:
        size = lib.extism_plugin_output_length(pointer)
        with open(job.stdout, "wb", closefd=False) as stream:
            stream.write(ffi.buffer(lib.extism_plugin_output_data(pointer), size))
        return WasmOutcome(code and (code & 0xFF or 1))
    refused = message in _OUT_OF_MEMORY and not _wrote_the_error_itself(plugin, function)
    job.print_error("hutch: the plugin ran out of memory" if refused else message)
    return WasmOutcome((code > 0 and code & 0xFF) or 1, refused)


def _wrote_the_error_itself(plugin: extism.Plugin, function: str) -> bool:
    plugin.function_exists(function)  # which clears the runtime's message, but not the plugin's
    return bool(lib.extism_plugin_error(plugin.plugin) != ffi.NULL)


@contextlib.contextmanager
def _prints_to(stream: int) -> Iterator[None]:
    """Extism gives a plugin this process's own streams or none. Its output alone is `stdout`."""
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    for fd in saved:
        os.dup2(stream, fd)
    try:
        yield
    finally:
        _log().drain()  # type: ignore[no-untyped-call]
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)


@cache
def _configure() -> None:
    """By default Extism keeps machine code in a folder with unchecked permissions."""
    folder = private_folder("extism")
    path = os.path.join(private_folder("settings"), "extism.toml")
    lines = [
        "[cache]",
        f"directory = {json.dumps(folder, ensure_ascii=False)}",
        "optimized-compression-level = 3",  # or a later call's CPU time pays for packing it again
        f'files-total-size-soft-limit = "{LARGEST_FOLDER}"',
    ]
    write_whole(path, os.fsencode("\n".join(lines)))
    os.environ.update(EXTISM_CACHE_CONFIG=path, EXTISM_ENABLE_WASI_OUTPUT="1")


@cache
def _log() -> CustomLogger:
    """It holds the plugin's lines until it is drained. Extism's own are left out."""

    def show(line: str) -> None:
        os.write(2, _LOG_LINE.sub(r"\1: \2\n", line).encode())

    log: CustomLogger = extism.set_log_custom(show, "off,extism::pdk=info")  # type: ignore[arg-type]
    return log
