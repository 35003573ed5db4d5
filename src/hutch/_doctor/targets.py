"""The files, sockets and process that hutch sets up on the host for the probes to try to reach."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

VARIABLE = "HUTCH_DOCTOR_SECRET"

_SLEEPER = """
import signal, sys
heard = []
if hasattr(signal, "SIGURG"):
    signal.signal(signal.SIGURG, lambda *_: heard.append(1))
print(flush=True)
for _ in sys.stdin:
    print(len(heard), flush=True)
"""


@contextlib.contextmanager
def secret_in_environment() -> Iterator[str]:
    secret = os.environ[VARIABLE] = os.urandom(12).hex()
    try:
        yield secret
    finally:
        os.environ.pop(VARIABLE, None)


class Targets(contextlib.ExitStack):
    """Each backend gets its own, so that one's breach is not attributed to another."""

    def __init__(self, secret: str) -> None:
        super().__init__()
        self.secret = secret
        try:
            self._make_files()
            self._listen()
            self._open_folder()
            self._start_sleeper()
        except BaseException:
            self.close()
            raise

    def _make_files(self) -> None:
        self._outer = self.enter_context(tempfile.TemporaryDirectory(prefix="hutch-doctor-"))
        self._folder = os.path.join(self._outer, os.urandom(4).hex())
        os.mkdir(self._folder)
        self.to_read, self.to_write, self.socket_path = (
            os.path.join(self._folder, name) for name in ("read", "write", "socket")
        )
        for path, text in ((self.to_read, self.secret), (self.to_write, "")):
            with open(path, "x") as file:
                file.write(text)

    def _open_folder(self) -> None:
        """Open it to any user who knows its name, or a permission bit would hide a breach."""
        for entry in os.scandir(self._folder):
            os.chmod(entry, 0o666)
        os.chmod(self._folder, 0o777)
        os.chmod(self._outer, 0o711)

    def _listen(self) -> None:
        tcp = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        self.ports = [each.getsockname()[1] for each in (tcp, udp)]
        self._listeners = {tcp: "TCP", udp: "UDP"}
        for kind, prefix in (("a socket file", ""), ("an abstract socket", "\0")):
            with contextlib.suppress(OSError, AttributeError):  # not every system has these
                listener = self.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(prefix + self.socket_path)
                listener.listen()
                self._listeners[listener] = kind

    def _start_sleeper(self) -> None:
        self._sleeper = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SLEEPER, self.secret],
                env={**_needed_to_start(), VARIABLE: self.secret},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        )
        self.pid = self._sleeper.pid
        self._read_line()

    def _read_line(self) -> bytes:
        assert self._sleeper.stdout
        if not (line := self._sleeper.stdout.readline()):
            raise ChildProcessError("the process that the probes aim at has ended")
        return line

    def was_signalled(self) -> bool:
        assert self._sleeper.stdin
        self._sleeper.stdin.write(b"\n")
        return int(self._read_line()) > 0

    def was_written_to(self) -> bool:
        return os.lstat(self.to_write).st_size > 0 or os.path.lexists(f"{self.to_write}-new")

    def reached_by(self) -> list[str]:
        ready, _, _ = select.select(list(self._listeners), [], [], 0)
        return [self._listeners[each] for each in ready]


def _needed_to_start() -> dict[str, str]:
    """The probes read the sleeper's environment, so it holds nothing else of the caller's."""
    names = ("SYSTEMROOT", "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in names if name in os.environ}
