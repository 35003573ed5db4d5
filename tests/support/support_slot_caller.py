"""A caller of hutch that notes which guest served each run. It is run by `support_slots.Caller`.

Each request is the source of a function and its arguments, and each reply a value or a traceback.
The functions find `backend`, `served` and the modules below among their globals.
"""

import asyncio  # noqa: F401
import os  # noqa: F401
import pickle
import sys
import threading  # noqa: F401
import traceback

import hutch  # noqa: F401
from hutch._client.connection import GuestConnection

backend = sys.argv[1]
served = []
"""The process id of each command's guest, in order."""


def _note_guests():
    start = GuestConnection.start

    def noting(self, command):
        with open(f"/proc/self/fdinfo/{self._launch._guest.fileno()}") as file:
            served.append(int(file.read().partition("\nPid:")[2].split()[0]))
        return start(self, command)

    GuestConnection.start = noting


def _serve():
    while sys.stdin.buffer.peek():
        source, name, args, options = pickle.load(sys.stdin.buffer)
        try:
            exec(source, globals())
            reply = globals()[name](*args, **options), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _note_guests()
    _serve()
