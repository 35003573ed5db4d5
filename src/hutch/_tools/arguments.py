"""A tool's parameters: their JSON schema, and checking what a model sent against them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hutch._model.error_text import quote, unknown

_EXPECTED = {
    "string": "a string",
    "boolean": "true or false",
    "integer": "a whole number above 0",
    "number": "a number above 0",
}


class RefusedError(Exception):
    """The call was not carried out. The message is for the model, and says what to do instead."""


class Parameter(NamedTuple):
    name: str
    type: Literal["string", "boolean", "integer", "number"]
    description: str
    required: bool = False


def schema(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {p.name: {"type": p.type, "description": p.description} for p in parameters},
        "required": [parameter.name for parameter in parameters if parameter.required],
        "additionalProperties": False,
    }


def parse(arguments: object, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Null counts as not given: in OpenAI's strict mode a model must send every parameter."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise RefusedError(f"the arguments are not valid JSON: {error}") from None
    by_name = {parameter.name: parameter for parameter in parameters}
    if not isinstance(arguments, Mapping | None):
        raise RefusedError(f"the arguments must be an object with {', '.join(by_name)}")
    given = {name: value for name, value in (arguments or {}).items() if value is not None}
    for name, value in given.items():
        if name not in by_name:
            raise RefusedError(str(unknown("argument", name, by_name)))
        kind = by_name[name].type
        if not _is_a(kind, value):
            raise RefusedError(f"`{name}` must be {_EXPECTED[kind]}, not {quote(value)}")
        given[name] = int(value) if kind == "integer" else value
    for parameter in parameters:
        if parameter.required and parameter.name not in given:
            raise RefusedError(f"`{parameter.name}` is missing. {parameter.description}")
    return given


def _is_a(kind: str, value: object) -> bool:
    if isinstance(value, bool | str):
        return kind == ("string" if isinstance(value, str) else "boolean")
    if isinstance(value, int | float) and 0 < value < math.inf:
        return kind == "number" or (kind == "integer" and value == int(value))
    return False
