"""Becomes a layer's `sitecustomize`, since Python reads no .pth file on PYTHONPATH by itself."""


def _add_layer() -> None:
    import os
    import site
    import sys
    from importlib.machinery import PathFinder

    folder = os.path.dirname(__file__)
    site.addsitedir(folder)
    later = sys.path[sys.path.index(folder) + 1 :]
    hidden = PathFinder.find_spec("sitecustomize", later)
    if hidden and hidden.loader:
        from importlib.util import module_from_spec

        hidden.loader.exec_module(module_from_spec(hidden))


_add_layer()
