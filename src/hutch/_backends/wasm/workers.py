"""The host's side of the workers: starting them, talking to them, and keeping idle ones warm."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import get_args

from hutch._backends.wasm import worker_protocol
from hutch._client import replies
from hutch._runtime import event_loop
from hutch._runtime.package_files import PACKAGE_PARENT
from hutch._runtime.process_state import Descriptor, PerProcess, closed_on_fork
from hutch._wire import framing
from hutch._wire.replies import Unchecked

_MAX_READ = 2**16
_MOST_IDLE = 32
_ALWAYS_KEPT = 2
_IDLE_TIME = 60
_TEMPLATE_TIMEOUT = 60  # for the template, to start or to end a worker
_WARM_UP_TIME = 0.004
_PASSED_ON = ("HOME", "XDG_DATA_HOME", "LD_LIBRARY_PATH")
_BOOT = (
    "import sys; sys.path += sys.argv[2:]; sys.path.insert(0, sys.argv[1]); import hutch; "
    "del sys.path[0]; from hutch._backends.wasm.worker_template import main; main()"
)

_numbers = itertools.count()
_idle = PerProcess(list["Worker"])
_templates = PerProcess(dict[str | None, "_Template"])
"""By HUTCH_HOME."""


class _Template:
    """It ends every worker and exits when its socket closes, as it does when the caller dies."""

    def __init__(self, home: str | None) -> None:
        self._stderr_tail = b""
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        ours, theirs = socket.socketpair()
        self._socket = closed_on_fork(ours)
        readable, writable = os.pipe()
        self._stderr = Descriptor(readable)
        try:
            self._process = _spawn(theirs, writable, home)
        except OSError:
            ours.close()
            self._stderr.close()
            raise
        finally:
            theirs.close()
            os.close(writable)
        ours.setblocking(False)
        os.set_blocking(readable, False)
        event_loop.loop().add_reader(readable, self.stderr_tail)
        event_loop.loop().add_reader(ours, self._on_readable)
        self.startup_error: asyncio.Future[str | None] = event_loop.loop().create_future()
        """Why it failed to start, or None."""

    def is_running(self) -> bool:
        return self._socket.fileno() >= 0 and self._process.poll() is None

    def fork(self, number: int, language: str, channel: socket.socket) -> None:
        """`channel` is closed once it is sent, or cannot be."""
        self._unsent.append((framing.frame(framing.REQUEST, number, language.encode()), channel))
        self._flush()

    def end(self, number: int) -> None:
        self._unsent.append((framing.frame(framing.END, number, b""), None))
        self._flush()

    def kill_unresponsive(self) -> None:
        if self.is_running():
            event_loop.log.warning("hutch's helper process does not answer, and is replaced")
            self._process.kill()

    def _flush(self) -> None:
        while self._unsent:
            request, channel = self._unsent[0]
            try:
                if channel:
                    socket.send_fds(self._socket, [request], [channel.fileno()])
                else:
                    self._socket.send(request)
            except BlockingIOError:
                event_loop.loop().add_writer(self._socket, self._on_writable)
                return
            except OSError:
                pass  # a worker exits by itself once its template has gone
            self._unsent.popleft()
            if channel:
                channel.close()

    def _on_writable(self) -> None:
        event_loop.loop().remove_writer(self._socket)
        self._flush()

    def stderr_tail(self) -> str:
        """The tail of its stderr, which its workers share."""
        with contextlib.suppress(OSError):
            if data := os.read(self._stderr.fileno(), _MAX_READ):
                self._stderr_tail = (self._stderr_tail + data)[-_MAX_READ:]
            else:
                event_loop.loop().remove_reader(self._stderr.fileno())
                self._stderr.close()
        return self._stderr_tail.decode(errors="replace").strip()

    def _on_readable(self) -> None:
        """It sends one byte, once it has checked that wasmtime can run."""
        with contextlib.suppress(OSError):
            if self._socket.recv(1):
                event_loop.settle(self.startup_error, None)
                return
        self._retire()

    def _retire(self) -> None:
        event_loop.loop().remove_reader(self._socket)
        event_loop.loop().remove_writer(self._socket)
        self._socket.close()
        self._flush()
        for worker in [each for each in _idle.value if each.template is self]:
            worker.kill()
        event_loop.background(self._reap())

    async def _reap(self) -> None:
        failed = await event_loop.in_thread(self._process.wait) > 0
        event_loop.settle(
            self.startup_error, self.stderr_tail().rpartition("\n")[2] if failed else None
        )


def _spawn(channel: socket.socket, stderr: int, home: str | None) -> "subprocess.Popen[bytes]":
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    env |= {"HUTCH_HOME": home} if home else {}
    found_in = [PACKAGE_PARENT, *filter(os.path.isabs, sys.path)]
    return subprocess.Popen(
        [sys.executable, "-I", "-X", "utf8", "-c", _BOOT, *found_in],
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        cwd="/",
        env=env,
        start_new_session=True,
    )


class Worker:
    def __init__(self, template: _Template, language: str) -> None:
        self.template = template
        self.language = language
        """All its guests use this language."""
        self.pid: int | None = None
        """Set when its `hello` message arrives."""
        self.listener: Callable[[worker_protocol.RunMessage | None], None] | None = None
        """Called with each message, and with None once the process has exited."""
        self._number = next(_numbers) % 2**32
        self._loop = asyncio.get_running_loop()
        self._decoder = framing.Decoder(_MAX_READ)
        self._expiry: asyncio.TimerHandle | None = None
        self._sending: asyncio.Task[None] | None = None
        self._killed = False
        self._idle_since = 0.0
        ours, theirs = map(closed_on_fork, socket.socketpair())
        self._socket = ours
        template.fork(self._number, language, theirs)
        self._overdue = self._loop.call_later(_TEMPLATE_TIMEOUT, template.kill_unresponsive)
        ours.setblocking(False)
        self._loop.add_reader(ours, self._on_readable)

    def submit(
        self, request: worker_protocol.WorkerRequest, descriptors: list[int], source: bytes | None
    ) -> None:
        data = framing.frame(framing.REQUEST, 0, framing.encode(request._asdict()))
        if source is not None:
            data += framing.frame(framing.DATA, 0, source)
        try:
            sent = socket.send_fds(self._socket, [data], descriptors)  # its buffer is empty
        except OSError:
            self.kill()
        else:
            self.send(data[sent:])

    def send(self, data: bytes) -> None:
        if data:  # if that fails, the listener is told that the worker died
            self._sending = event_loop.background(self._loop.sock_sendall(self._socket, data))

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._leave_idle()
            self.template.end(self._number)
            self._overdue.cancel()
            self._overdue = self._loop.call_later(
                _TEMPLATE_TIMEOUT, self.template.kill_unresponsive
            )
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def set_idle(self) -> None:
        """Keep it for the next guest."""
        self.listener = None
        if not self.template.is_running():
            self.kill()
            return
        self._idle_since = self._loop.time()
        _idle.value.append(self)
        self._expiry = self._loop.call_later(_IDLE_TIME, self._expire)
        if len(_idle.value) > _MOST_IDLE:
            _idle.value[0].kill()

    def is_warming_up(self) -> bool:
        """Whether it has only just finished a guest, and may be preparing its next instance."""
        return self._loop.time() < self._idle_since + _WARM_UP_TIME

    def _leave_idle(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
            _idle.value.remove(self)

    def _expire(self) -> None:
        if self not in _idle.value[-_ALWAYS_KEPT:]:
            self.kill()

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(_MAX_READ)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_gone()
            return
        try:
            for _, _, payload in [] if self._killed else self._decoder.feed(data):
                if self._killed:
                    break
                message = _checked(framing.decode(payload))
                if message["say"] == "hello":
                    self.pid = message["pid"]
                    self._overdue.cancel()
                elif self.listener:
                    self.listener(message)
        except framing.ProtocolError:
            self.kill()

    def _on_gone(self) -> None:
        self.kill()  # to have it reaped
        self._overdue.cancel()
        self._loop.remove_reader(self._socket)
        if self._sending and self._sending.cancel():
            self._sending.add_done_callback(lambda _: self._socket.close())
        else:
            self._socket.close()
        if self.listener:
            self.listener(None)


def _checked(message: Unchecked) -> worker_protocol.WorkerMessage:
    """A worker runs hostile code, and so is trusted no more than a guest."""
    for kind in get_args(worker_protocol.WorkerMessage):
        if message.get("say") in get_args(kind.__annotations__["say"]):
            return replies.checked(kind, message)  # type: ignore[no-any-return]
    raise framing.ProtocolError("its worker sent an unknown message")


def current_template() -> _Template:
    """Raises `OSError`."""
    home = os.environ.get("HUTCH_HOME")
    home = os.path.abspath(os.path.expanduser(home)) if home else None
    template = _templates.value.get(home)
    if template is None or not template.is_running():
        template = _templates.value[home] = _Template(home)
    return template


def take(language: str) -> Worker:
    """The most recently used idle worker, or a new one. Raises `OSError`."""
    template = current_template()
    idle = [
        each
        for each in _idle.value[::-1]
        if each.template is template and each.language == language
    ]
    if language in worker_protocol.DOUBLE_BUFFERED and idle and idle[0].is_warming_up():
        del idle[0]
    for worker in idle:
        worker._on_readable()  # it may have died just now
        if not worker._killed:
            worker._leave_idle()
            return worker
    return Worker(template, language)
