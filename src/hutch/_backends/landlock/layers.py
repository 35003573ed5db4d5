"""Layers under Landlock, whose rules cannot be widened once a process runs.

So every sandbox of a template may read one folder from the start. It cannot list that, and the
layers in it have random names.
"""

import os
import shutil

from hutch._backends.layers import Layer
from hutch._linux import claims
from hutch._model.errors import BackendError


def place(layer: Layer, shelf: str) -> str:
    """Blocks."""
    path = f"{shelf}/{layer.name}"
    if os.path.exists(path):
        return path
    draft = f"{shelf}/{os.urandom(16).hex()}"
    try:
        shutil.copytree(layer.folder, draft, symlinks=True, copy_function=_link_or_copy)
        os.rename(draft, path)
    except OSError as error:
        claims.remove_tree(draft)
        if not os.path.exists(path):  # or else another sandbox was quicker
            raise BackendError(
                f"cannot copy packages to {shelf!r}; make room there, or set TMPDIR"
            ) from error
    return path


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
