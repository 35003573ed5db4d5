"""Choosing the uid and gid that the code runs as."""

import os
import stat

from hutch._backends.docker.facts import EngineFacts
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.operations import Spec
from hutch._runtime import event_loop
from hutch._wire.sandbox_layout import NOBODY

User = tuple[int, int]

_WELL_KNOWN = {"root": 0, "nobody": NOBODY[0], "nogroup": NOBODY[1]}


async def of_host_folders(spec: Spec, facts: EngineFacts) -> User | None:
    """An engine cannot map ids, so the code must run as a user with access to the folders.

    None if any user has access.
    """
    writable = await _statuses([spec.project, *spec.policy.write.values()])
    readable = await _statuses([*spec.policy.read.values()])
    if facts.rootless:
        return (0, 0) if writable or readable else None
    if not hasattr(os, "geteuid"):
        return None  # Windows, whose files have no such owner
    if os.geteuid() != 0:
        return (os.geteuid(), os.getegid()) if writable or readable else None
    private = [each for each in readable if not each.st_mode & stat.S_IROTH]
    return next(((each.st_uid, each.st_gid) for each in writable + private), None)


async def _statuses(paths: list[str | None]) -> list[os.stat_result]:
    def stat_all() -> list[os.stat_result]:
        return [os.stat(path) for path in paths if path and os.path.exists(path)]

    return await event_loop.in_thread(stat_all) if any(paths) else []


def needs_accounts(user: str) -> bool:
    return not all(part.isdigit() or part in _WELL_KNOWN for part in user.split(":"))


def resolve(user: str, passwd: str, group: str) -> User:
    """The ids of "user" or "user:group", given the text of the image's passwd and group files."""
    name, _, group_name = user.partition(":")
    uid, gid = _look_up(name, passwd, "user")
    return uid, _look_up(group_name, group, "group")[0] if group_name else gid


def _look_up(name: str, table: str, kind: str) -> tuple[int, int]:
    """The first two numbers of an entry, or its one number twice."""
    for fields in (line.split(":") for line in table.splitlines()):
        ids = [int(each) for each in fields[2:4] if each.isascii() and each.isdigit()]
        if fields[0] == name and ids:
            return ids[0], ids[-1]
    if name.isdigit() or name in _WELL_KNOWN:
        number = int(_WELL_KNOWN.get(name, name))
        return number, number
    raise PolicyError(f"the image has no {kind} {quote(name)}; give Security(user=) one, or an id")
