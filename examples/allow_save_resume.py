"""Install a package, call an API with a secret, serve a page, and resume the work on Docker.

    python examples/allow_save_resume.py [--package NAME] [--image IMAGE]

The API is a local stand-in, whose certificate needs `pip install trustme`.
"""

import argparse
import os
import ssl
import tempfile
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import trustme

import hutch

KEY = "sk-example-7d1f0c9b"

CALL = """
import os, sys, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"X-Key": os.environ["API_KEY"]})
try:
    answer = urllib.request.urlopen(request).read().decode()
except OSError as error:
    sys.exit(str(error))
open("index.html", "w").write(answer)
print(answer)
"""
VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"


class Api(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        key = self.headers["X-Key"]
        self.send_response(200 if key == KEY else 401)
        self.end_headers()
        self.wfile.write(f"welcome, holder of {key}".encode())

    def log_message(self, *_: object) -> None:
        pass


def start_api(scratch: Path) -> int:
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    server = HTTPServer(("127.0.0.1", 0), Api)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    # A real API has a certificate that is trusted already.
    usual = ssl.get_default_verify_paths().cafile
    trusted = scratch / "trusted.pem"
    trusted.write_bytes(authority.cert_pem.bytes() + (Path(usual).read_bytes() if usual else b""))
    os.environ["SSL_CERT_FILE"] = str(trusted)
    return server.server_port


def main(scratch: Path, package: str, image: str | None) -> None:
    port = start_api(scratch)
    api = f"localhost:{port}"
    secrets = {"API_KEY": hutch.Secret(KEY, hosts=[api])}

    with hutch.Sandbox(backend="native", network=[api], secrets=secrets) as box:
        box.install(package)
        print("installed:", box.run(VERSION, args=[package]).check().stdout, end="")
        print("the key inside:", box.exec("echo $API_KEY").stdout, end="")
        print("the API:", box.run(CALL, args=[f"https://{api}/"]).check().stdout, end="")
        print("a second host:", box.run(CALL, args=[f"https://127.0.0.1:{port}/"]).stderr, end="")

        box.spawn("python -m http.server 8000")
        directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with directly.open(box.expose(8000)) as page:
            print("the page:", page.read().decode())
        box.snapshot(scratch / "state.tar")

    with hutch.Sandbox(backend="docker", image=image, snapshot=scratch / "state.tar") as box:
        print("on docker:", box.files.read_text("index.html"))
        print("still installed:", box.run(VERSION, args=[package]).check().stdout, end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--package", default="humanize")
    parser.add_argument("--image")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), **vars(parser.parse_args()))
