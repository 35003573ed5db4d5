"""Compile a seccomp profile in Docker's JSON format, through the system's libseccomp.

Only this machine's own system-call table is compiled, whatever `architectures` and `archMap` say:
the guard filter closes the others anyway.
"""

import ctypes
import errno
import json
import os
import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice

from hutch._launch.seccomp import bpf
from hutch._launch.seccomp.filters import ABSENT, THIS_MACHINE
from hutch._launch.seccomp.syscall_numbers import numbers
from hutch._model.errors import PolicyError
from hutch._os import libc

_LIBRARY = "libseccomp.so.2"
_MAX_BYTES = 1 << 20
_MAX_ERRNO = 4095
_MAX_RULES = 10_000  # each name is multiplied by its alternative arguments
_UNKNOWN_NAME = -1
_FOREIGN_NAME = -2  # like libseccomp, any other negative number for another machine's call
_BAD_ARCH_ATTRIBUTE = 2
_DOCKER_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}

_ACTIONS = {
    "SCMP_ACT_ALLOW": bpf.ALLOW,
    "SCMP_ACT_LOG": bpf.LOG,
    "SCMP_ACT_ERRNO": bpf.ERRNO,
    "SCMP_ACT_TRACE": bpf.TRACE,
    "SCMP_ACT_TRAP": bpf.TRAP,
    "SCMP_ACT_KILL": bpf.KILL_THREAD,
    "SCMP_ACT_KILL_THREAD": bpf.KILL_THREAD,
    "SCMP_ACT_KILL_PROCESS": bpf.KILL_PROCESS,
}
_PERMISSIVE = (bpf.ALLOW, bpf.LOG)
_OPERATORS = {
    "SCMP_CMP_NE": 1,
    "SCMP_CMP_LT": 2,
    "SCMP_CMP_LE": 3,
    "SCMP_CMP_EQ": 4,
    "SCMP_CMP_GE": 5,
    "SCMP_CMP_GT": 6,
    "SCMP_CMP_MASKED_EQ": 7,
}

_Object = dict[str, object]


class _Comparison(ctypes.Structure):
    """libseccomp's `struct scmp_arg_cmp`."""

    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("value_two", ctypes.c_uint64),
    )


# The call's name, its number, the action, and the comparisons that must all hold.
_Rule = tuple[str, int, int, list[_Comparison]]


def compile_profile(path: str, capabilities: Collection[str]) -> bytes:
    """Return the profile at `path` as a program for code that holds `capabilities`.

    Capabilities are named without their prefix, as in "NET_ADMIN".
    """
    try:
        profile = _read(path)
        default = _action(profile, "defaultAction", "defaultErrnoRet")
        held = {f"CAP_{name}" for name in capabilities}
        rules = list(islice(_rules(profile, held), _MAX_RULES + 1))
        if len(rules) > _MAX_RULES:
            raise PolicyError(f"it makes more than {_MAX_RULES:,} rules; use fewer names or args")
        if rules and default not in _PERMISSIVE:
            rules += _newer_calls(max(number for _, number, _, _ in rules))
        return _export(default, rules)
    except PolicyError as error:
        raise PolicyError(f"seccomp profile {path}: {error}") from None


def _read(path: str) -> _Object:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PolicyError(f"cannot read it ({reason}); name a readable JSON file") from None
    if len(content) > _MAX_BYTES:
        raise PolicyError("it is larger than 1 MiB; check that this is the right file")
    try:
        profile = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"it is not valid JSON ({error}); correct its syntax") from None
    return _object(profile, "the profile")


def _rules(profile: _Object, capabilities: set[str]) -> Iterator[_Rule]:
    for entry in _list(profile, "syscalls"):
        rule = _object(entry, 'each entry of "syscalls"')
        action = _action(rule, "action", "errnoRet")
        names, alternatives = _names(rule), _alternatives(rule)
        if not _applies(rule, capabilities):
            continue
        for name in names:
            number = _number(name)
            if number == _UNKNOWN_NAME and action not in _PERMISSIVE:
                # Skipping a misspelt denial would leave the call open.
                raise PolicyError(f"no system call is named {name!r}; {_spelling_advice(name)}")
            if number >= 0:
                yield from ((name, number, action, comparisons) for comparisons in alternatives)


def _newer_calls(newest: int) -> list[_Rule]:
    """Make calls newer than the profile look absent, as runc does, so that libc falls back."""
    known = numbers(THIS_MACHINE).items()
    return [(name, number, ABSENT, []) for name, number in known if number > newest]


def _action(source: _Object, key: str, errno_key: str) -> int:
    name = source.get(key)
    if name == "SCMP_ACT_NOTIFY":
        raise PolicyError("nothing here answers SCMP_ACT_NOTIFY; use SCMP_ACT_ERRNO or _ALLOW")
    action = _choice(source, key, _ACTIONS)
    if action in (bpf.ERRNO, bpf.TRACE):
        return action | _integer(source, errno_key, _MAX_ERRNO, default=errno.EPERM)
    return action


def _names(rule: _Object) -> list[str]:
    names, name = _strings(rule, "names"), rule.get("name")
    if name and isinstance(name, str) and not names:
        return [name]
    if name or rule.get("names") is None:
        raise PolicyError('give each rule either "names", a list, or "name", a string')
    return names


def _alternatives(rule: _Object) -> list[list[_Comparison]]:
    comparisons = [_comparison(_object(arg, 'each entry of "args"')) for arg in _list(rule, "args")]
    if len({comparison.index for comparison in comparisons}) < len(comparisons):
        # libseccomp tests an argument once in a rule; runc then lets any one comparison match.
        return [[comparison] for comparison in comparisons]
    return [comparisons]


def _comparison(arg: _Object) -> _Comparison:
    return _Comparison(
        _integer(arg, "index", 5),
        _choice(arg, "op", _OPERATORS),
        _integer(arg, "value", 2**64 - 1),
        _integer(arg, "valueTwo", 2**64 - 1),
    )


def _applies(rule: _Object, capabilities: set[str]) -> bool:
    includes = _conditions(_object(rule.get("includes") or {}, '"includes"'), capabilities)
    excludes = _conditions(_object(rule.get("excludes") or {}, '"excludes"'), capabilities)
    return all(includes) and not any(excludes)


def _conditions(source: _Object, capabilities: set[str]) -> list[bool]:
    met = [name in capabilities for name in _strings(source, "caps")]
    if arches := _strings(source, "arches"):
        met.append(_DOCKER_ARCH[THIS_MACHINE] in arches)
    if oldest := source.get("minKernel"):
        met.append(_version(os.uname().release) >= _version(oldest))
    return met


def _version(text: object) -> tuple[int, int]:
    if isinstance(text, str) and (match := re.match(r"(\d{1,9})\.(\d{1,9})", text)):
        return int(match[1]), int(match[2])
    raise PolicyError(f'"minKernel" is {text!r:.60}; write a version such as "4.8"')


def _number(name: str) -> int:
    if not (name.isascii() and name.isidentifier()):
        return _UNKNOWN_NAME
    # hutch's table comes first: the system's libseccomp may be older than the call.
    if name in numbers(THIS_MACHINE):
        return numbers(THIS_MACHINE)[name]
    if any(name in numbers(machine) for machine in _DOCKER_ARCH):
        return _FOREIGN_NAME
    return int(_libseccomp().seccomp_syscall_resolve_name(name.encode()))


def _spelling_advice(name: str) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name.lower(), numbers(THIS_MACHINE), n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else "correct or remove it"


def _object(value: object, what: str) -> _Object:
    if not isinstance(value, dict):
        raise PolicyError(f"{what} is {value!r:.60}; make it a JSON object")
    return value


def _list(source: _Object, key: str) -> list[object]:
    value = source.get(key)
    if value is None:
        return []
    if not isinstance(value, list):
        raise PolicyError(f'"{key}" is {value!r:.60}; make it a list')
    return value


def _strings(source: _Object, key: str) -> list[str]:
    values = _list(source, key)
    strings = [value for value in values if isinstance(value, str)]
    if len(strings) < len(values):
        raise PolicyError(f'"{key}" is {values!r:.60}; list only strings')
    return strings


def _integer(source: _Object, key: str, highest: int, default: int = 0) -> int:
    value = source.get(key)
    if value is None:
        return default
    if type(value) is not int or not 0 <= value <= highest:
        raise PolicyError(f'"{key}" is {value!r:.60}; use a whole number from 0 to {highest}')
    return value


def _choice(source: _Object, key: str, choices: dict[str, int]) -> int:
    value = source.get(key)
    if not isinstance(value, str) or value not in choices:
        found = "missing" if value is None else f"{value!r:.60}"
        raise PolicyError(f'"{key}" is {found}; use one of {", ".join(choices)}')
    return choices[value]


def _export(default: int, rules: list[_Rule]) -> bytes:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(default))
    if not context:
        raise PolicyError('libseccomp or the kernel lacks its "defaultAction"; choose another')
    try:
        library.seccomp_attr_set(context, _BAD_ARCH_ATTRIBUTE, bpf.KILL_PROCESS)
        for name, number, action, comparisons in rules:
            if action == default:
                continue  # libseccomp rejects a rule that changes nothing
            array = (_Comparison * len(comparisons))(*comparisons)
            if code := library.seccomp_rule_add_array(context, action, number, len(array), array):
                raise PolicyError(
                    f"libseccomp rejects a rule for {name} ({os.strerror(-code)}); "
                    "look for two that contradict each other"
                )
        with open(libc.memfd_create("seccomp"), "rb") as file:
            code = library.seccomp_export_bpf(context, file.fileno())
            file.seek(0)
            program = file.read()
    finally:
        library.seccomp_release(context)
    if code:
        raise PolicyError(f"libseccomp cannot compile it ({os.strerror(-code)}); simplify it")
    if len(program) > bpf.MAX_INSTRUCTIONS * bpf.INSTRUCTION.size:
        raise PolicyError("it is too long for the kernel; use fewer rules with arguments")
    return program


@cache
def _libseccomp() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise PolicyError(
            "compiling it needs libseccomp; install the libseccomp2 or libseccomp package"
        ) from None
    context, action, integer = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_int
    library.seccomp_init.argtypes = (action,)
    library.seccomp_init.restype = context
    library.seccomp_attr_set.argtypes = (context, integer, action)
    library.seccomp_rule_add_array.argtypes = (context, action, integer, integer, ctypes.c_void_p)
    library.seccomp_release.restype = None
    return library
