"""What the tests of the frameworks share."""

import os
from importlib.util import find_spec

import pytest
from support_needs import unavailable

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
    for module in modules:
        if find_spec(module) is None:
            unavailable("integrations", f"{module} is not installed")


def expect_failure(request, exceptions, raises):
    if reason := exceptions.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=raises, strict=True))
