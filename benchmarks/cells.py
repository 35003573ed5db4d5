"""Cells in an interpreter on the native backend, beside ipykernel through jupyter_client."""

import contextlib
import os
import time

import peers
from harness import Benchmark, Missing, Target, timed, verify

import hutch

_CELL, _VALUE = "6 * 7", "42"
_PATIENCE = 60


def benchmarks(quick):
    return [
        Benchmark(
            "cell",
            "a trivial cell and its value, back to back",
            {"ipykernel": jupyter_cell, "hutch": hutch_cell},
            [Target(1 / 5, "ipykernel")],
            rounds=2 if quick else 5,
            calls=10 if quick else 100,
            warm_ups=20,
            note="ipykernel has no sandbox, and talks over Unix sockets.",
        ),
        Benchmark(
            "first-cell",
            "from nothing to the first cell's value",
            {"ipykernel": jupyter_first_cell, "hutch": hutch_first_cell},
            [Target(1 / 20, "ipykernel")],
            rounds=2 if quick else 9,
            gap=0.1,
            note="hutch opens a new sandbox each time. Neither is timed while it closes.",
        ),
    ]


@contextlib.contextmanager
def _hutch():
    with hutch.Sandbox(backend="native") as box:
        python = box.interpreter()
        yield lambda: python.run(_CELL).value


@contextlib.contextmanager
def _jupyter():
    try:
        import ipykernel  # noqa: F401
        from jupyter_client import KernelManager
    except ImportError:
        raise Missing("ipykernel and jupyter_client are not installed") from None

    def run():
        messages = []
        client.execute_interactive(_CELL, output_hook=messages.append, timeout=_PATIENCE)
        (result,) = (each for each in messages if each["msg_type"] == "execute_result")
        return result["content"]["data"]["text/plain"]

    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    manager = KernelManager(transport="ipc", ip=os.path.abspath("kernel"))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(_PATIENCE)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _first_cell(session):
    start = time.perf_counter()
    with session() as run:
        value = run()
        elapsed = time.perf_counter() - start
    verify(value, _VALUE)
    return elapsed * 1000


def hutch_cell():
    peers.require_backend("native")
    with _hutch() as run:
        yield lambda: timed(run, _VALUE)


def jupyter_cell():
    with _jupyter() as run:
        yield lambda: timed(run, _VALUE)


def hutch_first_cell():
    peers.require_backend("native")
    yield lambda: _first_cell(_hutch)


def jupyter_first_cell():
    yield lambda: _first_cell(_jupyter)
