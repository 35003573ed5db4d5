"""Matching commands and calls against the rules, and collecting the issues."""

import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase

from hutch._validate.findings import Issue, Rule

MESSAGES = {
    "delete-root": "recursively deletes the root, a home folder or a system folder",
    "privilege": "asks for another user's privileges",
    "fork-bomb": "starts processes without end",
    "download-and-run": "runs what it has just downloaded, unread",
    "device-write": "writes straight to a disk or to memory",
    "system-permissions": "recursively changes the permissions of the root or a system folder",
    "shutdown": "stops the machine, or every process on it",
    "reverse-shell": "hands a shell to a network connection",
}


class UncheckedError(Exception):
    """The checker cannot continue from `line`, for the reason given."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


class MalformedError(UncheckedError):
    """The code's syntax is wrong."""


class IssueCollector:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._issues: dict[tuple[int, str], Issue] = {}

    @property
    def issues(self) -> list[Issue]:
        return [self._issues[key] for key in sorted(self._issues)]

    def flag(self, rule: str, line: int, message: str | None = None) -> None:
        self._issues.setdefault((line, rule), Issue(rule, line, message or MESSAGES[rule]))

    def saw_command(self, words: Sequence[str], line: int) -> None:
        named = (posixpath.basename(words[0]), *words[1:])
        for rule in self._rules:
            if isinstance(rule.command, str):
                start = tuple(rule.command.split())
                matches = start in (named[: len(start)], tuple(words[: len(start)]))
            else:
                matches = bool(rule.command and rule.command(named))
            if matches:
                self.flag(rule.name, line, rule.message)

    def saw_call(self, name: str, line: int) -> None:
        for rule in self._rules:
            if rule.call and fnmatchcase(name, rule.call):
                self.flag(rule.name, line, rule.message)
