"""The wasm backend beside an uncontained `python` and `node`. Every sample is a fresh instance.

The first Python run builds CPython, so these use the caller's own HUTCH_HOME, which keeps that.
"""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
from harness import Benchmark, Missing, Target, timed, verify

import hutch

_HOME = os.environ.get("HUTCH_HOME", "")

# Prints a line, waits for the end of its input, and exits.
_COMMAND = """
(module
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 17)
  (data (i32.const 0) "\\08\\00\\00\\00\\02\\00\\00\\001\\n")
  (func (export "_start")
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16)))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 16)))))
"""
_PLUGIN = """
(module
  (import "extism:host/env" "alloc" (func $alloc (param i64) (result i64)))
  (import "extism:host/env" "store_u8" (func $store (param i64 i32)))
  (import "extism:host/env" "output_set" (func $output (param i64 i64)))
  (memory (export "memory") 17)
  (func (export "one") (result i32) (local $at i64)
    (local.set $at (call $alloc (i64.const 1)))
    (call $store (local.get $at) (i32.const 49))
    (call $output (local.get $at) (i64.const 1))
    (i32.const 0)))
"""
_WAITING = {
    "python": "import sys; print(1, flush=True); sys.stdin.read()",
    "node": "console.log(1); require('fs').readFileSync(0)",
}


def benchmarks(quick):
    pace = {"rounds": 2, "calls": 5} if quick else {"rounds": 10, "calls": 30, "warm_ups": 5}
    idle_python = partial(uncontained, [sys.executable, "-c", "pass"], b"")
    crowd = 3 if quick else 20
    return [
        Benchmark(
            "wasm-module",
            "a cached WASI command, by run_file",
            {"subprocess": idle_python, "hutch": command},
            [Target(0.25, "subprocess")],
            **pace,
        ),
        Benchmark(
            "wasm-plugin",
            "a call of a cached Extism plugin",
            {"subprocess": idle_python, "hutch": plugin},
            [Target(0.25, "subprocess")],
            **pace,
        ),
        Benchmark(
            "wasm-python",
            "print(1) on CPython",
            {
                "subprocess": partial(uncontained, [sys.executable, "-c", "print(1)"], b"1\n"),
                "hutch": partial(script, "print(1)", "python"),
            },
            [Target(0.5, "subprocess")],
            **pace,
        ),
        Benchmark(
            "wasm-js",
            "console.log(1) on QuickJS",
            {
                "node -e": partial(uncontained, ["node", "-e", "console.log(1)"], b"1\n"),
                "hutch": partial(script, "console.log(1)", "node"),
            },
            [Target(0.5, "node -e")],
            **pace,
        ),
        Benchmark(
            "wasm-memory",
            f"memory for each of {crowd} instances that run at once",
            {
                "hutch": partial(memory_each, "wasm", crowd),
                "CPython": partial(memory_each, "python", crowd),
                "QuickJS": partial(memory_each, "node", crowd),
            },
            [Target(10, strictly=True)],
            rounds=1,
            warm_ups=0,
            unit="MiB",
            note="hutch is a WASI command. Each figure is the proportional set size of all of "
            "hutch's processes but the caller, divided by the instances: so it has their workers.",
        ),
        Benchmark(
            "wasm-plugin-memory",
            f"memory for each of {crowd} Extism calls that run at once",
            {"hutch": partial(plugin_memory_each, crowd)},
            [Target(10, strictly=True)],
            rounds=1,
            warm_ups=0,
            unit="MiB",
        ),
    ]


def _module(text):
    peers.require_backend("wasm")
    os.environ["HUTCH_HOME"] = _HOME
    import wasmtime

    return bytes(wasmtime.wat2wasm(text))


def uncontained(argv, expected):
    if not shutil.which(argv[0]):
        raise Missing(f"{argv[0]} is not installed")
    yield lambda: timed(lambda: peers.output_of(argv), expected)


def command():
    Path("tool.wasm").write_bytes(_module(_COMMAND))
    yield lambda: timed(lambda: hutch.run_file("tool.wasm").stdout, "1\n")


def plugin():
    loaded = hutch.Plugin(_module(_PLUGIN))
    yield lambda: timed(lambda: loaded.call("one").stdout, "1")


def script(code, language):
    _module("(module)")
    yield lambda: timed(lambda: hutch.run(code, language, backend="wasm").stdout, "1\n")


def _helpers_mebibytes():
    import psutil

    helpers = psutil.Process().children(recursive=True)
    return sum(each.memory_full_info().pss for each in helpers) / 2**20


def memory_each(language, count):
    module = _module(_COMMAND)
    code = _WAITING.get(language, module)

    def sample():
        running, (held, release) = threading.Semaphore(0), os.pipe()
        with open(held, "rb", buffering=0) as stdin, ThreadPoolExecutor(count) as threads:
            options = {"backend": "wasm", "stdin": stdin, "on_stdout": lambda _: running.release()}
            runs = [threads.submit(hutch.run, code, language, **options) for _ in range(count)]
            try:
                verify(all(running.acquire(timeout=120) for _ in runs), True)
                return _helpers_mebibytes() / count
            finally:
                os.close(release)

    hutch.run(code, language, backend="wasm").check()
    yield sample


def plugin_memory_each(count):
    """A plugin cannot wait, so this one spins until it is cancelled."""
    spinning = hutch.Plugin(
        _module(_PLUGIN.replace("(i32.const 0)))", "(loop (br 0)) unreachable))"))
    )

    def sample():
        import psutil

        cancel = threading.Event()
        with ThreadPoolExecutor(count) as threads:
            calls = [threads.submit(spinning.call, "one", cancel=cancel) for _ in range(count)]
            try:
                while not (ended := [call.result() for call in calls if call.done()]):
                    helpers = psutil.Process().children(recursive=True)
                    if sum(each.cpu_times().user > 0.5 for each in helpers) >= count:
                        return _helpers_mebibytes() / count
                    cancel.wait(0.1)
                raise RuntimeError(f"a call ended early: {ended[0]}")
            finally:
                cancel.set()

    spinning.call("one", timeout=0.1)
    yield sample
