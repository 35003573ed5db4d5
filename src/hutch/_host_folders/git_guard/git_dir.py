"""The files in a git dir that can make git run a program, and disarming each."""

import re
from collections.abc import Callable

from hutch._host_folders.git_format import config
from hutch._host_folders.git_format.config import Setting
from hutch._host_folders.git_format.index import Index
from hutch._host_folders.git_guard.open_folder import OpenFolder
from hutch._model.error_text import quote

_LARGEST_INDEX = 2**27
_STRATEGY = b"ort|recursive|resolve|octopus|ours|subtree"  # any other is a program
# What `--continue` executes: for each file of an unfinished rebase, pick or am, the lines to keep.
_RESUMED = {
    "rebase-merge": {
        "git-rebase-todo": rb"(?!\s*(?:x|exec)).*",
        "strategy": _STRATEGY,
    },
    "sequencer": {
        "opts": rb"\[options\]|\t(?!strategy )[a-z-]+ = [\w=-]*|\tstrategy = (?:%b)" % _STRATEGY
    },
    "rebase-apply": {"apply-opt": rb"(?: '(?:-q|-[Cp]\d+|--(?:ignore-)?whitespace[=a-z-]*)')*"},
}


def filter_config(
    folder: OpenFolder, name: str, is_harmless: Callable[[Setting], bool]
) -> list[Setting]:
    settings, is_whole = config.parse(folder.read(name) or b"")
    verdicts = {setting: is_harmless(setting) for setting in settings}
    kept = [setting for setting in settings if verdicts[setting]]
    if dropped := [setting.key for setting in settings if not verdicts[setting]]:
        # A subsection can be a URL with a password, which must not be logged.
        keys = dict.fromkeys(re.sub(r"\..*\.", ".*.", key) for key in dropped)
        folder.set_aside(name, f"it set {quote(', '.join(keys))}", config.serialize(kept))
    elif not is_whole:
        folder.set_aside(name, "not all of it could be read", config.serialize(kept))
    return kept


def check_hooks(folder: OpenFolder) -> None:
    if folder.has_subfolder("hooks"):
        with folder.subfolder("hooks") as hooks:
            names = sorted(each.name for each in hooks.entries())
        if active := [name for name in names if not name.endswith(".sample")]:
            folder.set_aside("hooks", f"it held {quote(', '.join(active))}")


def check_index(folder: OpenFolder, settings: list[Setting]) -> None:
    content = folder.read("index", _LARGEST_INDEX)
    if content is not None and not Index(content, settings).stays_in_work_tree():
        folder.set_aside("index", "it may lead out of the work tree (`git reset` makes a new one)")


def filter_resumed_work(folder: OpenFolder) -> None:
    for subfolder in filter(folder.has_subfolder, _RESUMED):
        with folder.subfolder(subfolder) as state:
            for name, harmless in _RESUMED[subfolder].items():
                lines = list(filter(None, (state.read(name) or b"").split(b"\n")))
                kept = [line + b"\n" for line in lines if re.fullmatch(harmless, line)]
                if len(kept) < len(lines):
                    state.set_aside(name, "`--continue` would obey it", b"".join(kept))
