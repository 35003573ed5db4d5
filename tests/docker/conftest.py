import shutil

import pytest
from support_docker import RUN, build_images, containers, eventually, unavailable

import hutch


def _require(name):
    (info,) = (each for each in hutch.backends() if each.name == name)
    if not info.available:
        unavailable(name, f"{name} is not available: {info.reason}")


@pytest.fixture(scope="session")
def engine(_private_home):
    _require("docker")
    if not shutil.which("docker"):
        unavailable("docker", "the docker command is not installed")
    build_images("busybox", "debian")
    yield
    eventually(lambda: not containers(f"test-run={RUN}"))


@pytest.fixture(scope="session")
def gvisor(engine):
    _require("gvisor")


@pytest.fixture(scope="session")
def official_stand_ins(engine):
    build_images("python", "node")


def pytest_collection_modifyitems(items):
    for item in items:  # whichever comes first may have to build the images
        if "engine" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))
