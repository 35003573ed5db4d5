"""LangChain's own checks of a sandbox, from its installed package."""

import pytest
from support_integrations import expect_failure, require

import hutch

require("deepagents", "langchain_tests")

from langchain_tests.integration_tests import SandboxIntegrationTests

from hutch.integrations.deepagents import HutchSandbox

# Where langchain-tests 1.1.9 contradicts the methods that deepagents 0.7.32 gives every sandbox.
RELATIVE = "it expects relative paths, and BaseSandbox.glob returns absolute ones"
EXCEPTIONS = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it expects folders, and BaseSandbox.glob returns only files",
    "test_write_existing_file_fails": "it expects an error, and BaseSandbox.write overwrites",
}


@pytest.fixture(autouse=True)
def _exceptions(request):
    expect_failure(request, EXCEPTIONS, AssertionError)


class TestHutchSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, any_backend):
        with hutch.Sandbox(backend=any_backend) as box:
            yield HutchSandbox(box)
