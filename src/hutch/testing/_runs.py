"""Checks of one program in a sandbox of its own."""

from hutch.testing._expect import ended, same
from hutch.testing._form import Subject, check


@check
def output_and_exit_code_come_back(subject: Subject) -> None:
    ended(subject.run("print(6 * 7)"), "ok", "42\n")
    result = subject.run("import sys; print('out'); print('err', file=sys.stderr); sys.exit(3)")
    ended(result, "error", "out\n")
    same((result.stderr, result.exit_code), ("err\n", 3))
