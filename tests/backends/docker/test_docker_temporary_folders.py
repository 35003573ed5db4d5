"""/tmp, /var/tmp and /dev/shm have their usual mode, whatever the image has there."""

import pytest
from support_docker import BUSYBOX, backend, derived

import hutch

pytestmark = pytest.mark.usefixtures("engine")


@pytest.fixture(scope="module")
def odd_image(engine):
    with derived(BUSYBOX, "RUN mkdir -m 555 /tmp /workspace") as image:
        yield image


@pytest.mark.parametrize("disk", ["8m", "300m"])
@pytest.mark.parametrize("runtime", [None, "runsc"])
def test_the_folders_modes_do_not_depend_on_the_image(runtime, disk, odd_image, request):
    if runtime:
        request.getfixturevalue("gvisor")
    code = "stat -c %a /tmp /var/tmp /dev/shm . ~"
    result = hutch.run(code, "sh", backend=backend(runtime=runtime), image=odd_image, disk=disk)
    assert result.stdout.split() == ["1777", "1777", "1777", "755", "755"]


def test_a_process_that_leaves_root_as_apt_does_can_use_them():
    code = """
import os, tempfile
os.setuid(100)
for folder in "/tmp", "/var/tmp", "/dev/shm":
    tempfile.TemporaryFile(dir=folder).close()
"""
    security = hutch.Security(user="root", capabilities=["SETUID"])
    hutch.run(code, backend=backend(), policy="workstation", security=security).check()
