"""A tool's result, and truncating its text to fit `max_text`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hutch._model.result import Result

LARGEST_IMAGE = 3_750_000  # 5 MB as base64, which is the most that Anthropic's API takes

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_CUT = "\n[... {:,} characters cut ...]\n"
_ESCAPES = re.compile(r"\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)")
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


@dataclass(frozen=True)
class Image:
    """A picture for the model: its type, such as "image/png", and its bytes."""

    mime: str
    data: bytes = field(repr=False)

    @property
    def base64(self) -> str:
        from base64 import b64encode

        return b64encode(self.data).decode()


@dataclass(frozen=True)
class ToolResult:
    """A tool's answer.

    Attributes:
        text: What to show the model.
        images: Plots, and pictures that were read.
        is_error: Whether the call was refused or the code failed.
        result: The `Result` or `Cell`, uncut, if code ran.
    """

    text: str
    images: list[Image] = field(default_factory=list)
    is_error: bool = False
    result: Result | None = None


class Section(NamedTuple):
    label: str
    text: str


def image_type(data: bytes) -> str | None:
    """By content: a model's API refuses a whole conversation for one mislabelled picture."""
    return next((mime for mime, start in _SIGNATURES.items() if start.match(data)), None)


def strip_terminal_codes(output: str) -> str:
    """Without colours, and with only the last state of each progress bar."""
    lines = _ESCAPES.sub("", output).split("\n")
    shown = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return shown.translate(_CONTROLS).rstrip("\n")


def encodable(text: str) -> str:
    """Half a surrogate pair, as in a file name that is not UTF-8, could not be sent as JSON."""
    return text.encode(errors="backslashreplace").decode()


def cut(text: str, limit: int) -> str:
    """Keeps both ends. Never longer than `limit`, the marker included."""
    if len(text) <= limit:
        return text
    keep = max(0, limit - len(_CUT.format(len(text)))) // 2
    return f"{text[:keep]}{_CUT.format(len(text) - 2 * keep)}{text[len(text) - keep :]}"[:limit]


def lay_out(heading: str, sections: Sequence[Section], limit: int, advice_if_cut: str) -> str:
    """Short sections stay whole, so that a flood of output cannot push out the error."""
    shown = [Section(label, encodable(text)) for label, text in sections if text]

    def join(first: str, texts: Sequence[str]) -> str:
        parts = (f"[{each.label}]\n{text}" for each, text in zip(shown, texts, strict=True))
        return "\n".join([first, *parts])

    texts = [section.text for section in shown]
    if len(whole := join(heading, texts)) <= limit:
        return whole
    heading = f"{heading}\n{advice_if_cut}"
    left = max(0, limit - len(join(heading, [""] * len(shown))))
    for done, index in enumerate(sorted(range(len(texts)), key=lambda i: len(texts[i]))):
        texts[index] = cut(texts[index], left // (len(texts) - done))
        left -= len(texts[index])
    return join(heading, texts)
