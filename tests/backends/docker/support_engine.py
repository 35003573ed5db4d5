"""Other engines than the one here: a proxy in front of it that behaves as they do."""

import contextlib
import http.client
import io
import json
import posixpath
import socket
import socketserver
import tarfile
import threading

from support_docker import docker

from hutch._backends.docker import endpoint


def like_docker_29_7(member):
    """Whether moby/go-archive 0.3 unpacks an entry: it skips one for the destination itself."""
    return posixpath.normpath(member.name.lstrip("/")) != "."


@contextlib.contextmanager
def other_engine(path, *, info=None, unpacks=lambda member: True):
    """Serve at `path`. `info` changes what it says of itself, and `unpacks` filters uploads."""
    described = json.loads(docker("info", "--format", "{{json .}}")) | (info or {})

    class Request(socketserver.StreamRequestHandler):
        """hutch sends one on each connection."""

        def handle(self):
            line = self.rfile.readline()
            if not line:
                return
            method, target, _ = line.split()
            headers = http.client.parse_headers(self.rfile)
            if target.endswith(b"/info"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(described).encode())
                return
            body = b""
            if method == b"PUT":
                body = _filtered(self.rfile.read(int(headers["Content-Length"])), unpacks)
                headers.replace_header("Content-Length", str(len(body)))
            fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            with socket.socket(socket.AF_UNIX) as engine:
                engine.connect(endpoint.find(None).path)
                engine.sendall(line + f"{fields}\r\n".encode() + body)
                inward = threading.Thread(target=_copy, args=(self.rfile.read1, engine))
                inward.start()
                _copy(engine.recv, self.connection)
                inward.join()

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True

    with Server(str(path), Request) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield path
        finally:
            server.shutdown()


def _filtered(archive, unpacks):
    kept = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as source,
        tarfile.open(fileobj=kept, mode="w") as target,
    ):
        for member in filter(unpacks, source):
            target.addfile(member, source.extractfile(member) if member.isfile() else None)
    return kept.getvalue()


def _copy(read, target):
    with contextlib.suppress(OSError):
        while data := read(2**16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
