"""Checking shell commands, and the code that they hand to interpreters."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hutch._validate import programs
from hutch._validate.collector import IssueCollector
from hutch._validate.paths import UNKNOWN, is_device
from hutch._validate.shell_syntax import Command, commands

_DOWNLOADERS = ("curl", "wget")
_INTERPRETERS = (
    (re.compile(r"(?:ba|da|z|k|a)?sh|su|source|\."), "bash", re.compile(r"-[a-z]{0,6}c")),
    (re.compile(r"python[\d.]*"), "python", re.compile(r"-[A-Za-z]{0,6}c")),
    (re.compile(r"node(?:js)?"), "node", re.compile(r"-p?e|-p|--eval|--print")),
    (re.compile(r"perl|ruby|php"), "other", re.compile(r"-[a-z]{0,6}[eEr]")),
)


class Snippet(NamedTuple):
    """Code within code, which is checked in its turn."""

    language: str
    code: str
    line: int
    in_place: bool = False
    """Its lines are lines of the source. In a string literal they need not be."""


class _Interpreter(NamedTuple):
    language: str
    code: str | None = None
    script: str | None = None
    """With neither code nor a script, it runs its standard input."""


def check(script: str, report: IssueCollector) -> list[Snippet]:
    return _check_commands(commands(script), report)


def check_argv(words: list[str], line: int, report: IssueCollector) -> list[Snippet]:
    """For a program that another language starts without a shell."""
    snippets = _check_commands([Command(line, words)], report)
    return [each._replace(in_place=False) for each in snippets]


def _check_commands(found: Sequence[Command], report: IssueCollector) -> list[Snippet]:
    snippets: list[Snippet] = []
    downloads: set[Command | None] = set()  # those whose output may hold one
    for command in found:
        words = _check_words(command, report)
        name = programs.name_of(words) if words else ""
        piped = command.piped_from in downloads
        substituted = not downloads.isdisjoint(command.substituted)
        if piped or substituted or name in _DOWNLOADERS:
            downloads.add(command)
        if command.forks and name == command.function:
            report.flag("fork-bomb", command.line)
        if not (interpreter := _interpreter(name, words[1:])):
            continue
        language, code, script = interpreter
        if code is None and script is None:
            snippets += [Snippet(language, text, line, True) for line, text in command.stdin]
            runs_download = piped or substituted
        else:
            snippets += [Snippet(language, code, command.line, True)] if code else []
            runs_download = substituted and (code or script or "").strip() == UNKNOWN
        if runs_download:
            report.flag("download-and-run", command.line)
        if language == "bash" and any(map(_is_socket, command.writes)):
            report.flag("reverse-shell", command.line)
    return snippets


def _check_words(command: Command, report: IssueCollector) -> Sequence[str]:
    """Returns the words of the program that runs in the end."""
    if any(map(is_device, command.writes)):
        report.flag("device-write", command.line)
    words: Sequence[str] = ()
    for words in programs.layers(command.words):
        report.saw_command(words, command.line)
        if rule := programs.broken_rule(words):
            report.flag(rule, command.line)
    return words


def _interpreter(name: str, arguments: Sequence[str]) -> _Interpreter | None:
    if name == "eval":
        return _Interpreter("bash", code=" ".join(arguments))
    for program, language, code_flag in _INTERPRETERS:
        if not program.fullmatch(name):
            continue
        for at, word in enumerate(arguments):
            if code_flag.fullmatch(word):
                return _Interpreter(language, code="".join(arguments[at + 1 : at + 2]))
            if word in ("-", "-s", "/dev/stdin") and name != "su":
                break
            is_option = word.startswith(("-", "+")) or word == "pipefail" or name == "su"
            if not is_option:
                return _Interpreter(language, script=word)
        return _Interpreter(language)
    return None


def _is_socket(path: str) -> bool:
    return path.startswith(("/dev/tcp/", "/dev/udp/"))
