import pickle
import traceback

import pytest

import hutch
from hutch._model import errors, result

ERRORS = [
    value
    for value in (vars(errors) | vars(result)).values()
    if isinstance(value, type) and issubclass(value, Exception)
]


def make(error_type):
    extra = ["its result"] if issubclass(error_type, hutch.CommandError) else []
    return error_type("what happened", *extra)


@pytest.mark.parametrize("error_type", ERRORS)
def test_one_except_clause_catches_every_error(error_type):
    assert issubclass(error_type, errors.HutchError)


@pytest.mark.parametrize("error_type", [errors.PolicyError, errors.PathError])
def test_bad_values_are_also_value_errors(error_type):
    assert issubclass(error_type, ValueError)


@pytest.mark.parametrize("error_type", ERRORS)
def test_traceback_shows_the_public_name(error_type):
    assert traceback.format_exception_only(make(error_type)) == [
        f"hutch.{error_type.__name__}: what happened\n"
    ]


@pytest.mark.parametrize("error_type", ERRORS)
def test_error_survives_pickling_under_its_public_name(error_type):
    error = make(error_type)
    error.add_note("while grading")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.args, vars(copy)) == (error_type, error.args, vars(error))
