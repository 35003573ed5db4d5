"""A real `hutch serve`, in a process of its own, on a free port of loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

import hutch

TOKEN = "a-token+of/the=tests"
LIMITS = ("timeout", "cpus", "memory", "disk", "processes", "open-files", "max-output", "max-file")
NO_CEILING = [word for limit in LIMITS for word in (f"--{limit}", "unlimited")]
PATCHED_HUTCH = """
import importlib, hutch._cli
for path, value in {!r}.items():
    module, _, name = path.rpartition(".")
    module = importlib.import_module("hutch._server." + module)
    assert hasattr(module, name), path
    setattr(module, name, value)
hutch._cli.main()
"""


class Server:
    def __init__(self, process, log, token):
        self.process = process
        self._log = log
        found = wait_until(lambda: re.search(r"http://\S+", self.log()) or process.poll())
        assert process.poll() is None, self.log()
        self.url = found[0]
        self.port = int(self.url.rpartition(":")[2])
        self.remote = hutch.Remote(self.url, token=token)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=100, trust_env=False)

    def log(self):
        return self._log.read_text()

    def connect(self, data=b""):
        sock = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        sock.sendall(data)
        return sock

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.M)
        return float(found[1]) if found else 0


@contextmanager
def serving(*flags, token=None, env=None, constants=None):
    """`constants` replace those of hutch's modules, by their dotted names below `hutch._server`."""
    inherited = {name: value for name, value in os.environ.items() if name != "HUTCH_TOKEN"}
    env = inherited | ({"HUTCH_TOKEN": token} if token else {}) | (env or {})
    start = ("-c", PATCHED_HUTCH.format(constants)) if constants else ("-m", "hutch")
    command = [sys.executable, *start, "serve", "--port", "0", "--grace", "1", *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
        try:
            server = Server(process, log, token)
            with server.http:
                yield server
            assert "unexpected" not in server.log() and "Traceback" not in server.log(), (
                server.log()
            )
        finally:
            process.kill()
            process.wait()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def new_sleep():
    """A command that sleeps, and that can be told from every other on the machine."""
    return f"sleep 9{int.from_bytes(os.urandom(3)):08}"


def is_running(command):
    wanted = command.replace(" ", "\0").encode() + b"\0"
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes() == wanted:
                return True
        except OSError:
            continue
    return False
