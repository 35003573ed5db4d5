"""`hutch.validate`."""

import re
from collections.abc import Iterable, Sequence

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.languages import find_language
from hutch._validate import javascript, python, shell
from hutch._validate.collector import IssueCollector, MalformedError, UncheckedError
from hutch._validate.findings import Rule, Validation

MAX_CODE_LENGTH = 2**20  # Python's tree can be a few hundred times the size of its source

_MAX_DEPTH = 4
_CHECKERS = {
    "python": python.check,
    "bash": shell.check,
    "node": javascript.check,
    "deno": javascript.check,
}


def validate(
    code: str, language: str | None = None, *, rules: Iterable[Rule] | None = None
) -> Validation:
    """Look for destructive patterns in Python, shell or JavaScript, without running it.

    This is advice, not a boundary: code that means to get past it will. `rules` are added to the
    built-in ones. Code that cannot be read to its end gets an issue of the rule "unchecked".
    """
    if not isinstance(code, str):
        raise PolicyError(f"code must be text, not {type(code).__name__}")
    name, added = find_language(language or "python").name, parse_rules(rules, "rules")
    if not can_check(name, added):
        raise PolicyError(
            f"there are no rules for {name}; only python, bash, node and deno have any"
        )
    own = [rule for rule in added if _applies(rule, name)]
    report = IssueCollector(own)
    if len(code) > MAX_CODE_LENGTH:
        report.flag(
            "unchecked", 1, f"not checked: it is longer than {MAX_CODE_LENGTH:,} characters"
        )
    elif "\0" in code:
        report.flag("unchecked", 1, "not checked: it holds NUL; if it is UTF-16, save it as UTF-8")
    else:
        source = re.sub(r"\r\n?", "\n", code.removeprefix("\ufeff"))
        _NestedChecker(own, len(source)).read(name, source, report)
        _search(source, report, own)
    return Validation(report.issues)


def parse_rules(rules: object, field: str) -> tuple[Rule, ...]:
    given = () if rules is None else tuple(rules) if isinstance(rules, Iterable) else (rules,)
    if not all(isinstance(rule, Rule) for rule in given):
        raise PolicyError(f"{field}={quote(rules)} must be a list of hutch.Rule")
    return given


def can_check(language: str, rules: Sequence[Rule]) -> bool:
    return language in _CHECKERS or any(rule.pattern and _applies(rule, language) for rule in rules)


def _applies(rule: Rule, language: str) -> bool:
    return rule.languages is None or language in rule.languages


class _NestedChecker:
    """Reads code and the code within it, up to a multiple of the input's length in all."""

    def __init__(self, rules: Sequence[Rule], length: int) -> None:
        self._rules = rules
        self._budget = 2 * _MAX_DEPTH * length + 2**16

    def read(self, language: str, source: str, report: IssueCollector, depth: int = 0) -> None:
        self._budget -= len(source)
        try:
            if depth > _MAX_DEPTH or self._budget < 0:
                raise UncheckedError(1, "it holds code within code too many times over")
            snippets = _CHECKERS[language](source, report) if language in _CHECKERS else []
        except UncheckedError as error:
            # Inner code often has holes, such as a shell variable, that are filled as it runs.
            if not (depth and isinstance(error, MalformedError)):
                report.flag("unchecked", error.line, f"not checked: {error}")
            return
        for snippet in snippets:
            inner = IssueCollector(self._rules)
            self.read(snippet.language, snippet.code, inner, depth + 1)
            for issue in inner.issues:
                line = snippet.line + (issue.line - 1 if snippet.in_place else 0)
                report.flag(issue.rule, line, issue.message)


def _search(source: str, report: IssueCollector, rules: Sequence[Rule]) -> None:
    for rule in rules:
        line, counted = 1, 0
        for match in re.finditer(rule.pattern, source) if rule.pattern else ():
            line += source.count("\n", counted, match.start())
            counted = match.start()
            report.flag(rule.name, line, rule.message)
