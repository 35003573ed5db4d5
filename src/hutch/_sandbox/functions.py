"""The caller's functions that sandboxed code may call, and the bounds on those calls."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.limits import parse_duration
from hutch._model.sizes import parse_size


class HostFunctions(Mapping[str, Callable[..., Any]]):
    """What `functions=` takes, for when the default bounds do not suit.

    Args:
        functions: Each function, blocking or async, under the name that the code calls it by.
        max_calls: How many calls one command or cell may make.
        max_size: The most JSON in one call's arguments, and in its result.
        max_wait: How many seconds of waiting for them one command or cell gets on top of `timeout`.
    """

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        *,
        max_calls: int = 1000,
        max_size: int | str = "4m",
        max_wait: float = 600,
    ) -> None:
        if not isinstance(functions, Mapping):
            raise PolicyError("functions must map names to functions, like {'search': search}")
        for name, function in functions.items():
            _check_name(name)
            if not callable(function):
                raise PolicyError(f"functions[{name!r}] is {quote(function)}; give a function")
        if type(max_calls) is not int or max_calls < 1:
            raise PolicyError(f"max_calls={quote(max_calls)} must be a whole number above 0")
        self._functions = dict(functions)
        self.max_calls = max_calls
        self.max_size = parse_size(max_size, "max_size")
        self.max_wait = parse_duration(max_wait, "max_wait")

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<hutch.HostFunctions {list(self)}>"

    def describe(self) -> str:
        """Return each function's signature and its docstring's first paragraph, for a prompt."""
        return "\n".join(describe_function(name, function) for name, function in self.items())


def _check_name(name: object) -> None:
    # `then` would make Node take the module for a promise.
    usable = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
    if not usable or keyword.iskeyword(str(name)) or name in ("HostError", "then"):
        raise PolicyError(
            f"{quote(name)} cannot name a function; use letters, digits and underscores, "
            "starting with a letter, and no reserved word"
        )


class _Verbatim(str):
    __repr__ = str.__str__


def describe_function(name: str, function: Callable[..., Any]) -> str:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return f"{name}(...)"
    bound = getattr(function, "keywords", None) or {}  # a partial's, which may be secrets
    shown = [_presentable(each) for each in signature.parameters.values() if each.name not in bound]
    returns = _unquoted(signature.return_annotation)
    heading = f"{name}{signature.replace(parameters=shown, return_annotation=returns)}"
    documentation = inspect.getdoc(getattr(function, "func", function)) or ""
    summary = " ".join(documentation.split("\n\n")[0].split())
    return f"{heading}\n    {summary}" if summary else heading


def _presentable(parameter: inspect.Parameter) -> inspect.Parameter:
    """An object's repr may leak details of the host, so only plain defaults are shown."""
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, str | int | float | None):
        default = _Verbatim("...")
    return parameter.replace(default=default, annotation=_unquoted(parameter.annotation))


def _unquoted(annotation: object) -> object:
    return _Verbatim(annotation) if isinstance(annotation, str) else annotation
