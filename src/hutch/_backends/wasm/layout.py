"""Where a sandbox's folders lie on the host."""

import os
from typing import NamedTuple

from hutch._guest.paths import Place, Root

TMPDIR = "/tmp"
HOME = "/home/sandbox"


class Layout(NamedTuple):
    """The sandbox's "/" is `top`. Guests may leave links in it that point anywhere on the host."""

    top: str
    workdir: str

    def shown(self) -> list[str]:
        """The folders that guests are given.

        None lies within another, so no guest can put a link in the place of one, and they alone
        may be opened by name.
        """
        folders = {self.workdir, TMPDIR, HOME}
        return sorted(a for a in folders if not any(a.startswith(f"{b}/") for b in folders))

    def on_host(self, path: str) -> str:
        """For `Root` to follow, and nothing else. A relative path stays as it is."""
        return self.top + path if path.startswith("/") else path

    def root(self, chain: tuple[str, ...] = ()) -> Root:
        return Root([self.top, *map(self.on_host, chain)])

    def find(self, path: str, *, make_parents: bool = False) -> Place:
        with self.root() as root:
            return root.find(self.on_host(path), make_parents=make_parents)

    def make(self) -> None:
        for folder in {self.workdir, TMPDIR, HOME}:
            os.makedirs(self.top + folder, exist_ok=True)
