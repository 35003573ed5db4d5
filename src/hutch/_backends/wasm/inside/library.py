"""The standard library. Its files exist only while the component is built, so all is imported."""

import importlib
import os
import pkgutil
import sys
import warnings

_LEFT_OUT = {"antigravity", "this", "test", "idlelib", "turtledemo", "ensurepip", "__main__"}


def import_all() -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(sys.stdlib_module_names):
            _import_tree(name)
    sys.path_importer_cache.clear()


def _import_tree(name: str) -> None:
    if name.rpartition(".")[2] in _LEFT_OUT:
        return
    try:
        module = importlib.import_module(name)
    except Exception:  # it needs what WASI lacks
        return
    for found in pkgutil.iter_modules(getattr(module, "__path__", ())):
        _import_tree(f"{name}.{found.name}")


def unload_shadowed(folders: list[str]) -> None:
    """A module in `folders` shadows the standard library's, as it would on a first import."""
    for folder in folders:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        for name in names:
            stem = name.removesuffix(".py")
            spec = getattr(sys.modules.get(stem), "__spec__", None)
            if not spec or spec.origin in ("built-in", "frozen") or stem == "encodings":
                continue
            if stem != name or os.path.isfile(f"{folder}/{name}/__init__.py"):
                for loaded in [each for each in sys.modules if each.partition(".")[0] == stem]:
                    del sys.modules[loaded]
