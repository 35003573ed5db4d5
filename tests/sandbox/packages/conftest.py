import os
import shutil
import subprocess
from pathlib import Path

import pytest
import support_index
from support_needs import require_backend, unavailable

import hutch

_BUILD_IMAGES = Path(__file__).parents[2] / "backends/docker/build-images"
_VM_IMAGE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hutch-tests/microvm")


@pytest.fixture
def home(monkeypatch, tmp_path):
    """That of a caller who has set up no index."""
    (folder := tmp_path / "home").mkdir()
    support_index.own_settings(monkeypatch, folder)
    return folder


@pytest.fixture(scope="session")
def _server():
    with support_index.serving() as index:
        big = {"alpha/big": bytes(20 * 2**20)}
        index.add_wheel("alpha", requires=["beta"], scripts="alpha = alpha:main", files=big)
        index.add_wheel("beta", "1.0")
        index.add_wheel("beta", "2.0")
        index.add_npm("pad", {"cli.js": "#!/usr/bin/env node\nconsole.log('cli')"}, bin="cli.js")
        yield index


@pytest.fixture
def index(_server, home, monkeypatch):
    """The same for every test, so that they share what has been cached."""
    monkeypatch.setenv("PIP_INDEX_URL", f"{_server.url}/simple")
    monkeypatch.setenv("npm_config_registry", f"{_server.url}/npm")
    return _server


@pytest.fixture
def npm():
    if not shutil.which("npm"):
        unavailable("npm", "npm is not installed")


@pytest.fixture
def backend(request, monkeypatch):
    """A backend's name, and for an engine's the image, as in "docker debian"."""
    name, _, image = request.param.partition(" ")
    monkeypatch.setenv("HUTCH_VM_IMAGE", os.environ.get("HUTCH_VM_IMAGE") or str(_VM_IMAGE))
    require_backend(name)
    if not image:
        return hutch.MicroVM(accel="tcg") if name == "microvm" else name
    if subprocess.run([_BUILD_IMAGES, image], capture_output=True).returncode:
        unavailable(name, "the test images cannot be built")
    runtime = "runsc" if name == "gvisor" else None
    return hutch.Docker(pull="never", image=f"hutch-test/{image}", runtime=runtime)


def pytest_collection_modifyitems(items):
    for item in items:  # whichever comes first may have to build an image
        if "_server" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))
