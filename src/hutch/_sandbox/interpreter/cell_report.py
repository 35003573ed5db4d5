"""A kernel's messages about a cell, checked and bounded. The code can forge all of it."""

import binascii
import re
from dataclasses import replace

from hutch._model.cell import BINARY_TYPES, Cell, CellError, CellOutput
from hutch._model.policy import Policy, limits_of
from hutch._model.result import Result
from hutch._sandbox.exec.side_channel import Message
from hutch._sandbox.interpreter.kernel import MAX_RICH

_MAX_OUTPUTS = 1000
_MAX_VALUE = MAX_RICH // 8  # so that it fits in a report however it is escaped
_MAX_ERROR = 2**16
_MIME = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,128}", re.ASCII)


class CellReport:
    def __init__(self, policy: Policy) -> None:
        limits = limits_of(policy)
        self.max_text = min(limits.max_output or _MAX_VALUE, _MAX_VALUE)
        self.max_rich = self._bytes_left = min(limits.max_file or MAX_RICH, MAX_RICH)
        self.exit_code: int | None = None
        """Set once the kernel reports that the cell is over."""
        self._outputs: list[CellOutput] = []
        self._done_message: Message = {}
        self._limits = limits
        self._truncated = False
        self._limits_hit: set[str] = set()

    def add_output(self, message: Message) -> None:
        output = _output(message) if len(self._outputs) < _MAX_OUTPUTS else None
        size = 0
        if output:
            size = len(output.data.encode() if isinstance(output.data, str) else output.data)
        if output and size <= self._bytes_left:
            self._outputs.append(output)
            self._bytes_left -= size
        else:
            self._cut("max_file" if output and self.max_rich == self._limits.max_file else None)

    def finish(self, message: Message) -> None:
        code = message.get("exit_code")
        self.exit_code = code if type(code) is int and 0 <= code <= 255 else 1
        self._done_message = message

    def cell(self, result: Result, *, state_lost: bool) -> Cell:
        value, encoded = self._value(), self._done_message.get("json")
        fits = isinstance(encoded, str) and len(encoded) <= self.max_rich // 4  # parsed, it grows
        truncated, hit = result.truncated or self._truncated, result.limits_hit | self._limits_hit
        return Cell(
            **vars(replace(result, truncated=truncated, limits_hit=hit)),
            value=value,
            outputs=tuple(self._outputs),
            error=self._error() if self.exit_code else None,
            state_lost=state_lost,
            _json=encoded if fits else None,
        )

    def _cut(self, limit: str | None) -> None:
        """`limit` is the policy's, unless a bound of hutch's own was the lower one."""
        self._truncated = True
        self._limits_hit.update(filter(None, [limit]))

    def _value(self) -> str | None:
        text, cut = self._done_message.get("value"), self._done_message.get("value_cut")
        if not isinstance(text, str):
            return None
        if len(text) > self.max_text:
            self._cut("max_output" if self.max_text == self._limits.max_output else None)
        return _shortened(text, self.max_text, cut if type(cut) is int and 0 < cut < 2**63 else 0)

    def _error(self) -> CellError | None:
        error = self._done_message.get("error")
        if not isinstance(error, dict):
            return None
        parts = (error.get(name) for name in ("name", "message", "traceback"))
        texts = (part if isinstance(part, str) else "" for part in parts)
        return CellError(*(_shortened(text, _MAX_ERROR) for text in texts))


def _output(message: Message) -> CellOutput | None:
    mime, data = message.get("mime"), message.get("data")
    if not isinstance(mime, str) or not _MIME.fullmatch(mime) or not isinstance(data, str):
        return None
    try:
        return CellOutput(
            mime, binascii.a2b_base64(data) if mime in BINARY_TYPES else _valid_unicode(data)
        )
    except ValueError:
        return None


def _shortened(text: str, limit: int, already_cut: int = 0) -> str:
    if len(text) <= limit:
        return _valid_unicode(text)
    mark = "\n[... {} characters cut ...]\n"
    size = len(text) + already_cut
    if (keep := (limit - len(mark.format(size))) // 2) <= 0:
        return _valid_unicode(text[:limit])
    return _valid_unicode(text[:keep] + mark.format(size - 2 * keep) + text[-keep:])


def _valid_unicode(text: str) -> str:
    """Half a surrogate pair would raise in the caller's `print`."""
    return text if text.isascii() else text.encode(errors="replace").decode()
