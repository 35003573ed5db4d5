from support_needs import unavailable

import hutch
from hutch._backends import selection
from hutch._model.operations import Spec
from hutch._sandbox.errands import wait_for


def require(name):
    try:
        wait_for(selection.select(selection.candidates(name), Spec(hutch.Policy())))
    except hutch.BackendUnavailableError as error:
        unavailable(name, str(error))
    return name
