"""What the tests of the frameworks share."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "docker"))  # for support_docker

# Before any framework is imported: nothing may leave the machine.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)


def require(*modules):
    """Skip the calling module without these, unless HUTCH_TEST_REQUIRE lists "integrations"."""
    for module in modules:
        if find_spec(module) is None:
            reason = f"{module} is not installed"
            if "integrations" in os.environ.get("HUTCH_TEST_REQUIRE", "").split(","):
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason, allow_module_level=True)


def expect_failure(request, exceptions, raises):
    if reason := exceptions.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=raises, strict=True))
