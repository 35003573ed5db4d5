"""Splitting JavaScript or TypeScript into tokens, in one pass and without its comments."""

import re
from typing import Literal, NamedTuple

from hutch._validate.paths import UNKNOWN

_TOKEN = re.compile(
    r"""(?P<blank>\s+|//[^\n]*|/\*.*?(?:\*/|\Z)|\A\#![^\n]*)
      | (?P<name>[\w$]+)
      | '(?P<single>(?>[^'\\\n]|\\.)*+)'?
      | "(?P<double>(?>[^"\\\n]|\\.)*+)"?
      | (?P<mark>\?\.|.)""",
    re.VERBOSE | re.DOTALL,
)
_TEMPLATE = re.compile(r"((?>[^`\\$]|\\.|\$(?!\{))*+)(\$\{|`)?", re.DOTALL)
_REGEX = re.compile(r"(?>[^/\\\[\n]|\\.|\[(?>[^\]\\\n]|\\.)*+\]?)*+/?")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "\n": ""}
_BEFORE_A_VALUE = {"return", "typeof", "case", "in", "of", "await", "yield", "else"}


class Token(NamedTuple):
    kind: Literal["name", "string", "mark"]
    text: str
    line: int


def tokens(source: str) -> list[Token]:
    """A template is one string, and the tokens of its `${...}` parts follow it in braces."""
    found: list[Token] = []
    templates: dict[int, list[str]] = {}
    braces: list[int | None] = []  # for each open one, the template that it interrupts
    at, line = 0, 1
    while match := _TOKEN.match(source, at):
        kind, end = match.lastgroup or "", match.end()
        text = match[kind]
        template = None
        if kind == "name":
            found.append(Token("name", text, line))
        elif kind in ("single", "double"):
            found.append(Token("string", _unescape(text), line))
        elif text == "`":
            template = len(found)
            found.append(Token("string", "", line))
        elif text == "/" and _expects_value(found) and (regex := _REGEX.match(source, end)):
            found.append(Token("string", UNKNOWN, line))
            end = regex.end()
        elif kind == "mark":
            found.append(Token("mark", "." if text == "?." else text, line))
            if text == "{":
                braces.append(None)
            elif text == "}" and braces:
                template = braces.pop()
        if template is not None and (part := _TEMPLATE.match(source, end)):
            templates.setdefault(template, []).append(_unescape(part[1]))
            end = part.end()
            if part[2] == "${":
                braces.append(template)
                found.append(Token("mark", "{", line))
        line += source.count("\n", at, end)
        at = end
    for index, parts in templates.items():
        found[index] = found[index]._replace(text=UNKNOWN.join(parts))
    return found


def _expects_value(before: list[Token]) -> bool:
    """Whether a slash here begins a regular expression, rather than dividing."""
    if not before:
        return True
    kind, text, _ = before[-1]
    return text in _BEFORE_A_VALUE if kind == "name" else kind == "mark" and text not in ")]}<"


def _unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        code = match[1] or match[2]
        return chr(int(code, 16)) if code else _CONTROLS.get(match[3], match[3])

    return _ESCAPE.sub(character, text)
