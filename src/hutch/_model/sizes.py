"""Sizes in bytes, read and written as Docker does: every unit is binary."""

from numbers import Real
from typing import cast

from hutch._model.error_text import quote, unknown
from hutch._model.errors import PolicyError

_PREFIXES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40, "p": 2**50}
_UNITS = {"": 1, "b": 1} | {
    prefix + ending: factor
    for prefix, factor in _PREFIXES.items()
    for ending in ("", "b", "i", "ib")
}
_MAX_DIGITS = 40

# Far beyond any machine, yet sums of such sizes still fit the kernel's 64-bit counters.
LARGEST_SIZE = 2**50


def parse_size(value: object, field: str) -> int:
    """Return the bytes in `value`, a number or text such as "256m". Errors name `field`."""
    if isinstance(value, str):
        size = _parse_text(value, field)
    elif isinstance(value, Real) and not isinstance(value, bool):
        size = _parse_number(cast("float", value), field)
    else:
        raise _not_a_size(value, field)
    if size > LARGEST_SIZE:
        raise PolicyError(
            f"{field}={quote(value)} is too large; the most is {format_size(LARGEST_SIZE)!r}"
        )
    return size


def format_size(n: int) -> str:
    """Return `n` bytes as text that `parse_size` reads, rounded to two decimals: "1.5g"."""
    for prefix, factor in reversed(_PREFIXES.items()):
        if n >= factor:
            return f"{n / factor:.2f}".rstrip("0").removesuffix(".") + prefix
    return f"{n}b"


def _parse_number(value: float, field: str) -> int:
    try:
        size = int(value)
    except (ValueError, OverflowError):  # NaN and the infinities
        raise _not_a_size(value, field) from None
    if size < 0 or size != value:
        raise _not_a_size(value, field)
    return size


def _parse_text(text: str, field: str) -> int:
    lowered = text.strip().lower()
    number = lowered.rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = lowered.removeprefix(number)
    whole, _, fraction = number.rstrip().partition(".")
    digits = whole + fraction
    if not (digits.isascii() and digits.isdigit() and len(digits) <= _MAX_DIGITS):
        raise _not_a_size(text, field)
    if unit not in _UNITS:
        hint = unknown("unit", unit, ["b", *(f"{prefix}b" for prefix in _PREFIXES)])
        raise PolicyError(f"{field}={quote(text)} is not a size: {hint}")
    if _UNITS[unit] == 1 and fraction.strip("0"):  # more likely a forgotten unit than half a byte
        raise _not_a_size(text, field)
    return int(digits) * _UNITS[unit] // int(10 ** len(fraction))


def _not_a_size(value: object, field: str) -> PolicyError:
    return PolicyError(
        f"{field}={quote(value)} is not a size; "
        "give a whole number of bytes, or text such as '256m' or '1.5g'"
    )
