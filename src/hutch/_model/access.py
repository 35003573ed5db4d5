"""The fields of a policy that grant access: host paths, variables and the network."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Literal

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.frozen_map import FrozenMap

Network = bool | Literal["host"] | tuple[str, ...]

_MAX_HOSTS = 10_000


class Environment(FrozenMap):
    """Variables for the code. Their values are often secrets, so no repr or error shows them."""

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: ..." for name in self) + "}"


def parse_env(value: object) -> Environment:
    if not isinstance(value, Mapping):
        raise PolicyError(f"env must map names to text; got {type(value).__name__}")
    for name, text in value.items():
        if not isinstance(name, str) or not name or not _is_c_string(name):
            raise PolicyError(f"env name {quote(name)} must be non-empty text without NUL")
        if "=" in name:
            start = quote(name.partition("=")[0] + "=...")
            raise PolicyError(f"env name {start} holds '='; give the name and the value apart")
        if not isinstance(text, str):
            raise PolicyError(
                f"env value of {quote(name)} must be text, in quotes; got {type(text).__name__}"
            )
        if not _is_c_string(text):
            raise PolicyError(
                f"env value of {quote(name)} holds a NUL or a character that cannot be encoded"
            )
    return Environment(value)


def parse_mount_paths(value: object, field: str, base: str = "") -> FrozenMap:
    """Return `read` or `write` as {inside: host}. Relative host paths start at `base`."""
    if isinstance(value, Mapping):
        pairs = [(inside, host_path(host, field, base)) for inside, host in value.items()]
    else:
        hosts = [host_path(host, field, base) for host in as_list(value, field, "paths")]
        pairs = [(host, host) for host in hosts]
    mounts: dict[str, str] = {}
    for raw, host in pairs:
        inside = _inside_path(raw, field)
        if mounts.setdefault(inside, host) != host:
            raise PolicyError(
                f"{field} shows both {quote(mounts[inside])} and {quote(host)} "
                f"at {quote(inside)}; keep one"
            )
    return FrozenMap(mounts)


def parse_hide(value: object) -> tuple[str, ...]:
    patterns = []
    for entry in as_list(value, "hide", "paths"):
        text = _path_text(entry, "hide")
        if not os.path.isabs(text) and not _is_subpath(text):
            raise PolicyError(
                f"hide path {quote(text)} must lie within the shown folders, without '..'; "
                "or give an absolute host path"
            )
        patterns.append(_normalise(text))
    return tuple(dict.fromkeys(patterns))


def parse_network(value: object) -> Network:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value == "host":
        return "host"
    # Lone text is not a list of one here: "none" and "false" would pass for host names.
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(
            f"network={quote(value)} must be False, True, 'host' "
            "or a list of hosts, such as ['api.example.org']"
        )
    from hutch._model.hosts import parse_pattern

    entries = list(islice(value, _MAX_HOSTS + 1))
    if len(entries) > _MAX_HOSTS:
        raise PolicyError(f"network lists over {_MAX_HOSTS} hosts; use wildcards, or True")
    return tuple(dict.fromkeys(str(parse_pattern(entry)) for entry in entries)) or False


def host_path(value: object, field: str, base: str = "") -> str:
    """Return an absolute, normalised path. `base` defaults to the current folder."""
    return _normalise(os.path.abspath(os.path.join(base, _path_text(value, field))))


def as_list(value: object, field: str, of: str) -> list[object]:
    """Return the entries of a list field, where one entry may stand alone."""
    if isinstance(value, str | os.PathLike):
        return [value]
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{field}={quote(value)} must be a list of {of}")
    return list(value)


def _inside_path(value: object, field: str) -> str:
    text = _path_text(value, field)
    path = _normalise(text)
    if path == "/":
        raise PolicyError(
            f"{field} cannot replace the sandbox's '/'; "
            "name the folders that the code needs, or map them as {inside: host}"
        )
    if not os.path.isabs(path) and not _is_subpath(text):
        raise PolicyError(
            f"{field} path {quote(text)} must lie below the workspace, without '..'; "
            "or give an absolute path"
        )
    return path


def _path_text(value: object, field: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    # Empty text is usually an unset variable, and would otherwise mean the current folder.
    if not isinstance(text, str) or not text or not _is_c_string(text):
        raise PolicyError(f"{field} path {quote(value)} must be non-empty text without NUL")
    return os.path.expanduser(text)


def _normalise(path: str) -> str:
    normal = os.path.normpath(path)
    return normal[1:] if normal.startswith("//") else normal  # normpath keeps two leading slashes


def _is_subpath(relative: str) -> bool:
    return os.pardir not in relative.split("/") and os.path.normpath(relative) != os.curdir


def _is_c_string(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
