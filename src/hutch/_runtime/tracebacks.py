"""Tracebacks that are safe to log."""

import os
import traceback


def without_messages(error: BaseException) -> str:
    """With its causes. A message may quote a command, its output, a file's name or a secret."""
    return "".join(_lines(error, set())).rstrip()


def _lines(error: BaseException, seen: set[int]) -> list[str]:
    seen.add(id(error))
    # Not `format_tb`: its `ast.parse`, run by the collector, breaks one that is under way.
    frames = traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__))
    lines = ["Traceback (most recent call last):\n", *frames.format()]
    number = error.errno if isinstance(error, OSError) else None
    reason = f": {os.strerror(number)}" if isinstance(number, int) else ""
    lines.append(f"{type(error).__name__}{reason}\n")
    causes = [error.__cause__ if error.__suppress_context__ else error.__context__]
    for cause in [*causes, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]:
        if cause is not None and id(cause) not in seen:
            lines += ["Caused by:\n", *_lines(cause, seen)]
    return lines
