"""The part of the Python kernel that turns values into rich outputs, and errors into text."""

from __future__ import annotations

import binascii
import io
import sys
import traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}
_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_LONGEST_ERROR = 50_000


class Display:
    def __init__(self, kernel: Any, own_files: set[str]) -> None:
        self._kernel = kernel
        self._own_files = own_files
        self._shown_figures: list[Any] = []

    def adapt(self, module: Any) -> None:
        """Make a library's own way to show something add to the cell's outputs."""

        def show_this(value: object, *_: object, **__: object) -> None:
            self.display(value)

        def show_figures(*_: object, **__: object) -> None:
            self.finish_figures(None)

        if module.__name__ == "matplotlib.pyplot":
            module.show, module.Figure.show = show_figures, show_this
        elif module.__name__ == "PIL.Image":
            module.Image.show = show_this
        else:
            module.display = sys.modules["builtins"].display

    def display(self, value: Any, raw: bool = False) -> None:
        if raw:
            self._send(value)
        else:
            self.show(value, value if isinstance(value, str) else repr(value), is_value=False)

    def show(self, value: Any, text: str, *, is_value: bool) -> None:
        if self._kernel.forked:
            print(text)
            return
        forms = self._mime_bundle(value)
        is_picture = bool(forms) and all(mime.startswith("image/") for mime in forms)
        if not is_picture and (forms or not is_value):
            forms = {"text/plain": text, **forms}
        self._send(forms)

    def finish_figures(self, error: BaseException | None) -> None:
        """Show pyplot's open figures and close them, as a notebook does."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None or not pyplot.get_fignums():
            self._shown_figures.clear()
            return
        try:
            for number in () if isinstance(error, KeyboardInterrupt) else pyplot.get_fignums():
                figure = pyplot.figure(number)
                if figure not in self._shown_figures and len(figure.get_children()) > 1:
                    self.display(figure)
        except Exception:
            if error is None:
                raise
        finally:
            self._shown_figures.clear()
            pyplot.close("all")

    def describe(self, error: BaseException) -> dict[str, str]:
        frames = error.__traceback__
        while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
            frames = frames.tb_next
        if frames is None and not isinstance(error, (SyntaxError, KeyboardInterrupt)):
            frames = error.__traceback__  # it came from showing a value
        report = traceback.TracebackException(type(error), error, frames)
        self._hide_own_frames(report)
        try:
            message = str(error)
        except Exception:
            message = "<str() failed>"
        parts = {
            "name": type(error).__name__,
            "message": message,
            "traceback": "".join(report.format()),
        }
        return {key: _shorten(text) for key, text in parts.items()}

    def _hide_own_frames(self, first: Any) -> None:
        hidden = {*self._own_files, getattr(sys.modules.get("host"), "_hutch_file", None)}
        reports = [first]
        for report in reports:
            report.stack[:] = [frame for frame in report.stack if frame.filename not in hidden]
            members = getattr(report, "exceptions", None) or ()
            reports += filter(None, [report.__cause__, report.__context__, *members])

    def _mime_bundle(self, value: Any) -> dict[str, Any]:
        if _is_a(value, "matplotlib.figure", "Figure"):
            self._shown_figures.append(value)
            value.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
            return {"image/png": png.getvalue()}
        if _is_a(value, "PIL.Image", "Image") and all(value.size):
            image = value if value.mode in _PNG_MODES else value.convert("RGB")
            image.save(png := io.BytesIO(), format="png")
            return {"image/png": png.getvalue()}
        bundle = _call_repr_method(value, "_repr_mimebundle_", include=None, exclude=None)
        forms = dict(bundle) if isinstance(bundle, dict) else {}
        for mime, method in _METHODS.items():
            if mime not in forms and (data := _call_repr_method(value, method)) is not None:
                forms[mime] = data
        return forms

    def _send(self, forms: dict[str, Any]) -> None:
        self._kernel.flush()
        for mime, data in forms.items():
            binary = mime in _BINARY
            if isinstance(data, (bytes, bytearray)):
                data = (
                    binascii.b2a_base64(data).decode() if binary else data.decode(errors="replace")
                )
            elif not isinstance(data, str):
                import json

                data = json.dumps(data, default=str)
            if len(data) > self._kernel.request["max_rich"] * (4 / 3 if binary else 1):
                self._kernel.report("output")  # the host notes that one was left out
            else:
                self._kernel.report("output", mime=mime, data=data)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _call_repr_method(value: object, method: str, **options: object) -> Any:
    """Looked up on the type, as classes and mocks seem to have every method."""
    if not hasattr(type(value), method):
        return None
    try:
        answer = getattr(value, method)(**options)
    except NotImplementedError:
        return None
    except Exception as error:
        print(f"{type(value).__name__}.{method} failed: {error!r}", file=sys.stderr)
        return None
    has_metadata = isinstance(answer, tuple) and len(answer) == 2
    return answer[0] if has_metadata else answer


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST_ERROR:
        return text
    half = _LONGEST_ERROR // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters cut ...]\n{text[-half:]}"
