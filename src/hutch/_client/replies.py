"""Parsing and validating a guest's replies. Every field is untrusted."""

import errno
import os
import re
from collections.abc import Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from hutch._model.deadlines import DeadlineReport
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, FileTooLargeError, PathError, PolicyError
from hutch._model.operations import Entry, Exit, Reading
from hutch._model.result import Status, Usage
from hutch._wire import replies as wire
from hutch._wire.framing import NO_LOOPBACK, ProtocolError
from hutch._wire.replies import Unchecked

_Message = TypeVar("_Message", bound=Unchecked)

_OUTSIDE = 0
_LARGEST = 2**63
_LONGEST_REASON = 600
_PATHS = ("path", "target", "twin")
_INVALID_PATH_CHARS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the rest stand for bytes
_JSON_TYPES: dict[object, tuple[type | None, ...]] = {
    NoneType: (None,),
    float: (float, int),
    Literal: (str,),
    Sequence: (list,),
}
_EVIDENCE = (
    Status.TIMEOUT,
    Status.CPU_LIMIT,
    Status.MEMORY_LIMIT,
    Status.DISK_LIMIT,
    Status.PROCESS_LIMIT,
)


def field(message: Unchecked, name: str, *kinds: type | None) -> Any:
    value: Any = message.get(name)
    if (kind := None if value is None else type(value)) not in kinds:
        raise ProtocolError(f"its guest sent a bad {name}")
    if (kind is int or kind is float) and not -_LARGEST <= value <= _LARGEST:
        raise ProtocolError(f"its guest sent a {name} that is out of range")
    if kind is str and name in _PATHS and _INVALID_PATH_CHARS.search(value):
        raise ProtocolError(f"its guest sent a {name} that no file could have")
    return value


def checked(kind: type[_Message], message: Unchecked) -> _Message:
    """The fields of the TypedDict `kind`, each checked against its annotation, and no others.

    A missing field counts as None. The items of a list or a dict are not checked.
    """
    fields: Any = {}
    for name, types, choices, nested in _schema(kind):
        value = field(message, name, *types)
        if choices and value not in choices:
            raise ProtocolError(f"its guest sent a bad {name}")
        fields[name] = checked(nested, value) if nested else value
    return fields  # type: ignore[no-any-return]


@cache
def _schema(kind: Any) -> list[tuple[str, list[type | None], tuple[str, ...], Any]]:
    schema = []
    for name, hint in get_type_hints(kind).items():
        nested = hint if is_typeddict(hint) else None
        options = (
            get_args(hint) if get_origin(hint) in (Union, UnionType) else [dict if nested else hint]
        )
        bases = [get_origin(option) or option for option in options]
        types = [each for base in bases for each in _JSON_TYPES.get(base, (base,))]
        schema.append((name, types, get_args(hint) if bases == [Literal] else (), nested))
    return schema


def entry(message: Unchecked) -> Entry:
    """From a server, which may leave out `mtime` and `mode` as any backend may."""
    found = checked(wire.FileEntry, message)
    if (found["type"] == "symlink") != (found["target"] is not None):
        raise ProtocolError("its guest sent a bad target")
    found["size"], found["mode"] = max(found["size"], 0), found["mode"] and found["mode"] & 0o7777
    return Entry(**found)


def complete_entry(message: Unchecked) -> Entry:
    found = entry(message)
    if found.mtime is None or found.mode is None:
        raise ProtocolError(f"its guest sent a bad {'mtime' if found.mtime is None else 'mode'}")
    return found


def exit_code(claimed: int) -> int:
    if not 0 <= claimed <= 255:
        raise ProtocolError("its guest sent a bad exit_code")
    return claimed


def exit(ended: wire.Exit) -> Exit:
    return Exit(
        exit_code(ended["exit_code"]),
        max(ended["duration"], 0),
        Usage(max(ended["cpu_time"], 0), max(ended["peak_memory"], 0)),
        limits_met(ended["evidence"]),
        limits_met(ended["also_met"]),
    )


def limits_met(claimed: Sequence[object]) -> frozenset[Status]:
    return frozenset(status for status in _EVIDENCE if status in claimed)


def report(message: Unchecked) -> DeadlineReport:
    cell = checked(wire.CellReport, message)
    expired = (each for each in (Status.TIMEOUT, Status.CPU_LIMIT) if each == cell["expired"])
    return DeadlineReport(
        max(cell["duration"], 0), next(expired, None), limits_met(cell["also_met"])
    )


def reading(message: Unchecked) -> Reading:
    figures: Any = Reading(**checked(wire.Measured, message))
    return Reading._make(max(each, 0) for each in figures)


def no_loopback() -> PolicyError:
    return PolicyError(
        "this sandbox has no loopback of its own, and so no ports; "
        "use native, bubblewrap or docker, without network='host'"
    )


def failure(message: Unchecked) -> Exception:
    failed = checked(wire.Failure, message)
    number, path, text = failed["errno"], failed["path"], failed["message"][:_LONGEST_REASON]
    if number == _OUTSIDE:
        return PathError(
            f"{quote(path)} leads out of the workspace, or the folder given to files.under(); "
            "files.under('/') reaches all that the code can"
        )
    if number == NO_LOOPBACK:
        return no_loopback()
    if number == errno.EFBIG:
        return FileTooLargeError(
            f"{quote(path)} is larger than max_file; raise that, or use iter_bytes or download"
        )
    if number is None or number not in errno.errorcode:
        return BackendError(f"the sandbox failed: {text!r}; start a new one")
    return OSError(number, text if text.isprintable() else os.strerror(number), path)
