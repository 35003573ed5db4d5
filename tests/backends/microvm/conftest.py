import os
from pathlib import Path

import pytest
from support_needs import unavailable

import hutch

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hutch-tests"


@pytest.fixture(scope="module")
def vm(_private_home):
    """The backend, always emulated. Its image is kept between runs, and never built unasked."""
    with pytest.MonkeyPatch.context() as patch:
        folder = os.environ.get("HUTCH_VM_IMAGE") or str(CACHE / "microvm")
        patch.setenv("HUTCH_VM_IMAGE", folder)
        patch.setenv("HUTCH_VM_ACCEL", "tcg")
        (info,) = (each for each in hutch.backends() if each.name == "microvm")
        if not info.available:
            reason = f"microvm is not available: {info.reason}, with HUTCH_VM_IMAGE={folder}"
            unavailable("microvm", reason)
        yield hutch.MicroVM(accel="tcg")


def pytest_collection_modifyitems(items):
    for item in items:  # emulation on a busy machine
        if "vm" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))
