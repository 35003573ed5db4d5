"""Wrapping a solution in the harness that calls or tests it, and reading the harness's report.

A language's harness is `inside/LANGUAGE_harness.*`, with a function in `_WRITERS` that calls it.
"""

import json
import marshal
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hutch._judge.cases import Case
from hutch._model.backend import Connection
from hutch._model.error_text import quote
from hutch._model.errors import FileTooLargeError, PathError, PolicyError
from hutch._sandbox.exec.programs import Program

_MARSHAL_VERSION = 4  # every Python 3 since 3.4 reads it
_MAX_STATUS_LENGTH = 16


class HarnessReport(NamedTuple):
    """Untrusted, like any output. `status` is "" with no report, and "large" if oversized."""

    status: str = ""
    detail: bytes = b""


def has_harness(program: Program) -> bool:
    return program.language.name in _WRITERS


def check_case(program: Program, case: Case) -> None:
    if case._kind == "stdin":
        return
    if not has_harness(program):
        raise PolicyError(
            f"{case._kind}= needs Python or JavaScript; "
            f"judge {program.language.name} with stdin= and expected="
        )
    if case._kind == "call" and program.language.name == "node":
        if case.kwargs:
            raise PolicyError("JavaScript has no keyword arguments; put an object in args")
        try:
            json.dumps(case.args)
        except (TypeError, ValueError):
            raise PolicyError(f"args={quote(case.args)} must be JSON, for JavaScript") from None


def wrap(program: Program, case: Case | None, report_path: str) -> Program:
    """With no case, the script only compiles the solution."""
    script = _WRITERS[program.language.name](program.source, case, report_path)
    return program._replace(source=script.encode())


async def read_report(connection: Connection, name: str, limit: int | None) -> HarnessReport:
    chunks = connection.read((connection.tmpdir,), name, limit and limit + _MAX_STATUS_LENGTH)
    try:
        content = b"".join([chunk async for chunk in chunks])
    except FileTooLargeError:
        return HarnessReport("large")
    except (OSError, PathError):  # which the code can bring about
        return HarnessReport()
    status, _, detail = content.partition(b"\n")
    return HarnessReport(status[:_MAX_STATUS_LENGTH].decode(errors="replace"), detail)


def _python(source: bytes, case: Case | None, report_path: str) -> str:
    step = (case.test or case.call, case.args, case.kwargs) if case else ("", (), {})
    kind = case._kind if case else "compile"
    request = marshal.dumps((kind, report_path, source, *step), _MARSHAL_VERSION)  # type: ignore[arg-type]
    if kind == "call":
        return f"{_loader('encode.py', 'python_harness.py')}run_harness({request!r}, encode)\n"
    return f"{_loader('python_harness.py')}run_harness({request!r})\n"


@cache
def _loader(*names: str) -> str:
    """Compiling these takes longer than most cases do, so the same Python is sent bytecode."""
    source = "".join(map(_source, names))
    bytecode = marshal.dumps(compile(source, "<judge>", "exec", dont_inherit=True, optimize=2))
    return (
        "import marshal, sys\n"
        f"exec(marshal.loads({bytecode!r}) if sys.version == {sys.version!r} else {source!r})\n"
    )


def _node(source: bytes, case: Case | None, report_path: str) -> str:
    step = (case.test or case.call, case.args) if case else ("", ())
    text = source.decode("utf-8-sig", errors="replace")
    request = json.dumps([case._kind if case else "compile", report_path, text, *step])
    return f"{_source('node_harness.cjs')}run_harness({request});\n"


_WRITERS: dict[str, Callable[[bytes, Case | None, str], str]] = {"python": _python, "node": _node}


@cache
def _source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), "inside", name), encoding="utf-8") as file:
        return file.read()
