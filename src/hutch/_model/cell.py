"""What one cell of an interpreter produced."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from hutch._model.result import CommandError, Result

BINARY_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


@dataclass(frozen=True, repr=False)
class CellOutput:
    """One form of something that a cell showed. The code made it, so treat HTML as untrusted.

    Attributes:
        mime: Its type, such as "image/png" or "text/html".
        data: Bytes for PNG, JPEG, GIF, WebP and PDF, and text for the rest.
    """

    mime: str
    data: bytes | str

    def __repr__(self) -> str:
        unit = "bytes" if isinstance(self.data, bytes) else "characters"
        return f"CellOutput({self.mime!r}, <{len(self.data)} {unit}>)"


@dataclass(frozen=True)
class CellError:
    """The exception that ended a cell: its type's name, its message, and the whole report."""

    name: str
    message: str
    traceback: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Cell(Result):
    """The outcome of one cell. `truncated` also covers a value or an output that did not fit.

    Attributes:
        value: The last expression's value as the language would print it, or None.
        outputs: Plots, images, tables and whatever was given to `display`, in order.
        error: The exception that ended the cell, or None.
        state_lost: Whether the interpreter ended during this cell or since the one before, so
            that earlier cells' variables are gone. Files stay.
    """

    value: str | None = None
    outputs: tuple[CellOutput, ...] = ()
    error: CellError | None = None
    state_lost: bool = False
    _json: str | None = field(default=None, compare=False)

    def json(self) -> Any:
        """Return the value as plain data, or None if there is no value.

        Raises `CommandError` if the cell failed, or if its value has no JSON form.
        """
        import json

        if self.check().value is None:
            return None
        try:
            return json.loads(self._json or "")
        except (ValueError, RecursionError):
            advice = "end the cell with lists, dicts, text and numbers that fit in max_output"
            raise CommandError(f"the cell's value is not JSON; {advice}", self) from None

    def check(self) -> Self:
        """Return this cell if it is ok; else raise `CommandError` or `CommandTimeoutError`."""
        report = self.error.traceback.encode(errors="replace") if self.error else b""
        try:
            Result.check(replace(self, stderr_bytes=self.stderr_bytes + report))
        except CommandError as error:
            raise type(error)(str(error), self) from None
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values. Outputs that are bytes are base64."""
        from base64 import b64encode

        def plain(data: bytes | str) -> str:
            return b64encode(data).decode() if isinstance(data, bytes) else data

        return super().to_dict() | {
            "value": self.value,
            "outputs": [{"mime": each.mime, "data": plain(each.data)} for each in self.outputs],
            "error": self.error and asdict(self.error),
            "state_lost": self.state_lost,
        }

    def __repr__(self) -> str:
        extras = {
            "value": self.value and self.value[:60] + "..." * (len(self.value) > 60),
            "outputs": len(self.outputs),
            "error": self.error and self.error.name[:60],
            "state_lost": self.state_lost,
        }
        shown = "".join(f", {name}={value!r}" for name, value in extras.items() if value)
        return f"{super().__repr__()[:-1]}{shown})"
