"""Checking the options of `hutch.tools.create`. Needs no sandbox, only its policy."""

from collections.abc import Iterable
from typing import NamedTuple

from hutch._model.error_text import quote, unknown
from hutch._model.errors import PolicyError
from hutch._model.policy import Policy, limits_of
from hutch._sandbox.options import is_c_string, optional_duration
from hutch._validate.check import parse_rules
from hutch._validate.findings import Rule

NAMES = ("run_code", "exec_command", "read_file", "write_file", "edit_file", "list_files")
DEFAULT_MAX_TEXT = 16_000

_MIN_TEXT = 1000  # room for the status, the advice and a little of each stream


class ToolSettings(NamedTuple):
    """None stands for no restriction."""

    names: tuple[str, ...]
    allowed_commands: tuple[str, ...] | None
    default_timeout: float | None
    max_timeout: float | None
    rules: tuple[Rule, ...] | None
    max_text: int


def parse_settings(
    policy: Policy,
    include: object,
    allowed_commands: object,
    default_timeout: object,
    max_timeout: object,
    validate: object,
    max_text: object,
) -> ToolSettings:
    allowed = None if allowed_commands is None else _programs(allowed_commands)
    names = NAMES if allowed is None else tuple(name for name in NAMES if name != "run_code")
    if include is not None:
        names = _names(include, "include")
        for name in set(names) - set(NAMES):
            raise unknown("tool", name, NAMES)
    max_text = DEFAULT_MAX_TEXT if max_text is None else max_text
    if not isinstance(max_text, int) or max_text < _MIN_TEXT:
        raise PolicyError(f"max_text={quote(max_text)} must be {_MIN_TEXT} characters or more")
    rules = None
    if validate is not None and validate is not False:
        rules = parse_rules(None if validate is True else validate, "validate")
    default, most = _timeouts(limits_of(policy).timeout, default_timeout, max_timeout)
    return ToolSettings(names, allowed, default, most, rules, max_text)


def _names(value: object, field: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (None,)
    if not all(isinstance(name, str) for name in names):
        raise PolicyError(f"{field}={quote(value)} must be a list of names")
    return tuple(dict.fromkeys(map(str, names)))


def _programs(value: object) -> tuple[str, ...]:
    names = _names(value, "allowed_commands")
    for name in names:
        if name.split() != [name] or not is_c_string(name) or set(name) & set("*?,"):
            raise PolicyError(
                f"{quote(name)} in allowed_commands must be a program's name or path, like 'ls'; "
                "its arguments cannot be restricted"
            )
    return names


def _timeouts(
    of_policy: float | None, default_timeout: object, max_timeout: object
) -> tuple[float | None, float | None]:
    """Unless `max_timeout` says so, the model can ask for no more than the defaults."""
    default = of_policy
    if default_timeout is not None:
        default = optional_duration(default_timeout, "default_timeout")
    if max_timeout is None:
        return default, default and of_policy and max(default, of_policy)
    most = optional_duration(max_timeout, "max_timeout")
    if most is None or (default is not None and default <= most):
        return default, most
    if default_timeout is not None:
        raise PolicyError(f"default_timeout is above max_timeout={most:g}; lower it, or raise that")
    return most, most
