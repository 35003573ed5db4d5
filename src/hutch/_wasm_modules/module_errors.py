"""Errors for unusable modules, each with a suggested fix."""

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.sizes import format_size

_MOST_LISTED = 8
_ADVICE = {
    "extism:host/env": "it is an Extism plugin, so call it with hutch.Plugin",
    "extism:host/user": "hutch gives a plugin no host functions, so pass it data as input",
    "wasi_": "pass wasi=True",
    "wbg": "it was built for a browser; build it for wasm32-wasip1",
    "__wbindgen": "it was built for a browser; build it for wasm32-wasip1",
    "gojs": "it was built for a browser; build it with GOOS=wasip1",
}


def invalid_module(name: str, problem: str) -> PolicyError:
    cause = problem.strip().rpartition("\n")[2].strip().lstrip("0123456789: ")
    return PolicyError(
        f"{name} is not a valid WebAssembly module: {quote(cause)}; build or fetch it again"
    )


def too_large(name: str, max_size: int) -> PolicyError:
    return PolicyError(
        f"{name} is larger than {format_size(max_size)}; "
        "use a build without debugging data, or raise a Plugin's max_size="
    )


def missing_imports(name: str, missing: list[str]) -> PolicyError:
    hints = (
        advice
        for prefix, advice in _ADVICE.items()
        if any(each.startswith(prefix) for each in missing)
    )
    advice = next(hints, "build it without them, for wasm32-wasip1")
    return PolicyError(f"{name} imports what is not provided: {_some(missing)}; {advice}")


def missing_export(name: str, function: str, functions: list[str]) -> PolicyError:
    advice = f"it exports {_some(functions)}" if functions else "it exports no function at all"
    if function == "_start":
        advice += ". Build it as a WASI command, or call a plugin with hutch.Plugin"
    return PolicyError(f"{name} does not export the function {quote(function)}; {advice}")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(quote, names[:_MOST_LISTED])) + more
