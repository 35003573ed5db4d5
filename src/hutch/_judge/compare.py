"""Deciding whether an answer is the expected one. This happens outside the sandbox."""

import math
import re
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, Literal

from hutch._model.error_text import quote, unknown
from hutch._model.errors import PolicyError

Compare = Literal["tokens", "exact"] | Callable[[Any, Any], object]

_MODES = ("tokens", "exact")
_NUMBER = re.compile(rb"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?")
_PREVIEW_BYTES = 40


def check_comparison(compare: Any, tolerance: Any) -> None:
    if not (compare is None or callable(compare) or compare in _MODES):
        raise unknown("comparison", compare, _MODES)
    if tolerance is None:
        return
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float):
        raise PolicyError(f"tolerance={quote(tolerance)} must be a number, such as 1e-6")
    if not 0 <= tolerance < 1e300:
        raise PolicyError(f"tolerance={quote(tolerance)} must be finite, and not negative")
    if compare not in (None, "tokens"):
        raise PolicyError("tolerance= goes only with compare='tokens'; leave one out")


def exact_difference(actual: bytes, expected: bytes) -> str | None:
    if actual == expected:
        return None
    lines = zip_longest(actual.splitlines(keepends=True), expected.splitlines(keepends=True))
    return next(
        _mismatch(f"line {number}", got, wanted)
        for number, (got, wanted) in enumerate(lines, 1)
        if got != wanted
    )


def token_difference(actual: bytes, expected: bytes, tolerance: float | None) -> str | None:
    tokens = actual.split(), expected.split()
    if tokens[0] == tokens[1]:  # the usual case, without a step of Python for each token
        return None
    for number, (got, wanted) in enumerate(zip_longest(*tokens), 1):
        if got == wanted:
            continue
        are_numbers = got and wanted and _NUMBER.fullmatch(got) and _NUMBER.fullmatch(wanted)
        if tolerance is None or not are_numbers or not _near(float(got), float(wanted), tolerance):
            return _mismatch(f"token {number}", got, wanted)
    return None


def value_difference(actual: Any, expected: Any, tolerance: float | None) -> str | None:
    if _same(actual, expected, tolerance):
        return None
    return f"expected {quote(expected)}, got {quote(actual)}"


def _same(actual: Any, expected: Any, tolerance: float | None) -> bool:
    """Of JSON values, so True is not 1. NaN is the same as NaN."""
    if {type(actual), type(expected)} <= {int, float}:
        if actual == expected or (actual != actual and expected != expected):
            return True
        return tolerance is not None and _near(actual, expected, tolerance)
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, dict):
        same_keys = actual.keys() == expected.keys()
        return same_keys and all(_same(actual[key], expected[key], tolerance) for key in expected)
    if isinstance(expected, list):
        same_length = len(actual) == len(expected)
        return same_length and all(
            _same(got, wanted, tolerance) for got, wanted in zip(actual, expected, strict=True)
        )
    return bool(actual == expected)


def _near(actual: float, expected: float, tolerance: float) -> bool:
    """Absolutely, or relative to what was expected."""
    try:
        allowed = tolerance * max(1, abs(expected))
        return math.isfinite(expected) and abs(actual - expected) <= allowed
    except OverflowError:  # an integer too large for a float
        return False


def _mismatch(place: str, got: bytes | None, wanted: bytes | None) -> str:
    return f"{place}: expected {_show(wanted)}, got {_show(got)}"


def _show(piece: bytes | None) -> str:
    if piece is None:
        return "the end of the output"
    ellipsis = "..." if len(piece) > _PREVIEW_BYTES else ""
    return repr(piece[:_PREVIEW_BYTES].decode(errors="replace")) + ellipsis
