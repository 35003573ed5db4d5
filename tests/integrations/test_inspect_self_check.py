"""Inspect's own checks of a sandbox provider, from its installed package."""

import asyncio

import pytest
from support_integrations import expect_failure, require

import hutch

require("inspect_ai")

from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from hutch.integrations.inspect_ai import HutchEnvironment

EXCEPTIONS = {
    "test_exec_as_user": "it adds a user as root, and a sandbox has one user, who is not root",
    "test_read_file_as_user": "it adds a user as root, to read files as both",
    "test_write_file_as_user": "it adds a user as root, to write files as both",
}


@pytest.fixture(scope="module")
def environment(any_backend):
    box = hutch.AsyncSandbox(backend=any_backend)
    yield HutchEnvironment(box)
    asyncio.run(box.close())


@pytest.fixture
def sandbox_env(environment, request):
    expect_failure(request, EXCEPTIONS, SandboxUserUnsupportedError)
    return environment
