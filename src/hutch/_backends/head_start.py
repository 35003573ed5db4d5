"""Letting a backend get ready while a short-lived caller is still importing the rest of hutch."""

import contextlib
import sys
from typing import TYPE_CHECKING

from hutch._model.errors import HutchError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._backends.selection import Choice


def begin(choice: "Choice", spec: Spec) -> None:
    """Only ever saves time: whatever fails here fails again, and is explained, on opening."""
    if sys.platform != "linux" or spec.image:
        return
    with contextlib.suppress(HutchError, OSError):
        from hutch._backends import selection

        if selection.candidates(choice)[0].name == "native":
            from hutch._backends.native import helpers, recipe

            helpers.start_early(recipe.recipe_for(spec))
