"""Servers on loopback, npm packages to put on them, and the plugin that is built from Rust."""

import base64
import contextlib
import hashlib
import http.server
import io
import json
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from support_needs import is_required


class Site:
    """`pages` maps a path to its body, or to a function that answers a request."""

    def __init__(self, url):
        self.url = url
        self.pages = {}
        self.requests = []

    def publish(self, name, versions, integrity=None):
        """`versions` maps each version to its tarball. The last is the latest."""
        releases = {}
        for version, tarball in versions.items():
            self.pages[path := f"/{name}/-/{version}.tgz"] = tarball
            field = digest_field("sha512", tarball) if integrity is None else integrity
            releases[version] = {"dist": {"tarball": self.url + path, "integrity": field}}
        listing = {"versions": releases, "dist-tags": {"latest": version}}
        self.pages[f"/{name.replace('/', '%2f')}"] = json.dumps(listing).encode()


@contextlib.contextmanager
def serving(tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self)
            page = site.pages.get(self.path.partition("?")[0])
            with contextlib.suppress(ConnectionError):
                if page is None:
                    self.send_error(404)
                elif callable(page):
                    page(self)
                else:
                    answer(self, 200, {"Content-Length": len(page)}, page)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        site = Site(f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()


def answer(request, status, headers, body=b""):
    request.send_response(status)
    for name, value in headers.items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(body)


def digest_field(algorithm, data):
    return f"{algorithm}-{base64.b64encode(hashlib.new(algorithm, data).digest()).decode()}"


def tarball(files):
    """A value that is text makes a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def rust_plugin():
    built = subprocess.run(
        [Path(__file__).parents[1] / "backends/wasm/build-plugin"], capture_output=True, text=True
    )
    if built.returncode == 77 and not is_required("wasm"):
        pytest.skip(f"no Rust for WebAssembly: {built.stderr}")
    assert built.returncode == 0, built.stderr
    return Path(built.stdout.strip())
