"""Before 3.11.5, and so on Debian 12, `re` loses its place when the last turn of `(?:...)*+` fails.

`(?>...)*+` means the same, and works.
"""

import ast
import re
import warnings
from pathlib import Path
from re import _parser

import hutch

ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")


def fragile(node):
    if not isinstance(node, tuple | list | _parser.SubPattern):
        return False
    if len(node) == 2 and node[0] is _parser.POSSESSIVE_REPEAT:
        body = node[1][2]
        if len(body) > 1 or str(body[0][0]) not in (*ONE_CHARACTER, "ATOMIC_GROUP"):
            return True
    return any(map(fragile, node))


def as_pattern(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(
            getattr(part, "value", "") if as_pattern(part) else "x" for part in node.values
        )
    value = node.value if isinstance(node, ast.Constant) else ""
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def test_no_pattern_repeats_a_plain_group_possessively():
    assert fragile(_parser.parse("(?:ab)*+"))
    found = []
    for path in Path(hutch.__file__).parent.rglob("*.py"):
        for text in map(as_pattern, ast.walk(ast.parse(path.read_text()))):
            if re.search(r"[^(]\)(?:[*+?]|\{[\d,]+\})\+", text):
                with warnings.catch_warnings(action="ignore"):
                    try:
                        found += [(path.name, text)] * fragile(_parser.parse(text))
                    except re.error:
                        continue  # not a pattern, or only a part of one
    assert not found
