"""Filtering `.pth` files, to drop the folders that are not mounted in the sandbox.

From 3.15, Python writes to stderr as it starts for each one that is missing. The files of an
environment that `python=` names may be hostile, so reading them is bounded.
"""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hutch._host_folders.resolve import HostFolders
from hutch._launch.programs import installations
from hutch._launch.programs.runtimes import Python
from hutch._launch.programs.view import within
from hutch._os.real_paths import open_real

if TYPE_CHECKING:
    from hutch._wire.root_plan import View
_MAX_FILES = 200  # each is a mount
_MAX_FILE_SIZE = 2**14
_MAX_LINES = 100
_NON_PATH_PREFIXES = ("#", "import ", "import\t")


def replacements(python: Python, view: "View", host: HostFolders, workdir: str) -> dict[str, str]:
    """The text to mount over each file that needs filtering. Empty if only comments are left."""
    if not python.strict_sites:
        return {}
    trees = [tree["target"] for tree in view["trees"]]
    foreign = [folder.inside for folder in host.shown]
    shown = [*trees, *view["links"], *foreign]
    starts = tuple(f"{place}/" for place in shown)
    ancestors = {place[:end] for place in (*starts, f"{workdir}/") for end in range(len(place) + 1)}

    def is_missing(line: str, site: str) -> bool:
        path = f"{os.path.normpath(os.path.join(site, line.strip()))}/"
        is_folder = not line.strip().startswith(_NON_PATH_PREFIXES)
        return is_folder and not path.startswith(starts) and path not in ancestors

    texts = {}
    for path in _pth_files(python.strict_sites):
        # Files in the user's host folders stay unfiltered, and may be writable.
        innermost = max((each for each in (*trees, *foreign) if within(path, [each])), default="")
        if innermost not in trees or innermost in foreign or within(path, host.hidden):
            continue
        lines = _lines(path)
        kept = [line for line in lines if not is_missing(line, os.path.dirname(path))]
        if kept != lines:
            has_entries = any(line.strip()[:1] not in ("", "#") for line in kept)
            texts[path] = "".join(f"{line}\n" for line in kept if has_entries)
    return texts


def _pth_files(sites: tuple[str, ...]) -> list[str]:
    folders = dict.fromkeys(map(os.path.realpath, sites))
    paths = (f"{folder}/{name}" for folder in folders for name in installations.names(folder))
    return [path for path in paths if path.endswith(".pth")][:_MAX_FILES]


def _lines(path: str) -> list[str]:
    """Empty for a file that is too large or not UTF-8, which is then left unfiltered."""
    try:
        with ExitStack() as opened:
            opened.callback(os.close, folder := open_real(os.path.dirname(path)))
            place = f"/proc/self/fd/{folder}/{os.path.basename(path)}"
            content = opened.enter_context(installations.open_regular(place)).read(
                _MAX_FILE_SIZE + 1
            )
        lines = content.decode("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError):
        return []
    return lines if len(content) <= _MAX_FILE_SIZE and len(lines) <= _MAX_LINES else []
