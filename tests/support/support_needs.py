"""A test skips when what it needs is missing, unless HUTCH_TEST_REQUIRE lists that, as in CI."""

import os

import pytest

import hutch


def is_required(name):
    return name in os.environ.get("HUTCH_TEST_REQUIRE", "").split(",")


def unavailable(name, reason):
    if is_required(name):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_backend(name):
    (info,) = (each for each in hutch.backends() if each.name == name)
    if not info.available:
        unavailable(name, f"{name} is not available: {info.reason}")
