"""Prestarting a backend while a short-lived caller is still importing the rest of hutch."""

import contextlib
from typing import TYPE_CHECKING

from hutch._model.errors import HutchError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._backends.registry import Choice


def begin(choice: "Choice", spec: Spec) -> None:
    """Only an optimisation: any failure here recurs, and is reported, when the sandbox opens."""
    from hutch._backends import registry

    with contextlib.suppress(HutchError, OSError):
        for backend in [] if spec.image else registry.candidates(choice):
            start_early = getattr(backend, "start_early", None)
            if start_early is None or start_early(spec):
                return
