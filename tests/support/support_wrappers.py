from support_needs import unavailable

import hutch
from hutch._backends import registry
from hutch._model.operations import Spec
from hutch._runtime.sync_bridge import wait_for


def require(name):
    try:
        wait_for(registry.select(registry.candidates(name), Spec(hutch.Policy())))
    except hutch.BackendUnavailableError as error:
        unavailable(name, str(error))
    return name
