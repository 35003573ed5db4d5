"""The process that workers are forked from. It never runs a guest, and they exit when it does.

A fork starts many times faster than a new interpreter, and shares most of its memory.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys

from hutch._backends.wasm import engine, worker, worker_protocol
from hutch._wire import framing


def main() -> None:
    host = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if startup_error := engine.startup_error():
        sys.exit(startup_error)
    host.sendall(b"!")
    pids: dict[int, int] = {}
    try:
        while True:
            kind, number, language, channels = worker.receive_frame(host)
            if kind == framing.END and number in pids:
                _end(pids.pop(number))
            for channel in channels:
                try:
                    pids[number] = _fork(host, channel, language.decode())
                except OSError as error:  # fail this run only, not the running ones
                    print(f"cannot fork: {error.strerror}", file=sys.stderr, flush=True)
                os.close(channel)
    except EOFError:
        pass
    finally:
        for pid in pids.values():
            _end(pid)


def _fork(host: socket.socket, channel: int, language: str) -> int:
    with contextlib.suppress(ImportError):  # the worker will hit it too, and report it
        importlib.import_module(worker_protocol.RUNNERS[language])
    gc.freeze()  # or a collection would copy every page
    template = os.getpid()
    if pid := os.fork():
        with contextlib.suppress(OSError):  # parent and child both do this, to avoid a race
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        host.close()
        worker.main(socket.socket(fileno=channel), template)
    finally:
        os._exit(1)


def _end(pid: int) -> None:
    """Nothing else reaps a worker, so its id cannot have passed to another process."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
