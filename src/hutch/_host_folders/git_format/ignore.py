"""Whether git ignores a path. See gitignore(5)."""

import os
import re
from fnmatch import fnmatchcase

from hutch._host_folders.git_format.layout import read_file

_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$")


def is_ignored(work_tree: str, common_dir: str, path: str) -> bool:
    """By the repository's own rules, since a sandbox does not have the user's."""
    parts = os.path.relpath(path, work_tree).split("/")
    rules = [(0, line) for line in _lines(f"{common_dir}/info/exclude")]
    for depth in range(len(parts)):
        if not os.path.islink(file := os.path.join(work_tree, *parts[:depth], ".gitignore")):
            rules += [(depth, line) for line in _lines(file)]
        is_folder = depth + 1 < len(parts) or os.path.isdir(path)
        matching = [
            line
            for start, line in rules
            if _applies(line.removeprefix("!"), parts[start : depth + 1], is_folder)
        ]
        if matching and not matching[-1].startswith("!"):
            return True
    return False


def _lines(file: str) -> list[str]:
    lines = re.split("\r?\n", os.fsdecode(read_file(file)).removeprefix("\ufeff"))
    return [_TRAILING_SPACES.sub("", line) for line in lines if not line.startswith("#")]


def _applies(pattern: str, parts: list[str], is_folder: bool) -> bool:
    if pattern.endswith("/") and not is_folder:
        return False
    pattern = pattern.removesuffix("/")
    globs = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
    if globs[-1] == "**":
        globs.append("*")
    matched = {0}  # how many of the parts the globs so far can stand for
    for glob in globs:
        if glob == "**" and matched:
            matched = set(range(min(matched), len(parts)))
        else:
            glob = _for_fnmatch(glob)
            matched = {n + 1 for n in matched if n < len(parts) and fnmatchcase(parts[n], glob)}
    return len(parts) in matched


def _for_fnmatch(glob: str) -> str:
    def respell(found: re.Match[str]) -> str:
        return "[!" if found[1] is None else f"[{found[1]}]" if found[1] in "*?[" else found[1]

    return re.sub(r"\\(.)|\[\^", respell, glob)
