"""What a kernel says of a cell, checked and bounded. The code can forge all of it."""

import binascii
import re
from dataclasses import replace

from hutch._model.cell import BINARY_TYPES, Cell, CellError, CellOutput
from hutch._model.policy import Policy
from hutch._model.result import Result
from hutch._sandbox.functions_wire import Message
from hutch._sandbox.interpreter_kernel import MAX_RICH

_MOST_OUTPUTS = 1000
_LONGEST_VALUE = MAX_RICH // 8  # so that it fits in a report however it is escaped
_LONGEST_ERROR = 2**16
_MIME = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,128}", re.ASCII)


class Report:
    def __init__(self, policy: Policy) -> None:
        limits = policy._limits
        self.max_text = min(limits.max_output or _LONGEST_VALUE, _LONGEST_VALUE)
        self.max_rich = self._room = min(limits.max_file or MAX_RICH, MAX_RICH)
        self.exit_code: int | None = None
        """Set once the kernel says that the cell is over."""
        self._outputs: list[CellOutput] = []
        self._ending: Message = {}
        self._limits = limits
        self._truncated = False
        self._limits_hit: set[str] = set()

    def add_output(self, message: Message) -> None:
        output = _output(message) if len(self._outputs) < _MOST_OUTPUTS else None
        size = 0
        if output:
            size = len(output.data.encode() if isinstance(output.data, str) else output.data)
        if output and size <= self._room:
            self._outputs.append(output)
            self._room -= size
        else:
            self._cut("max_file" if output and self.max_rich == self._limits.max_file else None)

    def finish(self, message: Message) -> None:
        code = message.get("exit_code")
        self.exit_code = code if type(code) is int and 0 <= code <= 255 else 1
        self._ending = message

    def cell(self, result: Result, *, state_lost: bool) -> Cell:
        value, encoded = self._value(), self._ending.get("json")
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
        text, cut = self._ending.get("value"), self._ending.get("value_cut")
        if not isinstance(text, str):
            return None
        if len(text) > self.max_text:
            self._cut("max_output" if self.max_text == self._limits.max_output else None)
        return _shortened(text, self.max_text, cut if type(cut) is int and 0 < cut < 2**63 else 0)

    def _error(self) -> CellError | None:
        error = self._ending.get("error")
        if not isinstance(error, dict):
            return None
        parts = (error.get(name) for name in ("name", "message", "traceback"))
        texts = (part if isinstance(part, str) else "" for part in parts)
        return CellError(*(_shortened(text, _LONGEST_ERROR) for text in texts))


def _output(message: Message) -> CellOutput | None:
    mime, data = message.get("mime"), message.get("data")
    if not isinstance(mime, str) or not _MIME.fullmatch(mime) or not isinstance(data, str):
        return None
    try:
        return CellOutput(mime, binascii.a2b_base64(data) if mime in BINARY_TYPES else _whole(data))
    except ValueError:
        return None


def _shortened(text: str, limit: int, already_cut: int = 0) -> str:
    if len(text) <= limit:
        return _whole(text)
    mark = "\n[... {} characters cut ...]\n"
    size = len(text) + already_cut
    if (keep := (limit - len(mark.format(size))) // 2) <= 0:
        return _whole(text[:limit])
    return _whole(text[:keep] + mark.format(size - 2 * keep) + text[-keep:])


def _whole(text: str) -> str:
    """Half a surrogate pair would raise in the caller's `print`."""
    return text if text.isascii() else text.encode(errors="replace").decode()
