"""From what a caller wants run to the commands that a backend starts."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict
from urllib.parse import quote_from_bytes

from hutch._model.error_text import missing_path, quote, unknown
from hutch._model.errors import PolicyError
from hutch._model.languages import WASM, Language, find_language, language_of
from hutch._model.limits import Unlimited
from hutch._model.operations import Allowance, Command, Script
from hutch._model.policy import FIELDS, Policy, limits_of, resolve_policy
from hutch._sandbox.options import (
    LONGEST_NAME,
    Content,
    StrPath,
    inside_path,
    is_c_string,
    to_bytes,
)
from hutch._wasm_modules.sources import (
    MAX_MODULE,
    check_header,
    is_remote as is_remote,
    load_module,
)

MAX_CODE = 16 * 2**20

_COMPILER = Allowance(memory=2**30, processes=32)
_COMPILE_TIMEOUT = 60
_MAX_ARGUMENT = 2**17 - 1  # the kernel's limit
_ALL_ARGUMENTS = 3 * 2**19  # with the environment; the kernel takes 2 MiB

CommandLine = str | Sequence[StrPath]


class CommandLimitOptions(TypedDict, total=False):
    """The policy fields that one command may set for itself."""

    env: Mapping[str, str] | None
    timeout: float | Unlimited | None
    cpu_time: float | Unlimited | None
    max_output: int | str | Unlimited | None
    on_output_limit: Literal["truncate", "kill"] | None


class Program(NamedTuple):
    """Source code, and the name of its file."""

    language: Language
    name: str
    source: bytes
    args: tuple[str, ...]


class Steps(NamedTuple):
    run: Command
    compile: Command | None = None
    cleanup_dir: str | None = None
    """A folder to remove afterwards."""


def command_policy(policy: Policy, limits: Mapping[str, Any], own: Iterable[str]) -> Policy:
    for name in limits.keys() - CommandLimitOptions.__annotations__.keys():
        if name in FIELDS:
            raise PolicyError(f"{name}= holds for the whole sandbox; give it when creating that")
        raise unknown("option", name, [*CommandLimitOptions.__annotations__, *own])
    return resolve_policy(policy, limits)


def program_from_text(
    code: object, language: str, args: object, name: str | None = None
) -> Program:
    if not isinstance(code, Content):
        hint = "; use run_file for a file" if isinstance(code, os.PathLike) else ""
        raise PolicyError(f"code must be text or bytes, not {type(code).__name__}{hint}")
    found = find_language(language)
    if found.binary:
        if len(source := to_bytes(code)) > MAX_MODULE:
            raise PolicyError("the module is larger than 64 MiB; build it without debugging data")
        check_header(source, quote(name) if name else "the code")
    elif len(code) > MAX_CODE or len(source := to_bytes(code)) > MAX_CODE:
        raise PolicyError("the code is larger than 16 MiB; pass its data through files= instead")
    name = name or f"main{found.suffixes[0]}"
    if found.compile and not name.endswith(tuple(found.suffixes)):
        name += found.suffixes[0]  # a compiler goes by the suffix
    return Program(found, name, source, _arguments(() if args is None else args, "args"))


def program_from_file(
    path: StrPath, content: object, language: str | None, args: object
) -> Program:
    text = inside_path(path, "script")
    if content is None and is_remote(path):
        return _fetched_program(text, language, args)
    if content is None and os.path.isdir(text):
        raise PolicyError(f"script {quote(text)} is a folder; name the file to run")
    name = os.path.basename(text)
    if name in ("", ".", "..") or len(to_bytes(name)) > LONGEST_NAME:
        raise PolicyError(f"script {quote(text)} must name a file, in at most {LONGEST_NAME} bytes")
    if content is None:
        is_module = (language or name.rpartition(".")[2]) in ("wasm", "WASM")
        content = _read_script(text, MAX_MODULE if is_module else MAX_CODE)
    return program_from_text(content, language or language_of(text).name, args, name)


def _fetched_program(address: str, language: str | None, args: object) -> Program:
    if language and not find_language(language).binary:
        raise PolicyError("only a WebAssembly module may come from a URL or npm; download the code")
    return program_from_text(load_module(address).content, WASM.name, args, "module.wasm")


def _read_script(path: str, most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(most + 1)
    except PermissionError:
        raise PolicyError(f"script {quote(path)} may not be read; check its permissions") from None
    except OSError:
        raise missing_path("script", path) from None


def _arguments(value: Any, what: str) -> tuple[str, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{what}={quote(value)} must be a list of strings")
    words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in value)
    for word in words:
        if not isinstance(word, str) or not is_c_string(word):
            raise PolicyError(f"{quote(word)} in {what} must be a string, without NUL")
    return words


def parse_command_line(command: object) -> str | tuple[str, ...]:
    if isinstance(command, str):
        return _arguments([command], "the command")[0]
    if not (words := _arguments(command, "command")):
        raise PolicyError("the command is empty; name a program to run")
    return words


def base_command(policy: Policy, workdir: str, cwd: StrPath | None) -> Command:
    folder = workdir if cwd is None else posixpath.join(workdir, inside_path(cwd, "cwd"))
    return Command((), folder, policy.env, limits_of(policy).timeout, limits_of(policy).cpu_time)


def steps_for_command(
    base: Command, command: str | tuple[str, ...], shell: str, tmpdir: str
) -> Steps:
    if not isinstance(command, str):
        return Steps(_check_arg_size(base._replace(argv=command)))
    if len(to_bytes(command)) > _MAX_ARGUMENT:
        return steps_for_program(
            base, program_from_text(command, "bash", ()), tmpdir, in_workspace=False
        )
    return Steps(_check_arg_size(base._replace(argv=(shell, "-c", command))))


def steps_for_program(base: Command, program: Program, tmpdir: str, *, in_workspace: bool) -> Steps:
    """Out of the workspace, the script can neither replace a file there nor be left behind."""
    language = program.language
    compiled = bool(language.compile)
    folder = f"{tmpdir}/hutch-{os.urandom(4).hex()}"
    env, template = base.env, language.run
    if in_workspace and not compiled:
        path = posixpath.join(base.cwd, program.name)
        shown = f"./{program.name}" if program.name.startswith("-") else program.name
    else:
        # Under its usual name it would be imported in place of the workspace's own main.py.
        path = shown = f"{folder}/{'__main__.py' if program.name == 'main.py' else program.name}"
        template = language.run_elsewhere or template
        if variable := language.import_variable:
            env = {**env, variable: ":".join(filter(None, [base.cwd, env.get(variable)]))}
    script = Script(language.name, path, program.source, temporary=path.startswith(folder))

    def value_of(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "import_map":
            return _import_map(path, base.cwd)
        return shown if placeholder[1] == "script" else f"{folder}/{program.name}.out"

    def fill(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(re.sub("{(script|binary|import_map)}", value_of, word) for word in words)

    run = _check_arg_size(base._replace(argv=fill(template) + program.args, env=env))
    if not compiled:
        return Steps(run._replace(script=script))
    argv = fill(language.compile)
    compile = Command(argv, base.cwd, env, _COMPILE_TIMEOUT, script=script, allowance=_COMPILER)
    return Steps(run, compile, folder)


def _import_map(script: str, cwd: str) -> str:
    import json  # here, so that `import hutch` does not pay for it

    own, beside, workspace = (
        f"file://{quote_from_bytes(to_bytes(path))}"
        for path in (script, f"{posixpath.dirname(script)}/", posixpath.join(cwd, ""))
    )
    text = json.dumps({"imports": {own: own, beside: workspace}})
    return f"data:application/json,{quote_from_bytes(text.encode())}"


def _check_arg_size(command: Command) -> Command:
    words = [*command.argv, *(f"{name}={value}" for name, value in command.env.items())]
    sizes = [len(word.encode(errors="surrogateescape")) for word in words]
    if max(sizes) > _MAX_ARGUMENT or sum(sizes) + 9 * len(sizes) > _ALL_ARGUMENTS:
        raise PolicyError(
            "the arguments and environment are too long (128 KiB each, 1.5 MiB in all); "
            "pass the data through stdin= or a file"
        )
    return command
