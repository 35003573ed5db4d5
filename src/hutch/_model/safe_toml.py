"""`tomllib.loads` for text that may be hostile.

tomllib takes time and memory that are quadratic in the parts of a key, a kilobyte for each table,
and over a hundred bytes for each digit of a number. No real settings come near these limits.
"""

import re
import tomllib
from typing import Any

_MAX_KEY_PARTS = 16
_MAX_TABLES = 10_000
_MAX_WORD_LENGTH = 10_000

# A string's end is optional, so that one which lacks it is not scanned again from each quote.
_STRING_OR_COMMENT = re.compile(
    r'"""(?>[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?>[^']++|'(?!''))*+'{0,5}"
    r'|"(?>[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"\.(?>[^.\n=,]*+\.){{{_MAX_KEY_PARTS - 1}}}")
_LONG_WORD = re.compile(rf"\b\w{{{_MAX_WORD_LENGTH + 1}}}")


def loads(text: str) -> dict[str, Any]:
    """Raises `ValueError` with the cause, which does not name the text's source."""
    structure = _STRING_OR_COMMENT.sub("", text)
    if _DEEP_KEY.search(structure):
        raise ValueError(f"a key has more than {_MAX_KEY_PARTS} dotted parts")
    if sum(map(structure.count, ".[{")) > _MAX_TABLES:
        raise ValueError(f"it has more than {_MAX_TABLES:,} tables, arrays and dots")
    if _LONG_WORD.search(structure):
        raise ValueError(f"a key or a number is longer than {_MAX_WORD_LENGTH:,} characters")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
