"""Connections on the sandbox's loopback, carried to and from the host.

Each exchange here first sends `PortOpen`, which says that it is ready.
"""

from __future__ import annotations

import errno
import os

from hutch._c_modules import _socket
from hutch._guest.server.channel import Exchange
from hutch._guest.server.pipes import PipeWriter
from hutch._os import libc
from hutch._wire import fd_passing, framing
from hutch._wire.sandbox_layout import NETWORK_NAMESPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.server.channel import Channel
    from hutch._wire.requests import Accept, Connect, Listen, StopReading

# Both, since a server that binds "localhost" may get either.
_LOOPBACKS = ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1"))
_BACKLOG = 1024

_accept = libc.function("accept", 3)  # which the C module's sockets have only in private


def _check_loopback(host_netns: str | None) -> None:
    try:
        if host_netns is None or host_netns != os.readlink(NETWORK_NAMESPACE):
            return
    except OSError:
        pass
    raise OSError(framing.NO_LOOPBACK, "The loopback is the host's")


class ListenExchange(Exchange):
    """Holds a port until abandoned. The host is passed the socket, or sends "accept" requests."""

    def __init__(self, channel: Channel, number: int, request: Listen) -> None:
        fd_sockets = channel.take_descriptors(request["fds"])
        try:
            _check_loopback(request["host_netns"])
            self.socket = _socket.socket()
            self.socket.bind((_LOOPBACKS[0][1], 0))
            self.socket.listen(_BACKLOG)
            self.socket.setblocking(False)
            for fd in fd_sockets:
                fd_passing.send_fd(fd, self.socket.fileno())
        finally:
            for fd in fd_sockets:
                os.close(fd)
        super().__init__(channel, number)
        self.send_entry({"port": self.socket.getsockname()[1]})

    def abandon(self) -> None:
        self.loop.on_readable(self.socket.fileno(), None)
        self.socket.close()


class _Stream(Exchange):
    """DATA both ways, and END for each direction by itself. It replies once both have ended."""

    def __init__(self, channel: Channel, number: int) -> None:
        super().__init__(channel, number)
        self._socket: _socket.socket | None = None
        self._writer: _SocketWriter | None = None
        self._reading = False

    def receive(self, kind: int, payload: bytes) -> None:
        assert self._writer
        if kind == framing.END:
            self._writer.finish()
        else:
            self._writer.write(payload)

    def on_notification(self, message: StopReading) -> None:
        if message["do"] != "let_go":
            raise framing.unknown("notification", message["do"])
        self._stop_reading()

    def resume(self) -> None:
        if self._socket and self._reading:
            self.loop.on_readable(self._socket.fileno(), self._read if self.window > 0 else None)

    def abandon(self) -> None:
        if sock := self._socket:
            self.loop.on_readable(sock.fileno(), None)
            self.loop.on_writable(sock.fileno(), None)
            sock.close()
        self._socket = None

    def _relay(self, sock: _socket.socket) -> None:
        self._socket, self._reading = sock, True
        self._writer = _SocketWriter(sock, self)
        sock.setblocking(False)
        sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.send_entry({"port": sock.getsockname()[1]})
        self.resume()

    def _read(self) -> None:
        assert self._socket
        try:
            data = self._socket.recv(framing.CHUNK)
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(error)
            return
        self.send(framing.DATA if data else framing.END, data)
        if data:
            self.resume()
        else:
            self._stop_reading()

    def _stop_reading(self) -> None:
        if self._socket:
            self._reading = False
            self.loop.on_readable(self._socket.fileno(), None)
            self.end_if_done()

    def end_if_done(self) -> None:
        if not self._reading and self._writer and self._writer.fd is None:
            self.abandon()
            self.reply()


class _SocketWriter(PipeWriter):
    """Closes only its own direction."""

    def __init__(self, sock: _socket.socket, stream: _Stream) -> None:
        super().__init__(stream.loop, sock.fileno(), stream.used)
        self._socket = sock
        self._stream = stream

    def close(self) -> None:
        if self.fd is not None:
            self._loop.on_writable(self.fd, None)
            self.fd = None
            try:
                self._socket.shutdown(_socket.SHUT_WR)
            except OSError:
                pass  # the other end has gone, as reading will find
            self._stream.end_if_done()


class AcceptExchange(_Stream):
    """The next connection that the code makes to a `ListenExchange`."""

    def __init__(self, channel: Channel, number: int, request: Accept) -> None:
        listening = channel.exchanges.get(request["listener"])
        if not isinstance(listening, ListenExchange):
            raise OSError(errno.EBADF, "The port is closed")
        super().__init__(channel, number)
        self._listener = listening.socket
        self.loop.on_readable(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            fd = _accept(self._listener.fileno(), 0, 0)
            os.set_inheritable(fd, False)
            self.loop.on_readable(self._listener.fileno(), None)
            self._relay(_socket.socket(fileno=fd))
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            self.fail(error)

    def abandon(self) -> None:
        if not self._writer:
            self.loop.on_readable(self._listener.fileno(), None)
        super().abandon()


class ConnectExchange(_Stream):
    """A connection to a port on which the code listens."""

    def __init__(self, channel: Channel, number: int, request: Connect) -> None:
        _check_loopback(request["host_netns"])
        super().__init__(channel, number)
        self._port = request["port"]
        self._untried = list(_LOOPBACKS)
        self._first_error = 0
        self._try_next(0)

    def _try_next(self, last_error: int) -> None:
        self.abandon()
        self._first_error = self._first_error or last_error
        if not self._untried:
            self.fail(OSError(self._first_error, os.strerror(self._first_error)))
            return
        family, address = self._untried.pop(0)
        try:
            self._socket = sock = _socket.socket(family)
            sock.setblocking(False)
            sock.connect((address, self._port))
        except BlockingIOError:
            pass
        except OSError as error:
            self._try_next(error.errno or errno.EIO)
            return
        self.loop.on_writable(sock.fileno(), self._on_connected)

    def _on_connected(self) -> None:
        sock = self._socket
        assert sock
        self.loop.on_writable(sock.fileno(), None)
        try:
            if number := sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR):
                self._try_next(number)
            elif sock.getsockname() == sock.getpeername():  # TCP lets a socket connect to itself
                self._try_next(errno.ECONNREFUSED)
            else:
                self._relay(sock)
        except OSError as error:
            self.fail(error)
