"""CPython's C modules, in place of the public ones that wrap them.

The wrappers import `re` and `enum`, which would double the time that a helper takes to start. The
C modules are private, so each is checked here, and the public one is used if it has changed.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__all__ = ["_signal", "_socket", "deque", "parse_json", "render_json"]


def _import_c_module(public: str, needed: str) -> Any:
    """The C module behind `public` if it has these names, which mean the same in both."""
    try:
        module = __import__(f"_{public}", globals())
        if all(hasattr(module, name) for name in needed.split()):
            return module
    except ImportError:
        pass
    return __import__(public, globals())


if TYPE_CHECKING:
    import _socket
    from collections import deque

    _signal: Any
else:
    _signal = _import_c_module(
        "signal",
        "signal getsignal valid_signals pthread_sigmask sigwait set_wakeup_fd default_int_handler",
    )
    _socket = _import_c_module("socket", "socket socketpair sethostname CMSG_SPACE")
    deque = _import_c_module("collections", "deque").deque


class _JsonDialect:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_float = float
    parse_int = int
    parse_constant = int  # refuses NaN and Infinity


def _c_json() -> tuple[Any, Any]:
    import _json

    scan = _json.make_scanner(_JsonDialect)  # type: ignore[arg-type]
    text = _json.encode_basestring_ascii
    pieces = _json.make_encoder(None, repr, text, None, ":", ",", False, False, False)

    def parse(source: str) -> Any:
        try:
            return scan(source, 0)
        except (StopIteration, SystemError) as error:  # the latter while `json` is not loaded
            raise ValueError("not JSON") from error

    def render(value: object) -> str:
        return "".join(pieces(value, 0))

    sample, rendered = {"a": [1, 2.5, None, "é"]}, '{"a":[1,2.5,null,"\\u00e9"]}'
    if render(sample) != rendered or parse(rendered) != (sample, len(rendered)):
        raise ValueError("_json has changed")
    return parse, render


def _public_json() -> tuple[Any, Any]:
    import json

    encoder = json.JSONEncoder(
        check_circular=False, allow_nan=False, separators=(",", ":"), default=repr
    )
    return json.JSONDecoder(parse_constant=int).raw_decode, encoder.encode


parse_json: Callable[[str], tuple[Any, int]]
"""The value that a text begins with, and where that ends. Raises `ValueError`."""
render_json: Callable[[object], str]
try:
    parse_json, render_json = _c_json()
except Exception:
    parse_json, render_json = _public_json()
