"""The data that goes to a called function and comes back from it."""

import json
from typing import Any

from hutch._judge.inside.encode import DEEPEST, encode
from hutch._model.errors import PolicyError

_SCALARS = frozenset({type(None), bool, int, float, str})
_LITERALS = _SCALARS | {bytes, complex, list, tuple, set, frozenset, dict}
_BYTES_PER_VALUE = 8


def as_json(value: object, what: str) -> str:
    try:
        return encode(value)
    except (TypeError, ValueError) as error:
        raise PolicyError(f"{what} holds {error}; use numbers, text, lists and dicts") from None


def decode(text: str | bytes) -> Any:
    """Raises `ValueError` for whatever `encode` could not have made."""
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if problem := _find_problem(value):
        raise ValueError(problem)
    return value


def estimate_size(value: Any) -> int:
    """About how long a decoded value's text was. It takes up to ten times that in memory."""
    size, level = 0, [value]
    while level:
        size += sum(len(each) for each in level if type(each) is str)
        size += sum(each.bit_length() // 8 for each in level if type(each) is int)
        containers, level = [each for each in level if type(each) in (list, dict)], []
        for each in containers:
            level += [*each, *each.values()] if isinstance(each, dict) else each
        size += _BYTES_PER_VALUE * len(level)
    return size


def check_literal(value: object, what: str) -> None:
    if problem := _find_problem(value):
        raise PolicyError(f"{what} holds {problem}; use built-in numbers, text, lists and dicts")


def _find_problem(value: object) -> str | None:
    level: list[Any] = [value]
    for _ in range(DEEPEST + 1):
        # By identity, or a list that holds itself twice would double at each level.
        containers = {id(each): each for each in level if type(each) not in _SCALARS}
        level = []
        for each in containers.values():
            if type(each) not in _LITERALS:
                return f"an object of type {type(each).__name__}"
            if not isinstance(each, bytes | complex):
                level += [*each, *each.values()] if isinstance(each, dict) else each
        if not level:
            return None
    return f"data nested more than {DEEPEST} deep"
