"""Import modules, note what each import did, and undo it so that it can be replayed later."""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from functools import partial
    from typing import Any
else:
    from _functools import partial


class Import:
    """The import of one module. `module` is None if there was none to be found."""

    __slots__ = ("is_nested", "module", "name", "steps")

    def __init__(self, name: str) -> None:
        self.name = name
        self.module: Any = None
        self.is_nested = False
        """Whether its own package imports it."""
        self.steps: list[str | Callable[[], object]] = []
        """In order: the name of a module that it imported, or an effect outside itself."""


class ImportRecorder:
    """An effect is a new entry in another module or in a dictionary that one holds, or a fork
    handler. A module with any other effect must not be recorded.
    """

    def __init__(self) -> None:
        self.imports: dict[str, Import] = {}
        self._bootstrap: Any = sys.modules["_frozen_importlib"]
        self._real_import = builtins.__import__
        self._real_load = self._bootstrap._find_and_load
        self._real_register = os.register_at_fork
        self._in_progress = [Import("")]
        self._known_names = set(sys.modules)
        self._tables: list[dict[Any, Any]] = []
        self._sizes: list[int] = []
        self._added: list[tuple[dict[Any, Any], object]] = []
        self._seen = {id(sys.modules)}
        for module in sys.modules.values():
            if module is not self._bootstrap:  # whose locks come and go
                self._watch(module)

    def record(self, names: Iterable[str]) -> None:
        self._intercept(self._import, self._load, self._register_at_fork)
        try:
            for name in names:
                self._real_import(name)
        finally:
            self._intercept(self._real_import, self._real_load, self._real_register)

    def undo(self) -> None:
        for table, key in self._added:
            table.pop(key, None)

    def _intercept(self, importer: object, loader: object, register: object) -> None:
        vars(builtins)["__import__"] = importer
        self._bootstrap._find_and_load = loader
        vars(os)["register_at_fork"] = register

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        """Sees the imports that `sys.modules` answers, which never reach `_load`."""
        module = self._real_import(name, globals, locals, fromlist or (), level)
        full_name = module.__name__ if level else name
        self._note_effects()
        members = [f"{full_name}.{member}" for member in fromlist or ()]
        self._in_progress[-1].steps += [full_name, *filter(sys.modules.__contains__, members)]
        return module

    def _load(self, name: str, *args: object, **options: object) -> object:
        if name in sys.modules:
            return self._real_load(name, *args, **options)
        self._note_effects()
        self._in_progress[-1].steps.append(name)
        current = self.imports[name] = Import(name)
        if package := name.rpartition(".")[0]:
            current.steps.append(package)
            current.is_nested = any(each.name == package for each in self._in_progress)
        self._in_progress.append(current)
        self._known_names.add(name)
        try:
            current.module = self._real_load(name, *args, **options)
        finally:
            self._note_effects()
            if current.module is not None:
                self._note_entry(sys.modules, name)
                self._watch(current.module)
            self._in_progress.pop()
        return current.module

    def _register_at_fork(self, **handlers: Callable[[], object]) -> None:
        """The replay comes after a fork, which the module must hear of: `random` reseeds so."""
        steps = self._in_progress[-1].steps
        steps.append(partial(self._real_register, **handlers))
        if "after_in_child" in handlers:
            steps.append(handlers["after_in_child"])

    def _watch(self, module: object) -> None:
        namespace = getattr(module, "__dict__", {})
        for table in (namespace, *namespace.values()):
            if type(table) is dict and id(table) not in self._seen:
                self._seen.add(id(table))
                self._tables.append(table)
                self._sizes.append(len(table))

    def _note_effects(self) -> None:
        sizes = list(map(len, self._tables))
        if sizes != self._sizes:
            for table, old_size in zip(self._tables, self._sizes, strict=True):
                for key in list(table)[old_size:] if len(table) > old_size else ():
                    self._note_entry(table, key)
            self._sizes = sizes
        if not self._known_names.issuperset(sys.modules):  # an alias, such as `typing.io`
            for name in [name for name in sys.modules if name not in self._known_names]:
                self._known_names.add(name)
                self._note_entry(sys.modules, name)

    def _note_entry(self, table: dict[Any, Any], key: object) -> None:
        self._in_progress[-1].steps.append(partial(table.setdefault, key, table[key]))
        self._added.append((table, key))
