"""Checks of reaching a server inside."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from hutch._model.errors import PolicyError
from hutch._runtime.sync_bridge import wait_for
from hutch._sandbox.lifecycle.core import Core
from hutch.testing._expect import WAIT_TIMEOUT, expect, raises, same
from hutch.testing._framework import Skipped, Subject, check

_PORT = 8000
# It answers only once its client has finished, so a half-close has to get through.
_REVERSER = f"""
import socketserver, time
class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])
time.sleep(0.1)
socketserver.ThreadingTCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer(("127.0.0.1", {_PORT}), Reverse).serve_forever()
"""


async def _needs_ports(core: Core) -> None:
    try:
        with raises(ConnectionRefusedError):
            async with core.use() as connection, connection.connect(_PORT) as sock:
                sock.close()
    except PolicyError as refusal:
        raise Skipped(str(refusal)) from None


def _ask(url: str, question: bytes) -> bytes:
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), WAIT_TIMEOUT) as sock:
        sock.sendall(question)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as answer:
            return answer.read()


@check
def an_exposed_port_carries_bytes_both_ways_until_the_sandbox_closes(subject: Subject) -> None:
    box = subject.sandbox()
    wait_for(_needs_ports(box._core))
    box.spawn(["python", "-c", _REVERSER])
    url = box.expose(_PORT)
    same(urlsplit(url).hostname, "127.0.0.1")
    questions = [os.urandom(size) for size in (3 * 2**20, *range(0, 8000, 1000))]
    with ThreadPoolExecutor(len(questions)) as threads:
        answers = list(threads.map(lambda question: _ask(url, question), questions))
    expect(answers == [question[::-1] for question in questions], "an answer was changed")
    box.close()
    with raises(ConnectionRefusedError):
        _ask(url, b"anyone?")
