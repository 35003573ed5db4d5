"""Installed packages, as read-only folders that are mounted in a running sandbox."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import tarfile

NODE_HOOK = "resolve.cjs"


class Layer(NamedTuple):
    """Regular files, folders and symlinks that stay inside it. World-readable and immutable."""

    name: str
    """Random, so that a sandbox cannot find a layer that it was not given."""
    folder: str
    language: str
    hooks_start: bool
    """It has code for Python to run as it starts, such as a `.pth` file."""

    def add_to(self, archive: "tarfile.TarFile", prefix: str) -> None:
        """Blocks."""

        def as_root(member: "tarfile.TarInfo") -> "tarfile.TarInfo":
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            member.mtime = int(member.mtime)  # all that a .pyc file records
            return member

        archive.add(self.folder, prefix, filter=as_root)


class OtherPython(NamedTuple):
    """An interpreter to install with in place of a virtual environment, and its folders."""

    executable: str
    folders: list[str]
    for_scripts: str | None = None
    """The interpreter that the packages' scripts are to start, if it is another."""


class Layers:
    """One sandbox's layers. Each backend has a subclass that mounts or copies them in."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        """Where each language's latest layer is. Replaced, never changed."""
        self.need_new_interpreter = False
        """Whether a fork of a started Python would miss something."""
        self._shown: dict[str, str] = {}

    def runtime(self, program: str) -> str:
        """Differs whenever what was built for that program might not work any more."""
        raise NotImplementedError

    async def show(self, layer: Layer) -> str:
        """Make it visible, read-only and outside `disk`. Returns its path inside."""
        raise NotImplementedError

    def other_python(self) -> OtherPython | None:
        return None

    def base_python(self, writable: list[str]) -> OtherPython | None:
        """In place of the one that `python=` names, for an installer in which no code may run."""
        return None

    async def add(self, *layers: Layer) -> None:
        """All or none. Earlier ones stay visible, for programs that have imported from them."""
        for layer in layers:
            if layer.name not in self._shown:
                self._shown[layer.name] = await self.show(layer)
        self.places = self.places | {each.language: self._shown[each.name] for each in layers}
        self.need_new_interpreter |= any(layer.hooks_start for layer in layers)

    def additions(self) -> list[tuple[str, str, str]]:
        """Each variable that points programs at the layers, the value to add, and its separator."""
        found = []
        if python := self.places.get("python"):
            found += [("PATH", f"{python}/bin", ":"), ("PYTHONPATH", python, ":")]
        if node := self.places.get("node"):
            hook = json.dumps(f"{node}/{NODE_HOOK}", ensure_ascii=False)
            found += [
                ("PATH", f"{node}/node_modules/.bin", ":"),
                ("NODE_PATH", f"{node}/node_modules", ":"),
                ("NODE_OPTIONS", f"--require {hook}", " "),
            ]
        return found

    def extend(self, env: Mapping[str, str]) -> dict[str, str]:
        """A layer's programs come first, but its modules only after the code's own."""
        env = dict(env)
        for name, more, separator in self.additions():
            parts = (more, env.get(name)) if name == "PATH" else (env.get(name), more)
            env[name] = separator.join(filter(None, parts))
        return env
