import shutil

import pytest
from support_docker import RUN, build_images, containers, eventually
from support_needs import require_backend, unavailable


@pytest.fixture(scope="session")
def engine(_private_home):
    require_backend("docker")
    if not shutil.which("docker"):
        unavailable("docker", "the docker command is not installed")
    build_images("busybox", "debian")
    yield
    eventually(lambda: not containers(f"test-run={RUN}"))


@pytest.fixture(scope="session")
def gvisor(engine):
    require_backend("gvisor")


@pytest.fixture(scope="session")
def official_stand_ins(engine):
    build_images("python", "node")


def pytest_collection_modifyitems(items):
    for item in items:  # whichever comes first may have to build the images
        if "engine" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))
