"""Parsing and validating a guest's replies. Every field is untrusted."""

import errno
import os
import re
from typing import Any, get_args

from hutch._client.channel import Message
from hutch._model.deadlines import DeadlineReport
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, FileTooLargeError, PathError, PolicyError
from hutch._model.operations import Entry, EntryType, Exit, Reading
from hutch._model.result import Status, Usage
from hutch._wire.framing import NO_LOOPBACK, ProtocolError

_OUTSIDE = 0
_LARGEST = 2**63
_LONGEST_REASON = 600
_PATHS = ("path", "target", "twin")
_INVALID_PATH_CHARS = re.compile(
    "[\0\ud800-\udc7f\udd00-\udfff]"
)  # other surrogates stand for bytes
_ENTRY_TYPES = get_args(EntryType)
_EVIDENCE = (
    Status.TIMEOUT,
    Status.CPU_LIMIT,
    Status.MEMORY_LIMIT,
    Status.DISK_LIMIT,
    Status.PROCESS_LIMIT,
)


def field(message: Message, name: str, *kinds: type | None) -> Any:
    value: Any = message.get(name)
    if (kind := None if value is None else type(value)) not in kinds:
        raise ProtocolError(f"its guest sent a bad {name}")
    if (kind is int or kind is float) and not -_LARGEST <= value <= _LARGEST:
        raise ProtocolError(f"its guest sent a {name} that is out of range")
    if kind is str and name in _PATHS and _INVALID_PATH_CHARS.search(value):
        raise ProtocolError(f"its guest sent a {name} that no file could have")
    return value


def _amount(message: Message, name: str, *kinds: type) -> Any:
    return max(field(message, name, int, *kinds), 0)


def entry(message: Message) -> Entry:
    if (kind := field(message, "type", str)) not in _ENTRY_TYPES:
        raise ProtocolError("its guest sent a bad type")
    return Entry(
        path=field(message, "path", str),
        type=kind,
        size=_amount(message, "size"),
        mtime=field(message, "mtime", float, int),
        mode=field(message, "mode", int) & 0o7777,
        target=field(message, "target", str if kind == "symlink" else None),
        version=field(message, "version", str),
        twin=field(message, "twin", str, None),
    )


def exit(message: Message) -> Exit:
    if not 0 <= (exit_code := field(message, "exit_code", int)) <= 255:
        raise ProtocolError("its guest sent a bad exit_code")
    return Exit(
        exit_code,
        _amount(message, "duration", float),
        Usage(_amount(message, "cpu_time", float), _amount(message, "peak_memory")),
        limits_met(message, "evidence"),
        limits_met(message, "also_met"),
    )


def limits_met(message: Message, name: str) -> frozenset[Status]:
    claimed = field(message, name, list)
    return frozenset(status for status in _EVIDENCE if status in claimed)


def report(message: Message) -> DeadlineReport:
    claimed = field(message, "expired", str, None)
    expired = next((each for each in (Status.TIMEOUT, Status.CPU_LIMIT) if each == claimed), None)
    return DeadlineReport(
        _amount(message, "duration", float), expired, limits_met(message, "also_met")
    )


def reading(message: Message) -> Reading:
    counts = ("memory", "peak_memory", "processes", "disk", "oom_kills", "refused_forks")
    return Reading(
        cpu_time=_amount(message, "cpu_time", float),
        disk_full=field(message, "disk_full", bool),
        **{name: _amount(message, name) for name in counts},
    )


def no_loopback() -> PolicyError:
    return PolicyError(
        "this sandbox has no loopback of its own, and so no ports; "
        "use native, bubblewrap or docker, without network='host'"
    )


def failure(message: Message) -> Exception:
    number = field(message, "errno", int, None)
    path = field(message, "path", str, None)
    text = field(message, "message", str)[:_LONGEST_REASON]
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
    if number not in errno.errorcode:
        return BackendError(f"the sandbox failed: {text!r}; start a new one")
    return OSError(number, text if text.isprintable() else os.strerror(number), path)
