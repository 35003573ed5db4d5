import os

import pytest

import hutch
from hutch._backends import selection
from hutch._model.operations import Spec
from hutch._sandbox.errands import wait_for


def is_required(name):
    return name in os.environ.get("HUTCH_TEST_REQUIRE", "").split(",")


def require(name):
    try:
        wait_for(selection.select(selection.candidates(name), Spec(hutch.Policy())))
    except hutch.BackendUnavailableError as error:
        (pytest.fail if is_required(name) else pytest.skip)(str(error))
    return name
