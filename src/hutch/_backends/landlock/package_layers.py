"""Layers under Landlock, whose rules cannot be widened once a process runs.

So every sandbox of a template may read one folder from the start. It cannot list that, and the
layers in it have random names.
"""

import os
import shutil

from hutch._model.errors import BackendError
from hutch._model.layers import Layer
from hutch._os import locked_dirs


def place(layer: Layer, layers_dir: str) -> str:
    """Copy `layer` into that folder, and return its path. Blocks."""
    path = f"{layers_dir}/{layer.name}"
    if os.path.exists(path):
        return path
    temp_dir = f"{layers_dir}/{os.urandom(16).hex()}"
    try:
        shutil.copytree(layer.folder, temp_dir, symlinks=True, copy_function=_link_or_copy)
        os.rename(temp_dir, path)
    except OSError as error:
        locked_dirs.remove_tree(temp_dir)
        if not os.path.exists(path):  # or else another sandbox was quicker
            raise BackendError(
                f"cannot copy packages to {layers_dir!r}; make room there, or set TMPDIR"
            ) from error
    return path


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
