"""Wrapping a solution in the script that calls it or tests it, and reading that script's report."""

import json
import marshal
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hutch._backends.interface import Connection
from hutch._batch.cases import Case
from hutch._model.errors import FileTooLargeError, PathError, PolicyError
from hutch._model.spelling import quote
from hutch._sandbox.programs import Program

_MARSHAL_VERSION = 4  # every Python 3 since 3.4 reads it
_LONGEST_WORD = 16


class Report(NamedTuple):
    """As hostile as any output. The word is empty if there was none, or "large" if it was."""

    word: str = ""
    detail: bytes = b""


def has_trials(program: Program) -> bool:
    return program.language.name in _WRITERS


def check_case(program: Program, case: Case) -> None:
    if case._kind == "stdin":
        return
    if not has_trials(program):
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


async def read_report(connection: Connection, name: str, limit: int | None) -> Report:
    pieces = connection.read((connection.tmpdir,), name, limit and limit + _LONGEST_WORD)
    try:
        content = b"".join([piece async for piece in pieces])
    except FileTooLargeError:
        return Report("large")
    except (OSError, PathError):  # which the code can bring about
        return Report()
    word, _, detail = content.partition(b"\n")
    return Report(word[:_LONGEST_WORD].decode(errors="replace"), detail)


def _python(source: bytes, case: Case | None, report_path: str) -> str:
    step = (case.test or case.call, case.args, case.kwargs) if case else ("", (), {})
    kind = case._kind if case else "compile"
    order = marshal.dumps((kind, report_path, source, *step), _MARSHAL_VERSION)  # type: ignore[arg-type]
    if kind == "call":
        return f"{_loader('encode.py', 'trial.py')}trial({order!r}, encode)\n"
    return f"{_loader('trial.py')}trial({order!r})\n"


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
    order = json.dumps([case._kind if case else "compile", report_path, text, *step])
    return f"{_source('trial.cjs')}trial({order});\n"


_WRITERS: dict[str, Callable[[bytes, Case | None, str], str]] = {"python": _python, "node": _node}


@cache
def _source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), "inside", name), encoding="utf-8") as file:
        return file.read()
