"""A Python index and an npm registry on loopback, and small packages to put in them."""

import base64
import contextlib
import hashlib
import io
import json
import os
import ssl
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BUNDLED = Path(os.__file__).parent / "ensurepip/_bundled"

# A build backend that needs nothing from the index. It runs setup.py, which may leave `extra`.
_BACKEND = """
import runpy, zipfile
def build_wheel(folder, *_, **__):
    extra = runpy.run_path("setup.py").get("extra", {{}})
    with zipfile.ZipFile(f"{{folder}}/{name}", "w") as wheel:
        for path, text in {{**{files!r}, **extra}}.items():
            wheel.writestr(path, text)
    return "{name}"
"""


def wheel_files(name, version, files=None, requires=(), scripts=""):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {
        f"{name}/__init__.py": f"version = {version!r}\ndef main(): print('{name} {version}')\n",
        **(files or {}),
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}\n",
        f"{info}/RECORD": "",
    }


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return buffer.getvalue()


def tarred(folder, files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{folder}/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Index(ThreadingHTTPServer):
    """`requests` holds the method, path and Authorization header of each."""

    daemon_threads = True

    def __init__(self, certificate=None, logins=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.logins = logins
        self.pages = {}
        self.requests = []
        self.answering = threading.Event()
        self.answering.set()
        self.url = f"{'https' if certificate else 'http'}://localhost:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def handle_error(self, *_):
        pass  # clients hang up

    def add_file(self, project, name, content, host=""):
        self.pages[f"/files/{name}"] = content
        link = (
            f'<a href="{host}/files/{name}#sha256={hashlib.sha256(content).hexdigest()}">{name}</a>'
        )
        page = f"/simple/{project.replace('_', '-')}/"
        self.pages[page] = self.pages.get(page, b"<!DOCTYPE html>") + link.encode()
        return f"{self.url}/files/{name}"

    def add_wheel(self, name, version="1.0", host="", **content):
        files = wheel_files(name, version, **content)
        self.add_file(name, f"{name}-{version}-py3-none-any.whl", zipped(files), host)

    def add_source(self, name, setup):
        wheel, files = f"{name}-1.0-py3-none-any.whl", wheel_files(name, "1.0")
        project = '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n'
        backend = _BACKEND.format(name=wheel, files=files)
        source = {"pyproject.toml": project, "backend.py": backend, "setup.py": setup}
        return self.add_file(name, f"{name}-1.0.tar.gz", tarred(f"{name}-1.0", source))

    def add_npm(self, name, files=None, **manifest):
        manifest = {"name": name, "version": "1.0.0", **manifest}
        files = {"index.js": f"exports.name = {name!r};", **(files or {})}
        content = tarred("package", files | {"package.json": json.dumps(manifest)})
        self.pages[path := f"/npm/{name}/-/package.tgz"] = content
        digest = base64.b64encode(hashlib.sha512(content).digest()).decode()
        manifest["dist"] = {"tarball": self.url + path, "integrity": f"sha512-{digest}"}
        document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
        self.pages[f"/npm/{name.replace('/', '%2f')}"] = json.dumps(document).encode()

    def count(self, part):
        return sum(part in path for _, path, _ in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, login = self.server, self.headers["Authorization"]
        index.requests.append((self.command, self.path, login))
        index.answering.wait(60)
        body = str(login).encode() if self.path == "/echo" else index.pages.get(self.path)
        status = 401 if index.logins and login not in index.logins else 200 if body else 404
        body = body if status == 200 else b""
        self.send_response(status)
        kinds = {"simple": "text/html", "npm": "application/json"}
        self.send_header("Content-Type", kinds.get(self.path.split("/")[1], "text/plain"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(*args, **options):
    with Index(*args, **options) as index:
        threading.Thread(target=index.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield index
        finally:
            index.shutdown()


def make_certificate(folder):
    """Returns the authority's file, and the files of a certificate for localhost from it."""
    new = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    authority = ["-subj", "/CN=test index", "-addext", "keyUsage=critical,keyCertSign"]
    leaf = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    leaf += ["-addext", "basicConstraints=CA:FALSE", "-CA", "ca.pem", "-CAkey", "ca.key"]
    for name, more in (("ca", authority), ("leaf", leaf)):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *more, *files], cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem", (folder / "leaf.pem", folder / "leaf.key")


def is_setting(variable):
    starts = ("PIP_", "UV_", "NPM_CONFIG_", "XDG_CONFIG", "NETRC", "SSL_CERT_FILE")
    name = variable.upper()
    return name.startswith(starts) or name.endswith(("_CA_BUNDLE", "_CA_CERTS", "_PROXY"))


def own_settings(patch, home):
    """Leave the machine's settings out, so that nothing is asked of a real index."""
    for name in filter(is_setting, list(os.environ)):
        patch.delenv(name)
    patch.setenv("HOME", str(home))
    patch.setenv("PIP_CONFIG_FILE", os.devnull)
    patch.setenv("UV_NO_CONFIG", "1")
    patch.setenv("NPM_CONFIG_GLOBALCONFIG", os.devnull)
