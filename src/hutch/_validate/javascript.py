"""Checking JavaScript and TypeScript, by the names and the literal arguments of their calls."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from hutch._validate.collector import IssueCollector
from hutch._validate.javascript_syntax import Token, tokens
from hutch._validate.paths import UNKNOWN, is_critical, is_device
from hutch._validate.shell import Snippet, check_argv

_SPAWNERS = ("exec", "execSync", "spawn", "spawnSync", "execFile", "execFileSync")
_REMOVERS = ("rm", "rmSync", "rmdir", "rmdirSync", "remove", "removeSync", "rimraf")
_WRITERS = re.compile(r"(write|append)(Text)?File(Sync)?|createWriteStream")
_MAX_NAME_PARTS = 8


@dataclass
class _Bracket:
    """`callee` is empty unless it is a call's. An inner bracket is one of the `items`."""

    opener: Token
    callee: str = ""
    items: list["Token | _Bracket"] = field(default_factory=list)
    downloads: bool = False
    endless: bool = False
    """It is, or is within, the body of a loop that has no condition."""


_Item = Token | _Bracket


def check(source: str, report: IssueCollector) -> list[Snippet]:
    snippets: list[Snippet] = []
    for call in _calls(tokens(source)):
        line, method = call.opener.line, call.callee.rpartition(".")[2]
        first, *others = _split(call.items)
        text, second = _text(first), others[0] if others else []
        words = _words(second) if method in _SPAWNERS else []
        report.saw_call(call.callee, line)
        if call.endless and method in ("fork", "spawn"):
            report.flag("fork-bomb", line)
        if words:
            snippets += check_argv([text, *words], line, report)
        elif method in _SPAWNERS and not call.callee.startswith(UNKNOWN):  # as /a/.exec(b) does
            snippets.append(Snippet("bash", text, line))
        elif method in _REMOVERS and is_critical(text):
            report.flag("delete-root", line)
        elif is_device(text) and _writes(method, _text(second)):
            report.flag("device-write", line)
        elif call.callee in ("eval", "Function") and call.downloads:
            report.flag("download-and-run", line)
        elif call.callee in ("eval", "Function"):
            snippets.append(Snippet("node", text, line))
    return snippets


def _calls(found: list[Token]) -> Iterator[_Bracket]:
    open_ = [_Bracket(Token("mark", "", 1))]
    for token in found:
        outer = open_[-1]
        if token.kind == "mark" and token.text in "([{":
            callee = _callee(outer.items) if token.text == "(" else ""
            head = _before_callee(outer.items, callee)
            endless = outer.endless or _is_endless(head)
            open_.append(_Bracket(token, callee, downloads=callee == "fetch", endless=endless))
            outer.items.append(open_[-1])
        elif token.kind == "mark" and token.text in ")]}" and len(open_) > 1:
            open_.pop()
            open_[-1].downloads |= outer.downloads
            if outer.callee:
                yield outer
        else:
            outer.items.append(token)


def _callee(before: list[_Item]) -> str:
    """The dotted name that `before` ends with. `require("fs")` counts as `fs`."""
    parts: list[str] = []
    items = before[-2 * _MAX_NAME_PARTS :]
    while items:
        match items.pop():
            case Token("name", name):
                parts.append(name)
            case _Bracket(callee="require", items=[Token("string", name)]) if parts:
                parts.append(name.removeprefix("node:"))
                break
            case _:
                parts += [UNKNOWN] if parts else []
                break
        if not items or not _is_mark(items.pop(), "."):
            break
    return ".".join(reversed(parts))


def _before_callee(before: list[_Item], callee: str) -> list[_Item]:
    """A loop's body need not have braces: it may be one call."""
    length = 2 * callee.count(".") + 1 if callee else 0
    return before[-length - 1 :][:1]


def _is_endless(head: list[_Item]) -> bool:
    match head:
        case [_Bracket(callee="while", items=[Token("name", "true" | "1")])]:
            return True
        case [_Bracket(callee="for", items=[Token("mark", ";"), Token("mark", ";")])]:
            return True
    return False


def _is_mark(item: _Item, text: str) -> bool:
    return isinstance(item, Token) and item.kind == "mark" and item.text == text


def _split(items: list[_Item]) -> list[list[_Item]]:
    pieces: list[list[_Item]] = [[]]
    for item in items:
        pieces.append([]) if _is_mark(item, ",") else pieces[-1].append(item)
    return pieces


def _text(items: list[_Item]) -> str:
    """As much of a string as can be known without running anything."""
    match items:
        case [*_, _Bracket(callee=callee)] if callee.endswith("homedir") and len(items) <= 5:
            return "~"
    return "".join(
        item.text if isinstance(item, Token) and item.kind == "string" else UNKNOWN
        for item in items
        if not _is_mark(item, "+") and not (isinstance(item, _Bracket) and item.opener.text == "{")
    )


def _words(items: list[_Item]) -> list[str]:
    match items:
        case [_Bracket(opener=Token("mark", "["), items=inner)] if inner:
            return [_text(piece) for piece in _split(inner)]
    return []


def _writes(method: str, mode: str) -> bool:
    opens = method in ("open", "openSync") and bool(set(mode) & set("wa+"))
    return opens or bool(_WRITERS.fullmatch(method))
