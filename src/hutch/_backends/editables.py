"""`.pth` files as a sandbox is to see them: without the folders that it is not shown.

From 3.15, Python writes to stderr as it starts for each one that is missing. The files of an
environment that `python=` names may be hostile, so reading them is bounded.
"""

import os
from contextlib import ExitStack
from typing import Any

from hutch._backends import installations
from hutch._backends.host_folders import HostFolders
from hutch._backends.runtimes import Python
from hutch._backends.view import within
from hutch._linux.real_paths import open_real

_MOST_FILES = 200  # each is a mount
_LARGEST_FILE = 2**14
_MOST_LINES = 100
_NO_FOLDER = ("#", "import ", "import\t")


def replacements(
    python: Python, view: dict[str, Any], host: HostFolders, workdir: str
) -> dict[str, str]:
    """The text to lay over each file that needs it, which is empty if nothing of use is left."""
    if not python.strict_sites:
        return {}
    trees = [tree["target"] for tree in view["trees"]]
    foreign = [folder.inside for folder in host.shown]
    shown = [*trees, *view["links"], *foreign]
    starts = tuple(f"{place}/" for place in shown)
    on_the_way = {
        place[:end] for place in (*starts, f"{workdir}/") for end in range(len(place) + 1)
    }

    def is_missing(line: str, site: str) -> bool:
        path = f"{os.path.normpath(os.path.join(site, line.strip()))}/"
        is_folder = not line.strip().startswith(_NO_FOLDER)
        return is_folder and not path.startswith(starts) and path not in on_the_way

    texts = {}
    for path in _pth_files(python.strict_sites):
        # The host folders are the user's own to see as they are, and to change.
        innermost = max((each for each in (*trees, *foreign) if within(path, [each])), default="")
        if innermost not in trees or innermost in foreign or within(path, host.hidden):
            continue
        lines = _lines(path)
        kept = [line for line in lines if not is_missing(line, os.path.dirname(path))]
        if kept != lines:
            is_of_use = any(line.strip()[:1] not in ("", "#") for line in kept)
            texts[path] = "".join(f"{line}\n" for line in kept if is_of_use)
    return texts


def _pth_files(sites: tuple[str, ...]) -> list[str]:
    folders = dict.fromkeys(map(os.path.realpath, sites))
    paths = (f"{folder}/{name}" for folder in folders for name in installations.names(folder))
    return [path for path in paths if path.endswith(".pth")][:_MOST_FILES]


def _lines(path: str) -> list[str]:
    """None of a file that is past the bounds, or is not UTF-8. That one stays as it is."""
    try:
        with ExitStack() as opened:
            opened.callback(os.close, folder := open_real(os.path.dirname(path)))
            place = f"/proc/self/fd/{folder}/{os.path.basename(path)}"
            content = opened.enter_context(installations.open_plain(place)).read(_LARGEST_FILE + 1)
        lines = content.decode("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError):
        return []
    return lines if len(content) <= _LARGEST_FILE and len(lines) <= _MOST_LINES else []
