import asyncio
import inspect
import os
import shutil
import socket

import pytest
import support_integrations  # noqa: F401 (first: it makes support_docker importable)
from support_docker import (
    DEBIAN,
    RUN,
    backend,
    build_images,
    containers,
    derived,
    docker,
)
from support_needs import unavailable

import hutch


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The outside suites have async tests without a mark for any plugin."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    names = inspect.signature(test).parameters
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


def pytest_collection_modifyitems(items):
    for item in items:  # whichever comes first may have to build the image
        if "image_with_python" in item.fixturenames or "any_backend" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """A framework that looks up a host fails the test, and what it stores stays in the test."""
    asked = []

    def refuse(host, *_, **__):
        asked.append(host)
        raise OSError(f"a test tried to reach {host}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for kind in ("DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))
    yield
    assert asked == []


@pytest.fixture(scope="session")
def image_with_python(_private_home):
    (info,) = (each for each in hutch.backends() if each.name == "docker")
    if not info.available or not shutil.which("docker"):
        unavailable("docker", f"docker is not available: {info.reason or 'no docker command'}")
    build_images("debian")
    # The label keeps the engine's cache from giving two test runs one image.
    with derived(DEBIAN, f"LABEL test-run={RUN}", "RUN ln -sf python3 /usr/bin/python") as image:
        yield image


@pytest.fixture(scope="session", params=["native", "docker"])
def any_backend(request):
    if request.param == "docker":
        return backend(image=request.getfixturevalue("image_with_python"))
    request.getfixturevalue("native")
    return "native"


@pytest.fixture
def breakable(image_with_python):
    """A backend, and a function that kills its containers from outside."""
    name = os.urandom(6).hex()

    def kill():
        docker("kill", *containers(f"box={name}"))

    return backend(image=image_with_python, labels={"box": name}), kill


@pytest.fixture
def failures_lose_the_sandbox(monkeypatch):
    """Stands in for code that brings its sandbox down, which cannot be done on demand."""

    def decide(exit_code, _):
        return hutch.Status.SANDBOX_LOST if exit_code else hutch.Status.OK

    monkeypatch.setattr("hutch._sandbox.exec.result.decide_status", decide)
