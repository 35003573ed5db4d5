"""A microVM beside its bare kernel, and what a sandbox costs on each backend.

The VM boots from `hutch image build vm`, and HUTCH_VM_ACCEL=tcg keeps it to emulation.
"""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
import probes
from docker_runs import _IMAGE, _require_image
from harness import Benchmark, Target, timed, verify
from probes import MIB

import hutch
from hutch._backends.microvm import build, cpio, image, machine
from hutch._model.operations import Spec

_BACKENDS = (
    *("native", "landlock", "bubblewrap", "firejail", "host"),
    *("docker", "gvisor", "wasm", "microvm"),
)
_HOME = os.environ.get("HUTCH_HOME", "")
_SETTLE = 0.3
_LABEL = "benchmark"


def benchmarks(quick):
    os.environ["HUTCH_VM_IMAGE"] = str(image.folder())  # each contender has a HUTCH_HOME of its own
    accelerator = "KVM" if hutch.MicroVM()._uses_kvm() else "software emulation"
    boxes = 1 if quick else 3
    return [
        Benchmark(
            "vm-cold",
            "a cold microVM, to the end of its first command",
            {"bare kernel": bare_kernel, "hutch": cold_vm},
            [Target(2, "bare kernel")],
            rounds=1 if quick else 5,
            warm_ups=0 if quick else 1,
            note=f"With {accelerator}. The bare kernel has the same QEMU options, kernel arguments "
            "and memory, but no device or module, and runs a static `true` from its initramfs.",
        ),
        Benchmark(
            "backend-start",
            "print(1) in a fresh sandbox, on each backend",
            {"subprocess": plain_start} | {name: partial(start, name) for name in _BACKENDS},
            [],
            rounds=1 if quick else 5,
            gap=_SETTLE,
            note=f"microvm uses {accelerator}.",
            subject="native",
        ),
        Benchmark(
            "backend-memory",
            "one more sandbox with a Python program waiting in it, on each backend",
            {name: partial(memory, name, boxes) for name in _BACKENDS},
            [],
            rounds=1,
            warm_ups=0,
            unit="MiB each",
            note="Proportional set size of all its processes, a container's shim included. "
            "The host kernel's own memory and the Docker engine's are not counted.",
            subject="native",
        ),
    ]


def bare_kernel():
    peers.require_backend("microvm")
    stored = image.load()
    program = build.find_busybox(Path.cwd(), print)  # which is `true` when it is called so
    Path("initramfs").write_bytes(cpio.archive({"true": program}))
    same = machine.QemuMachine.of(Spec(hutch.Policy()), kvm=hutch.MicroVM()._uses_kvm())
    command = same.command(str(stored.kernel), "initramfs", init="/true")
    # When its first process ends, the kernel says with what, and stops.
    yield lambda: timed(lambda: b"exitcode=0x00000000" in peers.output_of(command), True)


def cold_vm():
    peers.require_backend("microvm")

    def sample():
        with contextlib.closing(hutch.Sandbox(backend="microvm")) as box:
            return timed(lambda: box.exec(["true"]).status, "ok")

    yield sample


def _options(name):
    if name == "wasm":  # the caller's own keeps CPython, which takes half a minute to build
        os.environ["HUTCH_HOME"] = _HOME
    peers.require_backend(name)
    if name not in ("docker", "gvisor"):
        return {"backend": name}
    _require_image()
    runtime = "runsc" if name == "gvisor" else None
    labels = {_LABEL: str(os.getpid())}
    return {"backend": hutch.Docker(pull="never", image=_IMAGE, runtime=runtime, labels=labels)}


def plain_start():
    run = peers.with_subprocess()
    yield lambda: timed(lambda: run("print(1)"), b"1\n")


def start(name):
    options = _options(name)

    def sample():
        elapsed = timed(lambda: hutch.run("print(1)", **options).stdout, "1\n")
        probes.await_teardown()  # or it would slow the next contender
        return elapsed

    yield sample


def memory(name, count):
    options = _options(name)

    def sample():
        with contextlib.ExitStack() as stack:
            _add_waiting(stack, options)  # the first pays for what they all share
            before = _footprint()
            for _ in range(count):
                _add_waiting(stack, options)
            return (_footprint() - before) / count / MIB

    yield sample


def _add_waiting(stack, options):
    """By `run` in a thread, which is all that every backend has."""
    box = stack.enter_context(hutch.Sandbox(**options))
    started, stop = threading.Event(), threading.Event()
    code = "import time; print(1, flush=True); time.sleep(600)"
    waiting = stack.enter_context(ThreadPoolExecutor(1)).submit(
        box.run, code, timeout=600, cancel=stop, on_stdout=lambda _: started.set()
    )
    stack.callback(lambda: stop.set() or verify(waiting.result().status, "cancelled"))
    verify(started.wait(60), True)


def _footprint():
    time.sleep(2 * _SETTLE)  # for what hutch prepares ahead
    return probes.proportional_size({*probes.family(), *_containers()})


def _containers():
    """The processes of hutch's containers, which are the engine's descendants."""
    found = []
    with contextlib.suppress(FileNotFoundError, RuntimeError):  # there may be no engine
        ids = peers.output_of(
            ["docker", "ps", "-q", "--filter", f"label={_LABEL}={os.getpid()}"]
        ).split()
        for first in peers.output_of(["docker", "inspect", "-f", "{{.State.Pid}}", *ids]).split():
            shim = Path(f"/proc/{int(first)}/stat").read_text().rpartition(")")[2].split()[1]
            found += probes.family(int(shim))
    return found
