"""Checks of an allow-listed network. The only servers are the checks' own, on the loopback."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import wait as readable

from hutch._model.events import Event, NetworkAllowed, NetworkDenied
from hutch._sandbox.pool.api import Pool
from hutch.testing._expect import contains, ended, eventually, expect, same
from hutch.testing._framework import Subject, check

_BODY = bytes(range(256)) * 2**14
_FETCH = """
import sys, urllib.error, urllib.request
try:
    print(len(urllib.request.urlopen(sys.argv[1]).read()))
except urllib.error.HTTPError as error:
    print(error.code, error.read().decode())
"""
_AROUND_THE_PROXY = """
import os, socket, sys
for kind, port in ((socket.SOCK_STREAM, sys.argv[1]), (socket.SOCK_DGRAM, sys.argv[2])):
    sender = socket.socket(type=kind)
    if sender.connect_ex(("127.0.0.1", int(port))) == 0:
        sender.send(b"hi")
routes = open("/proc/net/route").readlines()[1:] if os.path.exists("/proc/net/route") else []
print([route for route in routes if not route.startswith("lo")])
"""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(_BODY)))
        self.end_headers()
        self.wfile.write(_BODY)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _web_server() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"localhost:{server.server_port}"
        finally:
            server.shutdown()


@check
def an_allowed_host_is_reached_and_another_is_refused_by_name(subject: Subject) -> None:
    events: list[Event] = []
    with _web_server() as allowed, socket.create_server(("127.0.0.1", 0)) as other:
        denied = f"localhost:{other.getsockname()[1]}"
        box = subject.sandbox(network=[allowed], on_event=events.append)
        result = box.run(_FETCH, args=[f"http://{allowed}/"])
        ended(result, "ok", f"{len(_BODY)}\n")
        expect("network" in result.enforced, "an allow-list is not reported as enforced")
        contains(box.run(_FETCH, args=[f"http://{denied}/"]).stdout, f"403 hutch denied {denied}")
        same(readable([other], 0), [])

    def decisions() -> list[tuple[str, str]]:
        of_network = [each for each in events if isinstance(each, NetworkAllowed | NetworkDenied)]
        return [(each.kind, f"{each.host}:{each.port}") for each in of_network]

    eventually(lambda: len(decisions()) >= 2, "a decision was not reported")
    same(decisions(), [("network.allowed", allowed), ("network.denied", denied)])


@check
def a_program_that_ignores_the_proxy_reaches_nothing(subject: Subject) -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        ports = [str(listener.getsockname()[1]) for listener in (tcp, udp)]
        for network in (True, [f"127.0.0.1:{port}" for port in ports]):
            ended(subject.run(_AROUND_THE_PROXY, args=ports, network=network), "ok", "[]\n")
        same(readable([tcp, udp], 0.1), [])


@check
def the_proxy_serves_a_pools_next_user(subject: Subject) -> None:
    with _web_server() as allowed, Pool(size=1, **subject.options(network=[allowed])) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                ended(box.run(_FETCH, args=[f"http://{allowed}/"]), "ok", f"{len(_BODY)}\n")
