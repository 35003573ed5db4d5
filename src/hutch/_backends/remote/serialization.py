"""Policies, exits and errors as JSON. What is read here came from a server, and is hostile."""

import dataclasses
import errno
import json
import os
from contextlib import suppress
from typing import Any, get_args

from hutch._client.channel import Message
from hutch._client.replies import field, limits_met
from hutch._model import errors
from hutch._model.deadlines import DeadlineReport
from hutch._model.leases import Lease
from hutch._model.limits import UNLIMITED, Limits
from hutch._model.operations import Entry, EntryType, Exit, Stream
from hutch._model.policy import Policy, field_values, policy_from_values
from hutch._model.result import Status, Usage
from hutch._wire import framing

KINDS: dict[Stream, int] = {"stdout": framing.DATA, "stderr": framing.STDERR, "side": framing.SIDE}
REPORTED_FIELDS = (*Limits._fields, "on_output_limit", "network")
"""The fields of a policy that a server tells its clients."""

_LONGEST_TEXT = 2000
_LARGEST_METADATA = 64 * 2**10


class OverloadedError(errors.BackendError):
    """The server has no room for this now. Nothing has run, so it can be asked again."""


_ERRORS: dict[str, type[errors.HutchError]] = {
    kind.__name__: kind
    for kind in (
        OverloadedError,
        errors.PathError,
        errors.PolicyError,
        errors.FileTooLargeError,
        errors.InstallError,
        errors.SandboxClosedError,
        errors.BackendUnavailableError,
        errors.BackendError,
    )
}


def write_field(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if hasattr(value, "keys"):
        return dict(value)  # type: ignore[call-overload]
    return str(value) if value is UNLIMITED else value


def write_policy(policy: Policy) -> Message:
    return {name: write_field(getattr(policy, name)) for name in REPORTED_FIELDS}


def read_policy(message: Message) -> Policy:
    """Nothing in it counts as given: it describes a sandbox, and requires nothing."""
    values = field(message, "policy", dict)
    try:
        policy = Policy(**{name: values.get(name) for name in REPORTED_FIELDS})
    except errors.PolicyError:
        raise framing.ProtocolError("a bad policy") from None
    return policy_from_values(field_values(policy), frozenset())


def write_metadata(lease: Lease) -> Message:
    """Metadata must be JSON only if the sandbox is detached, and so outlives the caller."""
    with suppress(TypeError, ValueError, RecursionError):
        text = json.dumps(dict(lease.metadata), allow_nan=False)
        if len(text) <= _LARGEST_METADATA:
            return framing.decode(text.encode())
    if lease.detach:
        raise errors.PolicyError(
            "metadata must be JSON values, of at most 64 KiB, to be kept on a server"
        )
    return {}


def read_unsupported(message: Message) -> dict[str, str]:
    gaps = field(message, "gaps", dict)
    return {printable(name): printable(field(gaps, name, str)) for name in gaps}


def read_entry(message: Message) -> Entry:
    if (kind := field(message, "type", str)) not in get_args(EntryType):
        raise framing.ProtocolError("a bad type")
    mode = field(message, "mode", int, None)
    return Entry(
        field(message, "path", str),
        kind,
        field(message, "size", int),
        field(message, "mtime", float, int, None),
        mode and mode & 0o7777,
        field(message, "target", str if kind == "symlink" else None),
        field(message, "version", str),
        field(message, "twin", str, None),
    )


def write_exit(ended: Exit) -> Message:
    limits = {"evidence": sorted(ended.evidence), "also_met": sorted(ended.also_met)}
    return ended._asdict() | {"usage": vars(ended.usage)} | limits


def write_report(report: DeadlineReport) -> Message:
    return report._asdict() | {"also_met": sorted(report.also_met)}


def read_exit(message: Message) -> Exit:
    if not 0 <= (exit_code := field(message, "exit_code", int)) <= 255:
        raise framing.ProtocolError("a bad exit_code")
    usage, claimed = field(message, "usage", dict), field(message, "evidence", list)
    return Exit(
        exit_code,
        field(message, "duration", float, int),
        Usage(field(usage, "cpu_time", float, int, None), field(usage, "peak_memory", int, None)),
        frozenset(status for status in Status if status in claimed),
        limits_met(message, "also_met"),
    )


def read_event(message: Message) -> tuple[str, dict[str, Any]]:
    kind = field(message, "kind", str)
    details = {"host": printable(field(message, "host", str)), "port": field(message, "port", int)}
    if kind == "NetworkDenied":
        return kind, details | {"reason": printable(field(message, "reason", str))}
    names = field(message, "secrets", list, None) or []
    if kind != "NetworkAllowed" or not all(isinstance(name, str) for name in names):
        raise framing.ProtocolError("a bad event")
    return kind, details | {"secrets": tuple(map(printable, names))}


def write_error(error: Exception) -> Message:
    if isinstance(error, OSError):
        path = error.filename if isinstance(error.filename, str) else None
        return {"type": "OSError", "message": error.strerror, "errno": error.errno, "path": path}
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return {"type": name, "message": str(error)}
    return {"type": "BackendError", "message": "the server failed unexpectedly; see its log"}


def read_error(message: Message) -> Exception:
    text = printable(field(message, "message", str, None) or "")
    if (number := field(message, "errno", int, None)) in errno.errorcode:
        return OSError(number, text or os.strerror(number), field(message, "path", str, None))
    return _ERRORS.get(field(message, "type", str), errors.BackendError)(text)


def printable(text: str) -> str:
    """Short, and unable to drive the terminal that shows it."""
    shown = text[:_LONGEST_TEXT]
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)
