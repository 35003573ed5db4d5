"""Splitting a shell script into its simple commands, in one pass.

This is less than bash's grammar, and tolerates bad syntax. `shlex` will not do: it knows nothing
of substitutions or here-documents, and cannot tell a quoted `;` from a real one.
"""

import re
from dataclasses import dataclass, field

from hutch._validate.collector import UncheckedError
from hutch._validate.paths import UNKNOWN

_MAX_DEPTH = 40

_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"\d{0,4}(<<<|<<-?|&>>?|>>|>\||[<>]&|<>|[<>](?!\())")
_OPERATOR = re.compile(r"\|\||&&|\|&?|[;&\n()]")
_ARITHMETIC = re.compile(r"\(\((?>[^()`]|(?<!\$)\([^()`]*+\))*+\)\)")
_EMPTY_PARENTHESES = re.compile(r"\([ \t]*\)")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>'"`$\\]+""")
_PLAIN_IN_QUOTES = re.compile(r'[^"`$\\]+')
_SINGLE_QUOTED = re.compile(r"'([^']*+)'?|\$'((?>[^'\\]|\\.)*+)'?", re.DOTALL)
_SUBSTITUTION = re.compile(r"[$<>]\(|`")
_LINE = re.compile(r"([^\n]*)\n?")
_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "!"}


@dataclass(eq=False)
class Command:
    """Words are without their quotes, and hold `UNKNOWN` in place of each substitution."""

    line: int
    words: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    stdin: list[tuple[int, str]] = field(default_factory=list)
    """Here-documents and here-strings, each with its first line."""
    substituted: list["Command"] = field(default_factory=list)
    piped_from: "Command | None" = None
    forks: bool = False
    """It is in the background, or feeds a pipe."""
    function: str | None = None
    """The function whose body it is in."""


def commands(script: str) -> list[Command]:
    """Each command comes after those that it is piped from or that are substituted into it."""
    reader = _Reader(script)
    reader.read_list("")
    return reader.found


def _drop_patterns(last: Command | None) -> None:
    """What looked like a pipeline was the `a|b)` of a `case`."""
    while last:
        last.words.clear()
        last = last.piped_from


class _Reader:
    def __init__(self, text: str) -> None:
        self.found: list[Command] = []
        self._text = text
        self._at = 0
        self._line = 1
        self._closers: list[str] = []
        self._groups: list[str | None] = [None]  # for each open bracket, the function around it
        self._defined: str | None = None
        self._documents: list[tuple[Command, str, bool]] = []

    def read_list(self, closer: str) -> list[Command]:
        if len(self._closers) > _MAX_DEPTH:
            raise UncheckedError(self._line, "its substitutions are nested too deeply")
        self._closers.append(closer)
        listed: list[Command] = []
        command = Command(self._line)
        parentheses = 0
        while self._at < len(self._text):
            if self._take(_BLANK):
                continue
            if not command.words:
                command.line = self._line
            if self._text[self._at] == closer and not (parentheses and closer == ")"):
                self._at += 1
                break
            if redirection := self._take(_REDIRECTION):
                self._redirect(command, redirection[1])
            elif command.words and self._take(_EMPTY_PARENTHESES):
                self._defined, command.words = command.words[-1], []
            elif self._take(_ARITHMETIC):
                continue
            elif operator := self._take(_OPERATOR):
                if operator[0] == ")" and not parentheses:
                    _drop_patterns(command)
                parentheses = max(0, parentheses + {"(": 1, ")": -1}.get(operator[0], 0))
                command = self._operate(command, operator[0], listed)
            else:
                self._add_word(command)
        self._finish(command, listed)
        self._closers.pop()
        return listed

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
            self._line += match[0].count("\n")
        return match

    def _operate(self, command: Command, operator: str, listed: list[Command]) -> Command:
        """End `command`, and return the one that follows it."""
        finished = self._finish(command, listed)
        self._bracket(operator)
        if operator == "\n":
            self._read_documents()
        following = Command(self._line, piped_from=None if finished else command.piped_from)
        if listed and operator in ("|", "|&", "&"):
            listed[-1].forks = True
            following.piped_from = None if operator == "&" else listed[-1]
        return following

    def _finish(self, command: Command, listed: list[Command]) -> bool:
        if not (command.words or command.writes):
            return False
        command.function = self._groups[-1]
        listed.append(command)
        self.found.append(command)
        return True

    def _bracket(self, word: str) -> None:
        if word in ("{", "("):
            self._groups.append(self._defined or self._groups[-1])
            self._defined = None
        elif word in ("}", ")") and len(self._groups) > 1:
            self._groups.pop()

    def _add_word(self, command: Command) -> None:
        word = self._word(command)
        if len(command.words) == 2 and command.words[0] == "function":
            self._defined, command.words = command.words[1], []
        if not command.words and word in ("{", "}"):
            self._bracket(word)
        elif command.words or word not in _KEYWORDS:
            command.words.append(word)

    def _redirect(self, command: Command, operator: str) -> None:
        self._take(_BLANK)
        line, target = self._line, self._word(command)
        if operator == "<<<":
            command.stdin.append((line, target))
        elif operator.startswith("<<"):
            self._documents.append((command, target, operator == "<<-"))
        elif ">" in operator:
            command.writes.append(target)

    def _read_documents(self) -> None:
        for command, end, indented in self._documents:
            first, lines = self._line, []
            while self._at < len(self._text) and (match := self._take(_LINE)):
                if (text := match[1].lstrip("\t") if indented else match[1]) == end:
                    break
                lines.append(text)
            else:
                raise UncheckedError(command.line, "a here-document never meets its end marker")
            command.stdin.append((first, "\n".join(lines)))
        self._documents.clear()

    def _word(self, command: Command) -> str:
        pieces: list[str] = []
        quoted = False
        while self._at < len(self._text):
            character = self._text[self._at]
            if plain := self._take(_PLAIN_IN_QUOTES if quoted else _PLAIN):
                pieces.append(plain[0])
            elif character == "\\":
                pieces.append(self._escaped(quoted))
            elif character == '"':
                self._at += 1
                quoted = not quoted
            elif not quoted and (single := self._take(_SINGLE_QUOTED)):
                pieces.append(single[1] or single[2] or "")
            elif character == "`" == self._closers[-1]:
                break
            elif opener := self._take(_SUBSTITUTION):
                pieces.append(UNKNOWN)
                self._substitute(command, opener[0])
            elif character == "$":
                self._at += 1
                pieces.append("$")
            elif character == "(" and pieces and pieces[-1].endswith("="):
                self._at += 1
                pieces.append(UNKNOWN)
                for elements in self.read_list(")"):  # of an array
                    elements.words.clear()
            else:
                break
        return "".join(pieces)

    def _escaped(self, quoted: bool) -> str:
        character = self._text[self._at + 1 : self._at + 2]
        self._at += 2
        if character == "\n":
            self._line += 1
            return ""
        return f"\\{character}" if quoted and character not in '"`$\\' else character

    def _substitute(self, command: Command, opener: str) -> None:
        if opener == "$(":
            self._at -= 1
            if self._take(_ARITHMETIC):
                return
            self._at += 1
        command.substituted += self.read_list("`" if opener == "`" else ")")
