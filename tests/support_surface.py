"""Lists all that hutch promises. Run this file to write public_surface.txt afresh."""

import argparse
import ast
import enum
import inspect
import json
import re
import subprocess
import sys
import typing
import urllib.request
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import hutch
from hutch._backends import registry
from hutch._cli import COMMANDS
from hutch._cli.parser import Parser
from hutch._cli.policy_flags import add_policy_flags
from hutch.testing import __main__ as conformance

LIST = Path(__file__).with_name("public_surface.txt")
PACKAGE = Path(hutch.__file__).parent
MODULES = ["hutch", *sorted(f"hutch.{name}" for name in hutch._SUBMODULES)]

# Only hutch makes these, so how is no promise.
MADE_BY_HUTCH = {
    *("Files", "Process", "Shell", "Interpreter", "Tool", "Check", "Outcome"),
    *("AsyncFiles", "AsyncProcess", "AsyncShell", "AsyncInterpreter"),
}
INTERNAL_VARIABLES = {"HUTCH_CHECK_SECRET", "HUTCH_DOCTOR_SECRET", "HUTCH_FAILED", "HUTCH_INDEX_"}

_POLICY_FIELDS = set(hutch.Policy.__annotations__)


class Name(NamedTuple):
    """A module's name, or a class's member. `value` is None for an attribute."""

    module: str
    path: str
    value: object = None
    written: str = ""
    """Its parameters, for one that was read from the source."""


# The Python names


@cache
def names():
    found, seen = [], set()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found.append(Name(module.__name__, name, value))
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                members = sorted(_members(value).items())
                found += [Name(module.__name__, f"{name}.{key}", each) for key, each in members]
    return found + [each for path in _adapters() for each in _read_adapter(path)]


def _members(cls):
    """Its own, and those of private bases. A public base has a listing of its own."""
    members = {}
    for base in cls.__mro__:
        if base is not cls and (_is_public(base) or not base.__module__.startswith("hutch")):
            continue
        keys = [*vars(base), *inspect.get_annotations(base)]
        if inspect.isfunction(init := vars(base).get("__init__")):
            keys += _assigned_attributes(init)
        members |= {key: getattr(cls, key, None) for key in keys if not key.startswith("_")}
    return {
        key: value if inspect.isroutine(value) or _is_constant(key, value) else None
        for key, value in members.items()
    }


def _is_constant(key, value):
    return isinstance(value, enum.Enum) if key.isupper() else key == "kind"


def _is_public(cls):
    return getattr(hutch, cls.__name__, None) is cls


def _assigned_attributes(function):
    if function.__code__.co_filename.startswith(str(PACKAGE)):
        return re.findall(r"^ +self\.(\w+)(?::.+)? = ", inspect.getsource(function), re.M)
    return []


def _adapters():
    return sorted(PACKAGE.glob("integrations/[!_]*.py"))


def _read_adapter(path):
    """From the source, for the frameworks are slow to import. The methods are the frameworks'."""
    module, body = f"hutch.integrations.{path.stem}", ast.parse(path.read_text()).body
    (exported,) = (n.value for n in body if ast.unparse(n).startswith("__all__"))
    for node in body:
        if getattr(node, "name", None) not in ast.literal_eval(exported):
            continue
        if isinstance(node, ast.FunctionDef):
            yield Name(module, node.name, written=_written(node))
            continue
        fields = [n for n in node.body if isinstance(n, ast.AnnAssign)]
        init = next((n for n in node.body if getattr(n, "name", "") == "__init__"), None)
        keywords = ", ".join(f"{n.target.id}={ast.unparse(n.value)}" for n in fields)
        yield Name(module, node.name, written=_written(init) if init else f"(*, {keywords})")
        stored = re.findall(r"self\.([a-z]\w*) = ", ast.unparse(init)) if init else []
        for attribute in sorted([*stored, *(n.target.id for n in fields)]):
            yield Name(module, f"{node.name}.{attribute}")


def _written(function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(function.args).removeprefix('self, ')})"


def parameters(name):
    """Those that a caller gives, or None for what is not called."""
    value = name.value
    if inspect.isclass(value):
        is_inert = issubclass(value, Exception | enum.Enum) or getattr(value, "_is_protocol", False)
        if is_inert or name.path in MADE_BY_HUTCH:
            return None
    elif not inspect.isroutine(value):
        return None
    listed = list(inspect.signature(value).parameters.values())
    if "." in name.path and not inspect.ismethod(value):
        del listed[0]
    return [p for p in listed if p.name[0] != "_" and p.annotation is not typing.Never]


def keywords(parameter):
    """What `**options: Unpack[...]` stands for, with each one's type."""
    if typing.get_origin(parameter.annotation) is typing.Unpack:
        return typing.get_args(parameter.annotation)[0].__annotations__
    return {}


def signature(name, *, spell_out=False):
    if (listed := parameters(name)) is None:
        return name.path + name.written
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in listed])
    text = re.sub(r"=<[^>]*>", "=...", str(bare))
    if spell_out and listed and (known := set(keywords(listed[-1]))):
        words = sorted(known)
        if known >= _POLICY_FIELDS and name.path != "Policy":
            words = ["POLICY FIELDS", *sorted(known - _POLICY_FIELDS)]
        text = text.replace(f"**{listed[-1].name}", f"**[{', '.join(words)}]")
    return name.path + text


def _python_line(name):
    line, value = f"{name.module}.{signature(name, spell_out=True)}", name.value
    if inspect.isclass(value):
        bases = [b.__name__ for b in value.__bases__ if _is_public(b) or b is ValueError]
        return f"{line}  # class" + (f" of {', '.join(bases)}" if bases else "")
    if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
        return f"{line}  # async"
    return f"{line} = {str(value)!r}" if isinstance(value, str) else line


# The command line


def parser_of(command):
    parser = Parser(prog=f"hutch {command}")
    import_module(f"hutch._cli.{command}").add_arguments(parser)
    return parser


def flags():
    """{command: {flag or argument: its action}}. The flags of a sandbox are given once."""
    add_policy_flags(shared := Parser(prog="SANDBOX FLAGS"))
    found = dict(_flags_below(shared))
    for command in COMMANDS:
        for prog, own in _flags_below(parser_of(command)):
            if own.keys() >= found[shared.prog].keys():
                own = {flag: own[flag] for flag in own if flag not in found[shared.prog]}
                own[shared.prog] = None
            found[prog] = own
    return found


def _flags_below(parser):
    own = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from _flags_below(subcommand)
            return
        if not isinstance(action, argparse._HelpAction):
            own[", ".join(action.option_strings) or action.metavar or action.dest.upper()] = action
    yield parser.prog, own


def _cli_lines():
    for command, own in [*flags().items(), *_flags_below(conformance._parser())]:
        yield command
        for flag, action in sorted(own.items()):
            takes = action and action.option_strings and action.nargs != 0
            repeats = isinstance(action, argparse._AppendAction)
            yield f"    {flag}{' VALUE' * bool(takes)}{' ...' * repeats}"


def variables():
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    return sorted(set(re.findall(r"\bHUTCH_[A-Z_]+", text)) - INTERNAL_VARIABLES)


# What is served


@contextmanager
def serving():
    """The URL of a `hutch serve` on loopback."""
    command = [sys.executable, "-m", "hutch", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stderr.readline()
            assert "serving at" in greeting, greeting
            yield re.search(r"http://\S+", greeting)[0]
        finally:
            server.kill()


def _http_lines():
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with serving() as url:
        api = json.load(fetch(f"{url}/openapi.json"))
        metrics = fetch(f"{url}/metrics").read().decode()
    for path, operations in sorted(api["paths"].items()):
        for method, operation in sorted(operations.items()):
            yield f"{method.upper()} {path}"
            if fields := _fields(operation.get("requestBody", {}), api):
                yield f"    takes {fields}"
            if fields := _fields(operation["responses"].get("200", {}), api):
                yield f"    gives {fields}"
    yield from sorted(re.findall(r"^# TYPE (hutch_\w+(?<!_created) \w+)", metrics, re.M))


def _fields(message, api):
    schema = message.get("content", {}).get("application/json", {}).get("schema", {})
    if "$ref" in schema:
        schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    return ", ".join(sorted(schema.get("properties", ())))


def _tool_lines():
    for tool in hutch.tools.create(hutch.Sandbox()):
        schema = tool.input_schema
        words = (key if key in schema["required"] else f"[{key}]" for key in schema["properties"])
        yield f"{tool.name} {' '.join(words)}"


def listing():
    sections = {
        "Python": map(_python_line, names()),
        "Backends": registry._BUILT_IN,
        "Command line": _cli_lines(),
        "Environment variables": variables(),
        "HTTP routes and metrics": _http_lines(),
        "Tools for a model, and over MCP": _tool_lines(),
    }
    parts = ("\n".join([f"## {title}\n", *lines]) for title, lines in sections.items())
    heading = "# What hutch promises. After a deliberate change: python tests/support_surface.py"
    return "\n\n".join([heading, *parts]) + "\n"


if __name__ == "__main__":
    LIST.write_text(listing())
