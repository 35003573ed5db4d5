"""A worker process: it runs one guest at a time, each in a fresh store.

The host sends a request: a length with the descriptors, that much JSON, and the source code unless
it is a module. The worker answers in lines of JSON, each with `say`:

    hello       once, when it is ready for requests
    need        it requests the module's bytes
    announce    a slow setup step begins
    refused     the program can never start; or `failed`, if that is hutch's fault
    started     compiling is over, and the code's limits apply
    ended       the result. With `last`, the worker then exits
"""

import contextlib
import importlib
import json
import os
import posixpath
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn

from hutch._backends.wasm import worker_protocol
from hutch._backends.wasm.engine import LARGEST_STACK
from hutch._backends.wasm.job import CANNOT_START, WasmJob, WasmOutcome
from hutch._backends.wasm.layout import FUNCTIONS, Layout
from hutch._backends.wasm.watchdog import Bounds, Watch, Watchdog, end_worker
from hutch._model.errors import HutchError, PolicyError
from hutch._model.result import Status
from hutch._os.disk_space import has_no_room, refused_by_file_system
from hutch._os.file_operations import OPERATIONS
from hutch._runtime import resource_errors
from hutch._wire.markers import HostCalls

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
_COMPILER_MEMORY = 2 * 2**30
_OWN_STACK = 8 * 2**20
_MAX_REUSE_MEMORY = 128 * 2**20  # a worker that has grown past this is not used again
_LONGEST_MESSAGE = 2000
_LARGEST_SETTINGS = 2**24


class WorkerProcess:
    def __init__(self, host: socket.socket, template: int) -> None:
        self._host = host
        self._send_lock = threading.Lock()
        self.watchdog = Watchdog(template, self._on_breach)

    def serve(self) -> None:
        self._send("hello", pid=os.getpid())
        while True:
            header, descriptors, *_ = socket.recv_fds(self._host, worker_protocol.LENGTH.size, 4)
            header += self._receive(worker_protocol.LENGTH.size - len(header))
            request = worker_protocol.WorkerRequest(
                *json.loads(self._receive(*worker_protocol.LENGTH.unpack(header)))
            )
            self._handle(request, dict(zip(request.streams, descriptors, strict=True)))
            for fd in descriptors:
                os.close(fd)

    def _handle(self, request: worker_protocol.WorkerRequest, streams: dict[str, int]) -> None:
        watch = self.watchdog.watch(Bounds(memory=_COMPILER_MEMORY))
        job = self._job(request, streams)
        with contextlib.ExitStack() as cleanup:
            try:
                if problem := _write_script(request, job):
                    job.print_error(problem)
                    self._report(WasmOutcome(CANNOT_START), watch, full=request.grew_over_limit)
                    return
                runner = importlib.import_module(worker_protocol.RUNNERS[request.language])
                run = cleanup.enter_context(runner.prepare(job))
            except (HutchError, ImportError, OSError) as error:
                self.watchdog.unwatch()
                kind = "refused" if isinstance(error, PolicyError) else "failed"
                self._send(kind, message=str(error)[:_LONGEST_MESSAGE])
                return
            bounds = Bounds(
                request.memory, request.cpu_time, request.disk, job.layout, request.disk_before
            )
            watch = self.watchdog.watch(
                bounds._replace(
                    timeout=request.timeout,
                    paused_time=lambda: min(job.calls.waited(), request.max_wait),
                )
            )
            self._send("started", cpu_time=time.process_time(), memory=watch.memory)
            outcome = run()
            if request.script and request.temporary:
                _remove_folder(job.layout, posixpath.dirname(request.script))
            self._report(outcome, watch)

    def _job(self, request: worker_protocol.WorkerRequest, streams: dict[str, int]) -> WasmJob:
        layout = Layout(request.top, request.workdir)

        @cache
        def source() -> bytes:
            if request.digest:
                self._send("need")
            return self._receive(request.size)

        if not request.digest:
            source()
        return WasmJob(
            argv=request.argv,
            env=request.env,
            cwd=request.cwd,
            source=source,
            digest=request.digest,
            memory=request.memory,
            cache_size=request.cache_size,
            layout=layout,
            stdin=streams.get("stdin", 0),
            stdout=streams["stdout"],
            stderr=streams["stderr"],
            side=streams.get("side"),
            functions=_functions(layout) if "side" in streams else None,
            calls=HostCalls(),
            announce=self._announce,
        )

    def _announce(self, message: str) -> None:
        self.watchdog.watch(Bounds())
        self._send("announce", message=message)

    def _report(self, outcome: WasmOutcome, watch: Watch, *, full: bool = False) -> None:
        evidence = [Status.MEMORY_LIMIT] if outcome.out_of_memory else []
        usage = self.watchdog.usage(watch)
        last = watch.memory + usage["peak_memory"] > _MAX_REUSE_MEMORY
        if outcome.peak_memory is not None:
            usage["peak_memory"] = outcome.peak_memory
        was_over = watch.bounds.disk_before > (watch.bounds.disk or 0)  # and nothing was refused
        if full or (self.watchdog.check_once_more(watch) and not was_over):
            evidence.append(Status.DISK_LIMIT)
        self.watchdog.unwatch()
        layout = watch.bounds.layout
        no_room = bool(outcome.exit_code and not evidence and layout and has_no_room(layout.top))
        ending = {"exit_code": outcome.exit_code, "evidence": evidence, "host_is_full": no_room}
        self._send("ended", last=last, also_met=[], **ending, **usage)

    def _on_breach(self, watch: Watch, why: Status) -> NoReturn:
        usage = self.watchdog.usage(watch)
        self._send(
            "ended",
            exit_code=worker_protocol.KILLED,
            evidence=[why],
            also_met=[],
            last=True,
            **usage,
        )
        end_worker()

    def _send(self, say: str, **details: object) -> None:
        with self._send_lock:
            self._host.sendall(f"{json.dumps({'say': say, **details})}\n".encode())

    def _receive(self, size: int) -> bytes:
        pieces = []
        while size:
            if not (piece := self._host.recv(size, socket.MSG_WAITALL)):
                end_worker()
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def _write_script(request: worker_protocol.WorkerRequest, job: WasmJob) -> str | None:
    """Write the script. Earlier code may have caused a failure here, so it is a result."""
    if request.grew_over_limit:
        return "hutch: the sandbox is over its disk limit; make room with files.remove()"
    doing = f"enter {request.cwd}"
    try:
        if request.cwd != request.workdir:
            job.layout.root((request.cwd,)).close()
        if request.script:
            doing = f"write {request.script}"
            with job.layout.find(request.script, make_parents=request.temporary) as place:
                fd = os.open(place.name, _CREATE, 0o644, dir_fd=place.folder)
            with open(fd, "wb") as file:
                file.write(job.source())
    except OSError as error:
        if refused_by_file_system(error):
            raise resource_errors.cannot("write the code", error) from None
        return f"hutch: cannot {doing}: {error.strerror}"
    return None


def _remove_folder(layout: Layout, folder: str) -> None:
    request = {"path": layout.on_host(folder), "recursive": True}
    with contextlib.suppress(OSError), layout.root() as root:
        list(OPERATIONS["remove"](root, request))


def _functions(layout: Layout) -> Any:
    """The host functions' settings, or None if the code has corrupted the file."""
    try:
        settings = json.loads(layout.read(FUNCTIONS, _LARGEST_SETTINGS))
        return {
            "functions": {str(name): str(text) for name, text in settings["functions"].items()},
            "max_size": int(settings["max_size"]),
            "at_once": int(settings["at_once"]),
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


@contextlib.contextmanager
def _kill_worker_after() -> Iterator[None]:
    """Kill the worker when the block ends: neither thread may outlive the other."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
    end_worker()


def main(host: socket.socket, template: int) -> None:
    with _kill_worker_after():
        worker = WorkerProcess(host, template)
        threading.stack_size(LARGEST_STACK + _OWN_STACK)
        threading.Thread(target=_kill_worker_after()(worker.serve)).start()
        worker.watchdog.poll_forever()
