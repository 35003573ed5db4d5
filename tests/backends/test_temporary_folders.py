"""/tmp, /var/tmp and /dev/shm have their usual mode, which apt and others rely on."""

import pytest
from support_needs import require_backend

import hutch

MODES = "stat -L -c %a /tmp /var/tmp /dev/shm"
USUAL = "1777\n" * 3


@pytest.fixture(params=["native", "bubblewrap"])
def backend(request):
    require_backend(request.param)
    return request.param


@pytest.mark.parametrize("disk", ["8m", "300m"])
def test_temporary_folders_are_open_and_sticky(backend, disk):
    assert hutch.run(MODES, "sh", backend=backend, disk=disk).stdout == USUAL


def test_they_are_so_for_an_ordinary_user(backend, ordinary_user):
    code = f"""
import hutch
for disk in "8m", "300m":
    print(hutch.run({MODES!r}, "sh", backend={backend!r}, disk=disk).stdout, end="")
"""
    assert ordinary_user.run("-c", code, umask=0o077).stdout == USUAL * 2


def test_a_reset_restores_their_mode(backend):
    with hutch.Pool(size=1, reuse=True, backend=backend) as pool:
        with pool.sandbox() as box:
            box.exec("chmod 700 /tmp /dev/shm").check()
        with pool.sandbox() as box:
            assert box.exec(MODES).stdout == USUAL
        assert pool.stats().reused
