"""Signals for a guest, whose system may number them otherwise than the caller's does."""

import signal

_ABSENT_ON_WINDOWS = {"SIGKILL": 9, "SIGCONT": 18, "SIGSTOP": 19, "SIGURG": 23}
_NUMBERS = _ABSENT_ON_WINDOWS | {each.name: each.value for each in signal.Signals}

SIGINT = _NUMBERS["SIGINT"]
SIGKILL = _NUMBERS["SIGKILL"]
SIGCONT = _NUMBERS["SIGCONT"]
SIGSTOP = _NUMBERS["SIGSTOP"]
SIGURG = _NUMBERS["SIGURG"]


def name_of(number: int) -> str:
    """Empty for one that has only a number."""
    return next((name for name, known in _NUMBERS.items() if known == number), "")
