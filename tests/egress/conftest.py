import os
import socket
import subprocess
from pathlib import Path

import pytest
from support_needs import require_backend
from support_network import AUTHORITY, WebServer, running

import hutch


@pytest.fixture(autouse=True)
def queries(monkeypatch, tmp_path):
    """Cuts the tests off from the machine's proxies and resolver. Lists the names asked for."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    asked, real = [], socket.getaddrinfo

    def resolve(host, *args, **options):
        asked.extend([] if host == "127.0.0.1" else [host])
        if host not in ("127.0.0.1", "api.test", "other.test"):
            raise socket.gaierror
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return asked


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/hello").write_text("hello")
    return tmp_path / "site"


@pytest.fixture
def web(site):
    with running(WebServer(site)) as server:
        yield server


@pytest.fixture
def tls(site):
    with running(WebServer(site, AUTHORITY)) as server:
        yield server


@pytest.fixture
def events():
    return []


@pytest.fixture
def sandbox(native, events):
    boxes = []

    def make(**options):
        boxes.append(hutch.Sandbox(**{"backend": "native", "on_event": events.append, **options}))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()


@pytest.fixture
def backend_named():
    """Skips without it, unless CI requires it. An engine's gets an image built for the tests."""

    def find(name, image="debian", label=""):
        require_backend(name)
        if name not in ("docker", "gvisor"):
            return name
        subprocess.run(
            [Path(__file__).parents[1] / "backends/docker/build-images", image], check=True
        )
        runtime = "runsc" if name == "gvisor" else None
        return hutch.Docker(
            pull="never", image=f"hutch-test/{image}", runtime=runtime, labels={"box": label}
        )

    return find
