"""Servers on the loopback, and a client that says exactly what a test wants said to the proxy."""

import contextlib
import functools
import json
import socket
import socketserver
import ssl
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import trustme

AUTHORITY = trustme.CA()
NAMES = ("localhost", "127.0.0.1", "api.test", "other.test")

# The start of a program inside.
PRELUDE = """
import http.client, os, socket, ssl, sys, urllib.error, urllib.request
PROXY = ("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2]))

def read_all(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))

def say(data):
    with socket.create_connection(PROXY) as sock:
        sock.sendall(data.encode("latin-1"))
        return read_all(sock).decode("latin-1")

def tunnel(target):
    sock = socket.create_connection(PROXY)
    sock.sendall(f"CONNECT {target} HTTP/1.1\\r\\nHost: {target}\\r\\n\\r\\n".encode())
    head = b""
    while not head.endswith(b"\\r\\n\\r\\n"):
        head += sock.recv(1) or sys.exit("closed")
    assert b" 200 " in head, head
    return sock

def get(url, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"
    except OSError as error:
        return str(error)
"""


def inside(box, code, *args):
    result = box.run(PRELUDE + code, args=list(map(str, args)))
    assert result.ok, result.stderr
    return result.stdout


class Handler(SimpleHTTPRequestHandler):
    """Serves `server.routes`, then files, and at /echo the request's headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append(self)
        if route := self.server.routes.get(self.path):
            route(self)
        elif self.path.startswith("/echo"):
            self.reply(json.dumps(dict(self.headers)).encode())
        else:
            super().do_GET()

    do_POST = do_GET

    def reply(self, body, **headers):
        self.send_response(200)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder, authority=None):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.routes, self.seen, self.connections = {}, [], 0
        self.port = self.server_port
        self.host = f"localhost:{self.port}"
        self.url = f"{'https' if authority else 'http'}://{self.host}"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(*NAMES).configure_cert(context)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass  # many a test breaks a connection off


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def tcp_server(serve):
    """Yields the port at which `serve` gets each socket."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda sock, *_: serve(sock), False)
    server.daemon_threads, server.request_queue_size = True, 512
    server.server_bind()
    server.server_activate()
    with running(server):
        yield server.server_address[1]


def publish_wheel(site):
    (site / "simple/demo").mkdir(parents=True)
    with zipfile.ZipFile(site / "simple/demo/demo-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo.py", "hello")
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("demo-1.dist-info/RECORD", "")


def client_hello(name):
    """OpenSSL's, without the header of its record."""
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()[5:]


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        head += byte
    return head.decode()


def relay(sock, port):
    def pour(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    with socket.create_connection(("127.0.0.1", port)) as onward:
        threading.Thread(target=pour, args=(sock, onward), daemon=True).start()
        pour(onward, sock)
