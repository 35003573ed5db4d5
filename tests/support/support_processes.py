"""Holding up one of hutch's own processes, as a starved machine would."""

import contextlib

import psutil

from hutch.testing._expect import eventually


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED, "it did not stop")
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
